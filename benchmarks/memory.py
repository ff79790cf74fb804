"""Peak memory, on Linux: python benchmarks/memory.py PHOTOS SMALL_MODEL DATA

Each figure is from a process of its own. Memory is flat if ten times the input needs no more of it.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from contextlib import redirect_stdout
from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import dpp


def measure_peak_mb(job, *arguments) -> tuple[int, float]:
    """Return the peak resident memory in MB, and the seconds taken."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_run_job, (job, *arguments))


def _run_job(job, *arguments):
    start_time = time.perf_counter()
    job(*arguments)
    # Not ru_maxrss, which a child inherits from its parent.
    peak = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return int(peak.split()[1]) // 1024, time.perf_counter() - start_time


def detect_with_baseline(model, paths):
    import baseline

    from dpp.checkpoints.loader import open_model

    if model == "detr-r50":
        run = baseline.transformers_detr()
    else:
        spec, network = open_model(model)
        baseline.with_plain_layers(network)

        def run(image):
            return baseline.detect(spec, network, image)

    for path in paths:
        run(Image.open(path).convert("RGB"))


def detect_with_dpp(model, paths):
    dpp.load(model)(paths)


def detect_random_sizes(model, path, count):
    detector, photo = dpp.load(model), Image.open(path).convert("RGB")
    for size in np.random.default_rng(0).integers(100, 1200, (count, 2)).tolist():
        detector(photo.resize(size, Image.Resampling.NEAREST))


def run_command(*arguments):
    from dpp.cli import app

    with tempfile.TemporaryFile("w") as sink, redirect_stdout(sink):
        app(list(map(str, arguments)), standalone_mode=False)


def open_index(directory):
    from dpp.data.discover import open_dataset

    open_dataset(directory)


def train_model(data, out, epochs):
    dpp.train(data, out, epochs=epochs, device="cpu")


def write_streams(directory: Path, photo: Image.Image, count: int) -> None:
    from dpp.data.video_writer import VideoWriter

    (directory / "images").mkdir(parents=True)
    photo.save(directory / "photo.jpg")
    for index in range(count * 5 // 2):
        (directory / "images" / f"{index}.jpg").hardlink_to(directory / "photo.jpg")
    writer = VideoWriter(directory / "video.mp4", Fraction(30))
    for image in islice(cycle([photo, photo.rotate(180)]), count):
        writer.write(image)
    writer.close()


def write_coco_sized_index(directory: Path, images: int = 120_000, boxes: int = 900_000) -> None:
    (directory / "train2017").mkdir(parents=True)
    Image.new("RGB", (640, 480)).save(first := directory / "train2017" / "0.jpg")
    for index in range(1, images):
        path = first.with_stem(str(index))
        if index % 10_000:  # file systems limit the links to one file
            path.hardlink_to(first)
        else:
            path.write_bytes(first.read_bytes())
            first = path
    box = {"area": 5000.5, "iscrowd": 0, "segmentation": [[123.45] * 48]}
    index = {
        "images": [
            {"id": key, "file_name": f"{key}.jpg", "width": 640, "height": 480} for key in range(images)
        ],
        "annotations": [
            {
                "id": key,
                "image_id": key % images,
                "category_id": key % 80,
                "bbox": [key % 499 + 0.25, 20.5, 100.75, 80.5],
                **box,
            }
            for key in range(boxes)
        ],
        "categories": [{"id": key, "name": str(key)} for key in range(80)],
    }
    (directory / "instances_train2017.json").write_text(json.dumps(index))


def main(photos: Path, small: Path, data: Path, parts: list[str], work_directory: Path) -> None:
    from common import BENCHMARK_CACHE, print_header, print_row
    from formula_weights import timing_checkpoint

    paths = sorted(photos.glob("*.jpg"))[:4]
    print_header("job", "reference", "MB", "dpp", "MB")
    if "models" in parts:
        for model in (
            *(timing_checkpoint(name, BENCHMARK_CACHE) for name in ("timing-m-r50", "timing-m-mobilenet")),
            "detr-r50",
        ):
            dpp.load(model)  # converts it, once
            baseline_mb, dpp_mb = (
                measure_peak_mb(job, model, paths)[0] for job in (detect_with_baseline, detect_with_dpp)
            )
            print_row(Path(model).stem, "baseline", baseline_mb, "", dpp_mb)
    if "streams" in parts:
        dpp.load(small)
        short_mb, long_mb = (
            measure_peak_mb(detect_random_sizes, small, paths[0], count)[0] for count in (100, 1000)
        )
        print_row("images of random sizes", 100, short_mb, 1000, long_mb)
        for count in (200, 2000):
            write_streams(
                work_directory / str(count), Image.open(paths[0]).convert("RGB").resize((320, 240)), count
            )
        for source, counts in (("video.mp4", (200, 2000)), ("images", (500, 5000))):
            short_mb, long_mb = (
                measure_peak_mb(
                    run_command,
                    "detect",
                    work_directory / size / source,
                    "--model",
                    small,
                    "--out",
                    work_directory / "out",
                )[0]
                for size in ("200", "2000")
            )
            print_row(f"`dpp detect {source} --out`", counts[0], short_mb, counts[1], long_mb)
    if "epochs" in parts:
        short_mb, long_mb = (
            measure_peak_mb(train_model, data, work_directory / f"run-{count}", count)[0] for count in (2, 20)
        )
        print_row("epochs of `dpp train`", 2, short_mb, 20, long_mb)
    if "index" in parts:
        write_coco_sized_index(work_directory / "coco")
        peak, seconds = measure_peak_mb(open_index, work_directory / "coco")
        print_row("an index of 120,000 images and 900,000 boxes", "", "", f"{seconds:.0f} s", peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("small_model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", default=["models", "streams", "epochs", "index"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.photos, arguments.small_model, arguments.data, arguments.parts, Path(directory))
