"""Muon (Jordan et al., 2024) for a network's hidden matrices, with AdamW for its other weights.

PyTorch's own takes no convolutions, and cannot skip an update on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
_ITERATIONS = 4
_UPDATE_SIZE = 0.3  # the root mean square of an update, over the rate; AdamW's is about 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of matrices (N, R, C) near to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _channels_last(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1)


class Muon(torch.optim.AdamW):
    """Matrices of one shape share a group, and are orthogonalised together in `dtype`."""

    def __init__(
        self, matrices: Sequence[nn.Parameter], others: Sequence[nn.Parameter], dtype: torch.dtype, **adam: Any
    ) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        groups: list[dict[str, Any]] = [
            {"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes
        ]
        super().__init__([{"params": others}, *groups], fused=True, **adam)
        self.dtype = dtype
        for matrix in matrices:  # AdamW expects a step in every state that it loads
            self.state[matrix] = {"step": matrix.new_zeros(()), "momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups[1:]:
            self._step_matrices(group["params"], group["lr"], group["weight_decay"])
        return super().step(closure)

    def _step_matrices(self, matrices: list[Any], lr: float | Tensor, weight_decay: float) -> None:
        is_taken = 1 - getattr(self, "found_inf", matrices[0].new_zeros(()))
        directions = []
        for matrix in matrices:
            gradient = matrix.grad.nan_to_num_(0, 0, 0)
            matrix.grad = None  # so that AdamW passes over it
            momentum = self.state[matrix]["momentum"].lerp_(gradient, (1 - _MOMENTUM) * is_taken)
            directions.append(_channels_last(gradient.lerp_(momentum, _MOMENTUM)).flatten(1))
        stack = torch.stack(directions)
        stack /= torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-20
        rate = lr * is_taken
        updates = orthogonalised(stack.to(self.dtype)).float().mul_(_UPDATE_SIZE * max(stack.shape[1:]) ** 0.5 * rate)
        for matrix, update in zip(matrices, updates, strict=True):
            if weight_decay:
                matrix.mul_(1 - weight_decay * rate)
            _channels_last(matrix).sub_(update.reshape(_channels_last(matrix).shape))
