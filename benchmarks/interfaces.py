"""Every way to call a model, on small and large inputs: python benchmarks/interfaces.py DATA MODEL"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

from common import print_header, print_row, time_interleaved

import dpp
from dpp.data.discover import open_dataset
from dpp.data.images import read_image
from dpp.data.video_writer import VideoWriter


def measure_seconds(function, *arguments) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def main(data: Path, model: Path, work_directory: Path) -> None:
    def time_command(*arguments) -> float:
        program = [sys.executable, "-m", "dpp", *map(str, arguments)]
        environment = {**os.environ, "DPP_CACHE": str(work_directory)}
        return measure_seconds(
            lambda: subprocess.run(program, check=True, capture_output=True, env=environment)
        )

    paths = [sample.path for sample in open_dataset(data).split("test")]
    images = list(map(read_image, paths[:8]))
    print_header("call", "time")
    for name in ("first", "second"):
        print_row(
            f"`dpp detect`, one image, {name} run",
            f"{time_command('detect', paths[0], '--model', model):.2f} s",
        )
    exported = dpp.export(model, work_directory / "model.onnx").path
    print_row(
        "`dpp detect`, one image, exported file",
        f"{time_command('detect', paths[0], '--model', exported):.2f} s",
    )
    print_row("`dpp --help`", f"{time_command('--help'):.2f} s")
    print_row(f"`dpp eval`, {len(paths)} images", f"{time_command('eval', data, '--model', model):.2f} s")

    detector = dpp.load(model)
    engines = {
        "two threads": detector,
        "one thread": dpp.load(model, threads=1),
        '`engine="torch"`': dpp.load(model, "torch"),
    }
    for name, ms in time_interleaved(engines, images).items():
        print_row(f"Python, decoded image, {name}", f"{ms:.1f} ms")
    for name, size in (("96×72", (96, 72)), ("24-megapixel", (6000, 4000))):
        images[0].resize(size).save(file := work_directory / f"{size[0]}.jpg", quality=90)
        for form, ms in time_interleaved(
            {"decoded": lambda pair: detector(pair[0]), "JPEG file": lambda pair: detector(pair[1])},
            [(read_image(file), file)],
        ).items():
            print_row(f"Python, {name}, {form}", f"{ms:.1f} ms")
    print_row(
        "Python, a list of JPEG files",
        f"{1000 * measure_seconds(detector, paths) / len(paths):.1f} ms an image",
    )

    frame_count, writer = 300, VideoWriter(video := work_directory / "video.mp4", Fraction(30))
    for image in islice(cycle(image.resize((1280, 720)) for image in images), frame_count):
        writer.write(image)
    writer.close()
    for name, options in (("", []), (" with `--out`", ["--out", work_directory / "out"])):
        seconds = time_command("detect", video, "--model", model, *options)
        print_row(f"`dpp detect`, 720p video{name}", f"{1000 * seconds / frame_count:.1f} ms a frame")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.data, arguments.model, Path(directory))
