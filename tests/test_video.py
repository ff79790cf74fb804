"""Reading and writing video files."""

import threading
from fractions import Fraction
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image
from video_files import corrupt_packet, create_pixels, read_index, write_video

from dpp import DppError
from dpp.data.video import is_video, probe_video, read_frame, read_frames
from dpp.data.video_writer import VideoWriter

CONTAINERS = [
    *[(suffix, "libx264") for suffix in ("mp4", "mov", "mkv", "ts", "m2ts", "flv", "avi", "h264")],
    *[("avi", "mpeg4"), ("webm", "libvpx"), ("wmv", "wmv2"), ("mpg", "mpeg2video")],
]


def read_all(path, frame_stride=1):
    errors = []
    return list(read_frames(path, frame_stride, errors.append)), " ".join(map(str, errors))


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
def test_each_container_gives_each_frame_with_its_timestamp(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"clip.{suffix}", codec=codec, options={"bf": "2"})
    frames, errors = read_all(path)
    assert is_video(path) and not errors
    assert (
        [frame.index for frame in frames] == [read_index(frame.image) for frame in frames] == list(range(30))
    )
    tolerance = 0.11 if suffix == "mpg" else 0.002  # MPEG-PS stores a timestamp for only some frames
    assert [frame.timestamp for frame in frames] == pytest.approx(np.arange(30) / 10, abs=tolerance)
    for index, timestamp, image in frames[::13]:
        assert read_frame(path, index, timestamp) == image


def test_frame_stride_keeps_source_indices(tmp_path):
    frames, _ = read_all(write_video(tmp_path / "clip.mp4"), 12)
    assert [(frame.index, frame.timestamp, read_index(frame.image)) for frame in frames] == [
        (index, index / 10, index) for index in (0, 12, 24)
    ]


def test_timestamps_continue_across_concatenated_recordings(tmp_path):
    path = write_video(tmp_path / "clip.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.timestamp for frame in read_all(path)[0]] == pytest.approx(np.arange(60) / 10)


@pytest.mark.parametrize(
    ("degrees", "hflip", "vflip"), [*product((0, 90, 180, -90), (False, True), [False]), (0, False, True)]
)
def test_rotated_and_mirrored_video_is_read_as_displayed(tmp_path, degrees, hflip, vflip):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:8, :24] = 255
    with av.open(tmp_path / "phone.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=32)
        stream.set_display_rotation(degrees, hflip, vflip)  # counterclockwise, then mirrored
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")) + stream.encode())
    expected = np.rot90(stored, degrees // 90)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    [frame] = read_frames(tmp_path / "phone.mp4")
    assert np.array_equal(np.asarray(frame.image) > 128, expected > 128)


@pytest.mark.parametrize(
    ("packet_index", "b_frame_count"), [(7, 0), (7, 2), (8, 2), (10, 0), (0, 0), (29, 0)]
)
def test_corrupt_frame_is_named_and_the_others_keep_their_indices(tmp_path, packet_index, b_frame_count):
    path = write_video(tmp_path / "clip.mp4", options={"bf": str(b_frame_count), "x264-params": "b-adapt=0"})
    corrupt_index = corrupt_packet(path, packet_index)
    frames, errors = read_all(path)
    assert "clip.mp4: cannot decode frame" in errors and f" {corrupt_index}" in errors.partition("decode")[2]
    assert corrupt_index not in [frame.index for frame in frames] and len(frames) >= 25
    assert all(frame.timestamp == frame.index / 10 for frame in frames)
    with pytest.raises(DppError, match="cannot decode"):
        list(read_frames(path))


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "avi", "flv"])
def test_truncated_video_gives_its_frames_and_then_an_error(tmp_path, suffix):
    path = write_video(
        tmp_path / f"clip.{suffix}", container_options={"movflags": "faststart"} if suffix == "mp4" else {}
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    frames = []
    with pytest.raises(DppError, match=rf"clip.{suffix}: the video is truncated"):
        frames.extend(read_frames(path, on_error=lambda error: None))
    assert 5 < len(frames) < 30


@pytest.mark.parametrize("suffix", ["mkv", "mp4"])
def test_longer_audio_is_not_truncation(tmp_path, suffix):
    def add_audio(container, _):
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux(stream.encode(frame) + stream.encode())

    assert len(list(read_frames(write_video(tmp_path / f"clip.{suffix}", 10, configure=add_audio)))) == 10


def test_closing_the_reader_stops_its_thread(tmp_path):
    threads = set(threading.enumerate())
    frames = read_frames(write_video(tmp_path / "clip.mp4"))
    next(frames)
    frames.close()
    assert set(threading.enumerate()) <= threads


def test_written_video_keeps_colors_and_rate_at_an_odd_size(tmp_path):
    colors = [(255, 0, 0), (20, 200, 40), (0, 0, 255)]
    writer = VideoWriter(tmp_path / "out.mp4", Fraction(12))
    for color in colors:
        writer.write(Image.new("RGB", (65, 33), color))
    writer.close()
    assert probe_video(tmp_path / "out.mp4") == (3, 12, (66, 34), 1)
    actual = [frame.image.getpixel((9, 9)) for frame in read_frames(tmp_path / "out.mp4")]
    assert np.abs(np.subtract(actual, colors)).max() <= 4


def test_video_plays_before_its_writer_is_closed(tmp_path):
    writer = VideoWriter(tmp_path / "out.mp4", Fraction(10))
    for index in range(60):
        writer.write(Image.fromarray(create_pixels(index)))
    frame_count = len(read_all(tmp_path / "out.mp4")[0])
    writer.close()
    assert frame_count >= 30
