"""Drawing images from a trained diffusion model."""

from functools import partial

import torch
from torch import Tensor, nn

from tcgan.diffusion.process import process_of
from tcgan.diffusion.solvers import solve
from tcgan.diffusion.unet import NO_LABEL, UNet
from tcgan.errors import InputError
from tcgan.generator import ImageGenerator, Inputs
from tcgan.model_file import ModelInfo
from tcgan.schema.diffusion import DiffusionRecipe, DiffusionSampling


class DiffusionSampler(ImageGenerator):
    sampling: DiffusionSampling

    def __init__(self, network: UNet, info: ModelInfo, sampling: DiffusionSampling) -> None:
        super().__init__(info, sampling)
        assert isinstance(info.recipe, DiffusionRecipe)
        if sampling.guidance != 1 and not (info.classes and info.recipe.diffusion.label_dropout):
            raise InputError(
                "Guidance needs a model that was trained with labels, and sometimes without them.",
                "Leave out --guidance, or train with labels and --set diffusion.label_dropout=0.1.",
            )
        self.network, self.process = network, process_of(info.recipe.diffusion)
        self.guide: nn.Module | None = None  # a weaker network, whose errors show the way (Karras et al., 2024)

    def draw(self, inputs: Inputs) -> Tensor:
        guidance, shape = self.sampling.guidance, (self.info.channels, self.info.resolution, self.info.resolution)

        def network(x: Tensor, time: Tensor) -> Tensor:
            output = inputs.for_labels(partial(self.network, x, time))
            if self.guide:
                output = inputs.for_labels(partial(self.guide, x, time)).lerp(output, self.sampling.autoguidance)
            if guidance == 1:
                return output
            # ε is affine in the network's output, so guiding one guides the other.
            return self.network(x, time, torch.full((len(x),), NO_LABEL, device=x.device)).lerp(output, guidance)

        def noise(y: Tensor, level: float) -> Tensor:
            estimate = self.process.noise(network, y, y.new_full((len(y), 1, 1, 1), level))
            # Keeps the clean image that this implies, y − r·ε, within [-1, 1].
            return estimate.clamp((y - 1) / level, (y + 1) / level) if self.sampling.clip else estimate

        return solve(self.sampling.sampler, self.sampling.steps, self.process, noise, lambda: inputs.normals(*shape))
