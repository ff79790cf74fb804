"""Writing images and one COCO file side by side, the layout that labelling tools import."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpp.annotation.journal import LABEL_FILE, FrameResult
from dpp.data.file_index import normalize_name
from dpp.data.frames import Frame
from dpp.data.images import get_orientation, open_image
from dpp.files import save_image, write_atomically

_MAX_STEM_LENGTH = 50  # at four bytes per character, within the usual 255 bytes
_MAX_JPEG_SIDE = 65500
_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}


class CocoWriter:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.images: list[tuple[str, FrameResult]] = []  # (file name, result)
        self._stems: set[str] = set()
        self._repeat_counts: Counter[str] = Counter()

    def add_image(self, frame: Frame, result: FrameResult) -> None:
        stem = self._choose_stem(Path(frame.source or "image").stem, result.key.position)
        if isinstance(frame.content, Path) and (suffix := _get_portable_suffix(frame.content)):
            with write_atomically(self.directory / f"{stem}{suffix}", sync=False) as temporary_path:
                shutil.copyfile(frame.content, temporary_path)
        else:
            image = frame.read()
            image.info.clear()  # the original's EXIF orientation and color profile no longer apply
            suffix = ".png" if max(image.size) > _MAX_JPEG_SIDE else ".jpg"
            save_image(image, self.directory / f"{stem}{suffix}", quality=95)
        self.images.append((f"{stem}{suffix}", result))

    def _choose_stem(self, source_stem: str, position: int | None) -> str:
        """Return a stem that is unique on any file system and needs no quoting in a URL path."""
        stem = re.sub(r"[^\w-]", "_", source_stem)[:_MAX_STEM_LENGTH]
        stem = unique_stem = stem if position is None else f"{stem}_{position:06}"
        while normalize_name(unique_stem) in self._stems:
            self._repeat_counts[stem] += 1
            unique_stem = f"{stem}-{self._repeat_counts[stem] + 1}"
        self._stems.add(normalize_name(unique_stem))
        return unique_stem

    def write_labels(
        self, model_names: Sequence[str], class_names: Sequence[str], info: dict[str, Any]
    ) -> int:
        """Write `class_names` as the categories, and return the box count. Labels index `model_names`."""
        category_ids = {name: key for key, name in enumerate(class_names, 1)}  # CVAT reads id 0 as no class
        images, annotations = [], list[dict[str, Any]]()
        for image_id, (file_name, result) in enumerate(self.images, 1):
            images.append(
                {"id": image_id, "file_name": file_name, "width": result.size[0], "height": result.size[1]}
            )
            for (x1, y1, x2, y2), score, label in zip(
                result.boxes, result.scores, result.labels, strict=True
            ):
                width, height = round(x2 - x1, 2), round(y2 - y1, 2)
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": category_ids[model_names[label]],
                        "bbox": [x1, y1, width, height],
                        "area": round(width * height, 2),
                        "iscrowd": 0,
                        "segmentation": [],
                        "score": score,
                    }
                )
        categories = [{"id": key, "name": name, "supercategory": ""} for name, key in category_ids.items()]
        content = {
            "info": info,
            "licenses": [],
            "categories": categories,
            "images": images,
            "annotations": annotations,
        }
        with write_atomically(self.directory / LABEL_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(content))
        return len(annotations)


def _get_portable_suffix(path: Path) -> str | None:
    """Return the suffix for a copy of `path`, if every tool shows its pixels as the model saw them."""
    with open_image(path) as image:
        is_8_bit = image.mode in ("RGB", "L") and not any(";16" in str(tile.args) for tile in image.tile)
        return _SUFFIXES.get(image.format or "") if is_8_bit and get_orientation(image) == 1 else None
