"""A last stage whose g0 reads a proposal's crop of the full-resolution image. g1 and g2 do nothing.

Shapes: B images, N proposals, L live rows, G dynamic rows, K classes, P pixels per side of a crop.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dpp.models.boxes import from_centre
from dpp.models.layers.backbone import Backbone
from dpp.models.layers.ops import Linear, create_constant
from dpp.routing.cost import Prices, count_macs, linear_macs
from dpp.routing.detector import Proposals, add_dynamic
from dpp.routing.operators import Route
from dpp.spec import Preprocessing

CROP_SIDE = 64
_CONTEXT_FACTOR, _CONTEXT_PIXELS = 1.7, 6  # a crop's side, from its box's side in input pixels
_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
_REDUCED_CHANNELS = (16, 64)  # at strides 8 and 16
_HIDDEN_WIDTH = 256
_IMAGENET = Preprocessing()


class SourceImages(NamedTuple):
    pixels: Tensor  # [B, H, W, 3] uint8
    scales: Tensor  # [B, 2] source pixels per input pixel, along x and y


def extract_crops(images: Tensor, regions: Tensor, image_indices: Tensor) -> Tensor:
    """[G, 3, P, P] bilinear samples of `regions` [G, 4] in `images` [B, H, W, 3], repeating the border.

    Only the sampled pixels are converted to float, so the cost does not depend on the images' size.
    """
    height, width = images.shape[1:3]
    fractions = (torch.arange(CROP_SIDE, device=regions.device) + 0.5) / CROP_SIDE
    points = regions[:, :2, None] + (regions[:, 2:] - regions[:, :2])[..., None] * fractions - 0.5
    # `where` also replaces a diverged model's NaN, which must not become an index.
    last = create_constant([width - 1, height - 1], regions.device).to(points.dtype)[:, None]
    points = torch.minimum(torch.where(points > 0, points, 0.0), last)
    low, shape = points.floor(), (-1, 2, 2 * CROP_SIDE)  # ONNX cannot flatten a tensor with G = 0
    indices = torch.stack([low, torch.minimum(low + 1, last)], dim=3).view(shape).long()
    weights = 2 * torch.stack([1 - (points - low), points - low], dim=3).view(shape)
    rows = (image_indices[:, None] * height + indices[:, 1]) * width
    taps = images.reshape(-1, 3).index_select(0, (rows[:, :, None] + indices[:, 0, None]).flatten())
    taps = taps.view(-1, 2 * CROP_SIDE, 2 * CROP_SIDE, 3).permute(0, 3, 1, 2).float()
    return nn.functional.avg_pool2d(taps * (weights[:, 1, :, None] * weights[:, 0, None])[:, None], 2)


class CropEncoder(nn.Module):
    """Maps crops [G, 3, P, P] of 0 to 255 to features, and to box offsets in units of the crop's size."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.backbone = Backbone(_BACKBONE, (3, 4), final_conv=False, pretrained=pretrained)
        del self.backbone.body.blocks[3:]  # stride 32 would hold most of the weights, for a 2×2 map
        self.reduce, feature_count = nn.ModuleList(), 0
        for level, inputs, outputs in zip((3, 4), self.backbone.channels, _REDUCED_CHANNELS, strict=True):
            self.reduce.append(nn.Sequential(nn.Conv2d(inputs, outputs, 1), nn.ReLU()))
            feature_count += outputs * (CROP_SIDE // 2**level) ** 2
        self.hidden = nn.Sequential(
            *_create_layer(feature_count, _HIDDEN_WIDTH), *_create_layer(_HIDDEN_WIDTH, _HIDDEN_WIDTH)
        )
        self.regress = _create_zero_linear(_HIDDEN_WIDTH, 4)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = (
            create_constant(values, crops.device).view(3, 1, 1) for values in (_IMAGENET.mean, _IMAGENET.std)
        )
        maps = self.backbone(((crops - mean) / std).contiguous(memory_format=torch.channels_last))
        reduced = [layer(features).flatten(1) for layer, features in zip(self.reduce, maps, strict=True)]
        hidden = self.hidden(torch.cat(reduced, dim=1))
        return hidden, 0.1 * self.regress(hidden).float()


class CropStage(nn.Module):
    def __init__(self, width: int, class_count: int, pretrained: bool) -> None:
        super().__init__()
        self.encoder = CropEncoder(pretrained)
        # It reads the embedding too, which alone knows whether another proposal covers the same object.
        self.class_tower = nn.Sequential(*_create_layer(_HIDDEN_WIDTH + width, width))
        self.classify = _create_zero_linear(width, class_count)
        self.macs = count_macs(self.encoder, 3, CROP_SIDE, CROP_SIDE) + linear_macs(
            self.class_tower, self.classify
        )

    def forward(self, proposals: Proposals, route: Route, source: SourceImages) -> Proposals:
        embeddings, boxes = route.take_live(proposals.embeddings), route.take_live(proposals.boxes).detach()

        def compute_corrections(rows: Tensor) -> Tensor:
            """[G, 4 + K] to add to the boxes and the logits."""
            image_indices, (low, high) = route.live[rows] // proposals.boxes.shape[1], boxes[rows].chunk(2, 1)
            crop_size = (high - low) * _CONTEXT_FACTOR + _CONTEXT_PIXELS
            regions = from_centre((low + high) / 2, crop_size) * source.scales[image_indices].repeat(1, 2)
            hidden, offsets = self.encoder(extract_crops(source.pixels, regions, image_indices))
            logits = self.classify(
                self.class_tower(torch.cat([hidden, embeddings[rows].to(hidden.dtype)], dim=1))
            )
            max_inset = 0.45 * (high - low)  # so that opposite sides cannot cross
            low_offsets, high_offsets = offsets[:, :2] * crop_size, offsets[:, 2:] * crop_size
            return torch.cat(
                [low_offsets.minimum(max_inset), high_offsets.maximum(-max_inset), logits.float()], dim=1
            )

        previous = torch.cat([boxes, route.take_live(proposals.logits).detach().float()], dim=1)
        # Without the gate, whose gradient would need a crop for every g1 row too.
        refined = add_dynamic(previous, replace(route, gate=None), compute_corrections)
        return proposals.updated(route, Proposals(embeddings, refined[:, :4], refined[:, 4:]))

    def compute_prices(self) -> Prices:
        return Prices(dynamic=self.macs, static=0, shared=0)


def _create_layer(input_width: int, output_width: int) -> list[nn.Module]:
    return [Linear(input_width, output_width), nn.LayerNorm(output_width), nn.ReLU()]


def _create_zero_linear(input_width: int, output_width: int) -> Linear:
    layer = Linear(input_width, output_width)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
