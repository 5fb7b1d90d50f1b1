"""StyleGAN2's convolutions and resampling, with cheap first and second derivatives.

R1 and path length differentiate a gradient. PyTorch's generic double backward for convolutions is slow,
so each operation here states its gradient as another ordinary forward operation.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.system.device import upload
from tcgan.system.memory_format import laid_out, safely_laid_out

Map = Callable[[Tensor], Tensor]


def from_host(values: np.ndarray, device: torch.device) -> Tensor:
    return upload(torch.tensor(values, dtype=torch.int64 if values.dtype.kind == "i" else torch.float32), device)


@contextmanager
def own_precision(device: torch.device) -> Iterator[torch.dtype]:
    """Suspend autocast, and yield the precision that it asked for."""
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
    with torch.autocast(device.type, enabled=False):
        yield dtype


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Map, adjoint: Map) -> Tensor:
        ctx.reverse = adjoint, function
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear_map(gradient, *ctx.reverse), None, None


def linear_map(x: Tensor, function: Map, adjoint: Map) -> Tensor:
    """Apply a fixed linear `function`. It and its `adjoint` serve as derivatives of every order."""
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _LinearMap.apply(x, function, adjoint)
    return function(x)


def constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep what `make` gives for each set of arguments, except in compiled code, which folds it away."""
    kept = cache(torch.inference_mode(False)(make))  # the same tensor also serves training
    return lambda *arguments: (make if torch.compiler.is_compiling() else kept)(*arguments)


@constant
def repeated(values: tuple[float, ...], counts: tuple[int, ...], device: torch.device) -> Tensor:
    pairs = zip(values, counts, strict=True)
    return torch.cat([torch.full([count], float(value), device=device) for value, count in pairs])


@constant
def _binomial(channels: int, gain: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    taps = (4 - (2 * torch.arange(4, device=device) - 3).abs()) / 8  # 1, 3, 3, 1, made without waiting for the device
    return (torch.outer(taps, taps) * gain).repeat(channels, 1, 1, 1).to(dtype)


def _filter(x: Tensor, gain: float, padding: int, stride: int = 1) -> Tensor:
    channels = x.shape[1]
    x = laid_out(x)
    taps = _binomial(channels, gain, x.dtype, x.device)
    return F.conv2d(x, taps, None, stride, padding, groups=channels)


def spread_out(x: Tensor, height: int, width: int) -> Tensor:
    """Put zeros between the pixels. Filtering that is up to 50 times faster than a transposed depthwise filter."""
    spread = x.new_zeros(x.shape[0], height, width, x.shape[1]).permute(0, 3, 1, 2)
    spread[:, :, ::2, ::2] = x
    return spread


def _filter_spread(x: Tensor, gain: float) -> Tensor:
    return _filter(spread_out(x, 2 * x.shape[2] - 1, 2 * x.shape[3] - 1), gain, padding=2)


def blur(x: Tensor, padding: int, gain: float = 1.0) -> Tensor:
    """Filter with [1, 3, 3, 1] along both axes."""
    return linear_map(x, partial(_filter, gain=gain, padding=padding), partial(_filter, gain=gain, padding=3 - padding))


def downsample(x: Tensor) -> Tensor:
    return linear_map(x, partial(_filter, gain=1.0, padding=1, stride=2), partial(_filter_spread, gain=1.0))


def upsample(x: Tensor) -> Tensor:
    return linear_map(x, partial(_filter_spread, gain=4.0), partial(_filter, gain=4.0, padding=1, stride=2))


@constant
def _pooling(side: int, wanted: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix (side, wanted) that averages the same spans as adaptive pooling does."""
    places = torch.arange(side, device=device)[:, None]
    spans = torch.arange(wanted, device=device)
    is_inside = ((places + 1) * wanted > spans * side) & (places * wanted < (spans + 1) * side)
    return (is_inside / is_inside.sum(dim=0)).to(dtype)


def pooled(x: Tensor, size: Sequence[int]) -> Tensor:
    """Adaptive average pooling as two products, which every device has for any size."""
    if x.shape[2:] == tuple(size):
        return x
    down, across = (_pooling(side, wanted, x.dtype, x.device) for side, wanted in zip(x.shape[2:], size, strict=True))
    return down.t() @ x @ across


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, transposed
        return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        stride, padding, transposed = ctx.geometry
        gradient = laid_out(gradient)
        if torch.is_grad_enabled():
            reverse = F.conv2d if transposed else F.conv_transpose2d
            return reverse(gradient, weight, None, stride, padding), None, None, None, None, None
        gradients = torch.ops.aten.convolution_backward(
            *(gradient, x, weight, [gradient.shape[1]], [stride] * 2, [padding] * 2, [1, 1]),
            *(transposed, [0, 0], 1, ctx.needs_input_grad[:3]),
        )
        return *gradients, None, None, None


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    transposed: bool = False,
) -> Tensor:
    """A convolution in `x`'s precision, whose stride must fit `x` exactly.

    Under `create_graph` only the gradient in `x` is taken, which is all that a regulariser needs.
    """
    x = safely_laid_out(x)
    weight = safely_laid_out(weight.to(x.dtype))
    bias = None if bias is None else bias.to(x.dtype)
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, stride, padding)
    return _Convolution.apply(x, weight, bias, stride, padding, transposed)
