"""Unique names for the outputs of each input."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dpp.data.file_index import normalize_name

_MAX_STEM_BYTES = 200
_FRAME_NAME = re.compile(r"(.*)_\d{6,}")
_IMAGE_NUMBER = re.compile(r"[0-9]{1,18}")


class OutputNames:
    def __init__(self, inputs: Iterable[Path], reserved_stems: Iterable[str]) -> None:
        self._used_stems = set(map(normalize_name, reserved_stems))
        self._repeat_counts: Counter[str] = Counter()
        stems = {path.stem for path in inputs}
        self._number_counts = Counter(int(stem) for stem in stems if _IMAGE_NUMBER.fullmatch(stem))
        # The frames of clip.mp4 are named clip_000000 and so on, which an input image may be too.
        self._frame_prefixes = {
            normalize_name(match[1]) for stem in stems if (match := _FRAME_NAME.fullmatch(stem))
        }

    def create_stem(self, stem: str, has_frames: bool) -> str:
        """Return `stem`, with a suffix such as "-2" if it is taken."""
        stem = name = stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        while (key := normalize_name(name)) in self._used_stems or (
            has_frames and key in self._frame_prefixes
        ):
            self._repeat_counts[stem] += 1
            name = f"{stem}-{self._repeat_counts[stem] + 1}"
        self._used_stems.add(key)
        return name

    def get_image_id(self, name: str) -> int | str:
        """COCO's own files are named by their ids. Names with the same number, as 7 and 007, stay strings."""
        return int(name) if _IMAGE_NUMBER.fullmatch(name) and self._number_counts[int(name)] == 1 else name
