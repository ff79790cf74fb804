"""Writing files so that a crash or a full disk never leaves half of one, and where cached files live."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

if TYPE_CHECKING:
    from PIL import Image

PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    Without `sync`, a power cut can leave the new name on a file whose bytes never reached the disk.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary_path
        if sync:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
            del error.filename2
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def save_image(image: Image.Image, path: Path, **options: Any) -> None:
    """Save `image` whole or not at all, in the format of `path`'s suffix, with Pillow's `options`."""
    # Encoded in memory, because Pillow does not notice a short write to a file descriptor.
    buffer = io.BytesIO()
    buffer.name = path.name
    image.save(buffer, **options)
    with write_atomically(path, sync=False) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def get_cache_directory() -> Path:
    return Path(os.environ.get("DPP_CACHE") or user_cache_path("dpp"))
