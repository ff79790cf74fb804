"""The baseline, which is what the released code does: every operator on every proposal, then a mask.

It is eager float32 PyTorch with torchvision's RoIAlign, written apart from dpp's head. The tests use it as
their oracle, and the benchmarks as the baseline time.
"""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import roi_align

from dpp.data.preprocess import preprocess
from dpp.models.factory import normalize_images
from dpp.models.layers.ops import Linear
from dpp.routing.detector import Proposals


def with_plain_layers(model: nn.Module) -> nn.Module:
    """Swap dpp's linear layers for PyTorch's own, in place."""
    for module in model.modules():
        if isinstance(module, Linear):
            module.__class__ = nn.Linear
    return model


def compute_pyramid_maps(model, pixels: Tensor) -> list[Tensor]:
    return [level.features for level in model.pyramid(model.trunk(pixels), lazy=False)]


def _extract_rois(architecture, maps: list[Tensor], boxes: Tensor) -> Tensor:
    images = torch.arange(len(boxes), device=boxes.device).repeat_interleave(boxes.shape[1])
    boxes, levels, bins = boxes.flatten(0, 1), architecture.levels, architecture.roi_size
    sides = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    assigned = (
        (4 + torch.log2(sides / architecture.level4_box_side + 1e-8)).floor().clamp(levels[0], levels[-1])
    )
    rois = maps[0].new_zeros(len(boxes), maps[0].shape[1], bins, bins)
    for level, features in zip(levels, maps, strict=True):
        rows = (assigned == level).nonzero()[:, 0]
        indexed_boxes = torch.cat([images[rows, None], boxes[rows]], dim=1)
        rois[rows] = roi_align(
            features, indexed_boxes, bins, 2.0**-level, architecture.roi_samples, aligned=True
        ).to(rois.dtype)
    return rois.flatten(2).transpose(1, 2)


def _compute_attention(module, embeddings: Tensor, bias: Tensor | None = None) -> Tensor:
    query, key, value = module.qkv(embeddings).unflatten(2, (3, module.head_count, -1)).permute(2, 0, 3, 1, 4)
    return module.out(
        functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)
    )


def _choose_released_operators(selector, embeddings: Tensor, previous: Tensor) -> Tensor:
    hidden = selector.layers(embeddings + _compute_attention(selector.attention, embeddings))
    dynamic, static = selector.dynamic(hidden).argmax(-1) == 0, selector.static(hidden).argmax(-1) == 0
    return torch.where(previous == 2, 2, torch.where(dynamic, 0, torch.where(static, 1, 2)))


def run_masked_stage(
    stage, before: Proposals, maps, dynamic: Tensor, live: Tensor, overlaps: Tensor | None
) -> Proposals:
    architecture, conv = stage.architecture, stage.dynamic
    bias = None if overlaps is None else overlaps[:, None] * stage.overlap_bias
    attended = stage.attention_norm(
        before.embeddings + _compute_attention(stage.attention, before.embeddings, bias)
    )
    first, second = conv.generator(attended.flatten(0, 1)).chunk(2, dim=1)
    hidden = _extract_rois(architecture, maps, before.boxes.detach()) @ first.unflatten(
        1, (conv.channels, -1)
    )
    hidden = conv.inner_norm(hidden).relu_() @ second.unflatten(1, (-1, conv.channels))
    term = conv.out_norm(conv.out(conv.outer_norm(hidden).relu_().flatten(1))).relu().view_as(attended)
    embeddings = stage.dynamic_norm(attended + dynamic[..., None] * term)
    embeddings = stage.ffn_norm(embeddings + stage.ffn(embeddings))
    logits = stage.classify(stage.class_tower(embeddings)) + stage.is_residual * before.logits.detach()
    deltas, size = stage.regress(stage.box_tower(embeddings)), before.boxes[..., 2:] - before.boxes[..., :2]
    center = before.boxes[..., :2] + size * (1 + deltas[..., :2]) / 2
    size = (
        size
        * deltas[..., 2:].clamp(-(architecture.max_log_shrink or np.inf), architecture.max_log_growth).exp()
    )
    after = embeddings, torch.cat([center - size / 2, center + size / 2], dim=-1), logits
    return Proposals(
        *(torch.where(live[..., None], new, old) for new, old in zip(after, before[:3], strict=True))
    )


def run_masked_head(
    model,
    maps: list[Tensor],
    proposals: Proposals,
    routes: Tensor | None = None,
    overlaps: Tensor | None = None,
) -> tuple[list[Proposals], Tensor]:
    """Each stage's outputs and the operators [B, S, N]: `routes`, or else the released selectors' choices."""
    operators = torch.zeros(proposals.boxes.shape[:2], dtype=torch.long, device=proposals.boxes.device)
    outputs, stage_operators = [], []
    for index, stage in enumerate(model.stages):
        if routes is not None:
            operators = routes[:, index]
        elif str(index) in model.selectors:
            operators = _choose_released_operators(
                model.selectors[str(index)], proposals.embeddings, operators
            )
        proposals = run_masked_stage(
            stage, proposals, maps, (operators == 0).float(), operators != 2, overlaps
        )
        outputs.append(proposals)
        stage_operators.append(operators)
    return outputs, torch.stack(stage_operators, dim=1)


@torch.inference_mode()
def detect(spec, model, image: Image.Image) -> tuple[Tensor, Tensor]:
    """The whole masked model on a decoded image: every proposal's box in its pixels, and best score."""
    device = next(model.parameters()).device
    resized = torch.tensor(preprocess(image, spec.preprocessing), device=device)
    sizes = torch.tensor([resized.shape[:2]], device=device)
    maps = compute_pyramid_maps(model, normalize_images(resized[None], spec.preprocessing).contiguous())
    last = run_masked_head(model, maps, model.source([], sizes)[0])[0][-1]
    scale = torch.tensor(image.size, device=device) / sizes[0].flip(0)
    return last.boxes[0] * scale.repeat(2), last.logits[0].amax(1).sigmoid()


def transformers_detr():
    """The same for DETR, through transformers' own processor and model."""
    from transformers import AutoImageProcessor, DetrForObjectDetection

    processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()

    @torch.inference_mode()
    def run(image: Image.Image) -> tuple[Tensor, Tensor]:
        outputs = model(**processor(images=image, return_tensors="pt"))
        [result] = processor.post_process_object_detection(
            outputs, threshold=0, target_sizes=[image.size[::-1]]
        )
        return result["boxes"], result["scores"]

    return run
