"""Downloading a model from a Hugging Face repository."""

import re
from contextlib import suppress
from pathlib import Path

from dpp.errors import DppError

HUB_PREFIX = "hf://"
MODEL_FILE = "model.safetensors"
TRANSFORMERS_CONFIG_FILES = ("config.json", "preprocessor_config.json")
REPOSITORY_PATTERN = re.compile(r"(?P<repository>\w[\w.\-]*/\w[\w.\-]*)(?:@(?P<revision>\w[\w.\-/]*))?")


def download_repository(address: str) -> Path:
    """Return the model file of `owner/name[@revision]`, with any transformers configuration beside it.

    A branch is checked for updates. The cached copy serves a commit hash, and any revision when offline.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError
    from safetensors import SafetensorError, safe_open

    from dpp.spec import METADATA_KEY

    if not (match := REPOSITORY_PATTERN.fullmatch(address)):
        raise DppError(
            f"{HUB_PREFIX}{address} is not of the form {HUB_PREFIX}OWNER/NAME or "
            f"{HUB_PREFIX}OWNER/NAME@REVISION"
        )
    repository = match["repository"]
    try:
        path = Path(hf_hub_download(repository, MODEL_FILE, revision=match["revision"]))
        with safe_open(path, "np") as file:
            if METADATA_KEY in (file.metadata() or {}):
                return path
        for name in TRANSFORMERS_CONFIG_FILES:
            with suppress(RemoteEntryNotFoundError):
                # The snapshot directory is named after the commit, so that all files are of one revision.
                hf_hub_download(repository, name, revision=path.parent.name)
    except SafetensorError as error:
        raise DppError(f"{HUB_PREFIX}{address}: {MODEL_FILE} is corrupt ({error})") from error
    except GatedRepoError as error:
        raise DppError(
            f"{repository} is gated: request access at huggingface.co/{repository}, then log in with `hf "
            f"auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise DppError(
            f"huggingface.co has no public repository {repository}. Check the name or, if it is private, log "
            f"in with `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise DppError(
            f"Cannot download {HUB_PREFIX}{address} ({type(error).__name__}). Check the revision and the "
            f"network, "
            f"or run `hf download {repository} --local-dir DIR` elsewhere and pass that directory."
        ) from error
    return path
