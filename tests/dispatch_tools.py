"""Checks of accelerator behavior that need no accelerator."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result


class _UploadRecorder(TorchFunctionMode):
    """The meta device hides these copies of Python values from the dispatcher."""

    def __init__(self):
        super().__init__()
        self.uploads = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        is_indexing = name in ("__getitem__", "__setitem__")
        indices = (args[1] if isinstance(args[1], tuple) else [args[1]]) if is_indexing else []
        is_conversion = name == "as_tensor" and not isinstance(args[0], torch.Tensor)
        has_list_index = any(isinstance(index, list | range) for index in indices)
        if name in ("tensor", "new_tensor") or is_conversion or has_list_index:
            self.uploads.append(f"{name}{args}")
        return function(*args, **(kwargs or {}))


def assert_capturable(function):
    """Run `function`, whose tensors are on the meta device, and fail on anything a CUDA graph rejects.

    The meta device itself raises on a read and on a data-dependent shape.
    """
    function()  # a capture follows a warm-up run
    with _UploadRecorder() as functions, OperationRecorder() as operations:
        function()
    assert functions.uploads == []
    for operation, *values in operations.calls:
        for tensor in (value for value in tree_leaves(values) if isinstance(value, torch.Tensor)):
            # A Python scalar reaches the dispatcher as a 0-dimensional CPU tensor, and is a kernel argument.
            if not (tensor.is_cpu and tensor.dim() == 0):
                assert tensor.is_meta, operation
                assert tensor.dtype != torch.float64, operation  # MPS has none
    return [operation for operation, *_ in operations.calls]


class FakeCudaGraph:
    """Replays the recorded operations on the recorded tensors, without running the Python code again."""

    def capture_begin(self, pool, capture_error_mode):
        self.recorder = OperationRecorder().__enter__()

    def capture_end(self):
        self.recorder.__exit__(None, None, None)

    def pool(self):
        return (0, 1)

    def replay(self):
        for operation, args, kwargs, result in self.recorder.calls:
            for recorded, new in zip(
                tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True
            ):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)
