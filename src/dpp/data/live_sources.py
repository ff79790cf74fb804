"""Cameras and network streams: their names, and how FFmpeg opens them."""

import re
import ssl
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from dpp.data.images import IMAGE_SUFFIXES
from dpp.errors import DppError

if TYPE_CHECKING:
    from av.container import InputContainer

READ_TIMEOUT = 10.0  # seconds without data after which a source has failed
_URL_SCHEMES = ("rtsp", "rtsps", "http", "https")
_NETWORK_OPTIONS = {
    # Without "file", a playlist on the server cannot name a local file.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto,rtp,udp",
    "tls_verify": "1",
    "rtsp_flags": "prefer_tcp",  # UDP loses packets whenever decoding falls behind
    "analyzeduration": "1000000",  # microseconds; the default delays the first frame by 5 s
}
# AVFoundation accepts only a mode's exact maximum rate, which FFmpeg's default of 29.97 rarely is.
_AVFOUNDATION_FRAME_RATES = ("30", "30000/1001", "60", "25", "15")
# Cameras take credentials under many parameter names, so only these values are shown.
_PUBLIC_PARAMETER = re.compile(r"(channel|subtype|camera|stream|id)=\d{1,3}", re.IGNORECASE)


class LiveSource(ABC):
    """A source that may never end. `str()` gives a name without credentials."""

    @abstractmethod
    def open(self) -> InputContainer: ...


@dataclass(frozen=True)
class Camera(LiveSource):
    device: str  # an index or, on Windows and macOS, a name

    def __str__(self) -> str:
        return f"camera:{self.device}"

    def open(self) -> InputContainer:
        import av

        if sys.platform == "win32":
            return av.open(f"video={self._get_dshow_name()}", "r", format="dshow")
        if sys.platform != "darwin":
            return av.open(f"/dev/video{self.device}", "r", format="v4l2")
        *frame_rates, last_frame_rate = _AVFOUNDATION_FRAME_RATES
        for frame_rate in frame_rates:
            with suppress(av.FFmpegError):
                return av.open(self.device, "r", format="avfoundation", options={"framerate": frame_rate})
        return av.open(self.device, "r", format="avfoundation", options={"framerate": last_frame_rate})

    def _get_dshow_name(self) -> str:
        """DirectShow selects a device by name only."""
        import av

        if not self.device.isdecimal():
            return self.device
        cameras = [device for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
        if int(self.device) >= len(cameras):
            names = ", ".join(f"{index} ({camera.description})" for index, camera in enumerate(cameras))
            raise DppError(f"{self}: no such camera; available cameras: {names or 'none'}")
        return cameras[int(self.device)].name


@dataclass(frozen=True, repr=False)
class NetworkStream(LiveSource):
    url: str

    def __repr__(self) -> str:
        return redact_url(self.url)

    def open(self) -> InputContainer:
        import av

        options = dict(_NETWORK_OPTIONS)
        # PyAV's Linux wheels look for root certificates only where Red Hat keeps them.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
        return av.open(self.url, "r", options=options, timeout=READ_TIMEOUT)


def redact_url(url: str) -> str:
    """Remove the user and password, and mask parameter values.

    Not urlsplit: it ends the host at an unescaped "/", "?" or "#" in a password, which exposes the rest.
    """
    scheme, _, address = url.partition("://")
    host_start = address.rfind("@") + 1
    if re.search(r"[/?].*=[^&]*@[^&@]*(&[^@]*)?$", address):  # the last "@" may be in a parameter's value
        return f"{scheme}://***"
    address = re.sub(
        r"(\w+)=[^&]*",
        lambda match: match[0] if _PUBLIC_PARAMETER.fullmatch(match[0]) else f"{match[1]}=***",
        address[host_start:],
    )
    return f"{scheme}://{address}"


def parse_live_source(name: str) -> LiveSource | None:
    """Return the camera or stream that `name` denotes, or None if it is a path or a glob."""
    if name.isdecimal() or name.startswith("camera:"):
        return Camera(name.removeprefix("camera:"))
    scheme, separator, address = name.partition("://")
    if not separator:
        return None
    is_image_url = PurePosixPath(address.partition("?")[0]).suffix.lower() in IMAGE_SUFFIXES
    if scheme.lower() not in _URL_SCHEMES or is_image_url:
        raise DppError(
            f"{redact_url(name)}: a URL must be a video stream over {', '.join(_URL_SCHEMES)}; "
            "for any other file, download it first"
        )
    return NetworkStream(f"{scheme.lower()}://{address}")
