"""Downloading the checkpoints that the paper's authors published."""

import os
from pathlib import Path

from dpp.console import create_progress_bar
from dpp.errors import DppError
from dpp.files import get_cache_directory, write_atomically

AUTHORS_URL = "http://www.svcl.ucsd.edu/projects/dpp/assets/dpp"
AUTHORS_FILES = {
    **{f"dpp-{size}": f"model_final_dpp_{size}.pth" for size in ("s", "m", "l", "xl")},
    **{f"sparse-rcnn-{count}": f"model_final_pro{count}_pretrained.pth" for count in (50, 100, 300)},
}
_MAX_DOWNLOAD_BYTES = 4 * 2**30


def download_checkpoint(name: str) -> Path:
    path = get_cache_directory() / "models" / AUTHORS_FILES[name]
    if path.is_file():
        return path
    from http.client import HTTPException

    from dpp.checkpoints.pth_converter import load_pth

    url = f"{os.environ.get('DPP_MODELS_URL', AUTHORS_URL).rstrip('/')}/{path.name}"
    with write_atomically(path) as temporary_path:
        try:
            _download_file(url, temporary_path, name)
            # No checksum is available: validate the download by loading it before moving it into the cache.
            load_pth(temporary_path)
        except (OSError, HTTPException, DppError) as error:
            cause = str(error).replace(str(temporary_path), "the file")
            raise DppError(
                f"Cannot download {name}: {cause}. Fetch {url} yourself and pass it as --model {path.name}, "
                f"or put it in {path.parent}."
            ) from error
    return path


def _download_file(url: str, path: Path, name: str) -> None:
    from urllib.request import urlopen

    from rich.progress import DownloadColumn, TimeRemainingColumn

    with urlopen(url, timeout=30) as response, path.open("wb") as file:
        content_length = response.length
        with create_progress_bar(DownloadColumn(), TimeRemainingColumn()) as bar:
            task = bar.add_task(f"Downloading {name}", total=content_length)
            while chunk := response.read(2**20):
                bar.advance(task, file.write(chunk))
                if file.tell() > _MAX_DOWNLOAD_BYTES:
                    raise DppError(f"it is larger than {_MAX_DOWNLOAD_BYTES // 2**30} GiB")
        if content_length is not None and file.tell() < content_length:
            raise DppError(f"it was truncated after {file.tell():,} of {content_length:,} bytes")
