"""The GAN's loss terms."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_RANGE_WEIGHT = 10


def weighted_heads(values: Tensor, weights: tuple[float | Tensor, float | Tensor]) -> Tensor:
    """Sum two heads' values (N, 2, …) with their weights. A single head's are taken as they are."""
    return values[:, 0] if values.shape[1] == 1 else weights[0] * values[:, 0] + weights[1] * values[:, 1]


def adversarial_loss(logits: Tensor, kind: str, of_generator: bool = False) -> Tensor:
    """The loss of each logit that should say "real": the non-saturating logistic loss, or the hinge loss."""
    if kind == "logistic":
        return F.softplus(-logits)
    return -logits if of_generator else F.relu(1 - logits)


def lecam_penalty(real: Tensor, fake: Tensor, real_anchor: Tensor, fake_anchor: Tensor) -> Tensor:
    """Tseng et al. (2021): how far each side's logits lie beyond the other side's running mean."""
    return F.relu(real - fake_anchor).square().mean() + F.relu(real_anchor - fake).square().mean()


def margin_penalty(images: Tensor, coverage: Tensor) -> Tensor:
    """The mean excess over `coverage` (H, W), where no real image is solid. Patches tell little of their place."""
    is_margin = coverage < 1
    return ((images[:, -1] + 1 - coverage).relu() * is_margin).sum(dim=(1, 2)).mean() / is_margin.sum().clamp(min=1)


def range_penalty(images: Tensor) -> Tensor:
    """Pretrained features go blind far outside [-1, 1], so a generator that strays there would never come back."""
    return _RANGE_WEIGHT * F.relu(images.abs() - 1).square().mean()


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # The forward pass chose each operation's precision; autocast must not choose again on the way back.
    with torch.autocast(output.device.type, enabled=False):
        return torch.autograd.grad(output, inputs, create_graph=True)


def r1_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """The squared norm of each image's logit's gradient."""
    (gradient,) = _gradients(logits.sum(), [images])
    return gradient.square().sum(dim=(1, 2, 3))


def path_lengths(images: Tensor, styles: Sequence[Tensor], direction: Tensor) -> Tensor:
    """The root mean square speed at which each image moves along `direction` as its styles change."""
    gradients = _gradients((images * direction).sum(), styles)
    return torch.stack(gradients).square().sum(dim=2).mean(dim=0).sqrt()
