"""Reading a file of `torch.save` without running any code that it names."""

import pickle
import zipfile
from collections import OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any, override

import torch
from torch import Tensor

from dpp.errors import DppError

_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _Placeholder:
    """Replaces each class and function that a checkpoint names, such as MMEngine's log buffers."""

    def __init__(self, *arguments: object) -> None:
        pass

    __setstate__ = __setitem__ = append = __init__


def read_checkpoint(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                return _read_legacy_format(file, path.stat().st_size)
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Placeholder, name) for name in unsafe_globals]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt pickle can raise any exception
        raise DppError(
            f"{path} is corrupt, is not a checkpoint, or needs code to be run, which dpp refuses"
        ) from error


def _read_legacy_format(file: BufferedReader, file_size: int) -> Any:
    """Read the format before PyTorch 1.6, which `torch.load` reads only with code execution enabled.

    It is five pickles (magic number, version, platform, content, storage keys), then each storage's
    element count and bytes.
    """
    storages: dict[str, Tensor] = {}
    remaining_bytes = file_size

    class Unpickler(pickle.Unpickler):
        @override
        def find_class(self, module: str, name: str) -> Any:
            match module, name:
                case "collections", "OrderedDict":
                    return OrderedDict
                case "torch._utils", "_rebuild_tensor_v2":
                    return lambda storage, offset, shape, strides, *_: Tensor.as_strided(
                        storage, shape, strides, offset
                    )
                case "torch._utils", "_rebuild_parameter":
                    return lambda tensor, *_: tensor
                case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                    return _STORAGE_DTYPES[name]
            return type(name, (_Placeholder,), {})

        @override
        def persistent_load(self, identifier: Any) -> Tensor:
            nonlocal remaining_bytes
            _, dtype, key, _, element_count, _ = identifier
            if key not in storages:
                remaining_bytes -= element_count * dtype.itemsize
                if remaining_bytes < 0:
                    raise pickle.UnpicklingError("the storages are larger than the file")
                storages[key] = torch.empty(element_count, dtype=dtype)
            return storages[key]

    magic_number, _, _, content, keys = (Unpickler(file, encoding="utf-8").load() for _ in range(5))
    if magic_number != torch.serialization.MAGIC_NUMBER or set(keys) != storages.keys():
        raise pickle.UnpicklingError("the magic number or the storage keys are wrong")
    for key in keys:
        storage, element_count = storages[key], int.from_bytes(file.read(8), "little")
        if (
            element_count != len(storage)
            or file.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes
        ):
            raise pickle.UnpicklingError(f"storage {key} is truncated")
    return content
