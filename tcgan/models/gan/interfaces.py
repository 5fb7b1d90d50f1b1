"""What the objective asks of a generator and a discriminator, and how a plug-in's plain networks provide it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.shape import ImageShape
from tcgan.errors import InputError
from tcgan.models.networks import check_output
from tcgan.system.memory_format import laid_out


class BaseGenerator(nn.Module):
    """A `mapping` from z and labels to a style, and a `synthesis` from a style for each layer to images."""

    latent_dim: int
    mapping: Any
    synthesis: Any

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Draw images (N, C, H, W) in about [-1, 1] from z (N, `latent_dim`) and labels (N,), with constant noise."""
        labels = z.new_zeros(z.shape[0], dtype=torch.int64) if labels is None else labels
        styles = [self.mapping(z, labels)] * self.synthesis.style_count
        return self.synthesis(styles, self.synthesis.constant_noise())


class BaseDiscriminator(nn.Module):
    """Three stages: a fixed `preprocess`, a `trunk` that never sees the labels, and `heads` that do."""

    def preprocess(self, images: Tensor) -> Tensor:
        return laid_out(images)

    def trunk(self, inputs: Tensor, parts: int = 1) -> Tensor:
        """Compute features. `inputs` may stack `parts` batches of equal size, which then do not see each other."""
        raise NotImplementedError

    def heads(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute logits (N, heads, …). Of two heads, the first is unconditional."""
        raise NotImplementedError


class _OneHotMapping(nn.Module):
    """Puts z beside the one-hot label times λ, so that any generator has the transition."""

    transition: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.register_buffer("transition", torch.ones(()))

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([z, self.transition * F.one_hot(labels, self.classes)], dim=1) if self.classes else z


class _PluginSynthesis(nn.Module):
    style_count = 1

    def __init__(self, network: Any, shape: ImageShape) -> None:
        super().__init__()
        self.network = network
        self.shape = shape

    def constant_noise(self) -> list[Tensor]:
        return []

    def forward(self, styles: Sequence[Tensor], noise: Sequence[Tensor]) -> Tensor:
        z, classes = styles[0].tensor_split([self.network.latent_dim], dim=1)
        return check_output("generator", self.network(z, classes), (z.shape[0], *self.shape.channels_first))


class PluginGenerator(BaseGenerator):
    """Wraps a module that has a `latent_dim`, and draws from z and the classes' weights (N, classes)."""

    def __init__(self, network: Any, shape: ImageShape, classes: int) -> None:
        super().__init__()
        if not isinstance(getattr(network, "latent_dim", None), int):
            raise InputError("The plug-in's generator has no latent_dim.", "Set self.latent_dim to the width of z.")
        self.latent_dim = network.latent_dim
        self.mapping = _OneHotMapping(classes)
        self.synthesis = _PluginSynthesis(network, shape)


class PluginDiscriminator(BaseDiscriminator):
    """Wraps a module that gives one or two logits for each image and label."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def preprocess(self, images: Tensor) -> Tensor:
        return images.contiguous()

    def trunk(self, inputs: Tensor, parts: int = 1) -> Tensor:
        return inputs.unflatten(0, (parts, -1))

    def heads(self, features: Tensor, labels: Tensor) -> Tensor:
        # Real and fake images go through apart, or a batch norm would mix their statistics.
        count = features.shape[1]
        logits = (self.network(*part) for part in zip(features, labels.split(count), strict=True))
        return torch.cat([check_output("discriminator", part, (count, 1), (count, 2)) for part in logits])
