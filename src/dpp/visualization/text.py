"""Rendering class names in any script, with the fonts that are installed."""

from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from dpp.console import log_message

# Pillow's own font covers little more than ASCII. Pillow finds these names in the system's font directories.
FONT_NAMES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc"),  # Linux
    *("wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf", "FreeSerif.ttf", "unifont.otf"),
    *("arial.ttf", "msyh.ttc", "msgothic.ttc", "malgun.ttf", "Nirmala.ttc", "LeelawUI.ttf"),  # Windows
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),  # macOS
)
LINE_HEIGHT = 1.25  # in font sizes
_MAX_TEXT_LENGTH = 120
_UNASSIGNED_CHARACTER = "\U0010ffff"


@lru_cache(maxsize=1024)
def render_text(text: str, size: int) -> Image.Image:
    """Return one line of `text` as a mask, which must not be modified."""
    font, text = _select_font(" ".join(text[:_MAX_TEXT_LENGTH].split()))
    font = _resize_font(font, size)
    mask = Image.new("L", (round(font.getlength(text)) + 1, round(LINE_HEIGHT * size)))
    ImageDraw.Draw(mask).text((0, round(0.95 * size)), text, fill=255, font=font, anchor="ls")
    return mask


def _select_font(text: str) -> tuple[ImageFont.FreeTypeFont, str]:
    """Return the first font that covers `text`. With none, escape the text, so that names stay distinct."""
    if not text.isascii():
        for font in _load_installed_fonts():
            if all(_has_glyph(font, character) for character in text):
                return font, text
        _report_missing_font()
    return _load_default_font(), text.encode("ascii", "backslashreplace").decode()


@cache
def _load_default_font() -> ImageFont.FreeTypeFont:
    font = ImageFont.load_default(16)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


@cache
def _load_installed_fonts() -> list[ImageFont.FreeTypeFont]:
    names = list(FONT_NAMES)
    if (package := find_spec("matplotlib")) and package.origin:  # a container may have no other font
        names.append(str(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"))
    fonts = []
    for name in names:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, 16))
    return fonts


@lru_cache(maxsize=16)
def _resize_font(font: ImageFont.FreeTypeFont, size: int) -> ImageFont.FreeTypeFont:
    return font.font_variant(size=size)


@lru_cache(maxsize=4096)
def _has_glyph(font: ImageFont.FreeTypeFont, character: str) -> bool:
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED_CHARACTER)) or character == " "


@cache
def _report_missing_font() -> None:
    log_message(
        "No installed font covers a class name, so it is drawn as Unicode escapes. "
        "For Chinese, Japanese and Korean, install Noto Sans CJK (Debian: fonts-noto-cjk)."
    )
