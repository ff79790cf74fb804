"""A bounded cache of CUDA graphs. A replay launches hundreds of kernels for the cost of one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from dpp.console import log_message

MAX_GRAPHS = 16
# A capture costs about three eager runs, which an input shape that rarely recurs would not repay.
EAGER_RUNS_BEFORE_CAPTURE = 2
_MAX_COUNTED_KEYS = 256


class _CapturedGraph[Output](NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Output


class GraphCache[Output]:
    """The caller serializes calls on one non-default stream, and reads each output before the next call.

    The graphs share one memory pool, so their memory is that of the largest.
    """

    def __init__(self) -> None:
        self.graphs: OrderedDict[Hashable, _CapturedGraph[Output]] = OrderedDict()
        self.is_enabled = True
        self._run_counts: OrderedDict[Hashable, int] = OrderedDict()

    def run(self, key: Hashable, function: Callable[..., Output], *inputs: Tensor) -> Output:
        """Return `function(*inputs)`. Calls with equal `key` and shapes must launch the same kernels."""
        key = key, *(tensor.shape for tensor in inputs)
        if (captured := self.graphs.get(key)) is not None:
            self.graphs.move_to_end(key)
            for static_input, tensor in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(tensor)
            captured.graph.replay()
            return captured.output
        # Also the warm-up: a capture cannot create this thread's library handles or upload constants.
        output = function(*inputs)
        if (run_count := self._run_counts.pop(key, 0) + 1) < EAGER_RUNS_BEFORE_CAPTURE:
            self._run_counts[key] = run_count
            if len(self._run_counts) > _MAX_COUNTED_KEYS:
                self._run_counts.popitem(last=False)
        elif self.is_enabled:
            try:
                self.graphs[key] = self._capture(function, [tensor.clone() for tensor in inputs])
            except RuntimeError as error:
                self.is_enabled = False
                log_message(
                    f"CUDA graph capture failed, so the model runs eagerly: {error.__context__ or error}"
                )
            if len(self.graphs) > MAX_GRAPHS:
                self.graphs.popitem(last=False)
        return output

    def _capture(self, function: Callable[..., Output], inputs: list[Tensor]) -> _CapturedGraph[Output]:
        pool = next((captured.graph.pool() for captured in self.graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronizes the device and empties the host program's cache.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            output = function(*inputs)
        finally:
            graph.capture_end()
        return _CapturedGraph(graph, inputs, output)
