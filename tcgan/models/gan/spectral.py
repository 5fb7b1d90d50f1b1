"""Spectral normalisation (Miyato et al., 2018) of many convolutions at once.

PyTorch's own takes a dozen small operations a layer, and makes a class for each one, which the compiler cannot reuse.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.system.memory_format import safely_laid_out

_FIRST_ITERATIONS = 15


class SpectralConvolution(nn.Module):
    """A 3×3 convolution's weights and singular vectors, under the names that PyTorch and stored runs give them."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        plain = nn.Conv2d(inputs, outputs, 3)
        self.bias: Any = plain.bias
        matrix = plain.weight.detach().flatten(1)
        left, right = (F.normalize(torch.randn(size), dim=0) for size in matrix.shape)
        for _ in range(_FIRST_ITERATIONS):
            left = F.normalize(matrix @ right, dim=0)
            right = F.normalize(left @ matrix, dim=0)
        vectors = nn.Module()
        vectors.register_buffer("_u", left)
        vectors.register_buffer("_v", right)
        weight = nn.ModuleDict({"0": vectors})
        weight.original = plain.weight
        self.parametrizations: Any = nn.ModuleDict({"weight": weight})


def normalised_filters(layers: Sequence[SpectralConvolution], dtype: torch.dtype) -> list[Tensor]:
    """Each layer's weight in `dtype`, after a step of the power iteration if they are being trained."""
    stores = [layer.parametrizations["weight"] for layer in layers]
    is_trained = layers[0].training and layers[0].bias.requires_grad
    weights: dict[int, Tensor] = {}
    for shape in dict.fromkeys(tuple(store.original.shape) for store in stores):
        places = [place for place, store in enumerate(stores) if store.original.shape == shape]
        alike = _normalised([stores[place] for place in places], is_trained).permute(0, 1, 3, 4, 2)
        weights |= dict(zip(places, alike.to(dtype, memory_format=torch.contiguous_format), strict=True))
    return [safely_laid_out(weights[place].permute(0, 3, 1, 2)) for place in range(len(layers))]


def _unit(columns: Tensor) -> Tensor:
    return columns / torch.linalg.vector_norm(columns, dim=1, keepdim=True)


def _normalised(stores: Sequence[Any], is_training: bool) -> Tensor:
    with torch.autocast(stores[0].original.device.type, enabled=False):
        weights = torch.stack([store.original for store in stores])
        matrices = weights.flatten(2)
        kept = [store["0"]._u for store in stores], [store["0"]._v for store in stores]
        with torch.no_grad():
            left, right = (torch.stack(vectors)[:, :, None] for vectors in kept)
            if is_training:
                left = _unit(matrices @ right)
                right = _unit(matrices.mT @ left)
                torch._foreach_copy_([*kept[0], *kept[1]], [*left[:, :, 0], *right[:, :, 0]])
        return (matrices / (left.mT @ (matrices @ right))).view_as(weights)
