"""Contrastive denoising (Zhang et al., 2023): the decoder restores perturbed objects, with no matching.

Shapes: B images, R groups, G objects per image, N = R·2·G queries. A group holds a positive query for
each object, then a negative one, which is perturbed further and must be classified as background.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dpp.routing.operators import FixedRoute
from dpp.training.losses import compute_stage_losses
from dpp.training.targets import Targets

if TYPE_CHECKING:
    from dpp.models.rt_detr.model import RtDetr, RtDetrContext


def compute_denoising_loss(
    model: RtDetr, embed_label: nn.Module, context: RtDetrContext, targets: Targets
) -> Tensor:
    config, device = model.config, targets.boxes.device
    object_count = min(targets.labels.shape[1], config.num_denoising)
    group_count = config.num_denoising // object_count
    queries = torch.arange(group_count * 2 * object_count, device=device)
    is_negative, groups = queries // object_count % 2, queries // (2 * object_count)
    objects = (queries % object_count).expand(len(targets.counts), -1)
    boxes, labels = targets.gather(objects)

    # Each corner moves by up to half the box's size for a positive, and by half to all of it for a negative.
    boxes = boxes / context.extent
    half_sizes = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2) / 2
    noise = (torch.rand_like(boxes) + is_negative[:, None]) * torch.randn_like(boxes).sign()
    start, end = (boxes + config.box_noise_scale * noise * half_sizes).clamp(0, 1).chunk(2, dim=2)
    references = torch.cat([(start + end) / 2, (end - start).abs()], dim=2)
    is_relabelled = torch.rand_like(boxes[..., 0]) < config.label_noise_ratio / 2
    noisy_labels = torch.where(is_relabelled, torch.randint_like(labels, config.num_labels), labels)
    embeddings = embed_label(noisy_labels.masked_fill(labels < 0, config.num_labels))

    zeros = references.new_zeros(*labels.shape, config.num_labels)
    proposals = model.create_queries(embeddings, references, zeros, zeros[..., :1], context.extent)
    context = replace(context, attention_bias=groups[:, None] == groups)
    route, outputs = FixedRoute.create_dense(labels), []
    for stage in range(model.stage_count):
        proposals = model.refine(stage, proposals, route, context)
        outputs.append(proposals)
    positive_count = group_count * sum(min(count, object_count) for count in targets.counts)
    return compute_stage_losses(
        torch.stack([output.logits for output in outputs]),
        torch.stack([output.boxes for output in outputs]),
        objects.masked_fill(is_negative.bool(), -1).expand(len(outputs), -1, -1),
        targets,
        context.sizes,
        positive_count,
        "quality",
    ).compute_total()
