"""Training a diffusion model on nothing, classes or clusters (Bao et al., 2022)."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tcgan.config.registry import register
from tcgan.config.schema.common import ramp
from tcgan.config.schema.diffusion import CompactConfig, DiffusionRecipe
from tcgan.config.shape import ImageShape
from tcgan.models.diffusion.augment import PARAMETERS, augment, augment_latents
from tcgan.models.diffusion.compact import CompactUNet
from tcgan.models.diffusion.layers import NO_LABEL
from tcgan.models.diffusion.overfitting import EVERY_IMAGES, Overfitting
from tcgan.models.diffusion.process import denoise, draw_noise, process_of
from tcgan.models.diffusion.unet import UNet
from tcgan.models.family import GUIDE
from tcgan.models.latents import views
from tcgan.models.networks import ExtraTerms, build_network, check_output, trainable
from tcgan.system import device
from tcgan.training import ema, rates
from tcgan.training.batches import FRAMING, IMAGE, Batch
from tcgan.training.muon import Muon
from tcgan.training.objective import Compiler, Objective, Phase, Stats

_AUGMENTATIONS = "augmentations"
_LEVEL = "level"
_NOISE = "noise"
_OUTER_LAYERS = re.compile(r"^(stem|last_conv|time|labels)\.|\.modulation\.")


@register("denoiser", "compact", CompactConfig)
def _compact(config: CompactConfig, shape: ImageShape, classes: int) -> CompactUNet:
    return CompactUNet(shape.channels, classes, config.widths, config.blocks, config.dropout)


class DiffusionPass(NamedTuple):
    """What a plug-in's loss term is given, in the coordinates noisy = clean + level·ε."""

    clean: Tensor  # (N, C, H, W)
    labels: Tensor  # NO_LABEL where hidden
    level: Tensor  # (N, 1, 1, 1)
    noisy: Tensor
    denoised: Tensor  # the network's estimate of `clean`
    kimg: float


class DiffusionObjective(Objective):
    """The denoising loss, with labels that may be hidden and images that may be augmented."""

    shown_labels: Tensor  # `label_share`, on the device

    def __init__(self, recipe: DiffusionRecipe, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.recipe = recipe
        # Checkpoints know the denoiser and the augmentations' embedding by these two names.
        self.unet = build_network(recipe, "denoiser", shape, classes)
        if isinstance(self.unet, UNet) and self.unet.config.head_start and recipe.diffusion.process == "edm":
            self.unet.initialise_skip_path()
        self.hints = nn.Linear(PARAMETERS, self.unet.condition_width, bias=False) if recipe.diffusion.augment else None
        has_views = recipe.diffusion.views_kimg > 0
        self.framing = nn.Linear(views.PARAMETERS, self.unet.condition_width, bias=False) if has_views else None
        self.terms = ExtraTerms(recipe, "denoiser_loss", shape, classes)
        self._guide_average = ema.Average(self.unet) if recipe.stores_guide else None
        self.guide = self._guide_average.network if self._guide_average else None
        self.overfitting = Overfitting() if recipe.holds_images_back else None
        self._watched: tuple[Batch, Batch] | None = None
        self.process = process_of(recipe.diffusion)
        self.fades = bool(classes and recipe.diffusion.labels_end_kimg)
        self.label_share = 1.0
        self.register_buffer("shown_labels", torch.ones(()), persistent=False)
        self.kimg = 0.0
        self._forward = self.unet.forward

    def model(self) -> nn.Module:
        return self.unet

    def auxiliary_networks(self) -> dict[str, nn.Module]:
        return {GUIDE: self.guide} if self.guide else {}

    def watch(self, trained: Batch, held_back: Batch) -> None:
        self._watched = trained, held_back

    def strength(self) -> float | Tensor:
        """How strongly to augment. It starts at half of the overfitting allowed, since a little of that sharpens."""
        config = self.recipe.diffusion
        if self.overfitting is None or self._watched is None:
            return config.augment
        return config.augment * (2 * self.overfitting.gap() / config.overfitting - 1).clamp(0, 1)

    def is_capturable(self) -> bool:
        return not self.terms and not self.recipe.denoiser and self.recipe.diffusion.process != "discrete"

    def use_compiler(self, compiled: Compiler) -> None:
        self._forward = compiled(self._forward)

    def phases(self) -> list[Phase]:
        adam = self.recipe.optimizer
        settings: dict[str, Any] = {"lr": adam.lr, "betas": tuple(adam.betas), "weight_decay": adam.weight_decay}
        weights = list(trainable(self))
        if adam.muon:
            hidden = {w for name, w in self.unet.named_parameters() if w.ndim > 1 and not _OUTER_LAYERS.search(name)}
            matrices = [weight for weight in weights if weight in hidden]
            self.optimizer: torch.optim.AdamW = Muon(
                matrices, [w for w in weights if w not in hidden], self.recipe.train.precision, **settings
            )
        else:
            self.optimizer = torch.optim.AdamW(weights, fused=True, **settings)
        return [Phase(self.optimizer, self.loss, draw=self.draw)]

    def prepare_step(self, images_seen: int) -> None:
        rates.follow(self.optimizer, self.recipe.optimizer, (images_seen + self.recipe.train.batch_size) / 1000)
        self.kimg = images_seen / 1000
        if self.fades:
            config = self.recipe.diffusion
            self.label_share = ramp(self.kimg, config.labels_start_kimg, config.labels_end_kimg)
            self.shown_labels.fill_(self.label_share)

    def conclude_step(self, step: int) -> None:
        if self._guide_average and self.kimg < self.recipe.diffusion.guide_kimg:
            self._guide_average.update(ema.decay(self.recipe.train, round(1000 * self.kimg)))
        train = self.recipe.train
        if self.overfitting and self._watched and (step + 1) % max(EVERY_IMAGES // train.batch_size, 1) == 0:
            self.unet.eval()
            with device.autocast(device.resolve_precision(train.precision)):
                self.overfitting.measure(self.process, self.unet, *self._watched)
            self.unet.train()

    def status(self) -> dict[str, float]:
        status = {"transition": self.label_share} if self.fades else {}
        if self.overfitting and self._watched:
            status |= {"overfitting": float(self.overfitting.gap()), "augmentation": float(self.strength())}
        return status

    def is_settled(self) -> bool:
        return self.label_share == 1

    def draw(self, batch: Batch) -> Batch:
        """Hide labels, augment the images, and choose their noise."""
        hidden = 1 - self.shown_labels * (1 - self.recipe.diffusion.label_dropout)
        labels = batch.labels.masked_fill(torch.rand(len(batch.labels), device=batch.labels.device) < hidden, NO_LABEL)
        planes = dict(batch.planes)
        if self.hints is not None:
            augmented = augment_latents if self.recipe.is_on_latents else augment
            planes[IMAGE], planes[_AUGMENTATIONS] = augmented(batch.images, self.strength())
        planes[_LEVEL], planes[_NOISE] = draw_noise(self.process, planes[IMAGE])
        return Batch(planes, labels)

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        """The loss of a batch from `draw`."""
        planes = batch.planes
        embeddings = [self.framing(planes[FRAMING])] if self.framing and FRAMING in planes else []
        embeddings += [self.hints(planes[_AUGMENTATIONS])] if self.hints else []
        conditions = [batch.labels, torch.stack(embeddings).sum(dim=0)] if embeddings else [batch.labels]

        def network(x: Tensor, time: Tensor) -> Tensor:
            return check_output("denoiser", self._forward(x, time, *conditions), tuple(x.shape))

        level = planes[_LEVEL]
        noisy, estimate, loss = denoise(self.process, network, batch.images, level, planes[_NOISE])
        stats = {"loss": loss}
        if self.terms:
            seen = DiffusionPass(batch.images, batch.labels, level, noisy, noisy - level * estimate, self.kimg)
            loss, terms = self.terms.add_to(loss, seen)
            stats |= terms
        return loss, stats
