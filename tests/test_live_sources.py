"""Cameras, with FFmpeg's devices replaced, and streams from servers on loopback."""

import base64
import io
import json
import re
import shutil
import socketserver
import ssl
import struct
import subprocess
import threading
import time
import traceback
from contextlib import suppress
from itertools import count, islice, pairwise
from types import SimpleNamespace

import av
import pytest
from conftest import tiny_model
from PIL import Image
from video_files import create_pixels, read_index, write_video

import dpp
from dpp import DppError
from dpp.data import live_sources, video
from dpp.data.live_sources import Camera, parse_live_source, redact_url
from dpp.data.video import read_frames

AUTHORIZATION = b"Basic " + base64.b64encode(b"admin:hunter2")


@pytest.fixture(autouse=True)
def _short_reconnect_delays(monkeypatch):
    monkeypatch.setattr(video, "RECONNECT_DELAYS", (0.01, 0.01))


@pytest.fixture
def start_server():
    """Start `respond(handler, connection_index)` on loopback, and return its address with a password."""
    servers = []

    def start(respond, tls_context=None):
        connection_indices = count()

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with suppress(OSError):
                    respond(self, next(connection_indices))

        servers.append(server := socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler))
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"admin:hunter2@127.0.0.1:{server.server_address[1]}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def read_request(handler):
    return b"".join(iter(lambda: handler.rfile.readline().strip(b"\r\n") + b"\n", b"\n"))


def send_mjpeg(handler, indices, period=0.0):
    read_request(handler)
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=frame\r\n\r\n")
    for index in indices:
        Image.fromarray(create_pixels(index)).save(jpeg := io.BytesIO(), "JPEG")
        header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
        handler.wfile.write(header.encode() + jpeg.getvalue() + b"\r\n")
        time.sleep(period)


def test_slow_consumer_gets_the_newest_frame(start_server):
    is_caught_up, is_sent = threading.Event(), threading.Event()

    def generate_indices():
        for index in count():
            if is_caught_up.is_set():
                break
            yield index
        yield from range(25)
        is_sent.set()
        time.sleep(5)

    address = start_server(lambda handler, _: send_mjpeg(handler, generate_indices(), 0.005))
    frames = read_frames(parse_live_source(f"http://{address}/video"))
    first = next(frames)
    is_caught_up.set()
    assert is_sent.wait(30)
    time.sleep(0.5)
    second = next(frames)
    assert second.index > first.index + 20 and second.timestamp > first.timestamp


def test_broken_stream_is_reopened_and_ends_with_complete_outputs(start_server, save, cli, tmp_path):
    def respond(handler, connection_index):
        if connection_index in (0, 2):
            send_mjpeg(handler, range(10))

    url = f"http://{start_server(respond)}/video?password=hunter2"
    model, output_directory = save(*tiny_model()), tmp_path / "out"
    status, stdout, stderr = cli(
        "detect",
        url,
        "--model",
        model,
        "--engine",
        "torch",
        "--json",
        "--out",
        output_directory,
        "--mot",
        "--coco",
        "--csv",
        "--threshold",
        0,
    )
    lines = list(map(json.loads, stdout.splitlines()))
    assert status == 1 and "stopped after 2 attempts" in stderr
    assert lines[-1]["frame"] == 19 and f"{len(lines)} frames; {20 - len(lines)} dropped" in stderr
    assert all(first["timestamp"] < second["timestamp"] for first, second in pairwise(lines))
    assert (output_directory / "results.jsonl").read_text() == stdout
    assert json.loads((output_directory / "results.coco.json").read_text())
    assert len(list(read_frames(*output_directory.glob("*.mp4")))) == len(lines)
    files = [path for path in output_directory.rglob("*") if path.is_file()]
    assert "hunter2" not in stdout + stderr + str(files)
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_recording_on_a_server_loses_no_frame_even_if_the_connection_breaks(start_server, tmp_path):
    content = write_video(tmp_path / "clip.mkv", 90).read_bytes()

    def respond(handler, connection_index):
        read_request(handler)
        handler.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {len(content)}\r\n\r\n".encode())
        handler.wfile.write(content if connection_index else content[: len(content) * 3 // 4])

    frames = list(read_frames(parse_live_source(f"http://{start_server(respond)}/clip.mkv")))
    assert [(frame.index, read_index(frame.image)) for frame in frames] == [
        (index, index % 30) for index in range(90)
    ]


def test_rtsp_stream_with_a_password(start_server, tmp_path):
    with av.open(write_video(tmp_path / "clip.h264")) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    sdp = "v=0\r\ns=test\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"

    def respond(handler, _):
        while request := read_request(handler):
            is_authorized = AUTHORIZATION in request
            body = sdp if is_authorized and request.startswith(b"DESCRIBE") else ""
            headers = [
                "RTSP/1.0 200 OK" if is_authorized else "RTSP/1.0 401 Unauthorized",
                re.search(rb"CSeq: \d+", request)[0].decode(),
                'WWW-Authenticate: Basic realm="test"',
                "Session: 1",
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1",
                f"Content-Length: {len(body)}",
            ]
            handler.wfile.write("\r\n".join([*headers, "", body]).encode())
            if request.startswith(b"PLAY"):
                break
        sequence_numbers = count()
        for index in range(3000):
            for unit in re.split(b"\0?\0\0\1", packets[index % 30])[1:]:
                rtp = struct.pack(">BBHII", 0x80, 96, next(sequence_numbers), 9000 * index, 1) + unit
                handler.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)
            time.sleep(0.005)

    address = start_server(respond)
    frames = list(islice(read_frames(parse_live_source(f"rtsp://{address}/live")), 5))
    assert [read_index(frame.image) for frame in frames] == [frame.index % 30 for frame in frames]
    assert frames[-1].timestamp == pytest.approx(frames[-1].index / 10, abs=0.11)
    with pytest.raises(DppError, match="401") as error:
        next(read_frames(parse_live_source(f"rtsp://{address.replace('admin', 'guest')}/live")))
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to create a certificate")
def test_https_stream_needs_a_trusted_certificate(start_server, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=localhost"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=DNS:localhost"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    address = start_server(lambda handler, _: send_mjpeg(handler, range(40)), context)
    source = parse_live_source(f"https://{address.replace('127.0.0.1', 'localhost')}/video")
    with pytest.raises(DppError, match="cannot open"):
        next(read_frames(source))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert next(read_frames(source)).image.size == (96, 64)


def test_silent_server_times_out(start_server, monkeypatch):
    monkeypatch.setattr(live_sources, "READ_TIMEOUT", 0.2)
    with pytest.raises(DppError, match="no data for"):
        next(read_frames(parse_live_source(f"http://{start_server(lambda *_: time.sleep(3))}/video")))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:hunter2@camera.test:554/live", "rtsp://camera.test:554/live"),
        ("rtsp://admin:hun@t/e#r?2@camera.test/live", "rtsp://camera.test/live"),
        ("http://camera.test/v?channel=2&loginpas=hunter2", "http://camera.test/v?channel=2&loginpas=***"),
        ("rtsp://camera.test/user=admin_password=hunter2_channel=1", "rtsp://camera.test/user=***"),
        ("http://camera.test/v?pwd=hun@ter2&channel=1", "http://***"),
    ],
)
def test_url_is_shown_without_credentials(url, expected):
    assert redact_url(url) == str(parse_live_source(url)) == repr(parse_live_source(url)) == expected


@pytest.mark.parametrize(
    "url", ["ftp://admin:hunter2@camera.test/clip.mp4", "https://admin:hunter2@camera.test/a.JPG"]
)
def test_other_urls_are_refused(url):
    with pytest.raises(DppError, match="download it first") as error:
        parse_live_source(url)
    assert "hunter2" not in str(error.value)


@pytest.fixture
def open_calls(monkeypatch):
    """Replace each device by FFmpeg's test pattern. Like a Mac's camera, it refuses all rates but one."""
    calls, open_container = [], av.open

    def open_device(name, mode, format, options=None):
        calls.append((name, format))
        if format == "avfoundation" and options["framerate"] != "60":
            raise av.error.OSError(5, "Input/output error")
        return open_container("testsrc=size=64x48", format="lavfi")

    monkeypatch.setattr(av, "open", open_device)
    return calls


@pytest.mark.parametrize(
    ("platform", "device", "expected"),
    [
        ("linux", "1", ("/dev/video1", "v4l2")),
        ("darwin", "1", ("1", "avfoundation")),
        ("win32", "1", ("video=@device_rear", "dshow")),
        ("win32", "USB Camera", ("video=USB Camera", "dshow")),
    ],
)
def test_camera_is_opened_as_its_platform_requires(open_calls, monkeypatch, platform, device, expected):
    devices = [("microphone", "audio"), ("front", "video"), ("rear", "video")]
    infos = [av.DeviceInfo(f"@device_{name}", name, False, [media_type]) for name, media_type in devices]
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: infos)
    monkeypatch.setattr(live_sources, "sys", SimpleNamespace(platform=platform))
    assert next(read_frames(Camera(device))).image.size == (64, 48)
    assert open_calls[-1] == expected
    if platform == "win32":
        with pytest.raises(DppError, match=r"camera:2: no such camera.*0 \(front\), 1 \(rear\)"):
            Camera("2").open()


def test_camera_with_no_frame_ready_is_polled_again(monkeypatch, tmp_path):
    class PollingContainer:
        """Raises EAGAIN after each packet, as AVFoundation does."""

        def __init__(self):
            self.container = av.open(write_video(tmp_path / "clip.mkv"))

        def __getattr__(self, name):
            return getattr(self.container, name)

        def demux(self):
            yield (packet := next(self.container.demux()))
            if packet.size:
                raise av.error.BlockingIOError(35, "Resource temporarily unavailable")

    monkeypatch.setattr(video, "RECONNECT_DELAYS", ())
    monkeypatch.setattr(Camera, "open", lambda _: PollingContainer())
    assert [frame.index for frame in read_frames(Camera("0"))] == list(range(30))


def test_detector_streams_a_camera_but_does_not_list_it(open_calls, save):
    detector = dpp.load(save(*tiny_model()), engine="torch")
    first, second = islice(detector.stream("0"), 2)
    assert first.source == second.source == "camera:0" and first.frame < second.frame
    with pytest.raises(DppError, match="never ends"):
        detector("camera:0")
