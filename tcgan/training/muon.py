"""Muon (Jordan et al., 2024) for a network's hidden matrices, with AdamW for its other weights.

PyTorch's own takes no convolutions, and cannot skip an update on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tcgan.system.device import resolve_precision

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
    """Matrices of one shape share a group, and are orthogonalised together, in bf16 if `precision` is that."""

    def __init__(
        self,
        matrices: Sequence[nn.Parameter],
        others: Sequence[nn.Parameter],
        precision: str,
        momentum: float = 0.95,
        **adam: Any,
    ) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        groups: list[dict[str, Any]] = [
            {"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes
        ]
        super().__init__([{"params": others}, *groups], fused=True, **adam)
        self.dtype = torch.bfloat16 if resolve_precision(precision) == "bf16" else torch.float32
        self.momentum = momentum
        for matrix in matrices:  # AdamW expects a step in every state that it loads
            self.state[matrix] = {"step": matrix.new_zeros(()), "momentum": torch.zeros_like(matrix)}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        is_taken = 1 - getattr(self, "found_inf", torch.zeros(()))
        for group in self.param_groups[1:]:
            self._step_matrices(group["params"], group["lr"], group["weight_decay"], is_taken)
        return super().step(closure)

    def _step_matrices(self, matrices: list[Any], lr: float | Tensor, weight_decay: float, is_taken: Tensor) -> None:
        stack = torch.stack([_channels_last(matrix.grad) for matrix in matrices]).nan_to_num_(0, 0, 0)
        for matrix in matrices:
            matrix.grad = None  # so that AdamW passes over it
        if self.momentum:
            kept = [_channels_last(self.state[matrix]["momentum"]) for matrix in matrices]
            momenta = torch.stack(kept).lerp_(stack, (1 - self.momentum) * is_taken)
            torch._foreach_copy_(kept, list(momenta))
            stack.lerp_(momenta, self.momentum)
        flat = stack.flatten(2)
        flat /= torch.linalg.vector_norm(flat, dim=(1, 2), keepdim=True) + 1e-20
        size = _UPDATE_SIZE * max(flat.shape[1:]) ** 0.5 * lr * is_taken
        updates = orthogonalised(flat.to(self.dtype)) * size.view(1)  # a size with an axis makes the product float32
        if weight_decay:
            torch._foreach_mul_(matrices, 1 - weight_decay * lr * is_taken)
        torch._foreach_sub_(list(map(_channels_last, matrices)), list(updates.reshape(stack.shape)))
