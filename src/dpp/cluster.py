"""The processes that `torchrun` started, through accelerate. A single process never imports it."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from dpp.console import console

if TYPE_CHECKING:
    from torch import Tensor, nn


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or not _is_launched()


def _is_launched() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


class Cluster:
    """A single process, for which every collective operation is the identity."""

    rank, size = 0, 1

    def __init__(self, device: str = "auto") -> None:
        self.device = device

    def gather[Item](self, item: Item) -> list[Item]:
        """Return every rank's `item`, in rank order."""
        return [item]

    def broadcast[Item](self, item: Item) -> Item:
        """Return rank 0's `item`."""
        return item

    def average_scalars(self, *values: float) -> list[float]:
        return list(values)

    def mean(self, values: Tensor) -> Tensor:
        return values

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Copy rank 0's batch-norm statistics, so that all ranks validate the same model."""

    def replicate(self, module: nn.Module) -> nn.Module:
        """Return `module` with its gradients averaged over the processes."""
        return module

    def accumulating(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Within this context, gradients accumulate without synchronization."""
        return nullcontext()


class _DistributedCluster(Cluster):
    def __init__(self, device: str) -> None:
        import torch
        from accelerate import Accelerator, DistributedDataParallelKwargs

        # Routing leaves different parameters unused in different processes.
        ddp_options = DistributedDataParallelKwargs(find_unused_parameters=True)
        uses_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
        self.accelerator = Accelerator(cpu=uses_cpu, mixed_precision="no", kwargs_handlers=[ddp_options])
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.device = "cpu" if uses_cpu else str(self.accelerator.device)
        console.quiet = self.rank > 0

    def gather[Item](self, item: Item) -> list[Item]:
        from accelerate.utils import gather_object

        return gather_object([item])

    def broadcast[Item](self, item: Item) -> Item:
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([item])[0]

    def average_scalars(self, *values: float) -> list[float]:
        import torch

        return self.mean(torch.tensor(values, dtype=torch.float32, device=self.device)).tolist()

    def mean(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, "sum") / self.size

    def broadcast_buffers(self, model: nn.Module) -> None:
        from accelerate.utils import broadcast

        broadcast(list(model.buffers()))

    def replicate(self, module: nn.Module) -> nn.Module:
        return self.accelerator.prepare_model(module, device_placement=False)

    def accumulating(self, module: nn.Module) -> AbstractContextManager[Any]:
        return self.accelerator.no_sync(module)


def join_cluster(device: str) -> Cluster:
    return _DistributedCluster(device) if _is_launched() else Cluster(device)
