"""The GAN's loss terms."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def logistic_loss(logits: Tensor, transition: float) -> Tensor:
    """The cost of `logits` (N, heads) not saying "real": L(s_u) + λ·L(s_c), or L of a single head."""
    per_head = F.softplus(-logits).mean(dim=0)
    return per_head[0] if len(per_head) == 1 else per_head[0] + transition * per_head[1]


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # The forward pass chose each operation's precision; autocast must not choose again on the way back.
    with torch.autocast(output.device.type, enabled=False):
        return torch.autograd.grad(output, inputs, create_graph=True)


def r1_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """Per image, the squared norm of the first head's gradient."""
    (gradient,) = _gradients(logits[:, 0].sum(), [images])
    return gradient.square().sum(dim=(1, 2, 3))


def path_lengths(images: Tensor, styles: Sequence[Tensor], direction: Tensor) -> Tensor:
    """Per image, how fast it moves along `direction` as its styles change: their root mean square."""
    gradients = _gradients((images * direction).sum(), styles)
    return torch.stack(gradients).square().sum(dim=2).mean(dim=0).sqrt()
