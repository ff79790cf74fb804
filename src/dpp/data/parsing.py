"""Reading label files, with size limits and with errors that name the location."""

import json
import math
import unicodedata
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import msgspec
from defusedxml import ElementTree

from dpp.errors import DppError

MAX_TEXT_BYTES = 16 * 2**20  # one image's rows, an image list or a class list
MAX_YAML_BYTES = 2**20
MAX_XML_BYTES = 256 * 2**20
MAX_JSON_BYTES = 4 * 2**30


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        if path.stat().st_size > max_bytes:
            raise DppError(f"{path}: above the limit of {max_bytes // 2**20} MiB for this kind of file")
        return path.read_bytes()
    except OSError as error:
        raise DppError(f"{path}: cannot read the file ({error.strerror})") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the line number and the stripped text of each line that is not blank."""
    try:
        text = read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DppError(f"{path}: not UTF-8 text; save it again as UTF-8") from error
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]


def read_xml(path: Path) -> Element:
    content = read_bytes(path, MAX_XML_BYTES)
    try:
        return ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DppError(f"{path}: not valid XML ({error})") from error


class JsonDocument:
    """A JSON file that is decoded by schema, so that masks and embedded images are never built."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content: Any = read_bytes(path, MAX_JSON_BYTES)
        try:
            top_level = msgspec.json.decode(self._content, type=dict[str, msgspec.Raw] | list[msgspec.Raw])
        except ValueError, RecursionError:
            # The standard parser also reads a BOM, UTF-16 and NaN, and its errors have line numbers.
            top_level = self._content = self._parse_leniently()
        self.is_list = isinstance(top_level, list)
        self.keys = set(top_level) if isinstance(top_level, dict) else set()

    def _parse_leniently(self) -> Any:
        try:
            return json.loads(self._content, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            context = error.doc[max(error.pos - 30, 0) : error.pos + 30]
            raise DppError(
                f"{self.path}, line {error.lineno}: not valid JSON near {context!r} ({error.msg})"
            ) from error
        except (ValueError, RecursionError) as error:
            raise DppError(f"{self.path}: not valid JSON in UTF-8 ({error})") from error

    def decode[Schema](self, schema: type[Schema]) -> Schema:
        try:
            if isinstance(self._content, bytes):
                return msgspec.json.decode(self._content, type=schema, strict=False)
            return msgspec.convert(self._content, schema, strict=False)
        except UnicodeDecodeError as error:
            raise DppError(f"{self.path}: not UTF-8 text; save it again as UTF-8") from error
        except (ValueError, RecursionError) as error:
            raise DppError(f"{self.path}: {error}") from error


def parse_class_name(text: str, location: object) -> str:
    """Normalize whitespace and accents, so that names that look the same are equal."""
    if not (name := " ".join(unicodedata.normalize("NFC", text).split())):
        raise DppError(f"{location}: a class name is missing")
    try:
        name.encode()
    except UnicodeEncodeError as error:
        raise DppError(
            f"{location}: the class name {name!a} has a lone surrogate, which is not valid Unicode; rename it"
        ) from error
    return name


def parse_number(value: object, location: str) -> float:
    try:
        result = float(value) if isinstance(value, str | int | float) else math.nan
    except ValueError, OverflowError:
        result = math.nan
    if not math.isfinite(result):
        raise DppError(f"{location}: {value!r:.60} is not a number such as 12 or 0.5")
    return result
