"""Decoding images as people have them into EXIF-transposed 8-bit RGB."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from dpp.data.bit_depth import SERIES_SAMPLE_COUNT, measure_white_level, sample_series, scale_to_8_bits
from dpp.errors import DppError


class TensorLike(Protocol):
    """A PyTorch tensor, described without importing PyTorch."""

    def cpu(self) -> Any: ...


ImageLike = (
    str
    | os.PathLike[str]
    | bytes
    | bytearray
    | memoryview
    | IO[bytes]
    | Image.Image
    | NDArray[np.uint8]
    | TensorLike
)
EncodedImage = Path | bytes

# Pillow itself refuses about 179 million pixels and more.
MAX_PIXELS = 175_000_000
# Naming the formats keeps out Pillow's EPS reader, which runs Ghostscript.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    "PNG": (".png", ".apng"),
    "WEBP": (".webp",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "JPEG2000": (".jp2", ".j2k"),
    "AVIF": (".avif",),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
JPEG_FORMATS = ("JPEG", "MPO")  # an MPO's further images are previews, gain maps or a second view
_TIFF_AUXILIARY_FLAGS = 0b101  # NewSubfileType: a reduced-resolution copy, or a mask
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class FileSignature(NamedTuple):
    """Changes whenever a file is written or replaced."""

    size: int
    modification_time: int
    change_time: int


def get_file_signature(path: Path) -> FileSignature | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return FileSignature(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_image(path: Path) -> bool:
    # Dot files include the "._name.jpg" stubs that macOS leaves in archives.
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def check_size(width: int, height: int, name: object) -> None:
    if width * height > MAX_PIXELS:
        raise DppError(
            f"{name}: {width}×{height} is past the limit of {MAX_PIXELS:,} pixels; shrink or split it"
        )
    if width * height == 0:
        raise DppError(f"{name}: the image is empty ({width}×{height})")


@contextmanager
def _translate_errors(name: object) -> Iterator[None]:
    try:
        yield
    except DppError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DppError(
            f"{name}: past the limit of {MAX_PIXELS:,} pixels, or Pillow's; shrink or split it"
        ) from error
    except FileNotFoundError as error:
        raise DppError(f"{name}: no such file") from error
    except Image.UnidentifiedImageError as error:
        raise DppError(
            f"{name}: corrupt, or not an image in one of the formats {', '.join(_FORMATS)}"
        ) from error
    # Pillow's plug-ins raise all of these on corrupt data, and imagecodecs raises RuntimeError.
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        LookupError,
        TypeError,
        RuntimeError,
        struct.error,
    ) as error:
        raise DppError(f"{name}: cannot read the image ({error})") from error


@contextmanager
def open_image(source: EncodedImage, name: object = None) -> Iterator[ImageFile.ImageFile]:
    """Open an image without decoding it. A decoding failure in the block raises a DppError with `name`."""
    name = name or (source if isinstance(source, Path) else "The encoded image")
    file = source if isinstance(source, Path) else io.BytesIO(source)
    with _translate_errors(name), Image.open(file, formats=list(_FORMATS)) as image:
        check_size(*image.size, name)
        yield image


def get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def get_transposed_size(image: Image.Image) -> tuple[int, int]:
    # Pillow already reports a TIFF's size transposed.
    is_transposed = get_orientation(image) in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF"
    return (image.height, image.width) if is_transposed else image.size


def read_header(path: Path) -> tuple[int, int, int]:
    """Return the EXIF-transposed width and height, and the EXIF orientation."""
    with open_image(path) as image:
        return *get_transposed_size(image), get_orientation(image)


def has_pages(image: Image.Image) -> bool:
    """Whether `image` is an animation, or a TIFF with a second image that is not an overview or a mask."""
    if image.format in JPEG_FORMATS or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    try:
        while True:
            image.seek(image.tell() + 1)
            if not _is_auxiliary_page(image):
                return True
    except EOFError:
        return False
    except OSError, ValueError, SyntaxError, LookupError, TypeError:  # reported when that page is read
        return True


def _is_auxiliary_page(image: Image.Image) -> bool:
    return isinstance(image, TiffImagePlugin.TiffImageFile) and bool(
        image.tell() and image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_AUXILIARY_FLAGS
    )


def iterate_pages(path: Path) -> Iterator[tuple[int, Image.Image | DppError]]:
    """Yield each page's index with its pixels or its error. A corrupt page directory raises."""
    with open_image(path) as image:
        for page in count():
            name = f"{path}, page {page}"
            with _translate_errors(name):
                try:
                    image.seek(page)
                except EOFError:
                    return
            if _is_auxiliary_page(image):
                continue
            try:
                with _translate_errors(name):
                    check_size(*image.size, name)
                    decoded: Image.Image | DppError = decode_image(image, path, copy=True)
            except DppError as error:
                decoded = error
            yield page, decoded


def read_bytes(source: bytes | bytearray | memoryview | IO[bytes]) -> bytes:
    """Return encoded bytes, or the content of a binary file object from its start, as Pillow reads it."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, io.TextIOBase):
        raise DppError('The file object is in text mode; open it with mode "rb"')
    with _translate_errors("The file object"):
        with suppress(AttributeError, io.UnsupportedOperation):  # a pipe or an HTTP response
            source.seek(0)
        return source.read()


def is_encoded(source: object) -> bool:
    return isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read")


def read_image(source: ImageLike, *, bgr: bool = False, page: int = 0) -> Image.Image:
    """Return pixels that share no memory with `source`. `bgr` is the channel order of an array or tensor."""
    if isinstance(source, Image.Image):
        check_size(*source.size, "The Pillow image")
        file_name = getattr(source, "filename", None)
        with _translate_errors("The Pillow image"):
            return _convert_image(source, Path(os.fsdecode(file_name)) if file_name else None, copy=True)
    if isinstance(source, str | os.PathLike):
        encoded: EncodedImage = Path(source)
    elif is_encoded(source):
        encoded = read_bytes(source)  # type: ignore[arg-type]
    else:
        return _convert_array(source, bgr)
    with open_image(encoded) as image:
        image.seek(page)
        return decode_image(image, encoded)


def is_rgb_array(source: object) -> TypeGuard[NDArray[np.uint8]]:
    return isinstance(source, np.ndarray) and source.dtype == np.uint8 and source.shape[2:] == (3,)


def _convert_array(source: Any, bgr: bool) -> Image.Image:
    if is_tensor := hasattr(source, "cpu") and hasattr(source, "shape"):
        array = source.cpu().numpy() if str(source.dtype) == "torch.uint8" else source
    elif isinstance(source, np.ndarray):
        array = source
    else:
        raise DppError(
            "An image is a path, encoded bytes, a binary file object, a Pillow image, a NumPy array or a "
            f"tensor, not {type(source).__name__}"
        )
    is_byte_tensor = is_tensor and array.dtype == np.uint8 and array.ndim == 3
    # torchvision decodes to [channels, height, width], with 1 to 4 channels.
    if is_byte_tensor and (len(array) == 3 or (1 <= len(array) <= 4 and array.shape[2] != 3)):
        array = array.transpose(1, 2, 0)
    elif not is_rgb_array(array):
        raise DppError(
            f"An image array must be RGB uint8 of shape [height, width, 3] (a tensor also [3, height, "
            f"width]), not {array.dtype} of shape {list(array.shape)}; pass several images as a list"
        )
    height, width, channel_count = array.shape
    check_size(width, height, "The array")
    if channel_count == 3:
        content = np.ascontiguousarray(array).data
        return Image.frombytes("RGB", (width, height), content, "raw", "BGR" if bgr else "RGB")
    if bgr and channel_count == 4:
        array = array[..., [2, 1, 0, 3]]
    return _convert_to_rgb(Image.fromarray(array[..., 0] if channel_count == 1 else array))


def decode_image(image: ImageFile.ImageFile, source: EncodedImage, copy: bool = False) -> Image.Image:
    """Decode the current page of `image`, which `open_image(source)` gave."""
    path = source if isinstance(source, Path) else None
    if not _has_16_bit_channels(image):
        return _convert_image(image, path, copy)
    orientation = get_orientation(image)
    color, alpha = _decode_16_bit_channels(image, source)
    scaled = _scale_samples(color, path)
    if alpha is not None:
        scaled.putalpha(Image.fromarray(scale_to_8_bits(alpha, measure_white_level(alpha))))
    scaled.getexif()[ExifTags.Base.Orientation] = orientation
    return _convert_image(scaled, path, copy=False)


def decode_reduced_image(image: ImageFile.ImageFile, source: EncodedImage, max_factor: float) -> Image.Image:
    """Like `decode_image`, but a JPEG is decoded up to `max_factor` times smaller, which is faster."""
    # libjpeg reduces by 2, 4 or 8. A factor that divides both sides leaves no partial pixel.
    factor = math.gcd(*image.size, 8, 2 ** int(math.log2(max(max_factor, 1))))
    image.draft(None, (image.width // factor, image.height // factor))
    return decode_image(image, source)


def _convert_image(image: Image.Image, path: Path | None, copy: bool) -> Image.Image:
    image.load()
    image = ImageOps.exif_transpose(image, in_place=not copy) or image
    return _convert_to_rgb(_scale_samples(np.asarray(image), path) if _is_deep_gray(image) else image)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # What lies under transparent pixels is arbitrary; viewers show white.
        overlay = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(overlay, mask=overlay)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_deep_gray(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _has_16_bit_channels(image: ImageFile.ImageFile) -> bool:
    """Whether Pillow would keep only the high byte of each sample."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _decode_16_bit_channels(
    image: ImageFile.ImageFile, source: EncodedImage
) -> tuple[NDArray[np.uint16], NDArray[np.uint16] | None]:
    """Return the color samples, [H, W] or [H, W, 3], and the alpha samples if there are any."""
    import imagecodecs

    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Mapped, so that one page does not read a whole stack.
        content = np.memmap(source, mode="r") if isinstance(source, Path) else source
        samples = imagecodecs.tiff_decode(content, image.tell())
        if image.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
            samples = np.moveaxis(samples, 0, -1)
    else:
        samples = imagecodecs.png_decode(source.read_bytes() if isinstance(source, Path) else source)
    color = samples[..., :3] if samples.shape[2] >= 3 else samples[..., 0]
    return color, samples[..., -1] if image.mode == "RGBA" else None


def _scale_samples(samples: NDArray[np.generic], path: Path | None) -> Image.Image:
    """Scale by the white level of the series at `path`, so that a dark image stays dark."""
    white_level = measure_white_level(samples)
    if path and path.is_file():
        is_float = samples.dtype.kind == "f"
        with open_image(path) as image:
            # A stack of pages is a series of its own.
            members = (path,) if has_pages(image) else sample_series(path)
        for member in members:
            page_limit = SERIES_SAMPLE_COUNT if len(members) == 1 else 1
            white_level = max(
                white_level, _measure_file(member, get_file_signature(member), page_limit, is_float)
            )
    return Image.fromarray(scale_to_8_bits(samples, white_level))


@lru_cache(maxsize=4096)
def _measure_file(path: Path, signature: FileSignature | None, page_limit: int, is_float: bool) -> int:
    """Return the white level of up to `page_limit` pages, or 0. `signature` invalidates the cache."""
    white_level = 0
    with suppress(DppError), open_image(path) as image:  # a corrupt file is reported when it is read
        page_count = getattr(image, "n_frames", 1)
        for page in range(0, page_count, (page_count - 1) // page_limit + 1):
            image.seek(page)
            check_size(*image.size, path)
            if _has_16_bit_channels(image) and not is_float:
                white_level = max(white_level, measure_white_level(_decode_16_bit_channels(image, path)[0]))
            elif _is_deep_gray(image) and (image.mode == "F") == is_float:
                white_level = max(white_level, measure_white_level(np.asarray(image)))
    return white_level
