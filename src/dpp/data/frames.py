"""One image on its way to a detector, and how its pixels are reloaded for drawing."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpp.data.images import (
    JPEG_FORMATS,
    FileSignature,
    ImageLike,
    check_size,
    decode_image,
    decode_reduced_image,
    get_file_signature,
    get_transposed_size,
    is_encoded,
    is_rgb_array,
    open_image,
    read_bytes,
    read_image,
)
from dpp.data.preprocess import compute_input_size, compute_source_size, preprocess
from dpp.errors import DppError
from dpp.spec import Preprocessing

# Smaller JPEGs are decoded whole, so that a file and its decoded pixels give identical results.
_MIN_REDUCED_DECODE_PIXELS = 8_000_000
_MAX_DEVICE_RESIZE_PIXELS = 16_000_000


@dataclass(frozen=True)
class FileReader:
    """Reads an image from a file again, and refuses if the file has changed since."""

    path: Path
    signature: FileSignature | None
    read: Callable[[Path], Image.Image] = read_image

    def __call__(self) -> Image.Image:
        image = self.read(self.path)
        if get_file_signature(self.path) != self.signature:
            raise DppError(
                f"{self.path} has changed since detection, so its boxes no longer apply; detect again"
            )
        return image


@dataclass(frozen=True)
class StoredImage:
    """An image in memory, decoded or encoded. `file_reader` can replace it, to free that memory."""

    content: Image.Image | NDArray[np.uint8] | bytes
    file_reader: FileReader | None = None

    @property
    def byte_count(self) -> int:
        return (
            4 * math.prod(self.content.size)
            if isinstance(self.content, Image.Image)
            else memoryview(self.content).nbytes
        )

    def __call__(self) -> Image.Image:
        return self.content if isinstance(self.content, Image.Image) else read_image(self.content)


class LoadedImage(NamedTuple):
    pixels: NDArray[np.uint8]  # [H, W, 3], of `input_size` unless the engine resizes them
    source_pixels: NDArray[np.uint8] | None  # with `Preprocessing.source_scale`
    input_size: tuple[int, int]
    size: tuple[int, int]  # of the original
    original: StoredImage


def load_decoded_image(
    decoded: StoredImage,
    preprocessing: Preprocessing,
    resize: bool = True,
    size: tuple[int, int] | None = None,
) -> LoadedImage:
    """Return the model's inputs. `size` is that of the original, if `decoded` is a reduced copy.

    Without `resize`, the pixels keep their size, unless they are too many to send to a device.
    """
    content = decoded.content
    size = size or (
        (content.shape[1], content.shape[0]) if isinstance(content, np.ndarray) else decoded().size
    )
    input_size, source_size = (
        compute_input_size(*size, preprocessing),
        compute_source_size(*size, preprocessing),
    )
    is_resized = resize or math.prod(size) > _MAX_DEVICE_RESIZE_PIXELS
    pixels = preprocess(decoded(), preprocessing, input_size) if is_resized else np.asarray(content)
    source_pixels = None
    if source_size:
        source_pixels = (
            pixels
            if pixels.shape[1::-1] == source_size
            else preprocess(decoded(), preprocessing, source_size)
        )
    return LoadedImage(pixels, source_pixels, input_size, size, decoded)


@dataclass(frozen=True)
class Frame:
    """An image with its origin. A file or encoded bytes are decoded only by `read` or `load`."""

    content: Path | bytes | StoredImage
    source: str | None = None
    index: int | None = None  # the frame number in a video
    timestamp: float | None = None  # seconds
    page: int | None = None  # the page index in a multi-page TIFF or an animation
    sequence: int = 0  # equal for consecutive frames that one tracker follows
    is_live: bool = False  # reading ahead would delay its result

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path, str(path))

    @classmethod
    def from_image(cls, image: ImageLike, bgr: bool = False, keep_array: bool = False) -> Self:
        """Copy in-memory content now, since the caller may reuse its buffer or close its image."""
        if isinstance(image, str | os.PathLike):
            return cls.from_path(Path(image))
        if is_encoded(image):
            return cls(read_bytes(image))  # type: ignore[arg-type]
        if keep_array and not bgr and is_rgb_array(image):
            check_size(image.shape[1], image.shape[0], "The array")
            return cls(StoredImage(image.copy()))
        return cls(StoredImage(read_image(image, bgr=bgr)))

    def read(self) -> Image.Image:
        """Return the full-resolution image."""
        return self.content() if isinstance(self.content, StoredImage) else read_image(self.content)

    def count_pixels(self) -> int:
        """Estimate width × height without decoding, or 0 for a pipe, which can be read only once."""
        if isinstance(self.content, StoredImage):
            return self.content.byte_count // 4
        if isinstance(self.content, Path) and not self.content.is_file():
            return 0
        with open_image(self.content) as image:
            return math.prod(image.size)

    def load(self, preprocessing: Preprocessing, resize: bool = True) -> LoadedImage:
        """Decode and resize. A large JPEG is decoded at a reduced scale, and its original stays encoded."""
        if isinstance(content := self.content, StoredImage):
            return load_decoded_image(content, preprocessing, resize)
        file_reader = None
        if isinstance(content, Path):
            if content.is_file():
                file_reader = FileReader(content.absolute(), get_file_signature(content))
            elif content.exists():
                content = content.read_bytes()
        with open_image(content, self.source) as opened:
            if opened.format not in JPEG_FORMATS or math.prod(opened.size) < _MIN_REDUCED_DECODE_PIXELS:
                original = StoredImage(decode_image(opened, content), file_reader)
                return load_decoded_image(original, preprocessing, resize)
            # The same bytes serve inference and drawing, whatever happens to the file.
            encoded = content.read_bytes() if isinstance(content, Path) else content
        with open_image(encoded, self.source) as opened:
            size = get_transposed_size(opened)
            max_factor = min(np.divide(size, compute_input_size(*size, preprocessing)))
            max_factor /= max(preprocessing.reducing_gap, preprocessing.source_scale or 1)
            decoded = StoredImage(decode_reduced_image(opened, encoded, max_factor), file_reader)
        loaded = load_decoded_image(decoded, preprocessing, resize, size)
        is_reduced = decoded().size != size
        return loaded._replace(original=StoredImage(encoded, file_reader)) if is_reduced else loaded
