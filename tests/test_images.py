import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dpp import DppError
from dpp.data.images import read_header, read_image
from dpp.data.preprocess import compute_input_size
from dpp.spec import Preprocessing

PIXELS = np.kron(np.arange(18).reshape(2, 3, 3) * 14, np.ones((16, 16, 1))).astype(np.uint8)
# How each EXIF orientation stores an image, from the standard's description of rows and columns.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


def compute_difference(image, expected):
    assert image.mode == "RGB"
    return np.abs(np.asarray(image).astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_is_applied(tmp_path, orientation, suffix):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(
        path, exif=exif, **({"quality": 98} if suffix != "tiff" else {})
    )
    assert read_header(path)[:2] == (48, 32)
    assert compute_difference(read_image(path), PIXELS) < 3
    with Image.open(path) as opened:
        assert compute_difference(read_image(opened), PIXELS) < 3


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("P", "a.gif"),
        ("P", "a.PNG"),
        ("RGBA", "a [1].png"),
        ("CMYK", "写真.JPG"),
        ("CMYK", "a b.tif"),
        ("RGB", "a.bmp"),
    ],
)
def test_color_modes(tmp_path, mode, name):
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / name)
    assert compute_difference(read_image(tmp_path / name), PIXELS) < 3


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_deep_gray_keeps_its_brightness(tmp_path, bits, suffix):
    gray = PIXELS[..., :1]
    Image.fromarray((gray[..., 0] / 255 * (2**bits - 1)).astype(np.uint16)).save(tmp_path / f"deep.{suffix}")
    assert compute_difference(read_image(tmp_path / f"deep.{suffix}"), gray) < 1


def encode_png(width, height, depth, color_type, rows):
    def encode_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("bits", [12, 16])
def test_deep_color_keeps_its_brightness(tmp_path, bits):
    values = (PIXELS / 255 * (2**bits - 1)).astype(">u2")
    (tmp_path / "deep.png").write_bytes(
        encode_png(48, 32, 16, 2, b"".join(b"\0" + row.tobytes() for row in values))
    )
    assert compute_difference(read_image(tmp_path / "deep.png"), PIXELS) < 1


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"byteorder": ">"}, {"tile": (16, 16)}], ids=str
)
def test_deep_color_tiff(tmp_path, options):
    import tifffile

    tifffile.imwrite(
        tmp_path / "deep.tif", (PIXELS / 255 * 4095).astype(np.uint16), photometric="rgb", **options
    )
    assert compute_difference(read_image(tmp_path / "deep.tif"), PIXELS) < 1


def test_deep_planar_rotated_tiff(tmp_path):
    import tifffile

    planes = np.moveaxis(STORED[6] / 255 * 4095, -1, 0).astype(np.uint16)
    options = {"photometric": "rgb", "planarconfig": "separate", "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite(tmp_path / "deep.tif", planes, **options)
    assert compute_difference(read_image(tmp_path / "deep.tif"), PIXELS) < 1


def test_deep_gray_with_alpha():
    content = encode_png(2, 1, 16, 4, b"\0" + struct.pack(">4H", 2056, 65535, 2056, 0))
    assert np.asarray(read_image(content)).tolist() == [[[128] * 3, [255] * 3]]


def test_hot_pixel_does_not_change_the_scale():
    values = np.full((100, 100), 2056, np.uint16)
    values[0, 0] = 65535
    assert read_image(Image.fromarray(values)).getcolors() == [(1, (255,) * 3), (9999, (128,) * 3)]


@pytest.mark.parametrize("layout", ["{peak}.png", "{split}/images/{peak}.png", "images/{split}/{peak}.tif"])
def test_series_has_one_scale(tmp_path, layout):
    paths = []
    for split, peak in (("train", 250), ("valid", 1000), ("test", 4000)):
        paths.append(tmp_path / layout.format(split=split, peak=peak))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.array([[250, peak]] * 8, np.uint16)).save(paths[-1])
    assert [read_image(path).getpixel((0, 0))[0] for path in paths] == [16] * 3


def test_stack_has_one_scale(tmp_path):
    first, second = (Image.fromarray(np.array([[250, peak]] * 8, np.uint16)) for peak in (250, 4000))
    first.save(tmp_path / "stack.tif", save_all=True, append_images=[second])
    assert [read_image(tmp_path / "stack.tif", page=page).getpixel((0, 0))[0] for page in (0, 1)] == [16, 16]


def test_transparent_pixels_are_white():
    assert read_image(Image.new("LA", (2, 2), (0, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(encode_png(side, side, 8, 0, b""))
    with pytest.raises(DppError, match=r"huge\.png.*175,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize("byte_count", [0, 30, 700])
def test_corrupt_file_is_named(tmp_path, byte_count):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(DppError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("array", [PIXELS / 255, PIXELS[..., 0], PIXELS.transpose(2, 0, 1), PIXELS[None]])
def test_invalid_array_is_refused(array):
    with pytest.raises(DppError, match=r"RGB uint8 of shape \[height, width, 3\]"):
        read_image(array)


@pytest.mark.parametrize(
    ("given", "expected"),
    [((640, 480), (1067, 800)), ((300, 1000), (400, 1333)), ((1, 1), (800, 800)), ((9000, 1), (1333, 1))],
)
def test_paper_input_sizes(given, expected):
    assert compute_input_size(*given, Preprocessing()) == expected


def test_detr_input_sizes_match_transformers():
    from transformers.image_transforms import get_size_with_aspect_ratio

    sizes = np.random.default_rng(0).integers(100, 3000, (3000, 2)).tolist() + [
        [800, side] for side in range(400, 1400)
    ]
    for width, height in sizes:
        expected = get_size_with_aspect_ratio((height, width), 800, 1333)[::-1]
        assert compute_input_size(width, height, Preprocessing(resize="transformers")) == expected
