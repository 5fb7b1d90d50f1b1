"""The GAN's loss terms."""

import torch
from torch import Tensor
from torch.nn import functional as F

_RANGE_WEIGHT = 10


def weighted_heads(values: Tensor, weights: Tensor) -> Tensor:
    """Sum two heads' values (N, 2, …) with their weights (2,). A single head's are taken as they are."""
    return values.squeeze(1) if values.shape[1] == 1 else (values.movedim(1, -1) * weights).sum(dim=-1)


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
    return _RANGE_WEIGHT * F.mse_loss(images, images.detach().clamp(-1, 1))


def _gradient(output: Tensor, inputs: Tensor) -> Tensor:
    # The forward pass chose each operation's precision; autocast must not choose again on the way back.
    with torch.autocast(output.device.type, enabled=False):
        return torch.autograd.grad(output, inputs, create_graph=True)[0]


def r1_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """The squared norm of each image's logit's gradient."""
    return _gradient(logits.sum(), images).square().sum(dim=(1, 2, 3))


def path_lengths(images: Tensor, styles: Tensor, direction: Tensor) -> Tensor:
    """The root mean square speed at which each image moves along `direction` as its styles change."""
    return _gradient((images * direction).sum(), styles).square().sum(dim=2).mean(dim=0).sqrt()
