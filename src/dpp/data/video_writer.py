"""Encoding frames as an H.264 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from dpp.data.video import require_video_extra
from dpp.errors import DppError

_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # AVCOL_SPC_SMPTE170M, the matrix of OpenCV's conversion
# "veryfast" halves the file, but takes five times as long, which is more than nano's inference.
# A constant quantizer skips rate control's analysis of each frame.
_ENCODER_OPTIONS = {"preset": "ultrafast", "qp": "25"}
# Written in fragments of one second, so that it plays after a crash; closing makes it an ordinary MP4.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """An MP4 file whose size is that of the first frame."""

    def __init__(self, path: Path, frame_rate: Fraction, pixel_aspect_ratio: Fraction = Fraction(1)) -> None:
        require_video_extra("av", "cv2")
        import av

        self.frame_rate = frame_rate.limit_denominator(1001)
        self.path = path
        self.container = av.open(str(path.absolute()), "w", format="mp4", container_options=_MUXER_OPTIONS)
        self.stream = self.container.add_stream("libx264", self.frame_rate, _ENCODER_OPTIONS)
        codec = self.stream.codec_context
        codec.time_base, codec.sample_aspect_ratio, codec.colorspace = _TIME_BASE, pixel_aspect_ratio, _BT601
        self.last_pts: int | None = None

    def write(self, image: Image.Image, timestamp: float | None = None) -> None:
        """Append `image` at `timestamp` seconds; by default, one frame period after the previous one."""
        import av
        import cv2

        codec = self.stream.codec_context
        if self.last_pts is None:
            codec.width, codec.height = (side + side % 2 for side in image.size)  # YUV 4:2:0 needs even sides
        if image.size != (codec.width, codec.height):
            image = image.resize((codec.width, codec.height), Image.Resampling.NEAREST)
        # Five times as fast as FFmpeg's conversion.
        planes = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2YUV_I420)
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(planes, np.uint8), "yuv420p")
        period = round(1 / (self.frame_rate * _TIME_BASE))
        if timestamp is None:
            frame.pts = 0 if self.last_pts is None else self.last_pts + period
        else:
            frame.pts = max(round(timestamp / _TIME_BASE), 0 if self.last_pts is None else self.last_pts + 1)
        frame.time_base, frame.duration, self.last_pts = _TIME_BASE, period, frame.pts
        with self._convert_errors():
            self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with self._convert_errors(), self.container:
            if self.last_pts is not None:
                self.container.mux(self.stream.encode())

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except av.FFmpegError as error:
            raise DppError(f"{self.path}: cannot write the video ({error.strerror})") from error
