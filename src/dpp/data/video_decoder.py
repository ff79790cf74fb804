"""Decoding one open container: frame indices, timestamps, orientation, corrupt frames and truncation."""

import heapq
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, Self

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from dpp.data.images import check_size
from dpp.data.live_sources import READ_TIMEOUT, LiveSource
from dpp.errors import DppError

DEFAULT_FRAME_RATE = Fraction(30)
# By whether the display matrix swaps the axes, mirrors x and mirrors y.
_TRANSPOSITIONS = {
    (False, True, False): Image.Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Image.Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Image.Transpose.ROTATE_180,
    (True, False, False): Image.Transpose.TRANSPOSE,
    (True, True, False): Image.Transpose.ROTATE_270,
    (True, False, True): Image.Transpose.ROTATE_90,
    (True, True, True): Image.Transpose.TRANSVERSE,
}


class DecodedFrame(NamedTuple):
    index: int  # type: ignore[assignment]
    timestamp: float
    frame: av.VideoFrame | None  # None if it is corrupt


class VideoDecoder:
    def __init__(self, source: Path | LiveSource) -> None:
        self.source = source
        try:
            if isinstance(source, LiveSource):
                self.container = source.open()
            else:  # an absolute path, so that no name reads as a protocol
                self.container = av.open(str(source.absolute()), "r", options={"protocol_whitelist": "file"})
        except av.FFmpegError as error:  # not chained: its text holds the URL with the password
            raise DppError(f"{source}: cannot open it as video ({_describe_error(error)})") from None
        stream = self.container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            self.container.close()
            raise DppError(f"{source}: it holds no video stream that FFmpeg can decode")
        self.stream = stream
        rate = stream.guessed_rate or stream.average_rate or DEFAULT_FRAME_RATE
        self.frame_rate = Fraction(rate.numerator, rate.denominator)
        self._start_time = float(stream.start_time * stream.time_base) if stream.start_time else 0.0
        # AVI stores no presentation times, and those that FFmpeg guesses for B-frames are out of order.
        self._has_pts = not (self.container.format.name == "avi" and stream.codec_context.has_b_frames)
        self._reformatter = VideoReformatter()
        self._orientation: tuple[bool, bool, bool] | None = None
        self._end_time = 0.0  # of the packets read so far, in any stream

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.container.close()

    @property
    def is_finite(self) -> bool:
        """Whether the source is a recording, possibly on a server."""
        # A live fragmented MP4 declares the duration of its first fragment.
        is_fragmented = "mp4" in self.container.format.name and not self.stream.frames
        has_duration = bool(self.container.duration) and not is_fragmented
        return isinstance(self.source, Path) or (self.container.size or 0) > 0 or has_duration

    def iterate_frames(self) -> Iterator[DecodedFrame]:
        """Yield each frame in display order; timestamps increase from 0. Raises DppError if reading fails."""
        codec = self.stream.codec_context
        check_size(codec.width or 1, codec.height or 1, self.source)
        period = float(1 / self.frame_rate)
        origin, timestamp = self._start_time, -period
        for index, frame in enumerate(self._decode_packets()):
            frame_time = frame.time if frame and self._has_pts else None
            if frame_time is not None and frame_time - origin < timestamp - 1:  # concatenated recordings
                origin = frame_time - timestamp - period
            if frame_time is not None and frame_time - origin > max(timestamp, -period / 2):
                timestamp = max(frame_time - origin, 0.0)
            else:
                timestamp += period
            yield DecodedFrame(index, round(timestamp, 6), frame)
        self._check_duration()

    def seek_frame(self, timestamp: float) -> av.VideoFrame | None:
        """Return the frame at exactly `timestamp`, or None if seeking does not reach it."""
        can_repeat_timestamps = self.container.format.flags & av.format.Flags.ts_discont.value
        if can_repeat_timestamps or not self._has_pts:
            return None
        target_time = self._start_time + timestamp
        with suppress(av.FFmpegError):
            self.container.seek(round(target_time / self.stream.time_base), stream=self.stream)
            for frame in self.container.decode(self.stream):
                if frame.time is None or frame.time > target_time - 1e-5:
                    return frame if frame.time is not None and frame.time < target_time + 1e-5 else None
        return None

    def convert_to_image(self, frame: av.VideoFrame) -> Image.Image:
        """Return `frame` in RGB, rotated and mirrored as a player shows it."""
        check_size(frame.width, frame.height, self.source)
        if self._orientation is None:
            self._orientation = _read_orientation(frame)
        image = Image.fromarray(self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        transposition = _TRANSPOSITIONS.get(self._orientation)
        return image if transposition is None else image.transpose(transposition)

    def _decode_packets(self) -> Iterator[av.VideoFrame | None]:
        # A heap of the pts of the packets between an error and the next intra frame. The decoder
        # reorders frames and may omit these, so one is lost only once a later frame has come out.
        suspect_pts: list[float] = []
        is_recovering = False
        for packet in self._read_packets():
            try:
                frames = packet.decode()
                is_recovering = is_recovering and not packet.is_keyframe
                if is_recovering and packet.pts is not None:
                    heapq.heappush(suspect_pts, packet.pts)
            except av.FFmpegError:
                frames, is_recovering = [], True
                heapq.heappush(suspect_pts, -math.inf if packet.pts is None else packet.pts)
            for frame in frames:
                while suspect_pts and (frame.pts is None or suspect_pts[0] <= frame.pts):
                    if heapq.heappop(suspect_pts) != frame.pts:
                        yield None
                yield None if frame.is_corrupt or frame.decode_error_flags else frame
        yield from [None] * len(suspect_pts)

    def _read_packets(self) -> Iterator[av.Packet]:
        last_packet_time = time.monotonic()
        while True:
            try:
                for packet in self.container.demux():
                    last_packet_time = time.monotonic()
                    if (pts := packet.dts if packet.pts is None else packet.pts) is not None:
                        end_time = float((pts + (packet.duration or 0)) * packet.time_base)
                        self._end_time = max(self._end_time, end_time)
                    if packet.stream_index == self.stream.index:
                        yield packet
                return
            except BlockingIOError:  # AVFoundation has no frame yet
                if time.monotonic() - last_packet_time > READ_TIMEOUT:
                    raise DppError(f"{self.source}: no frame for {READ_TIMEOUT:g} s") from None
                time.sleep(0.002)
            except av.FFmpegError as error:
                raise DppError(f"{self.source}: cannot read further ({_describe_error(error)})") from None

    def _check_duration(self) -> None:
        """Most demuxers report truncation as a normal end of file, so compare with the header."""
        if self.container.format.name == "avi":  # FFmpeg scales an AVI's duration to the file's size
            declared_duration = float(self.stream.frames * self.stream.time_base)
        elif self.container.duration_estimation_method == "stream":
            declared_duration = (self.container.duration or 0) / av.time_base
        else:
            return
        if self._end_time < declared_duration - max(0.2, 2.5 / self.frame_rate):
            raise DppError(
                f"{self.source}: the video is truncated: it ends at {self._end_time:.1f} s "
                f"of the {declared_duration:.1f} s that its header declares"
            )


def _describe_error(error: av.FFmpegError) -> str:
    # PyAV enforces its timeout by asking FFmpeg to exit.
    return f"no data for {READ_TIMEOUT:g} s" if isinstance(error, av.ExitError) else str(error.strerror)


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, False, False
    # The stored pixel (x, y) is displayed at (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
