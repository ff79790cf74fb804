"""Check a slim environment against the full one that runs this: python .ci/check_slim.py ENVIRONMENT"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

MAX_MEGABYTES = 400
FIXTURE = Path(__file__).absolute().parents[1] / "tests" / "fixtures" / "format-1"


def run_python(python: Path | str, *arguments: object, expected_status: int = 0) -> tuple[str, str]:
    process = subprocess.run([python, "-I", *map(str, arguments)], capture_output=True, text=True)
    if process.returncode != expected_status or "Traceback" in process.stderr:
        sys.exit(f"{process.args} exited with status {process.returncode}:\n{process.stderr}")
    return process.stdout, process.stderr


def check_environment(environment: Path, directory: Path) -> None:
    slim, full = environment / "bin" / "python", sys.executable
    megabytes = sum(path.lstat().st_blocks * 512 for path in environment.rglob("*")) / 1e6
    assert megabytes < MAX_MEGABYTES, f"{megabytes:.0f} MB is above the limit of {MAX_MEGABYTES} MB"
    packages = {
        item["name"] for item in json.loads(run_python(slim, "-m", "pip", "list", "--format=json")[0])
    }
    assert "dpp-detect-slim" in packages and not packages & {"torch", "dpp-detect"}, packages

    model, image, data = directory / "model.onnx", FIXTURE / "shapes.jpg", directory / "data"
    run_python(full, "-m", "dpp", "export", FIXTURE / "model.safetensors", "--out", model)
    run_python(slim, "-m", "dpp", "data", "demo", data)
    outputs = []
    for name, python in (("full", full), ("slim", slim)):
        output_directory = directory / name
        commands = (
            ("detect", image, "--model", model, "--threshold", 0.05, "--out", output_directory, "--explain"),
            ("eval", data, "--model", model, "--report", output_directory / "report"),
            ("data", "check", data),
        )
        outputs.append(
            [json.loads(run_python(python, "-m", "dpp", *command, "--json")[0]) for command in commands]
        )
    assert outputs[0][0]["detections"], "the model detected nothing, so the comparison is empty"
    assert outputs[0] == outputs[1], f"full: {outputs[0]}\nslim: {outputs[1]}"

    run_python(slim, "-m", "dpp", "bench", image, "--seconds", 0, "--model", model)
    run_python(slim, "-c", "import dpp, sys; dpp.load(sys.argv[1])(sys.argv[2]).draw()", model, image)
    for command in (("train", data, "--out", directory / "run"), ("detect", image)):
        _, message = run_python(slim, "-m", "dpp", *command, expected_status=1)
        assert "dpp-detect" in message, f"dpp {command[0]} does not name the install that it needs: {message}"
    print(f"The slim environment takes {megabytes:.0f} MB, has no torch, and gives the full one's results.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_environment(Path(sys.argv[1]).absolute(), Path(temporary_directory))
