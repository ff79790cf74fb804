"""Fusing frozen batch norms into the preceding convolutions, which saves a pass over every feature map."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any, override

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.ops import FrozenBatchNorm2d

from dpp.models.factory import Model


def fuse_conv_bn(model: Model, frozen: Container[nn.Module] | None = None) -> None:
    """Fuse each batch norm that is the only consumer of a convolution's output in `model.encode`.

    With `frozen`, for training, only those norms and each FrozenBatchNorm2d are fused, and the state dict
    keeps its keys; the model must be on its final device. Without it, the fusion is permanent.
    """
    norms = [
        module
        for module in model.modules()
        if type(module) is FrozenBatchNorm2d
        or (
            type(module) in (nn.BatchNorm2d, BatchNormAct2d)
            and module.affine
            and module.track_running_stats
            and (frozen is None or module in frozen)
        )
    ]
    if not norms:
        return
    replacements: dict[nn.Module, nn.Module] = {}
    for conv, norm in _find_conv_norm_pairs(model, norms):
        if frozen is None:
            weight, bias = _fuse_parameters(conv, *_compute_affine(norm))
            conv.weight, conv.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
            replacements[norm] = _get_activation(norm)
        else:
            replacements[norm] = fused_norm = FusedNorm(norm)
            replacements[conv] = FusedConv2d(conv, fused_norm)
    replace_modules(model, replacements)
    if frozen is not None:
        model.register_load_state_dict_post_hook(_refresh_fused_convs)


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(root.modules()):
        for name, child in parent.named_children():
            if child in replacements:
                setattr(parent, name, replacements[child])


def convert_frozen_norms(root: nn.Module, *norm_classes: type[nn.Module]) -> None:
    """Replace batch norms of `norm_classes` by torchvision's frozen ones, which have the same keys."""
    replacements: dict[nn.Module, nn.Module] = {}
    for module in root.modules():
        if isinstance(module, norm_classes):
            state, eps = module.state_dict(), module.eps if isinstance(module, nn.BatchNorm2d) else 1e-5
            replacements[module] = FrozenBatchNorm2d(len(state["weight"]), eps)
            replacements[module].load_state_dict(state)
    replace_modules(root, replacements)


class FusedNorm(nn.Module):
    """Holds the tensors of a norm that a `FusedConv2d` applies, and runs only the norm's activation."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        for name, parameter in norm.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        self.eps, self.act = norm.eps, _get_activation(norm)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.act(inputs)


class FusedConv2d(nn.Conv2d):
    """A convolution, which may be trainable, with a frozen norm applied to its weights."""

    def __init__(self, conv: Any, norm: FusedNorm) -> None:
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
        super().__init__(
            conv.in_channels, conv.out_channels, *geometry, padding_mode=conv.padding_mode, device="meta"
        )
        self.weight, self.bias = conv.weight, conv.bias
        self._norm = (norm,)  # in a tuple, so that its tensors are not registered twice
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        self._affine = _compute_affine(*self._norm)
        is_trainable = any(parameter.requires_grad for parameter in self.parameters())
        self._fused = None if is_trainable else _fuse_parameters(self, *self._affine)

    @override
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *(self._fused or _fuse_parameters(self, *self._affine)))


def _refresh_fused_convs(model: nn.Module, _: object) -> None:
    for module in model.modules():
        if isinstance(module, FusedConv2d):
            module.refresh()


def _get_activation(norm: nn.Module) -> nn.Module:
    return norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity()


def _compute_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the scale [C, 1, 1, 1] and the shift [C] that `norm` applies."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale[:, None, None, None], norm.bias - norm.running_mean * scale


def _fuse_parameters(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    return conv.weight * scale, shift if conv.bias is None else shift + conv.bias * scale.flatten()


class _UsageTracer(TorchFunctionMode):
    """Records which norms consume each convolution's output. Any other consumer is recorded as None."""

    def __init__(self) -> None:
        super().__init__()
        self.producers: dict[Tensor, nn.Conv2d] = {}
        self.edges: set[tuple[nn.Conv2d | None, nn.Module | None]] = set()
        self.is_inside_norm = False

    def record_conv(self, conv: nn.Conv2d, _: object, output: Tensor) -> None:
        self.producers[output] = conv

    def enter_norm(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.is_inside_norm = True
        self.edges.add((self.producers.get(inputs[0]), norm))

    def exit_norm(self, *_: object) -> None:
        self.is_inside_norm = False

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.is_inside_norm:
            for argument in (*args, *(kwargs or {}).values()):
                for value in argument if isinstance(argument, list | tuple) else [argument]:
                    if isinstance(value, Tensor) and value in self.producers:
                        self.edges.add((self.producers[value], None))
        return function(*args, **(kwargs or {}))


def _find_conv_norm_pairs(model: Model, norms: list[nn.Module]) -> list[tuple[nn.Conv2d, nn.Module]]:
    tracer, device = _UsageTracer(), next(model.parameters()).device
    hooks = [
        module.register_forward_hook(tracer.record_conv)
        for module in model.modules()
        if type(module) is nn.Conv2d
    ]
    hooks += [norm.register_forward_pre_hook(tracer.enter_norm) for norm in norms]
    hooks += [norm.register_forward_hook(tracer.exit_norm) for norm in norms]
    pixels, sizes = torch.zeros(1, 3, 64, 64, device=device), torch.tensor([[64, 64]], device=device)
    model.eval()
    with torch.no_grad(), tracer:
        model.encode(pixels, sizes)
    for hook in hooks:
        hook.remove()
    degrees = Counter(module for edge in tracer.edges for module in edge)
    return [
        (conv, norm)
        for conv, norm in tracer.edges
        if conv is not None and norm is not None and degrees[conv] == degrees[norm] == 1
    ]
