"""A small synthetic data set of colored shapes, in YOLO's layout."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dpp.errors import DppError
from dpp.files import save_image

SHAPES = ("circle", "square", "triangle")
WIDTH, HEIGHT = 256, 192


def draw_demo(out: str | os.PathLike[str], images: int = 240, seed: int = 0) -> Path:
    root = Path(out)
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise DppError(f"{root} is not an empty directory; choose a new one")
    generator = np.random.default_rng(seed)
    held_out_count = max(images // 6, 1)
    for split, count in (
        ("train", images - 2 * held_out_count),
        ("val", held_out_count),
        ("test", held_out_count),
    ):
        for subdirectory in ("images", "labels"):
            (root / split / subdirectory).mkdir(parents=True)
        for index in range(count):
            image, rows = _draw_scene(generator)
            save_image(image, root / split / "images" / f"{index:04}.jpg", quality=92)
            (root / split / "labels" / f"{index:04}.txt").write_text("".join(rows))
    (root / "data.yaml").write_text(
        f"train: train/images\nval: val/images\ntest: test/images\nnames: [{', '.join(SHAPES)}]\n"
    )
    return root


def _draw_scene(generator: np.random.Generator) -> tuple[Image.Image, list[str]]:
    patches = generator.integers(0, 90, (4, 5, 3), dtype=np.uint8)
    image = Image.fromarray(patches).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    squares: list[tuple[int, int, int]] = []
    rows = []
    for _ in range(generator.integers(1, 13)):
        side = int(generator.integers(22, 64))
        x, y = int(generator.integers(WIDTH - side)), int(generator.integers(HEIGHT - side))
        if any(x < u + s and u < x + side and y < v + s and v < y + side for u, v, s in squares):
            continue
        squares.append((x, y, side))
        label, color = generator.integers(len(SHAPES)), tuple(generator.integers(110, 256, 3).tolist())
        right, bottom = x + side - 1, y + side - 1
        if SHAPES[label] == "triangle":
            canvas.polygon([(x, bottom), (right, bottom), ((x + right) / 2, y)], color)
        else:
            (canvas.ellipse if SHAPES[label] == "circle" else canvas.rectangle)((x, y, right, bottom), color)
        center_x, center_y = (x + side / 2) / WIDTH, (y + side / 2) / HEIGHT
        rows.append(f"{label} {center_x:.6f} {center_y:.6f} {side / WIDTH:.6f} {side / HEIGHT:.6f}\n")
    return image, rows
