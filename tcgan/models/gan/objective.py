"""Training a GAN with ADA, and the transition of "Collapse by Conditioning" (Shahbazi et al., 2022)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcgan.config.schema.common import Rate
from tcgan.config.schema.gan import BigGan, GanRecipe
from tcgan.config.shape import ImageShape
from tcgan.models.gan import anchored, biggan, projected, stylegan2  # noqa: F401  (they register their networks)
from tcgan.models.gan.anchors import Sketcher, anchored_part, unlikeness
from tcgan.models.gan.augment import adjusted_probability, augment
from tcgan.models.gan.diff_augment import Augmentation
from tcgan.models.gan.interfaces import BaseDiscriminator, BaseGenerator, PluginDiscriminator, PluginGenerator
from tcgan.models.gan.losses import (
    adversarial_loss,
    lecam_penalty,
    margin_penalty,
    path_lengths,
    r1_penalty,
    range_penalty,
    weighted_heads,
)
from tcgan.models.gan.steering import Steering, spreads
from tcgan.models.gan.variety_floor import VarietyFloor
from tcgan.models.networks import ExtraTerms, build_network, trainable
from tcgan.system import ranks
from tcgan.training import rates
from tcgan.training.batches import Batch, Batches
from tcgan.training.muon import Muon
from tcgan.training.objective import Compiler, Objective, Phase, Stats

ADA_EVERY_STEPS = 4
RUNNING_MEAN_RATE = 0.01  # of the path length, and of LeCam's anchors


def build_generator(recipe: GanRecipe, shape: ImageShape, classes: int) -> BaseGenerator:
    network = build_network(recipe, "generator", shape, classes, "anchored" if recipe.is_anchored else None)
    return PluginGenerator(network, shape, classes) if recipe.generator else network


def build_discriminator(recipe: GanRecipe, shape: ImageShape, classes: int) -> BaseDiscriminator:
    network = build_network(recipe, "discriminator", shape, classes, "projected" if recipe.is_projected else None)
    return PluginDiscriminator(network) if recipe.discriminator else network


class GanPass(NamedTuple):
    """What a plug-in's loss term is given. In the discriminator's loss, no gradient reaches the generator."""

    real: Tensor  # (N, C, H, W) in [-1, 1]
    real_labels: Tensor
    fake: Tensor
    fake_labels: Tensor
    generate: Callable[[Tensor, Tensor], Tensor]  # from z (N, latent_dim) and labels to images
    discriminate: Callable[[Tensor, Tensor], Tensor]  # from images and labels, through the augmentation, to logits
    latent_dim: int
    transition: float  # λ
    kimg: float


class _Fakes(NamedTuple):
    images: Tensor
    labels: Tensor
    inputs: Tensor  # as the discriminator's trunk gets them
    real_inputs: Tensor | None = None  # of the batch's images under the same augmentation, if fakes are anchored


class GanObjective(Objective):
    """The two networks' main phases, each with a lazy regulariser, and the controllers of λ and of ADA's p."""

    frequencies: Tensor
    loss_transition: Tensor  # λ, on the device
    head_weights: Tensor  # of the unconditional and the conditional loss
    path_length_mean: Tensor
    coverage: Tensor | None  # the most opacity, from 0 to 2, that real images have had at each pixel
    logit_means: Tensor  # of real images and of fakes
    real_signs: Tensor  # the sum and count of their means since ADA's last adjustment

    def __init__(
        self, recipe: GanRecipe, shape: ImageShape, class_sizes: Sequence[int], has_alpha: bool = False
    ) -> None:
        super().__init__()
        classes = len(class_sizes)
        self.recipe = recipe
        self.generator = build_generator(recipe, shape, classes)
        self.discriminator: Any = build_discriminator(recipe, shape, classes)
        self.sketcher = None
        if recipe.is_anchored:
            self.sketcher = Sketcher(self.generator.synthesis.grid, shape.channels, recipe.train.precision)
        self.generator_terms = ExtraTerms(recipe, "generator_loss", shape, classes)
        self.discriminator_terms = ExtraTerms(recipe, "discriminator_loss", shape, classes)
        self.is_transitional = classes > 0 and recipe.model.conditioning == "transitional"
        self.is_contrastive = classes > 0 and recipe.model.conditioning == "contrastive"
        self.class_weight = recipe.loss.class_weight if classes else 0
        self.variety_floor = VarietyFloor(classes) if recipe.loss.variety_weight else None
        self.steering = None
        fade = recipe.transition
        if self.is_transitional and fade.variety_target and classes > 1:
            images = max(1000 * (fade.end_kimg - fade.start_kimg), recipe.train.batch_size)
            self.steering = Steering(fade.variety_target, step_size=recipe.train.batch_size / images)
        gamma = recipe.loss.r1_gamma
        self.r1_gamma = 0.0002 * shape.area / recipe.train.batch_size if gamma is None else gamma
        self.transition = 0.0
        self.ada_p = 0.0
        self.kimg = 0.0
        sizes = torch.tensor(class_sizes).float() if classes else torch.ones(1)
        self.register_buffer("frequencies", sizes.sign() if recipe.data.balance else sizes, persistent=False)
        self.register_buffer("loss_transition", torch.zeros(()), persistent=False)
        self.register_buffer("head_weights", torch.tensor(fade.head_weights(0.0)), persistent=False)
        self.register_buffer("path_length_mean", torch.zeros(()))
        self.register_buffer("coverage", torch.zeros(shape[:2]) if has_alpha and recipe.is_projected else None)
        self.register_buffer("logit_means", torch.zeros(2))
        self.register_buffer("real_signs", torch.zeros(2))
        # For the main phases; the regularisers differentiate twice, which compiled code cannot.
        self._synthesis = self.generator.synthesis.forward
        self._trunk = self.discriminator.trunk
        self._shared: _Fakes | None = None
        self._generator_weights: list[nn.Parameter] = []

    # p is read on the host several times a step, so it is kept there rather than in a buffer.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.ada_p, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.ada_p = float(state)

    def model(self) -> nn.Module:
        return self.generator

    def auxiliary_networks(self) -> dict[str, nn.Module]:
        return {"discriminator": self.discriminator} | ({"sketcher": self.sketcher} if self.sketcher else {})

    def can_split_batches(self) -> bool:
        return not isinstance(self.recipe.model, BigGan) and not self.is_contrastive

    def is_capturable(self) -> bool:
        # ADA, style mixing and LeCam's start are decided on the host.
        recipe = self.recipe
        has_host_logic = recipe.ada.transforms or recipe.loss.style_mixing or recipe.loss.lecam_weight
        has_plugins = self.generator_terms or self.discriminator_terms or recipe.plugin_networks()
        return recipe.is_projected and not has_host_logic and not has_plugins

    def use_compiler(self, compiled: Compiler) -> None:
        if not isinstance(self.recipe.model, BigGan):  # whose passes change its buffers and wait for other processes
            self._synthesis = compiled(self._synthesis)
            self._trunk = compiled(self._trunk)

    def phases(self) -> list[Phase]:
        loss = self.recipe.loss
        adam = self.recipe.optimizer
        frozen = ("from_image.", *(f"blocks.{n}." for n in range(adam.frozen_blocks))) if adam.frozen_blocks else ()
        for name, weight in self.discriminator.named_parameters():
            weight.requires_grad &= not name.startswith(frozen)
        self._generator_weights = list(trainable(self.generator, self.generator_terms))
        discriminator_weights = list(trainable(self.discriminator, self.discriminator_terms))
        of_generator = self._optimizer(
            self.generator.synthesis, self._generator_weights, adam.lr, loss.path_length_every_steps
        )
        of_discriminator = self._optimizer(
            self.discriminator, discriminator_weights, adam.discriminator_lr or adam.lr, loss.r1_every_steps
        )
        rate = Rate(lr=of_generator.defaults["lr"], decay_kimg=adam.decay_kimg, decay_to=adam.decay_to)
        self._follow_rate = partial(rates.follow, of_generator, rate)
        generator = [Phase(of_generator, self.generator_loss, loss.generator_every_steps)]
        if loss.path_length_weight:
            generator.append(Phase(of_generator, self.path_length_loss, loss.path_length_every_steps))
        discriminator = [Phase(of_discriminator, self.discriminator_loss)]
        if self.r1_gamma:
            discriminator.append(Phase(of_discriminator, self.r1_loss, loss.r1_every_steps))
        return discriminator + generator if loss.shared_pass else generator + discriminator

    def _optimizer(
        self, network: Any, weights: list[nn.Parameter], lr: float, regulariser_every_steps: int
    ) -> torch.optim.Adam:
        first, second = self.recipe.optimizer.betas
        if self.recipe.optimizer.muon:
            hidden = dict.fromkeys(network.hidden_weights())
            others = [weight for weight in weights if weight not in hidden]
            precision = self.recipe.train.precision
            return Muon(list(hidden), others, precision, first, lr=lr, betas=(first, second), weight_decay=0)
        # A lazy regulariser adds one update in every k + 1, which StyleGAN2's rates make up for.
        share = (
            1.0 if isinstance(self.recipe.model, BigGan) else regulariser_every_steps / (regulariser_every_steps + 1)
        )
        return torch.optim.Adam(weights, lr * share, (first**share, second**share), fused=True)

    def fit(self, batches: Batches) -> None:
        if self.variety_floor:
            self.variety_floor.fit(batches)
        if self.sketcher:
            self.sketcher.fit_axes(batches)
            self.sketcher.fit_prior(self.generator.mapping.prior, batches)

    def adopt_weights(self, batches: Batches) -> None:
        if self.sketcher:  # sketches keep the meaning that the generator has learnt, but are now of these images
            self.sketcher.fit_prior(self.generator.mapping.prior, batches)
        if self.steering:
            self.steering.ceiling.copy_(self.generator.mapping.transition)

    def prepare_step(self, images_seen: int) -> None:
        self.kimg = images_seen / 1000
        config = self.recipe.transition
        if self.recipe.optimizer.decay_kimg:
            self._follow_rate(self.kimg)
        if self.is_transitional:
            self.transition = config.weight(self.kimg)
            self.loss_transition.fill_(self.transition)
            for place, weight in zip(self.head_weights, config.head_weights(self.transition), strict=True):
                place.fill_(weight)
            in_generator = 1.0 if config.generator == "full" else self.transition
            self.generator.mapping.transition.fill_(min(in_generator, config.generator_clip))
            if self.steering:
                self.generator.mapping.transition.clamp_(max=self.steering.ceiling)

    def track(self, stats: Stats) -> None:
        for mean, name in ((self.path_length_mean, "path_length"), (self.logit_means, "_logit_means")):
            if name in stats:
                mean.lerp_(stats[name].where(stats[name].isfinite(), mean), RUNNING_MEAN_RATE)
        if self.steering:
            self.steering.update(stats["_spreads"], min(self.transition, self.recipe.transition.generator_clip))
        if self.coverage is not None:
            torch.maximum(self.coverage, stats["_coverage"], out=self.coverage)
        if self.recipe.ada.transforms:
            signs = [stats[name] for name in ("real_sign", "_real_sign_in_r1") if name in stats]
            self.real_signs[0] += sum(signs)
            self.real_signs[1] += len(signs)

    def conclude_step(self, step: int) -> None:
        if self.recipe.ada.transforms and step % ADA_EVERY_STEPS == 0:
            total, count = self.real_signs.tolist()
            images = ADA_EVERY_STEPS * self.recipe.train.batch_size
            self.ada_p = adjusted_probability(self.ada_p, total / count, images, self.recipe.ada)
            self.real_signs.zero_()

    def simulate_mid_run(self) -> None:
        self.ada_p = min(0.1, self.recipe.ada.max_p)

    def status(self) -> dict[str, float]:
        status = {"transition": self.transition} if self.is_transitional else {}
        if self.steering:
            status["generator_transition"] = float(self.generator.mapping.transition)
            status["steered_share"] = float(self.steering.share())
        return status | ({"ada_p": self.ada_p} if self.recipe.ada.transforms else {})

    def is_settled(self) -> bool:
        return not self.is_transitional or self.transition == self.recipe.transition.clip

    def generator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        fakes = self._shared or self._fakes(batch)
        self._shared = None
        features = self._trunk(fakes.inputs)
        loss = self._adversarial(self.discriminator.heads(features, fakes.labels), of_generator=True)
        if self.is_contrastive:
            loss = loss + self.discriminator.contrastive_loss(features, fakes.labels)
        if self.recipe.is_projected:
            loss = loss + range_penalty(fakes.images)
        if self.coverage is not None:
            loss = loss + margin_penalty(fakes.images, self.coverage)
        if self.class_weight:
            of_classes = self.discriminator.class_loss(fakes.inputs, fakes.labels)
            loss = loss.addcmul(self.loss_transition, of_classes, value=self.class_weight)
        stats = {"generator_loss": loss}
        if self.variety_floor:
            stats["sameness"] = self.variety_floor(fakes.images, fakes.labels)
            loss = loss.add(stats["sameness"], alpha=self.recipe.loss.variety_weight)
        if fakes.real_inputs is not None:
            rows = anchored_part(batch)
            compared = (part[rows] for part in (fakes.images, batch.images, fakes.inputs, fakes.real_inputs))
            stats["unlikeness"] = unlikeness(self.discriminator.projection, *compared)
            loss = loss.add(stats["unlikeness"], alpha=self.recipe.loss.anchor_weight)
        if self.generator_terms:
            loss, terms = self.generator_terms.add_to(
                loss, self._pass(batch, fakes.images, fakes.labels, self.generator)
            )
            stats |= terms
        return loss, stats

    def discriminator_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        config = self.recipe.loss
        count = len(batch.images)
        self._shared = None  # of a pass that ran out of memory
        # Holding the graphs of several micro-batches would take the memory that they are meant to save.
        is_shared = config.shared_pass and count * ranks.count() == self.recipe.train.batch_size
        for weight in self._generator_weights:
            weight.requires_grad = is_shared
        if is_shared:
            fake_images, fake_labels, fake_inputs, real_inputs = self._shared = self._fakes(batch)
            real_inputs = self._inputs(batch.images) if real_inputs is None else real_inputs
            inputs = torch.cat([fake_inputs.detach(), real_inputs])
        else:
            fake_images, fake_labels = self._draw(batch)
            inputs = self._inputs(torch.cat([fake_images, batch.images]))
        features = self._trunk(inputs, 2)
        labels = torch.cat([fake_labels, batch.labels])
        fake, real = self.discriminator.heads(features, labels).chunk(2)
        loss = 2 * self._adversarial(torch.cat([-fake, real]))
        if self.is_contrastive:
            loss = loss + self.discriminator.contrastive_loss(features[count:], batch.labels)
        if self.class_weight:
            loss = loss + self.discriminator.class_loss(inputs[count:], batch.labels)
        real = self._leading(real)
        fake = self._leading(fake)
        stats = {"discriminator_loss": loss, "real_sign": real.sign().mean()}
        if self.steering:
            stats["_spreads"] = spreads(torch.stack([fake_images.detach(), batch.images]), labels.view(2, -1))
        if self.coverage is not None:
            stats["_coverage"] = (batch.images[:, -1] + 1).amax(dim=0)
        if config.lecam_weight:
            stats["_logit_means"] = torch.stack([real.mean(), fake.mean()])
            if self.kimg >= config.lecam_start_kimg:
                loss = loss + config.lecam_weight * lecam_penalty(real, fake, *self.logit_means)
        if self.discriminator_terms:
            seen = self._pass(batch, fake_images.detach(), fake_labels, torch.no_grad()(self.generator.forward))
            loss, terms = self.discriminator_terms.add_to(loss, seen)
            stats |= terms
        return loss, stats

    def r1_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        images = batch.images.detach().requires_grad_()
        logits = self._leading(self._discriminate(images, batch.labels))
        penalty = r1_penalty(logits, images).mean()
        stats = {"r1": penalty, "_real_sign_in_r1": logits.sign().mean()}
        return penalty * (self.r1_gamma / 2 * self.recipe.loss.r1_every_steps), stats

    def path_length_loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        styles, _ = self._draw_styles(max(len(batch.images) // 2, 1))
        images = self._synthesise(self.generator.synthesis, styles)
        lengths = path_lengths(images, styles, torch.randn_like(images) / math.sqrt(math.prod(images.shape[2:])))
        target = self.path_length_mean.lerp(lengths.mean(), RUNNING_MEAN_RATE)
        weight = self.recipe.loss.path_length_weight * self.recipe.loss.path_length_every_steps
        return (lengths - target).square().mean() * weight, {"path_length": lengths.mean()}

    def _adversarial(self, logits: Tensor, of_generator: bool = False) -> Tensor:
        losses = adversarial_loss(logits, self.recipe.loss.adversarial, of_generator)
        return weighted_heads(losses, self.head_weights).mean()

    def _leading(self, logits: Tensor) -> Tensor:
        """The logit that R1, LeCam and ADA go by: the unconditional one, as long as that is trained."""
        return weighted_heads(logits, self.head_weights) if self.recipe.transition.loss == "convex" else logits[:, 0]

    def _fakes(self, batch: Batch) -> _Fakes:
        images, labels = self._draw(batch)
        if not self.sketcher:
            return _Fakes(images, labels, self._inputs(images))
        project = partial(self.discriminator.projection, augmentation=Augmentation.drawn_for(images))
        return _Fakes(images, labels, project(images), project(batch.images))

    def _draw(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Draw as many fake images as the batch has real ones, and the labels that they were asked to have."""
        if self.sketcher:
            styles, labels = self._anchored_styles(self.sketcher, batch), batch.labels
        else:
            styles, labels = self._draw_styles(len(batch.images))
        # Contiguous, so that compiled code sees the same input whether or not the styles are mixed.
        return self._synthesise(self._synthesis, styles.contiguous()), labels

    def _anchored_styles(self, sketcher: Sketcher, batch: Batch) -> Tensor:
        mapping = self.generator.mapping
        rows = anchored_part(batch)
        z = torch.randn(len(batch.labels), self.generator.latent_dim, device=batch.labels.device)
        z[rows] = sketcher.latents_near(batch.part(rows), mapping.prior, z[rows])
        return mapping(z, batch.labels).expand(self.generator.synthesis.style_count, -1, -1)

    def _draw_styles(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw styles (layers, N, W) and their labels. Mixing switches to a second latent at a random layer."""
        layers = self.generator.synthesis.style_count
        labels = torch.multinomial(self.frequencies, count, replacement=True)

        def styles(span: int) -> Tensor:
            z = torch.randn(count, self.generator.latent_dim, device=labels.device)
            return self.generator.mapping(z, labels).expand(span, -1, -1)

        if not (chance := self.recipe.loss.style_mixing) or float(torch.rand(())) >= chance:
            return styles(layers), labels
        switch = int(torch.randint(1, layers, ()))
        return torch.cat([styles(switch), styles(layers - switch)]), labels

    def _synthesise(self, synthesis: Callable[..., Tensor], styles: Tensor) -> Tensor:
        planes = self.generator.synthesis.constant_noise()
        count = styles.shape[1]
        sizes = [count * plane.numel() for plane in planes]
        parts = torch.randn(sum(sizes), device=styles.device).split(sizes) if sizes else ()
        return synthesis(styles, [part.view(count, 1, *plane.shape) for part, plane in zip(parts, planes, strict=True)])

    def _inputs(self, images: Tensor) -> Tensor:
        """Augment images, and prepare them for the discriminator's trunk."""
        return self.discriminator.preprocess(augment(images, self.ada_p, self.recipe.ada.transforms))

    def _discriminate(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.discriminator.heads(self.discriminator.trunk(self._inputs(images)), labels)

    def _pass(self, real: Batch, fake: Tensor, fake_labels: Tensor, generate: Callable[..., Tensor]) -> GanPass:
        return GanPass(
            real=real.images,
            real_labels=real.labels,
            fake=fake,
            fake_labels=fake_labels,
            generate=generate,
            discriminate=self._discriminate,
            latent_dim=self.generator.latent_dim,
            transition=self.transition,
            kimg=self.kimg,
        )
