"""An object detector that spends compute only where an image needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from dpp.errors import DppError, require_full_install

if TYPE_CHECKING:
    from dpp.annotation.annotate import annotate
    from dpp.evaluation.evaluate import evaluate
    from dpp.evaluation.result import Evaluation
    from dpp.inference.detections import Detections
    from dpp.inference.detector import Detector, load
    from dpp.onnx_export.export import export
    from dpp.studies.study import study
    from dpp.training.train import train

__version__ = "0.1.0"
__all__ = [
    "Detections",
    "Detector",
    "DppError",
    "Evaluation",
    "annotate",
    "evaluate",
    "export",
    "load",
    "study",
    "train",
]

# Imported on first use, so that a command pays only for the libraries that it needs.
_MODULE_NAMES = {
    "Detections": "inference.detections",
    "Detector": "inference.detector",
    "Evaluation": "evaluation.result",
    "annotate": "annotation.annotate",
    "evaluate": "evaluation.evaluate",
    "export": "onnx_export.export",
    "load": "inference.detector",
    "study": "studies.study",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'dpp' has no attribute {name!r}")
    try:
        with require_full_install():
            return getattr(import_module(f"dpp.{_MODULE_NAMES[name]}"), name)
    except DppError as error:
        message = str(error)

    # Raised by the call and not here, so that `help(dpp)` and `from dpp import *` work in the slim install.
    def raise_install_error(*_: object, **__: object) -> NoReturn:
        raise DppError(message)

    return raise_install_error


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
