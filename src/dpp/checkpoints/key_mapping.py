"""The keys of this project's tensors in the authors' and MMDetection's checkpoints."""

import re
from collections.abc import Callable, Mapping

Rules = Mapping[str, str | Callable[[re.Match[str]], str]]

_STAGE_PARTS = {  # this project's key: (the authors', MMDetection's)
    "attention_norm": ("norm1", "attention_norm"),
    "attention": ("self_attn", "attention.attn"),
    "dynamic.generator": ("inst_interact.dynamic_layer", "instance_interactive_conv.dynamic_layer"),
    "dynamic.inner_norm": ("inst_interact.norm1", "instance_interactive_conv.norm_in"),
    "dynamic.outer_norm": ("inst_interact.norm2", "instance_interactive_conv.norm_out"),
    "dynamic.out": ("inst_interact.out_layer", "instance_interactive_conv.fc_layer"),
    "dynamic.out_norm": ("inst_interact.norm3", "instance_interactive_conv.fc_norm"),
    "dynamic_norm": ("norm2", "instance_interactive_conv_norm"),
    "ffn.0": ("linear1", "ffn.layers.0.0"),
    "ffn.2": ("linear2", "ffn.layers.1"),
    "ffn_norm": ("norm3", "ffn_norm"),
    "class_tower": ("cls_module", "cls_fcs"),
    "box_tower": ("reg_module", "reg_fcs"),
    "classify": ("class_logits", "fc_cls"),
    "regress": ("bboxes_delta", "fc_reg"),
}


def _create_stage_rules(prefix: str, column: int) -> Rules:
    return {
        rf"^stages\.(\d+)\.{key}\.": rf"{prefix}.\1.{file_keys[column]}."
        for key, file_keys in _STAGE_PARTS.items()
    }


AUTHORS_HEAD: Rules = {
    **_create_stage_rules("head.head_series", 0),
    r"^source\.boxes": "init_proposal_boxes.weight",
    r"^source\.embeddings": "init_proposal_features.weight",
    r"^selectors\.(\d+)\.": r"head.head_series.\1.score_predictor.",
    r"predictor\.attention": "predictor.self_attn",
    r"predictor\.layers": "predictor.out_conv",
    r"predictor\.dynamic": "predictor.linear_dy",
    r"predictor\.static": "predictor.linear_st",
}
DPP_ATTENTION: Rules = {r"attn\.out\.": "attn.proj."}
TORCH_ATTENTION: Rules = {r"attn\.qkv\.": "attn.in_proj_", r"attn\.out\.": "attn.out_proj."}

RESNET: Rules = {
    r"^trunk\.body\.(conv1|bn1)": r"backbone.bottom_up.stem.\1",
    r"^trunk\.body\.layer(\d)": lambda match: f"backbone.bottom_up.res{int(match[1]) + 1}",
    r"\.bn(\d)\.": r".conv\1.norm.",
    r"downsample\.0": "shortcut",
    r"downsample\.1": "shortcut.norm",
    r"^pyramid\.(lateral|output)s\.(\d)": lambda match: f"backbone.fpn_{match[1]}{int(match[2]) + 2}",
}

_FIRST_ENTRY_OF_GROUP = (1, 2, 4, 7, 11, 14, 17)
_FIRST_BLOCK = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_LATER_BLOCKS = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}


def _rename_mobilenet_block(match: re.Match[str]) -> str:
    entry = _FIRST_ENTRY_OF_GROUP[int(match[1])] + int(match[2])
    return f"backbone.body.{entry}.conv.{(_FIRST_BLOCK if entry == 1 else _LATER_BLOCKS)[match[3]]}"


MOBILENET: Rules = {
    r"^trunk\.body\.conv_stem": "backbone.body.0.0",
    r"^trunk\.body\.bn1": "backbone.body.0.1",
    r"^trunk\.body\.blocks\.(\d)\.(\d)\.(\w+)": _rename_mobilenet_block,
    r"^trunk\.final": "backbone.body.18",
    r"^pyramid\.laterals": "backbone.fpn.inner_blocks",
    r"^pyramid\.outputs": "backbone.fpn.layer_blocks",
}

MMDETECTION: Rules = {
    **_create_stage_rules("roi_head.bbox_head", 1),
    **TORCH_ATTENTION,
    r"^source\.boxes": "rpn_head.init_proposal_bboxes.weight",
    r"^source\.embeddings": "rpn_head.init_proposal_features.weight",
    r"^trunk\.body": "backbone",
    r"^pyramid\.laterals\.(\d)": r"neck.lateral_convs.\1.conv",
    r"^pyramid\.outputs\.(\d)": r"neck.fpn_convs.\1.conv",
}


def rename_key(rules: Rules, name: str) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
