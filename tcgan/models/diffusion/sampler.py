"""Drawing images from a trained diffusion model."""

import math
from contextlib import nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.config.schema.diffusion import DiffusionRecipe, DiffusionSampling
from tcgan.errors import InputError
from tcgan.models.diffusion.layers import NO_LABEL
from tcgan.models.diffusion.process import denoise, process_of
from tcgan.models.diffusion.solvers import Hook, Start, solve
from tcgan.models.sampling import ImageSampler, Inputs
from tcgan.runs.model_file import ModelInfo
from tcgan.system.device import device, resolve_precision

_LEVEL_AT_HALF_STRENGTH = 0.5  # the deviation of images and of latents
_PASSES_OVER_A_PART = 1.0, 0.8, 0.6
_TRIES_OF_A_LABEL = 32


class DiffusionSampler(ImageSampler):
    """Solves from noise to images, with classifier-free guidance and autoguidance where they are asked for."""

    CAN_REDRAW_PARTS = True
    sampling: DiffusionSampling

    def __init__(
        self, network: nn.Module, info: ModelInfo, sampling: DiffusionSampling, guide: nn.Module | None
    ) -> None:
        super().__init__(network, info, sampling)
        recipe = cast(DiffusionRecipe, info.recipe)
        diffusion = recipe.diffusion
        if sampling.guidance != 1 and not (info.classes and diffusion.label_dropout):
            raise InputError(
                "Guidance needs a model that was trained with labels, and sometimes without them.",
                "Leave out --guidance, or train with labels and --set diffusion.label_dropout=0.1.",
            )
        if sampling.decoder == "small" and not recipe.is_on_latents:
            raise InputError("Only a model on latents has a decoder.", "Leave out --decoder.")
        self.decodes_quickly = sampling.decoder == "small"
        self.process = process_of(diffusion)
        self.guide = guide  # a weaker network, whose errors show the way (Karras et al., 2024)
        self.guide_is_blind = recipe.guide_is_blind
        # Latents pass through a decoder that is far coarser than bf16.
        self.uses_bf16 = recipe.is_on_latents and resolve_precision("auto") == "bf16"

    def embed(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.space.encode(images)

    @torch.no_grad()
    def likeliest_labels(self, images: Tensor) -> Tensor:
        """Find the label under which each image is denoised best, with the same noise for all (Li et al., 2023)."""
        level = torch.linspace(-1, 1, _TRIES_OF_A_LABEL, device=images.device).exp().view(-1, 1, 1, 1)
        noise = Inputs([0], [0]).normals(len(level), *self.space.shape.channels_first)[0]

        def loss(clean: Tensor, label: int) -> Tensor:
            labels = torch.full((len(level),), label, device=level.device)
            return denoise(self.process, lambda x, time: self.network(x, time, labels), clean, level, noise).loss

        labels = range(len(self.info.categories))
        return torch.stack([torch.stack([loss(x, c) for c in labels]).argmin() for x in self.space.encode(images)])

    def vary(self, inputs: Inputs, codes: Tensor, strength: float, redrawn: Tensor | None) -> Tensor:
        """Denoise the noised picture (Meng et al., 2022). `strength` is the noise's share of the mixture."""
        fresh = partial(inputs.normals, *self.space.shape.channels_first)

        def start_from(values: Tensor, strength: float) -> Start | None:
            level = _LEVEL_AT_HALF_STRENGTH * strength / (1 - strength) if strength < 1 else math.inf
            return Start(values + level * fresh(), level) if level < self.process.highest_level else None

        if redrawn is None:
            return self.draw(inputs, start_from(codes, strength))
        is_free = F.adaptive_max_pool2d(redrawn, codes.shape[2:]) > 0

        def hold(y: Tensor, level: float) -> Tensor:
            return y.where(is_free, codes + level * fresh())

        # One pass settles the part before the rest is legible, so weaker ones then fit it in (Lugmayr et al., 2022).
        values = codes
        for share in _PASSES_OVER_A_PART:
            values = self.draw(inputs, start_from(values, share * strength), hold)
        return values

    def draw(self, inputs: Inputs, start: Start | None = None, hook: Hook | None = None) -> Tensor:
        """Draw from pure noise or from `start`. `hook` may change the state after each step."""
        guidance = self.sampling.guidance
        bound = self.space.bound if self.sampling.clip else None

        def network(x: Tensor, time: Tensor) -> Tensor:
            no_labels = torch.full((len(x),), NO_LABEL, device=x.device)
            output = inputs.for_labels(partial(self.network, x, time))
            if self.guide is not None:
                guide = partial(self.guide, x, time)
                weak = guide(no_labels) if self.guide_is_blind else inputs.for_labels(guide)
                output = weak.lerp(output, self.sampling.autoguidance)
            if guidance == 1:
                return output
            # ε is affine in the network's output, so guiding one guides the other.
            return self.network(x, time, no_labels).lerp(output, guidance)

        def noise(y: Tensor, level: float) -> Tensor:
            estimate = self.process.noise(network, y, y.new_full((len(y), 1, 1, 1), level))
            # Keeps the clean image that this implies, y − r·ε, within the space's bounds.
            return estimate.clamp((y - bound) / level, (y + bound) / level) if bound else estimate

        fresh = partial(inputs.normals, *self.space.shape.channels_first)
        with torch.autocast(device().type, torch.bfloat16) if self.uses_bf16 else nullcontext():
            return solve(self.sampling.sampler, self.sampling.steps, self.process, noise, fresh, start, hook)
