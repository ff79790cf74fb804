"""A frame at the resolutions that tracking works on."""

import math
from typing import NamedTuple, Self

import cv2
import numpy as np
from PIL import Image

Pixels = cv2.typing.MatLike  # uint8

_MAX_SIDE = 640


class ReducedFrame(NamedTuple):
    color: Pixels  # at most `_MAX_SIDE` pixels a side
    gray: Pixels  # the same size, for optical flow
    thumbnail: Pixels  # half that size, for differences; in color, since an object may differ in hue only
    factor: int  # source pixels per pixel of `gray`
    source_size: tuple[int, int]

    @classmethod
    def from_image(cls, image: Image.Image) -> Self:
        factor = math.ceil(max(image.size) / _MAX_SIDE)
        color = _reduce_pixels(np.asarray(image), factor)
        return cls(
            color, cv2.cvtColor(color, cv2.COLOR_RGB2GRAY), _reduce_pixels(color, 2), factor, image.size
        )


def _reduce_pixels(pixels: Pixels, factor: int) -> Pixels:
    height, width = (max(1, side // factor) for side in pixels.shape[:2])
    cropped = pixels[: height * factor, : width * factor]  # OpenCV is fastest at an integer factor
    return cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
