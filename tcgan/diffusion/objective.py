"""Training a diffusion model on nothing, classes or clusters (Bao et al., 2022)."""

import torch
from torch import Tensor, nn

from tcgan.diffusion.augment import PARAMETERS, augment
from tcgan.diffusion.process import denoising_loss, process_of
from tcgan.diffusion.unet import NO_LABEL, UNet
from tcgan.schema.common import ramp
from tcgan.schema.diffusion import DiffusionRecipe
from tcgan.training import rates
from tcgan.training.objective import Batch, Compiler, Objective, Phase, Stats


class DiffusionObjective(Objective):
    def __init__(self, recipe: DiffusionRecipe, resolution: int, channels: int, classes: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.unet = UNet(recipe.model, resolution, channels, classes)
        if recipe.model.head_start and recipe.diffusion.process == "edm":
            self.unet.give_a_head_start()
        self.process, self.label_share = process_of(recipe.diffusion), 1.0
        self.fades = bool(classes and recipe.diffusion.labels_end_kimg)
        self.hints = nn.Linear(PARAMETERS, 4 * recipe.model.width, bias=False) if recipe.diffusion.augment else None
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
        if self.fades:
            config = self.recipe.diffusion
            self.label_share = ramp(images_seen / 1000, config.labels_start_kimg, config.labels_end_kimg)

    def status(self) -> dict[str, float]:
        return {"transition": self.label_share} if self.fades else {}

    def is_settled(self) -> bool:
        return self.label_share == 1

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        config = self.recipe.diffusion
        hidden = 1 - self.label_share * (1 - config.label_dropout)
        labels = batch.labels.masked_fill(torch.rand(len(batch.labels), device=batch.labels.device) < hidden, NO_LABEL)
        images, hint = batch.images, None
        if self.hints is not None:
            images, done = augment(images, config.augment)
            hint = self.hints(done)
        loss = denoising_loss(self.process, lambda x, time: self._forward(x, time, labels, hint), images)
        return loss, {"loss": loss}
