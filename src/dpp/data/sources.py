"""From sources (files, directories, globs, videos, live sources, images in memory) to frames."""

import glob
import mimetypes
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, groupby
from pathlib import Path

from dpp.console import log_message
from dpp.data.file_index import iterate_files
from dpp.data.frames import FileReader, Frame, StoredImage
from dpp.data.images import (
    ImageLike,
    get_file_signature,
    has_pages,
    is_encoded,
    is_image,
    iterate_pages,
    open_image,
    read_image,
)
from dpp.data.live_sources import LiveSource, parse_live_source
from dpp.data.outputs import OUTPUT_MARKER, is_detect_output
from dpp.data.video import is_video, read_frame, read_frames
from dpp.errors import DppError, ErrorHandler, report_error

Source = ImageLike | LiveSource

# Photo formats that `mimetypes` may not know. Most raw files are TIFFs whose first page is a thumbnail.
_UNSUPPORTED_SUFFIXES = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".psd", ".exr", ".hdr", ".tga", ".dcm", ".raw", ".dng", ".cr2", ".cr3"}
    | {".nef", ".arw", ".orf", ".rw2", ".raf", ".pef"}
)
_MAX_LISTED_FILES = 5


def _is_collection(source: object) -> bool:
    return isinstance(source, Iterable) and not (
        isinstance(source, str) or is_encoded(source) or hasattr(source, "shape")
    )


def is_single_image(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).exists() and not Path(source).is_dir() and not is_video(Path(source))
    return not _is_collection(source) and not isinstance(source, LiveSource)


def expand_sources(sources: Source | Iterable[Source], on_error: ErrorHandler = None) -> Iterator[Source]:
    """Replace directories and globs by their files, and camera names and URLs by live sources."""
    for source in sources if _is_collection(sources) else [sources]:  # type: ignore[union-attr]
        if not isinstance(source, str | os.PathLike):
            yield source  # type: ignore[misc]
            continue
        try:
            expanded = _expand_name(os.fspath(source), on_error)
        except DppError as error:
            report_error(error, on_error)
        else:
            yield from expanded


def _expand_name(name: str, on_error: ErrorHandler) -> list[Path] | list[LiveSource]:
    path = Path(name)
    # A file's own name comes first, since "[1]" in it would also read as a pattern.
    if name and path.is_dir():
        files: Iterable[Path] = iterate_files(path)
    elif name and path.exists():
        return [path]
    elif live_source := parse_live_source(name):
        return [live_source]
    elif not (files := _match_files(name) or _match_files(name.replace("[", "[[]"))):
        raise DppError(f"{name}: no such file or directory")
    if not (media := _select_media(files, name, on_error)):
        raise DppError(f"{name}: there is no readable image or video there")
    return media


def _match_files(pattern: str) -> list[Path]:
    """Return the files that match, without dpp's outputs, unless the pattern matches nothing else."""
    names = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
    files = [path for path in map(Path, names) if not path.is_dir()]
    is_marked = cache(lambda directory: (directory / OUTPUT_MARKER).exists())
    inputs = [
        path for path in files if not is_detect_output(path.name) and not any(map(is_marked, path.parents))
    ]
    return inputs or files


def _select_media(files: Iterable[Path], source_name: str, on_error: ErrorHandler) -> list[Path]:
    """Return the images and videos, and report every other file that could be one."""
    media: list[Path] = []
    unidentified: list[Path] = []
    for path in files:
        media_type = mimetypes.guess_file_type(path)[0] or ""
        if is_image(path) or is_video(path):
            media.append(path)
        elif path.suffix.lower() in _UNSUPPORTED_SUFFIXES or media_type.startswith(("image/", "video/")):
            error = DppError(
                f"{path}: skipped, since {path.suffix} is not supported; convert it to JPEG, PNG or MP4"
            )
            (on_error or (lambda error: log_message(str(error))))(error)
        elif media_type in ("", "application/octet-stream"):
            (media if _has_image_header(path) else unidentified).append(path)
    if unidentified:
        names = ", ".join(path.name for path in unidentified[:_MAX_LISTED_FILES])
        log_message(
            f"{source_name}: skipped {len(unidentified)} file(s) of no known image or video type, "
            f"such as {names}"
        )
    return media


def _has_image_header(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with open_image(path):
            return True
    except DppError:
        return False


def is_multi_page(source: object) -> bool:
    """Whether `source` is a multi-page TIFF or an animation, as a file or as bytes."""
    if not (isinstance(source, bytes) or (isinstance(source, Path) and source.is_file())):
        return False
    try:
        with open_image(source) as image:
            return has_pages(image)
    except DppError:  # reported when the image is decoded
        return False


@dataclass(frozen=True)
class FrameOptions:
    bgr: bool = False
    keep_arrays: bool = False  # for an engine that resizes them itself
    frame_stride: int = 1
    fps: float | None = None  # dates still images
    is_sequence: bool = False  # still images are the frames of a video
    is_live: bool = False  # in-memory images come from an iterator, such as a camera loop

    def __post_init__(self) -> None:
        if not isinstance(self.frame_stride, int) or self.frame_stride < 1:
            raise DppError(f"frame_stride must be an integer of 1 or more, not {self.frame_stride!r}")
        if self.fps is not None and not 0 < self.fps < float("inf"):
            raise DppError(f"fps must be a positive number, not {self.fps!r}")


def create_frame(image: ImageLike, options: FrameOptions) -> Frame:
    """Return the frame of an input that gives one result, and report the pages that this leaves out."""
    frame = Frame.from_image(image, options.bgr, options.keep_arrays)
    if is_multi_page(frame.content):
        log_message(
            f"{frame.source or 'The encoded image'} has several pages, and only the first is used; "
            "`detector.stream(path)` reads them all."
        )
    return frame


def iterate_frames(
    sources: Iterable[Source], on_error: ErrorHandler = None, options: FrameOptions | None = None
) -> Generator[Frame]:
    """Yield the frames of expanded sources. Image files are decoded only when they are loaded."""
    options, video_numbers = options or FrameOptions(), count()

    def get_sequence_key(source: Source) -> int | Path | None:
        if isinstance(source, LiveSource) or (isinstance(source, Path) and is_video(source)):
            return next(video_numbers)
        if not isinstance(source, Path):
            return None
        return source if options.is_sequence and is_multi_page(source) else source.parent

    for sequence, (key, group) in enumerate(groupby(sources, get_sequence_key)):
        if isinstance(key, int):
            frames = _iterate_video(next(group), on_error, options.frame_stride)  # type: ignore[arg-type]
        else:
            frames = _iterate_stills(group, on_error, options)  # type: ignore[arg-type]
        with closing(frames):
            for frame in frames:
                yield replace(frame, sequence=sequence)


def _iterate_video(source: Path | LiveSource, on_error: ErrorHandler, frame_stride: int) -> Generator[Frame]:
    path = source.absolute() if isinstance(source, Path) else None
    signature = get_file_signature(path) if path else None
    try:
        with closing(read_frames(source, frame_stride, on_error)) as frames:
            for index, timestamp, image in frames:
                read = partial(read_frame, index=index, timestamp=timestamp)
                content = StoredImage(image, FileReader(path, signature, read) if path else None)
                yield Frame(content, str(source), index, timestamp, is_live=path is None)
    except DppError as error:
        report_error(error, on_error)


def _iterate_stills(
    sources: Iterable[ImageLike], on_error: ErrorHandler, options: FrameOptions
) -> Generator[Frame]:
    is_sequence, positions = options.is_sequence or options.fps is not None, count()
    for source in sources:
        is_file = isinstance(source, Path)
        # Photos next to a video are not frames, so `frame_stride` skips none of them.
        stride = options.frame_stride if is_sequence or not is_file else 1
        for item in _read_still(source, options):
            position = next(positions)
            if isinstance(item, DppError):
                report_error(item, on_error)
            elif position % stride == 0:
                yield replace(
                    item,
                    index=position if not is_file and (is_sequence or stride > 1) else None,
                    timestamp=position / options.fps if options.fps else None,
                    is_live=options.is_live and not is_file,
                )


def _read_still(source: ImageLike, options: FrameOptions) -> Iterator[Frame | DppError]:
    try:
        if not isinstance(source, Path):
            yield create_frame(source, options)
        elif not is_multi_page(source):
            yield Frame.from_path(source)
        else:
            signature = get_file_signature(source)
            for page, image in iterate_pages(source):
                reader = FileReader(source.absolute(), signature, partial(read_image, page=page))
                yield (
                    image
                    if isinstance(image, DppError)
                    else Frame(StoredImage(image, reader), str(source), page=page)
                )
    except DppError as error:
        yield error
