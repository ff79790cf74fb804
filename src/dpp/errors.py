"""The one error that users are meant to see."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


# The libraries that dpp-detect has and dpp-detect-slim lacks.
_FULL_INSTALL_MODULES = frozenset(
    {"torch", "torchvision", "timm", "transformers", "onnx", "onnxscript", "safetensors", "huggingface_hub"}
    | {"accelerate", "matplotlib", "scipy"}
)


class DppError(ValueError):
    """Bad input. The message names the file or setting, the cause and, where there is one, the fix."""


ErrorHandler = Callable[[DppError], None] | None


def report_error(error: DppError, on_error: ErrorHandler) -> None:
    """Pass `error` to `on_error`, or raise it if there is no handler."""
    if on_error is None:
        raise error
    on_error(error)


@contextmanager
def require_full_install() -> Iterator[None]:
    """Turn a missing library of the full install into a DppError that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:  # importlib.metadata's PackageNotFoundError is one too
        library = (error.name or "").partition(".")[0].replace("-", "_")
        if library not in _FULL_INSTALL_MODULES:
            raise
        raise DppError(
            f"This needs {library}, which is not installed. dpp-detect-slim runs only .onnx models "
            "written by `dpp export`. For anything else, install the full dpp-detect in another environment: "
            "`pip install .` in a clone."
        ) from error


def format_validation_error(error: ValidationError) -> str:
    """Return pydantic's first three errors, each with its location."""
    return "; ".join(
        f"{'.'.join(map(str, item['loc']))}: {item['msg'].removeprefix('Value error, ')}".lstrip(": ")
        for item in error.errors()[:3]
    )
