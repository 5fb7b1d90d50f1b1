"""The sections of a GAN's recipe."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Tag

from tcgan.config.schema.common import (
    Betas,
    Depth,
    GeneratorRecipe,
    LabelFade,
    PluginNetwork,
    Settings,
    Share,
    Width,
    by_kind,
    ramp,
)
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError

Transform = Literal["blit", "geometry", "color", "filter", "noise", "cutout"]


class GanSampling(Settings):
    truncation: Annotated[float, Field(ge=-2, le=2)] = 1.0
    noise: Literal["random", "const"] = "random"


class StyleGan2(Settings):
    kind: Literal["stylegan2"] = "stylegan2"
    """The architecture."""
    conditioning: Literal["transitional", "stock", "projection"] = "transitional"
    """`transitional` fades the labels in; `stock` is StyleGAN2's own; `projection` sums two heads' logits."""
    generator: Literal["stylegan2", "anchored"] = "stylegan2"
    """StyleGAN2's own, or one that paints over sketches from a fitted prior, with a projected discriminator."""
    discriminator: Literal["pixels", "projected"] = "pixels"
    """StyleGAN2's own, or one on a pretrained network's features, which is downloaded."""
    doubled_up_to: PositiveInt = 256
    """That network sees smaller images enlarged to this side, but at most doubled."""
    channel_base: PositiveInt = 16_384
    """A block at r pixels has `channel_base` / r channels."""
    channel_max: Width = 512
    """Most channels in a block."""
    latent_dim: Width = 512
    """Width of z and w."""
    mapping_layers: Depth = 2
    """Depth of the generator's mapping network."""
    mapping_lr_scale: PositiveFloat = 0.01
    """Learning-rate multiplier of the mapping networks."""
    label_layers: Depth = 8
    """Depth of the discriminator's mapping of labels."""
    std_group: PositiveInt = 4
    """Images a minibatch-std group. A micro-batch that it does not divide uses the next smaller divisor."""
    clamp: NonNegativeFloat = 256
    """Bound on each convolution's output; 0 for none."""

    def width(self, resolution: int) -> int:
        return max(min(self.channel_base // resolution, self.channel_max), 1)

    def anchored_levels(self, shape: ImageShape) -> list[ImageShape]:
        """The sizes of an anchored generator's blocks, from its sketch's up to half of the image's."""
        wanted = 8 if shape.short_side >= 64 else 4
        sketch = min(shape.pyramid, key=lambda level: abs(math.log(level.short_side / wanted)))
        return [level for level in shape.pyramid[:-1] if level.height >= sketch.height]

    def anchored_widths(self, shape: ImageShape) -> list[int]:
        """Their channels. The first are twice as wide, since they turn a blurred sketch into objects."""
        first, *others = (self.width(level.mean_side) for level in self.anchored_levels(shape))
        return [2 * first, *others]

    def operations_per_image(self, shape: ImageShape) -> float:
        """Training takes about twelve forward passes of either network, nearly all of it convolutions."""
        sizes = (level.mean_side for level in shape.pyramid[1:])
        return 12 * 2 * 9 * sum(r**2 * self.width(r) * (self.width(r) + self.width(r // 2) / 4) for r in sizes)


class BigGan(Settings):
    kind: Literal["biggan"] = "biggan"
    """The architecture."""
    conditioning: Literal["projection", "contrastive"] = "projection"
    """BigGAN's projection, or ContraGAN's contrastive loss."""
    width: Annotated[int, Field(ge=4, le=256, multiple_of=4)] = 80
    """Channels at the largest resolution; four times as many in a generator of up to 32 px."""

    def multipliers(self, resolution: int) -> tuple[list[int], list[int]]:
        """The blocks' multiples of `width`: the generator's from 4 px up, and the discriminator's after each block."""
        blocks = resolution.bit_length() - 3
        if resolution <= 32:
            return [4] * (blocks + 1), [2] * (blocks + 1)
        rising = [min(2**level, 16) for level in range(blocks + 1)]
        return rising[::-1], rising

    def operations_per_image(self, shape: ImageShape) -> float:
        widths = self.multipliers(shape.side)[0][1:]
        return 12 * 2 * 9 * 2 * sum(((8 << level) * self.width * m) ** 2 for level, m in enumerate(widths))


class Transition(Settings):
    start_kimg: NonNegativeFloat = 2000
    """λ stays at `initial` until here."""
    end_kimg: NonNegativeFloat = 4000
    """λ would reach 1 here. Equal ends make a step."""
    initial: Share = 0.0
    """λ at the start. A run from `--init` with the same classes takes that model's."""
    clip: Share = 1.0
    """λ stops rising at this value."""
    generator_clip: Share = 1.0
    """A further cap on λ in the generator alone, where strong labels crowd out variety."""
    variety_target: Share = 0.0
    """The setpoint that steers the generator's λ below its caps: higher for more variety; 0 for no steering."""
    generator: Literal["faded", "full"] = "faded"
    """`full` gives the generator λ = 1 from the start, as an ablation."""
    loss: Literal["faded", "full", "convex"] = "faded"
    """L_uc + λ·L_c, L_uc + L_c, or (1 − λ)·L_uc + λ·L_c."""

    def weight(self, kimg: float) -> float:
        """λ after `kimg` thousand images."""
        return min(max(ramp(kimg, self.start_kimg, self.end_kimg), self.initial), self.clip)

    def head_weights(self, weight: float) -> tuple[float, float]:
        """The weights of the unconditional and the conditional loss, where λ is `weight`."""
        return 1 - weight if self.loss == "convex" else 1.0, 1.0 if self.loss == "full" else weight


class GanLoss(Settings):
    adversarial: Literal["logistic", "hinge"] = "logistic"
    """The non-saturating loss, or BigGAN's."""
    generator_every_steps: PositiveInt = 1
    """Steps between the generator's updates; the discriminator has one in each."""
    shared_pass: bool = False
    """Update the discriminator first, and then the generator on the same images. Not with micro-batches."""
    class_weight: NonNegativeFloat = 0
    """Weight, times λ, of a projected discriminator's classifier in the generator's loss."""
    anchor_weight: NonNegativeFloat = 1
    """Weight of an anchored generator's likeness to the images whose sketches it is given."""
    variety_weight: NonNegativeFloat = 0
    """Weight of the push between fakes of one class that are more alike than its real images."""
    lecam_weight: NonNegativeFloat = 0
    """Weight of LeCam's regulariser."""
    lecam_start_kimg: NonNegativeFloat = 64
    """It applies from here, when its anchors have settled."""
    r1_gamma: NonNegativeFloat | None = None
    """Weight of R1. Unset: 0.0002 × resolution² / batch size."""
    r1_every_steps: PositiveInt = 16
    """Steps between R1 updates."""
    path_length_weight: NonNegativeFloat = 2
    """Weight of the path-length regulariser."""
    path_length_every_steps: PositiveInt = 4
    """Steps between path-length updates."""
    style_mixing: Share = 0.9
    """Chance that a micro-batch mixes the styles of two latents."""


class Adam(Settings):
    lr: PositiveFloat = 0.0025
    """Learning rate."""
    discriminator_lr: PositiveFloat | None = None
    """The discriminator's. Unset: the same."""
    decay_kimg: NonNegativeFloat = 0
    """The generator's rate falls along a half cosine until here; 0 for a constant rate."""
    decay_to: Share = 0.1
    """The share of it that is then left."""
    frozen_blocks: NonNegativeInt = 0
    """The discriminator's first blocks that keep their weights, as suits a run from `--init`."""
    betas: Betas = Field(default=[0.0, 0.99])
    """Adam's two decay rates."""
    muon: bool = False
    """Train an anchored GAN's hidden convolutions by Muon, with the first of those rates as its momentum."""


class Ada(Settings):
    transforms: list[Transform] = Field(default=["blit", "geometry", "color"])
    """Any of blit, geometry, color, filter, noise and cutout; none turns ADA off."""
    target: Share = 0.6
    """The controller steers the mean sign of the real images' logits to this."""
    horizon_kimg: PositiveFloat = 500
    """p can go from 0 to 1 in this many kimg."""
    max_p: Share = 1.0
    """Ceiling of p."""


def _new_run_with(key: str, value: float) -> str:
    return f"Try a new run with --set {key}={value:.2g}, or add images."


class GanRecipe(GeneratorRecipe):
    COMMAND = "train-gan"
    NOUN = "GAN"
    TERM_ROLES = ("generator_loss", "discriminator_loss")

    family: Literal["gan"] = "gan"
    """Which command trains it."""
    model: Annotated[StyleGan2, Tag("stylegan2")] | Annotated[BigGan, Tag("biggan")] = Field(
        default=StyleGan2(), discriminator=by_kind("stylegan2")
    )
    generator: PluginNetwork | None = None
    """A generator from a plug-in, in place of the model's own: its `kind`, and its settings."""
    discriminator: PluginNetwork | None = None
    """A discriminator from a plug-in, likewise."""
    transition: Transition = Transition()
    loss: GanLoss = GanLoss()
    optimizer: Adam = Adam()
    ada: Ada = Ada()

    @property
    def is_projected(self) -> bool:
        return not self.discriminator and isinstance(self.model, StyleGan2) and self.model.discriminator == "projected"

    @property
    def is_anchored(self) -> bool:
        return not self.generator and isinstance(self.model, StyleGan2) and self.model.generator == "anchored"

    def label_fade(self) -> LabelFade:
        start = self.transition.start_kimg
        end = self.transition.end_kimg
        settled = start + self.transition.clip * (end - start)
        return LabelFade("transition.", start, end, settled, self.model.conditioning == "transitional")

    def keys_to_inherit(self) -> list[str]:
        # BigGAN does not train with StyleGAN2's loss and rates.
        own = ["loss", "optimizer"] if isinstance(self.model, BigGan) else []
        return super().keys_to_inherit() + own

    def label_settings_after(self, kimg: float) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.model.conditioning != "transitional":
            return {}, {}
        caps = self.transition.model_dump(include={"clip", "generator_clip", "variety_target"})
        # A snapshot holds the λ of its last step, which began one batch earlier.
        reached = self.transition.weight(kimg - self.train.batch_size / 1000) if kimg else self.transition.weight(0)
        return {"transition.initial": reached}, {f"transition.{key}": value for key, value in caps.items()}

    def scoring_options(self) -> dict[str, Any]:
        return GanSampling().model_dump()

    def collapse_remedy(self) -> str:
        fade = self.transition
        if self.model.conditioning != "transitional":
            return "Start a new run that fades the labels in, as train-gan does by default."
        if self.is_anchored:
            return _new_run_with("loss.anchor_weight", max(2 * self.loss.anchor_weight, 1))
        if self.loss.variety_weight:
            return _new_run_with("loss.variety_weight", 2 * self.loss.variety_weight)
        if 0 < fade.variety_target < 0.95:
            return _new_run_with("transition.variety_target", min(fade.variety_target + 0.15, 0.95))
        return _new_run_with("transition.generator_clip", min(fade.generator_clip, fade.clip, 0.4) / 2)

    def weak_labels_remedy(self) -> str | None:
        fade = self.transition
        if self.model.conditioning != "transitional":
            return None
        for key, cap in (("generator_clip", fade.generator_clip), ("clip", fade.clip)):
            if cap < 1:
                return _new_run_with(f"transition.{key}", min(max(2 * cap, 0.2), 1))
        return (
            _new_run_with("transition.variety_target", fade.variety_target - 0.15)
            if fade.variety_target > 0.3
            else None
        )

    def schedule_concerns(self, statuses: Sequence[Mapping[str, float]]) -> dict[str, str]:
        ceiling = self.ada.max_p if self.ada.transforms else 0
        if not ceiling or len(statuses) < 2 or any(s.get("ada_p", 0) < 0.98 * ceiling for s in statuses[-2:]):
            return {}
        return {
            "ada": f"ADA's p is stuck at its ceiling of {ceiling:g}: the discriminator has memorised the images, and "
            "rotations or odd colours may leak into samples. Add images."
        }

    def check_fit(self, shape: ImageShape) -> None:
        loss = self.loss
        if isinstance(self.model, BigGan):
            _ = shape.side
        if self.generator and (loss.path_length_weight or loss.style_mixing):
            raise InputError(
                "A plug-in's generator has no styles to mix or to regularise.",
                "Set loss.path_length_weight and loss.style_mixing to 0.",
            )
        if self.discriminator and (self.model.conditioning == "contrastive" or self.optimizer.frozen_blocks):
            raise InputError(
                "A plug-in's discriminator has no contrastive head, and no blocks to freeze.",
                "Change model.conditioning, or leave out --freeze.",
            )
        if isinstance(self.model, BigGan) and (loss.path_length_weight or loss.style_mixing):
            raise InputError(
                "BigGAN has no styles to mix or to regularise.",
                "Set loss.path_length_weight and loss.style_mixing to 0, or extend methods/biggan.",
            )
        if self.is_projected and (loss.r1_gamma != 0 or self.model.conditioning != "transitional"):
            raise InputError(
                "A projected discriminator has no R1, and always has the transition's two heads.",
                "Extend base/projected, or use --set model.discriminator=pixels.",
            )
        if self.is_anchored and (not self.is_projected or loss.path_length_weight or loss.style_mixing):
            raise InputError(
                "An anchored generator needs the projected discriminator, and has no path length or style mixing.",
                "Extend base/anchored, or use --set model.generator=stylegan2.",
            )
        if self.optimizer.muon and not self.is_anchored:
            raise InputError("Among GANs, only an anchored one trains by Muon.", "Set optimizer.muon to false.")
        if loss.class_weight and not self.is_projected:
            raise InputError("Only a projected discriminator has a classifier.", "Set loss.class_weight to 0.")
        if self.optimizer.frozen_blocks and self.is_projected:
            raise InputError("A projected discriminator's first layers are always frozen.", "Leave out --freeze.")
        if self.optimizer.frozen_blocks > (blocks := len(shape.pyramid) - 1):
            raise InputError(f"At {shape.size_text}, {blocks} blocks can be frozen.", "Lower --freeze.")
        if loss.shared_pass and loss.generator_every_steps > 1:
            raise InputError("A shared pass updates the generator in every step.", "Set loss.shared_pass to false.")
