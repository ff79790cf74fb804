"""Routed tiles against all tiles and none: python benchmarks/tiles.py PHOTOS [--model M] [--scenes N]

A scene is a 17-megapixel background with three of the photos pasted in; detr-r50 runs about 40 times on it.
An ordinary photo is one of them, enlarged to 12 megapixels if it is smaller. `auto` runs no tile on an image
without fine detail, so the last rows repeat that measurement with noise as the detail.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from common import print_header, print_row, sample_images
from PIL import Image, ImageChops

import dpp
from dpp.geometry import compute_iou

SCENE_SIZE = (5000, 3400)
PHOTO_PIXELS = 12_000_000
PASTED_COUNT = 3


def create_scene(images: list[Image.Image], random: np.random.Generator) -> Image.Image:
    colors = random.integers(80, 200, (3, 4, 3), dtype=np.uint8)
    scene = Image.fromarray(colors).resize(SCENE_SIZE, Image.Resampling.BICUBIC)
    for index in random.choice(len(images), PASTED_COUNT, replace=False):
        image = images[index].copy()
        image.thumbnail((800, 800))
        scene.paste(image, tuple(random.integers(np.subtract(SCENE_SIZE, image.size)).tolist()))
    return scene


def enlarge_photo(image: Image.Image) -> Image.Image:
    scale = max(1, (PHOTO_PIXELS / (image.width * image.height)) ** 0.5)
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)


def add_noise(image: Image.Image, random: np.random.Generator) -> Image.Image:
    noise = random.integers(0, 64, (image.height, image.width), dtype=np.uint8)
    return ImageChops.add(image, Image.fromarray(noise).convert("RGB"), offset=-32)


def count_matches(expected: dpp.Detections, actual: dpp.Detections) -> int:
    """Count the boxes of `expected` that `actual` has with the same class and an IoU above 0.5."""
    iou = compute_iou(expected.boxes, actual.boxes)
    return int(((iou > 0.5) & (expected.labels[:, None] == actual.labels)).any(1).sum())


def compare_modes(detector: dpp.Detector, name: str, images, modes: tuple[str, ...]) -> None:
    """Print a row per mode. The first mode is the reference for speed and for detections."""
    totals = {mode: np.zeros(3) for mode in modes}
    for image in images:
        results = {}
        for mode in modes:
            start_time = time.perf_counter()
            results[mode] = result = detector(image, tiles=mode)
            seconds = time.perf_counter() - start_time
            totals[mode] += (
                seconds,
                result.tiles.processed if result.tiles else 0,
                count_matches(results[modes[0]], result),
            )
    reference_seconds, _, reference_count = totals[modes[0]]
    for mode, (seconds, tile_count, match_count) in totals.items():
        kept = f"{match_count:.0f} of {reference_count:.0f}"
        print_row(name, mode, f"{tile_count:.0f}", seconds, f"{reference_seconds / seconds:.2f}×", kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--scenes", type=int, default=1)
    parser.add_argument("--photo-count", type=int, default=6)
    arguments = parser.parse_args()
    detector, random = dpp.load(arguments.model), np.random.default_rng(0)
    images = sample_images(arguments.photos, max(arguments.photo_count, PASTED_COUNT * arguments.scenes))
    detector(images[0])
    print_header("images", "--tiles", "tiles run", "seconds", "speed", "detections kept")
    scenes = (create_scene(images, random) for _ in range(arguments.scenes))
    compare_modes(detector, f"{arguments.scenes} mostly empty, 17 MP", scenes, ("all", "auto", "off"))
    images = images[: arguments.photo_count]
    compare_modes(detector, f"{len(images)} photos, 12 MP", map(enlarge_photo, images), ("off", "auto"))
    noisy = (add_noise(enlarge_photo(image), random) for image in images)
    compare_modes(detector, f"{len(images)} photos with noise, 12 MP", noisy, ("off", "auto"))


if __name__ == "__main__":
    main()
