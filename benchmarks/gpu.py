"""Correctness and speed on a GPU, beside the baselines: python benchmarks/gpu.py [--data DATA] [--parts ...]

Each part runs in its own process, so that a CUDA error in one does not stop the others. Times are medians
at batch 1, from a decoded image on the host to detections on the host. Nothing is downloaded but the
starting weights of the training parts.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dpp
from dpp.data.preprocess import preprocess

PHOTO = Image.open(Path(__file__).parents[1] / "examples" / "coffee.jpg").convert("RGB").resize((640, 480))
PRECISIONS = {"float32": False, "float16": True}
# The largest median difference from the CPU in the best scores. Convolutions use TF32 in "float32".
SCORE_TOLERANCES = {"float32": 3e-3, "float16": 2e-2}
failures: list[str] = []


def measure_milliseconds(function: Callable[[], object], seconds: float = 0.7) -> float:
    for _ in range(5 if arguments.device != "cpu" else 0):
        function()
    durations: list[float] = []
    while sum(durations) < seconds:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


def check(description: str, is_satisfied: bool) -> None:
    print(f"{'ok' if is_satisfied else 'FAILED'}: {description}")
    if not is_satisfied:
        failures.append(description)


def use_precision(precision: str) -> torch.autocast:
    return torch.autocast(torch.device(arguments.device).type, torch.float16, enabled=PRECISIONS[precision])


def get_best_scores(output) -> np.ndarray:
    return np.sort(output.scores[0].max(1))[-20:]


def benchmark_model(model: object, baselines: dict[str, float]) -> None:
    """Check `model` against the CPU, and time it. `baselines` holds milliseconds by precision."""
    reference, image = dpp.load(model, engine="torch", device="cpu"), np.asarray(PHOTO)
    # Two inputs of one shape, so that a graph that ignored its input would be caught.
    photos = PHOTO, PHOTO.transpose(Image.Transpose.ROTATE_180)
    inputs = [preprocess(photo, reference.spec.preprocessing)[None] for photo in photos]
    expected = {budget: [reference.engine(item, budget) for item in inputs] for budget in (None, 0.5)}
    expected_scores = reference(image, 0).scores[:20]
    for precision, half in PRECISIONS.items():
        detector = dpp.load(model, engine="torch", device=arguments.device, half=half)
        engine, tolerance = detector.engine, SCORE_TOLERANCES[precision]
        for budget, references in expected.items():
            label = f"{precision}, budget={budget}"
            with ThreadPoolExecutor(2) as pool:  # the first calls are eager, and the last are replays
                outputs = list(pool.map(engine, inputs * 4, [budget] * 8))
            pairs = list(zip(outputs, references * 4, strict=True))
            error = max(np.median(abs(get_best_scores(one) - get_best_scores(other))) for one, other in pairs)
            check(f"{label}: scores differ from the CPU's by {error:.1e}", error < tolerance)
            total = measure_milliseconds(lambda: detector(image, budget=budget))  # noqa: B023
            engine_only = measure_milliseconds(lambda: engine(inputs[0], budget))  # noqa: B023
            speedup = f", {baselines[precision] / total:.2f}× the baseline" if baselines else ""
            print(f"{label}: {total:.2f} ms{speedup}; the engine alone, {engine_only:.2f} ms")
        error = np.median(abs(detector(image, 0).scores[:20] - expected_scores))
        check(f"{precision}: with resizing, scores differ by {error:.1e}", error < tolerance + 0.01)
        if arguments.device.startswith("cuda"):
            cache = engine.graph_cache
            check(f"{precision}: {len(cache.graphs)} CUDA graphs", cache.is_enabled and bool(cache.graphs))
            if arguments.profile:
                print_profile(lambda: detector(image))  # noqa: B023
            batch = np.repeat(inputs[0], 16, axis=0)
            milliseconds = measure_milliseconds(lambda: engine(batch, None), 0.3) / 16  # noqa: B023
            print(f"{precision}, batch 16: the engine alone, {milliseconds:.2f} ms per image")


def print_profile(function: Callable[[], object]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    kernels = [kernel for kernel in kernels if kernel.device_time_total]
    print(f"  {sum(k.count for k in kernels)} kernels, {sum(k.device_time_total for k in kernels):.0f} µs")
    for kernel in kernels[:8]:
        print(f"  {kernel.device_time_total:.0f} µs in {kernel.count}: {kernel.key[:100]}")


def measure_baseline(name: str, run: Callable[[str], object]) -> dict[str, float]:
    times = {precision: measure_milliseconds(lambda: run(precision)) for precision in PRECISIONS}  # noqa: B023
    print(f"{name}: " + ", ".join(f"{precision} {value:.2f} ms" for precision, value in times.items()))
    return times


def run_nano(directory: Path) -> None:
    benchmark_model(arguments.nano, {})


def run_yolo(directory: Path) -> None:
    from ultralytics import YOLO

    size = dpp.load(arguments.nano, engine="torch", device="cpu").spec.preprocessing.long_side
    models, image = {precision: YOLO(arguments.yolo) for precision in PRECISIONS}, np.asarray(PHOTO)
    options = {"imgsz": size, "device": arguments.device, "verbose": False}
    measure_baseline(
        f"Ultralytics' YOLO26n predictor at {size} px",
        lambda precision: (
            models[precision].predict(image, quantize=16 if PRECISIONS[precision] else 32, **options)[0].cpu()
        ),
    )


def run_sparse_rcnn(directory: Path) -> None:
    import baseline
    from formula_weights import timing_checkpoint

    from dpp.checkpoints.loader import open_model
    from dpp.checkpoints.resolver import resolve_model_path

    path = resolve_model_path(timing_checkpoint("timing-m-r50", directory))
    spec, model = open_model(path)
    model = baseline.with_plain_layers(model).eval().to(arguments.device)

    def run(precision: str) -> object:
        with use_precision(precision):
            return [part.cpu() for part in baseline.detect(spec, model, PHOTO)]

    benchmark_model(path, measure_baseline("masked baseline", run))


def run_dfine(directory: Path) -> None:
    from seeded_models import CONFIGS, save_seeded_model
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    save_seeded_model(directory, CONFIGS["dfine-s"])
    model = AutoModelForObjectDetection.from_pretrained(directory).eval().to(arguments.device)
    processor = AutoImageProcessor.from_pretrained(directory)

    @torch.inference_mode()
    def run(precision: str) -> object:
        with use_precision(precision):
            outputs = model(**processor(images=PHOTO, return_tensors="pt", device=arguments.device))
        [result] = processor.post_process_object_detection(outputs, 0.5, [PHOTO.size[::-1]])
        return [part.cpu() for part in result.values()]

    benchmark_model(directory, measure_baseline("dfine-s in transformers", run))


def run_training(directory: Path, **options: object) -> None:
    start_time = time.monotonic()
    path = dpp.train(arguments.data, directory, minutes=arguments.minutes, device=arguments.device, **options)
    print(f"trained in {time.monotonic() - start_time:.0f} s")
    for precision, half in PRECISIONS.items():
        evaluation = dpp.evaluate(
            arguments.data, path, "val", engine="torch", device=arguments.device, half=half
        )
        print(f"{precision}: validation AP {evaluation.ap:.1f}")


PARTS: dict[str, Callable[[Path], None]] = {
    "nano": run_nano,
    "yolo": run_yolo,
    "sparse-rcnn": run_sparse_rcnn,
    "dfine": run_dfine,
    "train-nano": lambda directory: run_training(directory, from_=arguments.nano),
    "train-base": lambda directory: run_training(directory, preset="base"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all; training needs --data")
    parser.add_argument("--data", type=Path, help="the data set of the training parts")
    parser.add_argument("--minutes", type=float, default=0.75, help="of each training")
    parser.add_argument("--nano", default="nano-coco", help="a name or a model file")
    parser.add_argument("--yolo", default="yolo26n.yaml", help="Ultralytics' configuration or weights")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the slowest kernels")
    parser.add_argument("--timeout", type=float, default=180, help="seconds per part")
    parser.add_argument("--child", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[arguments.child](Path(temporary_directory))
        sys.exit(bool(failures))
    for part in arguments.parts or [name for name in PARTS if arguments.data or not name.startswith("train")]:
        print(f"\n## {part}", flush=True)
        command, part_start = (
            [sys.executable, "-u", __file__, *sys.argv[1:], "--child", part],
            time.monotonic(),
        )
        try:
            subprocess.run(command, check=True, timeout=arguments.timeout)
        except subprocess.SubprocessError as error:
            failures.append(f"{part} ({type(error).__name__})")
        print(f"({time.monotonic() - part_start:.0f} s)", flush=True)
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)
