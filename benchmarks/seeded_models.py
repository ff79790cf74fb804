"""`save_pretrained` directories of transformers' D-FINE and RT-DETR classes, with seeded random weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from transformers import AutoConfig, AutoModelForObjectDetection, RTDetrImageProcessorPil

_HGNET_B0 = {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 16, 16],
    "stage_in_channels": [16, 64, 256, 512],
    "stage_mid_channels": [16, 32, 64, 128],
    "stage_out_channels": [64, 256, 512, 1024],
    "hidden_sizes": [64, 256, 512, 1024],
    "stage_num_blocks": [1, 1, 2, 1],
    "stage_numb_of_layers": [3, 3, 3, 3],
    "use_learnable_affine_block": True,
}
# The architectures of the D-FINE and RT-DETR papers.
CONFIGS: dict[str, dict[str, Any]] = {
    "dfine-n": {
        "model_type": "d_fine",
        "backbone_config": {**_HGNET_B0, "out_indices": [3, 4]},
        "encoder_in_channels": [512, 1024],
        "feat_strides": [16, 32],
        "encoder_hidden_dim": 128,
        "encoder_ffn_dim": 512,
        "encode_proj_layers": [1],
        "hidden_expansion": 0.34,
        "depth_mult": 0.5,
        "d_model": 128,
        "decoder_in_channels": [128, 128],
        "decoder_ffn_dim": 512,
        "num_feature_levels": 2,
        "decoder_n_points": [6, 6],
        "decoder_layers": 3,
    },
    "dfine-s": {
        "model_type": "d_fine",
        "backbone_config": {**_HGNET_B0, "out_indices": [2, 3, 4]},
        "encoder_in_channels": [256, 512, 1024],
        "hidden_expansion": 0.5,
        "depth_mult": 0.34,
        "decoder_n_points": [3, 6, 3],
        "decoder_layers": 3,
    },
    "rtdetr-r18": {
        "model_type": "rt_detr_v2",
        "backbone_config": {
            "model_type": "rt_detr_resnet",
            "layer_type": "basic",
            "depths": [2, 2, 2, 2],
            "hidden_sizes": [64, 128, 256, 512],
            "out_indices": [2, 3, 4],
        },
        "encoder_in_channels": [128, 256, 512],
        "hidden_expansion": 0.5,
        "decoder_layers": 3,
    },
}
_TINY = {
    "num_labels": 5,
    "num_queries": 40,
    "num_denoising": 8,
    "encoder_in_channels": [16, 24, 32],
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 48,
    "encoder_attention_heads": 2,
    "hidden_expansion": 0.5,
    "d_model": 32,
    "decoder_in_channels": [32, 32, 32],
    "decoder_ffn_dim": 128,
    "decoder_attention_heads": 4,
    "decoder_layers": 3,
    "backbone_config": {
        **CONFIGS["rtdetr-r18"]["backbone_config"],
        "embedding_size": 8,
        "depths": [1, 1, 1, 1],
        "hidden_sizes": [8, 16, 24, 32],
    },
}
_TINY_HGNET = {
    **_HGNET_B0,
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 8, 16, 24],
    "stage_mid_channels": [8, 8, 8, 8],
    "stage_out_channels": [8, 16, 24, 32],
    "hidden_sizes": [8, 16, 24, 32],
    "stage_numb_of_layers": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
TINY_CONFIGS = {
    "rt_detr": {**_TINY, "model_type": "rt_detr"},
    "rt_detr_v2": {**_TINY, "model_type": "rt_detr_v2"},
    "d_fine": {
        **_TINY,
        "model_type": "d_fine",
        "backbone_config": _TINY_HGNET,
        "depth_mult": 0.34,
        "decoder_n_points": [3, 6, 3],
    },
}


def _calibrate_norm(norm: Any, inputs: tuple[torch.Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.1 * variance.mean())


@torch.no_grad()
def save_seeded_model(directory: Path, config: dict[str, Any], **processor_options: Any) -> Path:
    """transformers' own initialization zeroes some layers and lets activations vanish, which hides errors."""
    torch.manual_seed(0)
    config = {"num_labels": 80, **copy.deepcopy(config)}  # transformers modifies the nested dictionary
    model = AutoModelForObjectDetection.from_config(AutoConfig.for_model(**config))
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.weight.normal_(std=module.weight[0].numel() ** -0.5)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and name.endswith(("weight", "bias", "lab.scale")):
            tensor += 0.1 * torch.randn_like(tensor)
        if name.endswith("layers.0.conv2.lab.scale"):  # trained scales take either sign
            tensor.neg_()
        if "bbox" in name and name.endswith("2.weight"):  # keeps the boxes near their anchors
            tensor *= 0.3
    for module in model.modules():
        if "running_var" in dict(module.named_buffers(recurse=False)):
            module.register_forward_pre_hook(_calibrate_norm)
    photo = Image.open(Path(__file__).parents[1] / "examples" / "coffee.jpg")
    processor = RTDetrImageProcessorPil(**processor_options)
    model.eval()(**processor(images=photo, return_tensors="pt"))
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
