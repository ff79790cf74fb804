"""Training batches. A batch depends only on the seed and its step, so a resumed run sees the same ones."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dpp.cluster import Cluster
from dpp.console import log_message
from dpp.data.dataset import Sample
from dpp.data.images import decode_reduced_image, get_transposed_size, open_image
from dpp.data.preprocess import compute_input_size
from dpp.errors import DppError
from dpp.models.factory import normalize_images
from dpp.spec import Preprocessing
from dpp.training.recipe import Recipe
from dpp.training.targets import Targets
from dpp.training.transforms import Example, apply_paper_augmentation, create_mosaic, resize_example

_MAX_CACHE_BYTES = 2**31
_BYTES_PER_PIXEL = 4  # Pillow pads RGB
_CACHED_SCALE = 1.3  # relative to the input: the detail that zooming in shows, and no more


class Batch(NamedTuple):
    pixels: Tensor  # [B, 3, H, W]
    sizes: Tensor  # [B, 2] height and width without padding
    targets: Targets
    indices: list[int]  # of the samples
    source_images: Tensor | None = None  # uint8 [B, H', W', 3]: `pixels` at a higher resolution

    @property
    def object_count(self) -> int:
        return sum(self.targets.counts)

    def to(self, device: torch.device) -> Batch:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Batch:
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Batch:
        targets = Targets(function(self.targets.boxes), function(self.targets.labels), self.targets.counts)
        source_images = None if self.source_images is None else function(self.source_images)
        return Batch(function(self.pixels), function(self.sizes), targets, self.indices, source_images)


class Order(NamedTuple):
    step: int
    mosaic: bool
    side: int | None = None  # the long side to which a mosaic scales its images, if not the input's


class Batches:
    """Divides a step's images among the ranks, and in each into `accumulation` micro-batches. Thread-safe."""

    def __init__(
        self, samples: Sequence[Sample], preprocessing: Preprocessing, recipe: Recipe, cluster: Cluster
    ) -> None:
        self.samples, self.preprocessing, self.recipe = samples, preprocessing, recipe
        self.micro_batch_size = recipe.get_micro_batch_size(cluster.size)
        self.micro_batch_indices = range(
            cluster.rank * recipe.accumulation, (cluster.rank + 1) * recipe.accumulation
        )
        sizes = [compute_input_size(sample.width, sample.height, preprocessing) for sample in samples]
        # Mosaics share one canvas of the median input's shape, which wastes no work on padding.
        self.median_size = np.median(sizes, axis=0)
        # Mosaics are rendered at this multiple of the input's size, for a model that reads source images.
        self.render_scale = (recipe.augmentation == "mosaic" and preprocessing.source_scale) or 1
        self.class_weights = None
        if recipe.window_size:
            labels = np.concatenate([sample.labels[sample.counted] for sample in samples])
            self.class_weights = np.bincount(labels).clip(min=1) ** -0.5
        # The first samples, not the first that are read, so that a resumed run resizes the same ones.
        pixel_counts = np.cumsum([math.prod(self._get_cached_size(sample)) for sample in samples])
        self.cacheable_count = int((_BYTES_PER_PIXEL * pixel_counts <= _MAX_CACHE_BYTES).sum())
        self.cache: dict[int, Example] = {}
        self.corrupt_indices: set[int] = set()
        self.lock = threading.Lock()

    def __getitem__(self, order: Order) -> list[Batch]:
        sample_count, batch_size, seed = len(self.samples), self.recipe.batch_size, self.recipe.seed
        positions = range(order.step * batch_size, (order.step + 1) * batch_size)
        indices = [
            int(_get_permutation(sample_count, seed, position // sample_count)[position % sample_count])
            for position in positions
        ]
        # Without a full cache, mosaics reuse the step's own images, so that each is decoded once.
        mosaic_indices = range(sample_count) if self.cacheable_count == sample_count else indices
        load_example = cache(self._load_example)

        def create_example(index: int, position: int) -> Example:
            random, example = np.random.default_rng([seed, position]), load_example(index)
            if self.recipe.augmentation == "paper":
                return apply_paper_augmentation(example, self.preprocessing, random)
            if self.recipe.augmentation == "none":
                return example
            examples = [example]
            if order.mosaic and random.random() < self.recipe.mosaic_share:
                examples += (
                    load_example(mosaic_indices[i]) for i in random.integers(len(mosaic_indices), size=3)
                )
            return create_mosaic(
                examples,
                canvas_size,
                side,
                self.recipe.zoom,
                random,
                self.class_weights,
                self.recipe.color_jitter,
            )

        input_side = order.side or self.preprocessing.long_side
        side = input_side * self.render_scale
        canvas_size = self._compute_canvas_size(input_side, is_final=not order.mosaic)
        size = self.micro_batch_size
        slices = (slice(index * size, (index + 1) * size) for index in self.micro_batch_indices)
        return [
            self._collate(
                list(map(create_example, indices[rows], positions[rows], strict=True)), indices[rows]
            )
            for rows in slices
        ]

    def _compute_canvas_size(self, long_side: int, is_final: bool) -> tuple[int, int]:
        size = self.median_size * long_side / self.preprocessing.long_side
        # Where whole images are affordable, the last steps show them, and so the largest objects uncut.
        if (window := self.recipe.window_size) and not (is_final and long_side <= 2 * window):
            size = np.minimum(size, window)
        width, height = (32 * math.ceil(length / 32) * self.render_scale for length in size)
        return width, height

    def _collate(self, rendered: Sequence[Example], indices: list[int]) -> Batch:
        scale = self.render_scale
        examples = [Example(image.reduce(scale), boxes / scale, labels) for image, boxes, labels in rendered]
        sizes = np.array([example.image.size[::-1] for example in examples])
        pixels = normalize_images(_stack_images(examples, sizes.max(0)), self.preprocessing)
        for index in np.flatnonzero((sizes < sizes.max(0)).any(1)):
            height, width = sizes[index]
            pixels[index, :, height:] = pixels[index, :, :, width:] = 0
        _, boxes, labels = zip(*examples, strict=True)
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        source_images = None
        if self.preprocessing.source_scale:
            source_images = _stack_images(rendered, np.multiply(pixels.shape[2:], scale))
        return Batch(
            pixels, torch.from_numpy(sizes), Targets.from_images(boxes, labels), indices, source_images
        )

    def _get_cached_size(self, sample: Sample) -> tuple[int, int]:
        width, height = compute_input_size(sample.width, sample.height, self.preprocessing)
        if self.recipe.augmentation == "none":
            return width, height
        scale = _CACHED_SCALE * self.render_scale
        if sample.width <= scale * width and self.preprocessing.resize != "stretch":
            return sample.width, sample.height
        return round(scale * width), round(scale * height)

    def _load_example(self, index: int) -> Example:
        """Return the example at `index` or, if its image is corrupt, the next readable one."""
        for offset in range(len(self.samples)):
            candidate = (index + offset) % len(self.samples)
            if candidate in self.corrupt_indices:
                continue
            try:
                return self.cache.get(candidate) or self._read_example(candidate)
            except DppError as error:
                with self.lock:
                    if candidate not in self.corrupt_indices:
                        self.corrupt_indices.add(candidate)
                        log_message(f"Skipping a training image: {error}")
        raise DppError(f"None of the {len(self.samples)} training images can be read; see `dpp data check`")

    def _read_example(self, index: int) -> Example:
        sample, is_augmented = self.samples[index], self.recipe.augmentation != "none"
        size = self._get_cached_size(sample)
        with open_image(sample.path) as opened:
            full_size = get_transposed_size(opened)
            max_factor = min(np.divide(full_size, size)) if is_augmented else 1
            image = decode_reduced_image(opened, sample.path, max_factor)
        boxes = sample.boxes[sample.counted] * np.tile(np.divide(image.size, full_size), 2)
        example = Example(image, boxes, sample.labels[sample.counted])
        is_cached = index < self.cacheable_count
        if not is_augmented:
            example = resize_example(example, size)
        elif is_cached:  # otherwise only the regions that augmentation shows are resized
            # Augmentation resizes again, and two bilinear passes would blur more than inference does.
            example = resize_example(example, size, Image.Resampling.BICUBIC)
        if is_cached:
            self.cache[index] = example
        return example


def _stack_images(examples: Sequence[Example], shape: np.ndarray) -> Tensor:
    """uint8 [B, H, W, 3], padded at the bottom and the right to the height and width `shape`."""
    images = np.zeros((len(examples), *shape, 3), dtype=np.uint8)
    for row, (image, _, _) in zip(images, examples, strict=True):
        row[: image.height, : image.width] = image
    return torch.from_numpy(images)


@lru_cache(maxsize=2)
def _get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 1]).permutation(count)
