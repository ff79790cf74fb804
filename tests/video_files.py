"""Small video files for tests."""

from fractions import Fraction

import av
import numpy as np


def create_pixels(index, size=(96, 64)):
    """A frame whose mean level, 8 · (index mod 30), identifies it."""
    noise = np.random.default_rng(index).integers(0, 8, (size[1], size[0], 3))
    return (8 * (index % 30) + noise).astype(np.uint8)


def read_index(image):
    return round((np.asarray(image).mean() - 3.5) / 8)


def write_video(
    path, frame_count=30, codec="libx264", options=None, pts=None, configure=None, **open_options
):
    """Write 10 fps with an intra frame every 5 frames. `configure(container, stream)` runs first."""
    with av.open(path, "w", **open_options) as container:
        options = {"g": "5", "bf": "0", "sc_threshold": "0"} | (options or {}) if codec == "libx264" else {}
        stream = container.add_stream(codec, 10, options)
        stream.codec_context.width, stream.codec_context.height = 96, 64
        if configure:
            configure(container, stream)
        for index in range(frame_count):
            frame = av.VideoFrame.from_ndarray(create_pixels(index), "rgb24")
            frame.pts, frame.time_base = pts[index] if pts else index, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def corrupt_packet(path, packet_index):
    """Zero one packet, and return the index of its frame."""
    with av.open(path) as container:
        packet = [packet for packet in container.demux(video=0) if packet.size][packet_index]
        start, size, frame_index = packet.pos, packet.size, round(packet.pts * packet.time_base * 10)
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])
    return frame_index
