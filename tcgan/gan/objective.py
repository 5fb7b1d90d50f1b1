"""Training StyleGAN2-ADA, with the transition of "Collapse by Conditioning" (Shahbazi et al., 2022)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tcgan.gan.augment import adjusted_probability, augment
from tcgan.gan.losses import logistic_loss, path_lengths, r1_penalty
from tcgan.gan.stylegan2 import Discriminator, Generator
from tcgan.schema.gan import GanRecipe
from tcgan.training.objective import Batch, Objective, Phase, Stats

ADA_EVERY_STEPS = 4
PATH_LENGTH_DECAY = 0.01


class GanObjective(Objective):
    frequencies: Tensor
    path_length_mean: Tensor
    real_signs: Tensor  # their sum and count since ADA's last adjustment

    def __init__(self, recipe: GanRecipe, resolution: int, channels: int, class_sizes: Sequence[int]) -> None:
        super().__init__()
        self.recipe = recipe
        self.generator = Generator(recipe.model, resolution, channels, len(class_sizes))
        self.discriminator = Discriminator(recipe.model, resolution, channels, len(class_sizes))
        self.is_transitional = self.generator.mapping.projection is not None
        gamma = recipe.loss.r1_gamma
        self.r1_gamma = 0.0002 * resolution**2 / recipe.train.batch_size if gamma is None else gamma
        self.transition = 0.0
        self.ada_p = 0.0
        self.register_buffer("frequencies", torch.tensor(class_sizes or [1]).float(), persistent=False)
        self.register_buffer("path_length_mean", torch.zeros(()))
        self.register_buffer("real_signs", torch.zeros(2))

    # p is read on the host several times a step, so it is kept there rather than in a buffer.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.ada_p, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.ada_p = float(state)

    def model(self) -> nn.Module:
        return self.generator

    def phases(self) -> list[Phase]:
        loss = self.recipe.loss
        of_generator = self._optimizer(self.generator, loss.path_length_every_steps)
        of_discriminator = self._optimizer(self.discriminator, loss.r1_every_steps)
        phases = [Phase(of_generator, self.generator_loss)]
        if loss.path_length_weight:
            phases.append(Phase(of_generator, self.path_length_loss, loss.path_length_every_steps))
        phases.append(Phase(of_discriminator, self.discriminator_loss))
        if self.r1_gamma:
            phases.append(Phase(of_discriminator, self.r1_loss, loss.r1_every_steps))
        return phases

    def _optimizer(self, network: nn.Module, regulariser_every_steps: int) -> torch.optim.Adam:
        # A lazy regulariser adds one update in every k + 1, which the rates make up for.
        share = regulariser_every_steps / (regulariser_every_steps + 1)
        adam = self.recipe.optimizer
        betas = adam.betas[0] ** share, adam.betas[1] ** share
        return torch.optim.Adam(network.parameters(), adam.lr * share, betas, fused=True)

    def before_step(self, images_seen: int) -> None:
        if self.is_transitional:
            self.transition = self.recipe.transition.weight(images_seen / 1000)
            self.generator.mapping.transition.fill_(min(self.transition, self.recipe.transition.generator_clip))

    def after_step(self, step: int, stats: Stats) -> None:
        if self.recipe.ada.transforms and step % ADA_EVERY_STEPS == 0:
            total, count = self.real_signs.tolist()
            images = ADA_EVERY_STEPS * self.recipe.train.batch_size
            self.ada_p = adjusted_probability(self.ada_p, total / count, images, self.recipe.ada)
            self.real_signs.zero_()

    def assume_typical_load(self) -> None:
        self.ada_p = min(0.1, self.recipe.ada.max_p)

    def status(self) -> dict[str, float]:
        status = {"transition": self.transition} if self.is_transitional else {}
        return status | ({"ada_p": self.ada_p} if self.recipe.ada.transforms else {})

    def is_settled(self) -> bool:
        return not self.is_transitional or self.transition == self.recipe.transition.clip

    def generator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        styles, labels = self._draw_styles(len(batch.images))
        loss = logistic_loss(self._judge(self._synthesise(styles), labels), self.transition)
        return loss, {"generator_loss": loss}

    def discriminator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        styles, labels = self._draw_styles(len(batch.images))
        images = torch.cat([self._synthesise(styles), batch.images])
        fake, real = self._judge(images, torch.cat([labels, batch.labels]), parts=2).chunk(2)
        loss = logistic_loss(-fake, self.transition) + logistic_loss(real, self.transition)
        return loss, {"discriminator_loss": loss, "real_sign": self._count_signs(real)}

    def r1_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        images = batch.images.detach().requires_grad_()
        logits = self._judge(images, batch.labels)
        self._count_signs(logits)
        penalty = r1_penalty(logits, images).mean()
        return penalty * (self.r1_gamma / 2 * self.recipe.loss.r1_every_steps), {"r1": penalty}

    def path_length_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        styles, _ = self._draw_styles(max(len(batch.images) // 2, 1))
        images = self._synthesise(styles)
        lengths = path_lengths(images, styles, torch.randn_like(images) / images.shape[-1])
        target = self.path_length_mean.lerp(lengths.mean(), PATH_LENGTH_DECAY)
        self.path_length_mean.copy_(target.detach().where(target.isfinite(), self.path_length_mean))
        weight = self.recipe.loss.path_length_weight * self.recipe.loss.path_length_every_steps
        return (lengths - target).square().mean() * weight, {"path_length": lengths.mean()}

    def _draw_styles(self, count: int) -> tuple[list[Tensor], Tensor]:
        """One style a layer, switching to a second latent at a random layer when mixing; and the labels."""
        layers = self.generator.synthesis.style_count
        mixes = float(torch.rand(())) < self.recipe.loss.style_mixing
        switch = int(torch.randint(1, layers, ())) if mixes else layers
        latents = 2 if mixes else 1
        labels = torch.multinomial(self.frequencies, count, replacement=True)
        z = torch.randn(latents * count, self.generator.latent_dim, device=labels.device)
        w = self.generator.mapping(z, labels.repeat(latents)).chunk(latents)
        # Separate views, because path length needs each layer's own gradient.
        return [w[layer >= switch].view_as(w[0]) for layer in range(layers)], labels

    def _synthesise(self, styles: list[Tensor]) -> Tensor:
        synthesis = self.generator.synthesis
        return synthesis(styles, synthesis.random_noise(len(styles[0])))

    def _judge(self, images: Tensor, labels: Tensor, parts: int = 1) -> Tensor:
        return self.discriminator(augment(images, self.ada_p, self.recipe.ada.transforms), labels, parts)

    def _count_signs(self, real_logits: Tensor) -> Tensor:
        signs = real_logits[:, 0].detach().sign()
        self.real_signs[0] += signs.sum()
        self.real_signs[1] += len(signs)
        return signs.mean()
