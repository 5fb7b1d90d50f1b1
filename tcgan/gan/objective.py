"""Training a GAN with ADA, and the transition of "Collapse by Conditioning" (Shahbazi et al., 2022)."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcgan import ranks
from tcgan.gan import biggan, projected, stylegan2
from tcgan.gan.augment import adjusted_probability, augment
from tcgan.gan.losses import costs, lecam_penalty, over_heads, path_lengths, r1_penalty, range_penalty
from tcgan.gan.steering import Steering, spreads
from tcgan.schema.gan import BigGan, GanRecipe
from tcgan.training.objective import Batch, Compiler, Objective, Phase, Stats

ADA_EVERY_STEPS = 4
RUNNING_MEAN_RATE = 0.01  # of the path length, and of LeCam's anchors

Generator = stylegan2.Generator | biggan.Generator


def new_generator(recipe: GanRecipe, resolution: int, channels: int, classes: int) -> Generator:
    if isinstance(recipe.model, BigGan):
        return biggan.Generator(recipe.model, resolution, channels, classes)
    return stylegan2.Generator(recipe.model, resolution, channels, classes)


class _Fakes(NamedTuple):
    images: Tensor
    labels: Tensor
    seen: Tensor  # as the discriminator's first layer gets them


class GanObjective(Objective):
    frequencies: Tensor
    path_length_mean: Tensor
    logit_means: Tensor  # of real images and of fakes
    real_signs: Tensor  # the sum and count of their means since ADA's last adjustment

    def __init__(self, recipe: GanRecipe, resolution: int, channels: int, class_sizes: Sequence[int]) -> None:
        super().__init__()
        self.recipe = recipe
        networks: Any = projected if recipe.is_projected else biggan if recipe.model.kind == "biggan" else stylegan2
        self.generator: Any = new_generator(recipe, resolution, channels, len(class_sizes))
        self.discriminator = networks.Discriminator(recipe.model, resolution, channels, len(class_sizes))
        self.is_transitional = bool(class_sizes) and recipe.model.conditioning == "transitional"
        self.is_contrastive = bool(class_sizes) and recipe.model.conditioning == "contrastive"
        self.class_weight = recipe.loss.class_weight if class_sizes else 0
        self.steering, fade = None, recipe.transition
        if self.is_transitional and fade.variety_target and len(class_sizes) > 1:
            images = max(1000 * (fade.end_kimg - fade.start_kimg), recipe.train.batch_size)
            self.steering = Steering(fade.variety_target, stride=recipe.train.batch_size / images)
        gamma = recipe.loss.r1_gamma
        self.r1_gamma = 0.0002 * resolution**2 / recipe.train.batch_size if gamma is None else gamma
        self.transition, self.ada_p, self.kimg = 0.0, 0.0, 0.0
        sizes = torch.tensor(class_sizes or [1]).float()
        self.register_buffer("frequencies", sizes.sign() if recipe.data.balance else sizes, persistent=False)
        self.register_buffer("path_length_mean", torch.zeros(()))
        self.register_buffer("logit_means", torch.zeros(2))
        self.register_buffer("real_signs", torch.zeros(2))
        # For the main phases; the regularisers differentiate twice, which compiled code cannot.
        self._synthesis, self._trunk = self.generator.synthesis.forward, self.discriminator.trunk
        self._shared: _Fakes | None = None

    # p is read on the host several times a step, so it is kept there rather than in a buffer.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.ada_p, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.ada_p = float(state)

    def model(self) -> nn.Module:
        return self.generator

    def companions(self) -> dict[str, nn.Module]:
        return {"discriminator": self.discriminator}

    def use_compiler(self, compiled: Compiler) -> None:
        if not isinstance(self.recipe.model, BigGan):  # whose passes change its buffers and wait for other processes
            self._synthesis, self._trunk = compiled(self._synthesis), compiled(self._trunk)

    def phases(self) -> list[Phase]:
        loss, adam = self.recipe.loss, self.recipe.optimizer
        frozen = ("from_image.", *(f"blocks.{n}." for n in range(adam.frozen_blocks))) if adam.frozen_blocks else ()
        trained = [weight for name, weight in self.discriminator.named_parameters() if not name.startswith(frozen)]
        of_generator = self._optimizer(list(self.generator.parameters()), adam.lr, loss.path_length_every_steps)
        of_discriminator = self._optimizer(trained, adam.discriminator_lr or adam.lr, loss.r1_every_steps)
        generator = [Phase(of_generator, self.generator_loss, loss.generator_every_steps)]
        if loss.path_length_weight:
            generator.append(Phase(of_generator, self.path_length_loss, loss.path_length_every_steps))
        discriminator = [Phase(of_discriminator, self.discriminator_loss)]
        if self.r1_gamma:
            discriminator.append(Phase(of_discriminator, self.r1_loss, loss.r1_every_steps))
        return discriminator + generator if loss.shared_pass else generator + discriminator

    def _optimizer(self, weights: list[nn.Parameter], lr: float, regulariser_every_steps: int) -> torch.optim.Adam:
        # A lazy regulariser adds one update in every k + 1, which StyleGAN2's rates make up for.
        share = (
            1.0 if isinstance(self.recipe.model, BigGan) else regulariser_every_steps / (regulariser_every_steps + 1)
        )
        first, second = self.recipe.optimizer.betas
        return torch.optim.Adam(weights, lr * share, (first**share, second**share), fused=True)

    def before_step(self, images_seen: int) -> None:
        self.kimg, config = images_seen / 1000, self.recipe.transition
        if self.is_transitional:
            self.transition = config.weight(self.kimg)
            in_generator = 1.0 if config.generator == "full" else self.transition
            self.generator.mapping.transition.fill_(min(in_generator, config.generator_clip))
            if self.steering:
                self.generator.mapping.transition.clamp_(max=self.steering.ceiling)

    def after_step(self, step: int, stats: Stats) -> None:
        for mean, name in ((self.path_length_mean, "path_length"), (self.logit_means, "_logit_means")):
            if name in stats:
                mean.lerp_(stats[name].where(stats[name].isfinite(), mean), RUNNING_MEAN_RATE)
        if self.steering:
            self.steering.update(stats["_spreads"], min(self.transition, self.recipe.transition.generator_clip))
        signs = [stats[name] for name in ("real_sign", "_real_sign_in_r1") if name in stats]
        self.real_signs[0] += sum(signs)
        self.real_signs[1] += len(signs)
        if self.recipe.ada.transforms and step % ADA_EVERY_STEPS == 0:
            total, count = self.real_signs.tolist()
            images = ADA_EVERY_STEPS * self.recipe.train.batch_size
            self.ada_p = adjusted_probability(self.ada_p, total / count, images, self.recipe.ada)
            self.real_signs.zero_()

    def assume_typical_load(self) -> None:
        self.ada_p = min(0.1, self.recipe.ada.max_p)

    def status(self) -> dict[str, float]:
        status = {"transition": self.transition} if self.is_transitional else {}
        if self.steering:
            status["generator_transition"] = float(self.generator.mapping.transition)
            status["variety"] = float(self.steering.variety())
        return status | ({"ada_p": self.ada_p} if self.recipe.ada.transforms else {})

    def is_settled(self) -> bool:
        return not self.is_transitional or self.transition == self.recipe.transition.clip

    def generator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        fakes, self._shared = self._shared, None
        if fakes is None:
            drawn = self._draw(len(batch.images))
            fakes = _Fakes(*drawn, self._seen(drawn.images))
        features = self._trunk(fakes.seen)
        loss = self._adversarial(self.discriminator.heads(features, fakes.labels), of_generator=True)
        if self.is_contrastive:
            loss = loss + self.discriminator.contrastive_loss(features, fakes.labels)
        if self.recipe.is_projected:
            loss = loss + range_penalty(fakes.images)
        if self.class_weight:
            loss = loss + self.class_weight * self.transition * self.discriminator.class_loss(fakes.seen, fakes.labels)
        return loss, {"generator_loss": loss}

    def discriminator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        config, count = self.recipe.loss, len(batch.images)
        # Holding the graphs of several micro-batches would take the memory that they are meant to save.
        is_shared = config.shared_pass and count * ranks.count() == self.recipe.train.batch_size
        self.generator.requires_grad_(is_shared)
        fakes = self._draw(count)
        if is_shared:
            self._shared = _Fakes(*fakes, self._seen(fakes.images))
            seen = torch.cat([self._shared.seen.detach(), self._seen(batch.images)])
        else:
            seen = self._seen(torch.cat([fakes.images, batch.images]))
        features = self._trunk(seen, 2)
        fake, real = self.discriminator.heads(features, torch.cat([fakes.labels, batch.labels])).chunk(2)
        loss = self._adversarial(-fake) + self._adversarial(real)
        if self.is_contrastive:
            loss = loss + self.discriminator.contrastive_loss(features[count:], batch.labels)
        if self.class_weight:
            loss = loss + self.discriminator.class_loss(seen[count:], batch.labels)
        real, fake = self._leading(real), self._leading(fake)
        stats = {"discriminator_loss": loss, "real_sign": real.sign().mean()}
        if self.steering:
            stats["_spreads"] = torch.stack([spreads(fakes), spreads(batch)])
        if config.lecam_weight:
            stats["_logit_means"] = torch.stack([real.mean(), fake.mean()])
            if self.kimg >= config.lecam_start_kimg:
                loss = loss + config.lecam_weight * lecam_penalty(real, fake, *self.logit_means)
        return loss, stats

    def r1_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        images = batch.images.detach().requires_grad_()
        logits = self._leading(self.discriminator.heads(self.discriminator.trunk(self._seen(images)), batch.labels))
        penalty = r1_penalty(logits, images).mean()
        stats = {"r1": penalty, "_real_sign_in_r1": logits.sign().mean()}
        return penalty * (self.r1_gamma / 2 * self.recipe.loss.r1_every_steps), stats

    def path_length_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        styles, _ = self._draw_styles(max(len(batch.images) // 2, 1))
        # Separate views, because each layer's own gradient is needed.
        styles = [style.view_as(style) for style in styles]
        images = self._synthesise(self.generator.synthesis, styles)
        lengths = path_lengths(images, styles, torch.randn_like(images) / images.shape[-1])
        target = self.path_length_mean.lerp(lengths.mean(), RUNNING_MEAN_RATE)
        weight = self.recipe.loss.path_length_weight * self.recipe.loss.path_length_every_steps
        return (lengths - target).square().mean() * weight, {"path_length": lengths.mean()}

    def _head_weights(self) -> tuple[float, float]:
        kind = self.recipe.transition.loss
        return 1 - self.transition if kind == "convex" else 1.0, 1.0 if kind == "full" else self.transition

    def _adversarial(self, logits: Tensor, of_generator: bool = False) -> Tensor:
        return over_heads(costs(logits, self.recipe.loss.adversarial, of_generator), self._head_weights()).mean()

    def _leading(self, logits: Tensor) -> Tensor:
        """The logit that R1, LeCam and ADA go by: the unconditional one, as long as that is trained."""
        return over_heads(logits, self._head_weights()) if self.recipe.transition.loss == "convex" else logits[:, 0]

    def _draw(self, count: int) -> Batch:
        styles, labels = self._draw_styles(count)
        # Stacked, so that compiled code sees the same input wherever the styles switch.
        return Batch(self._synthesise(self._synthesis, torch.stack(styles)), labels)

    def _draw_styles(self, count: int) -> tuple[list[Tensor], Tensor]:
        """One style a layer, switching to a second latent at a random layer when mixing; and the labels."""
        layers = self.generator.synthesis.style_count
        mixes = float(torch.rand(())) < self.recipe.loss.style_mixing
        switch = int(torch.randint(1, layers, ())) if mixes else layers
        latents = 2 if mixes else 1
        labels = torch.multinomial(self.frequencies, count, replacement=True)
        z = torch.randn(latents * count, self.generator.latent_dim, device=labels.device)
        w = self.generator.mapping(z, labels.repeat(latents)).chunk(latents)
        return [w[layer >= switch] for layer in range(layers)], labels

    def _synthesise(self, synthesis: Callable[..., Tensor], styles: Sequence[Tensor] | Tensor) -> Tensor:
        planes, count = self.generator.synthesis.constant_noise(), len(styles[0])
        return synthesis(styles, [torch.randn(count, 1, *plane.shape, device=plane.device) for plane in planes])

    def _seen(self, images: Tensor) -> Tensor:
        images = augment(images, self.ada_p, self.recipe.ada.transforms)
        if self.recipe.is_projected:
            return self.discriminator.projection(images)
        return images.contiguous(memory_format=torch.channels_last)
