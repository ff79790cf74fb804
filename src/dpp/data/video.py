"""Reading frames from video files, cameras and network streams. PyAV is imported on first use."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from fractions import Fraction
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from dpp.data.background import iterate_in_background
from dpp.data.live_sources import LiveSource
from dpp.errors import DppError

if TYPE_CHECKING:
    from dpp.data.video_decoder import VideoDecoder

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".flv", ".3gp", ".3g2"}
    | {".ogv", ".ts", ".mts", ".m2ts", ".m2v", ".vob", ".mxf", ".dav", ".y4m", ".mjpg", ".mjpeg"}
    | {".h264", ".264", ".h265", ".265", ".hevc"}
)
RECONNECT_DELAYS = (0.5, 1.0, 2.0, 4.0)  # seconds before each attempt
_STABLE_CONNECTION_SECONDS = 30  # a connection that lasted this long resets the attempts
_PREFETCH_COUNT = 3


class VideoFrame(NamedTuple):
    index: int  # type: ignore[assignment]  # in the source: skipped, corrupt and dropped frames leave gaps
    timestamp: float  # seconds since the first frame
    image: Image.Image


class VideoInfo(NamedTuple):
    frame_count: int  # 0 if the header does not declare it
    frame_rate: Fraction
    stored_size: tuple[int, int]  # before rotation
    pixel_aspect_ratio: Fraction


class _LiveFrame(NamedTuple):
    frame_index: int
    timestamp: float
    convert_to_image: Callable[[], Image.Image]  # deferred, since most frames may be dropped
    is_droppable: bool


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def require_video_extra(*modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise DppError(
            f"Video and tracking need the `video` extra (missing: {', '.join(missing)}): "
            "pip install av opencv-python-headless scipy"
        )


def _open_decoder(source: Path | LiveSource) -> VideoDecoder:
    require_video_extra("av")
    from dpp.data.video_decoder import VideoDecoder

    return VideoDecoder(source)


def probe_video(path: Path) -> VideoInfo:
    with _open_decoder(path) as decoder:
        stream = decoder.stream
        ratio = stream.sample_aspect_ratio or Fraction(1)
        size = stream.codec_context.width, stream.codec_context.height
        return VideoInfo(
            stream.frames, decoder.frame_rate, size, Fraction(ratio.numerator, ratio.denominator)
        )


def read_frames(
    source: Path | LiveSource, frame_stride: int = 1, on_error: Callable[[DppError], None] | None = None
) -> Generator[VideoFrame]:
    """Yield each `frame_stride`-th frame, decoded in a background thread; of a live source, the newest one.

    Corrupt frames of a file go to `on_error` and are skipped; without it, they raise. A failure that
    ends the source always raises.
    """
    if isinstance(source, LiveSource):
        produce = partial(_read_live_source, source, frame_stride)
        with closing(iterate_in_background(produce, _PREFETCH_COUNT, lambda f: f.is_droppable)) as frames:
            for frame in frames:
                yield VideoFrame(frame.frame_index, frame.timestamp, frame.convert_to_image())
        return
    with closing(iterate_in_background(lambda _: _read_file(source, frame_stride), _PREFETCH_COUNT)) as items:
        for item in items:
            if isinstance(item, VideoFrame):
                yield item
            elif on_error:
                on_error(item)
            else:
                raise item


def _read_file(path: Path, frame_stride: int) -> Generator[VideoFrame | DppError]:
    with _open_decoder(path) as decoder:
        is_empty = True
        for is_corrupt, group in groupby(decoder.iterate_frames(), lambda decoded: decoded.frame is None):
            is_empty = False
            if is_corrupt:
                first, *others = (decoded.index for decoded in group)
                frames = f"frames {first} to {others[-1]}" if others else f"frame {first}"
                yield DppError(f"{path}: cannot decode {frames}; the data is corrupt")
                continue
            for index, timestamp, frame in group:
                if frame and index % frame_stride == 0:
                    yield VideoFrame(index, timestamp, decoder.convert_to_image(frame))
        if is_empty:
            raise DppError(f"{path}: the video has no frames")


def _read_live_source(source: LiveSource, frame_stride: int, stop_event: Event) -> Generator[_LiveFrame]:
    """Reopen `source` when it fails. Indices and timestamps continue across connections."""
    decoder: VideoDecoder | None = _open_decoder(source)  # a wrong address or password is not retried
    start_time = time.monotonic()
    next_index, last_timestamp, attempt_count = 0, -1.0, 0
    while True:
        connect_time = time.monotonic()
        try:
            with decoder or _open_decoder(source) as decoder:
                is_live = not decoder.is_finite
                # Motion JPEG carries no timestamps; FFmpeg makes them up at 25 fps.
                uses_arrival_time = is_live and "jpeg" in decoder.container.format.name
                first_index = next_index if is_live else 0
                offset = max(time.monotonic() - start_time, last_timestamp) if first_index else 0.0
                for index, timestamp, frame in decoder.iterate_frames():
                    if first_index + index < next_index:  # a reopened recording starts again
                        continue
                    timestamp = time.monotonic() - start_time if uses_arrival_time else offset + timestamp
                    index, last_timestamp = first_index + index, max(timestamp, last_timestamp + 0.001)
                    next_index = index + 1
                    if frame and index % frame_stride == 0:
                        convert = partial(decoder.convert_to_image, frame)
                        yield _LiveFrame(index, round(last_timestamp, 6), convert, is_live)
            if not is_live:
                return
            failure = f"{source}: the stream ended"
        except DppError as error:
            failure = str(error)
        if decoder and time.monotonic() - connect_time > _STABLE_CONNECTION_SECONDS:
            attempt_count = 0
        if attempt_count == len(RECONNECT_DELAYS):
            raise DppError(f"{failure}; stopped after {attempt_count} attempts to reopen it")
        if stop_event.wait(RECONNECT_DELAYS[attempt_count]):
            return
        decoder, attempt_count = None, attempt_count + 1


def read_frame(path: Path, index: int, timestamp: float | None = None) -> Image.Image:
    """Decode one frame again. With its `timestamp`, seek to it; otherwise decode from the start."""
    if timestamp:
        with _open_decoder(path) as decoder:
            if frame := decoder.seek_frame(timestamp):
                return decoder.convert_to_image(frame)
    with _open_decoder(path) as decoder:
        for decoded in decoder.iterate_frames():
            if decoded.index == index and decoded.frame:
                return decoder.convert_to_image(decoded.frame)
    raise DppError(f"{path}: cannot decode frame {index}; the file has changed")
