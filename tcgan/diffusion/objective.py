"""Training a diffusion model on nothing, classes or clusters (Bao et al., 2022)."""

import torch
from torch import Tensor, nn

from tcgan.diffusion.process import PROCESSES, denoising_loss
from tcgan.diffusion.unet import NO_LABEL, UNet
from tcgan.schema.diffusion import DiffusionRecipe
from tcgan.training import rates
from tcgan.training.objective import Batch, Compiler, Objective, Phase, Stats


class DiffusionObjective(Objective):
    def __init__(self, recipe: DiffusionRecipe, resolution: int, channels: int, classes: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.unet = UNet(recipe.model, resolution, channels, classes)
        self._forward = self.unet.forward

    def model(self) -> nn.Module:
        return self.unet

    def use_compiler(self, compiled: Compiler) -> None:
        self._forward = compiled(self._forward)

    def phases(self) -> list[Phase]:
        adam = self.recipe.optimizer
        betas = adam.betas[0], adam.betas[1]
        self.optimizer = torch.optim.AdamW(
            self.parameters(), adam.lr, betas, weight_decay=adam.weight_decay, fused=True
        )
        return [Phase(self.optimizer, self.loss)]

    def before_step(self, images_seen: int) -> None:
        rates.follow(self.optimizer, self.recipe.optimizer, (images_seen + self.recipe.train.batch_size) / 1000)

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        config = self.recipe.diffusion
        dropped = torch.rand(len(batch.labels), device=batch.labels.device) < config.label_dropout
        labels = batch.labels.masked_fill(dropped, NO_LABEL)
        loss = denoising_loss(PROCESSES[config.process], lambda x, time: self._forward(x, time, labels), batch.images)
        return loss, {"loss": loss}
