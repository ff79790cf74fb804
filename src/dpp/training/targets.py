"""The labelled objects of a batch, padded so that losses need no loop over images.

Shapes: B images, G the most objects in one image (at least 1), N rows to look up.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Targets(NamedTuple):
    boxes: Tensor  # [B, G, 4] in pixels of the input; padding is 0
    labels: Tensor  # [B, G]; padding is -1
    counts: tuple[int, ...]  # on the host, so that reading them never waits for the device

    @classmethod
    def from_images(cls, boxes: Sequence[ArrayLike | Tensor], labels: Sequence[ArrayLike | Tensor]) -> Self:
        label_rows = [torch.as_tensor(row) for row in labels]
        counts = tuple(map(len, label_rows))
        shape = len(counts), max(1, *counts)
        targets = cls(torch.zeros(*shape, 4), torch.full(shape, -1), counts)
        for index, count in enumerate(counts):
            targets.boxes[index, :count] = torch.as_tensor(boxes[index])
            targets.labels[index, :count] = label_rows[index]
        return targets

    def get_image(self, index: int) -> tuple[Tensor, Tensor]:
        """Return one image's boxes and labels, without padding."""
        count = self.counts[index]
        return self.boxes[index, :count], self.labels[index, :count]

    def gather(self, objects: Tensor) -> tuple[Tensor, Tensor]:
        """Return the boxes and labels at the indices `objects` [..., B, N]. Index -1 gives label -1."""
        images = torch.arange(len(self.counts), device=objects.device)[:, None]
        return self.boxes[images, objects], self.labels[images, objects].masked_fill(objects < 0, -1)
