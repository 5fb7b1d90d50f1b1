"""The sections of a diffusion model's recipe."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, Tag

from tcgan.config.schema.common import (
    Betas,
    Decay,
    Depth,
    GeneratorRecipe,
    LabelFade,
    PluginNetwork,
    Rate,
    Settings,
    Share,
    by_kind,
)
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError

_OVERFITTING_THAT_REDRAWS = 0.3

Sampler = Literal["dpm-solver++", "dpm-solver", "dpm-solver-2", "dpm-solver-1", "ddim", "heun", "euler-maruyama"]

LATENT_CHANNELS = 4
PIXELS_A_LATENT = 8  # along each side
SMALLEST_FOR_LATENTS = 64


def _check_levels(levels: int, patch: int, shape: ImageShape) -> None:
    network = f"{levels} levels of patch {patch}" if patch > 1 else f"{levels} levels"
    size = f"{shape.width} × {shape.height} values"
    if patch << levels > shape.short_side:
        raise InputError(f"{network} leave nothing of {size}.", "Shorten model.multipliers, or use larger images.")
    if shape.height % (step := patch << levels - 1) or shape.width % step:
        raise InputError(
            f"{network} need sides that are multiples of {step}, not {size}.",
            "Shorten model.multipliers, or change --resolution.",
        )


class UNetConfig(Settings):
    kind: Literal["unet"] = "unet"
    """The architecture."""
    width: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = 128
    """Channels at the first level."""
    multipliers: Annotated[list[Depth], Field(min_length=1, max_length=8)] = Field(default=[1, 2, 2, 2])
    """Each level's channels, as a multiple of `width`. Each level halves the resolution."""
    blocks: Depth = 3
    """Residual blocks a level on the way down; one more on the way up."""
    attention: list[PositiveInt] = Field(default=[16, 8])
    """Sizes in pixels at which blocks attend. The middle always does."""
    heads: PositiveInt = 4
    """Attention heads, unless `head_width` is set."""
    head_width: PositiveInt | None = None
    """Channels a head, as in ADM."""
    resampling: Literal["convolution", "residual"] = "convolution"
    """IDDPM's way to change resolution, or ADM's."""
    dropout: Decay = 0.3
    """Dropout in each residual block."""
    norm_groups: PositiveInt = 32
    """Groups of each group norm."""
    patch: Literal[1, 2, 4] = 1
    """Fold squares of this many pixels a side into channels first: coarser, and much faster."""

    head_start: bool = False
    """Under `edm`, start with a path from the input to the output, which saves the first thousands of images."""
    modulation: Literal["scale-shift", "added"] = "scale-shift"
    """How a block takes in the time and the label: as IDDPM does, or as DDPM does."""
    norm_eps: PositiveFloat = 1e-5
    """Added to each group norm's variance."""
    frequency_shift: Literal[0, 1] = 0
    """1 spaces the time's frequencies as DDPM does."""
    halving_padding: Literal[0, 1] = 1
    """0 pads a strided convolution on the right and below only, as DDPM does."""

    def heads_for(self, channels: int) -> int:
        return max(channels // self.head_width, 1) if self.head_width else self.heads

    def operations_per_image(self, shape: ImageShape) -> float:
        """Training takes three passes; this counts only their 3×3 convolutions."""
        areas = sum((shape.area // self.patch**2 >> 2 * level) * m**2 for level, m in enumerate(self.multipliers))
        return 3 * 2 * 9 * self.width**2 * areas * (5 * self.blocks + 3)

    def check_fit(self, shape: ImageShape) -> None:
        resolution = shape.short_side
        _check_levels(len(self.multipliers), self.patch, shape)
        for level, multiplier in enumerate(self.multipliers, start=1):
            channels = self.width * multiplier
            attends = level == len(self.multipliers) or resolution // self.patch >> (level - 1) in self.attention
            if attends and channels % self.heads_for(channels):
                raise InputError(
                    f"{channels} channels cannot be split among {self.heads_for(channels)} attention heads.",
                    "Change model.width, model.heads or model.head_width.",
                )


class CompactConfig(Settings):
    kind: Literal["compact"] = "compact"
    """A smaller and faster U-Net, made for latents."""
    width: Annotated[int, Field(ge=4, le=1024, multiple_of=4)] = 64
    """Channels at the first level."""
    multipliers: Annotated[list[Depth], Field(min_length=1, max_length=8)] = Field(default=[1, 2, 2])
    """Each level's channels, as a multiple of `width`. Each level halves the size, and the last one attends."""
    blocks: Depth = 1
    """Residual blocks a level on the way down, and as many on the way up."""
    dropout: Decay = 0.0
    """Dropout in each block below the first level."""

    @property
    def widths(self) -> list[int]:
        return [self.width * multiplier for multiplier in self.multipliers]

    def operations_per_image(self, shape: ImageShape) -> float:
        """Training takes three passes; this counts only their 3×3 convolutions."""
        products = sum((shape.area >> 2 * level) * width**2 for level, width in enumerate(self.widths))
        return 3 * 2 * 9 * products * 4 * self.blocks

    def check_fit(self, shape: ImageShape) -> None:
        _check_levels(len(self.multipliers), 1, shape)


class Schedule(Settings):
    betas: Literal["linear", "scaled-linear", "cosine"] = "linear"
    """The `discrete` process: the shape of its β."""
    steps: Annotated[int, Field(ge=2, le=100_000)] = 1000
    """Its number of time steps."""
    first_beta: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    """Where a linear β starts."""
    last_beta: Annotated[float, Field(gt=0, lt=1)] = 0.02
    """Where it ends."""
    time_scale: PositiveFloat = 1.0
    """The network sees the step's number times this."""
    target: Literal["noise", "velocity", "clean"] = "noise"
    """What the network predicts."""


class Diffusion(Settings):
    space: Literal["pixels", "latents"] = "pixels"
    """What is denoised: the images, or their latents under a pretrained autoencoder."""
    process: Literal["vp", "edm", "discrete"] = "vp"
    """`vp` is the paper's SDE with noise prediction, `edm` is EDM's, and `discrete` follows `diffusion.schedule`."""
    schedule: Schedule = Schedule()
    log_level_mean: Annotated[float, Field(ge=-6, le=4)] = -1.2
    """Under `edm`, the mean logarithm of the noise levels that are trained on."""
    log_level_deviation: Annotated[float, Field(gt=0, le=4)] = 1.2
    """And its deviation."""
    highest_level: Annotated[float, Field(ge=1, le=1000)] | None = None
    """Under `edm`, the noise level that sampling starts from. Unset, it is 80 in pixels and 20 on latents."""
    views_kimg: NonNegativeFloat = 0
    """On latents, also encode this many thousand zoomed, turned and shifted views of the images; at most 64 of each."""
    labels_start_kimg: NonNegativeFloat = 0
    """All labels are hidden until here."""
    labels_end_kimg: NonNegativeFloat = 0
    """They have faded in by here."""
    augment: Share = 0.0
    """Chance of each flip, turn, stretch and shift. The network is told of them, so they stay out of samples."""
    overfitting: Decay = 0.0
    """Above 0, augmentation follows the overfitting on a few held-back images, and reaches `augment` at this much."""
    label_dropout: Decay = 0.0
    """Share of labels hidden in training, which makes guidance possible."""
    guide_kimg: NonNegativeFloat = 0
    """Keep the weights from here in every model file, as its guide; 0 for none. Then `[sampling]` is the default."""


class AdamW(Rate):
    betas: Betas = Field(default=[0.9, 0.999])
    """Adam's two decay rates."""
    muon: bool = False
    """Train the hidden matrices with Muon instead, which needs fewer images."""


class DiffusionSampling(Settings):
    sampler: Sampler = "dpm-solver++"
    """The sampler that `tcgan eval` uses."""
    steps: Annotated[int, Field(ge=1, le=100_000)] = 20
    """Its calls of the network."""
    guidance: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Classifier-free guidance; 1 for none."""
    autoguidance: Annotated[float, Field(ge=0, le=100)] = 1.0
    """Guidance away from the stored guide, or else from an early snapshot of the same run; 1 for none."""
    decoder: Literal["whole", "small"] = "whole"
    """On latents, `small` is faster, and lacks the finest grain."""
    clip: bool = True
    """Keep each estimate of the clean image within the range of pixels."""


class DiffusionRecipe(GeneratorRecipe):
    COMMAND = "train-dm"
    NOUN = "diffusion model"
    TERM_ROLES = ("denoiser_loss",)

    family: Literal["diffusion"] = "diffusion"
    """Which command trains it."""
    model: Annotated[UNetConfig, Tag("unet")] | Annotated[CompactConfig, Tag("compact")] = Field(
        default=UNetConfig(), discriminator=by_kind("unet")
    )
    denoiser: PluginNetwork | None = None
    """A denoiser from a plug-in, in place of the U-Net: its `kind`, and its settings."""
    diffusion: Diffusion = Diffusion()
    optimizer: AdamW = AdamW()
    sampling: DiffusionSampling = DiffusionSampling()

    def label_fade(self) -> LabelFade:
        start = self.diffusion.labels_start_kimg
        end = self.diffusion.labels_end_kimg
        return LabelFade("diffusion.labels_", start, end, end, is_used=True)

    def keys_to_inherit(self) -> list[str]:
        # These say what the network's outputs mean.
        return [*super().keys_to_inherit(), "diffusion.space", "diffusion.process", "diffusion.schedule"]

    def is_memorising(self, status: Mapping[str, float]) -> bool:
        return status.get("overfitting", 0) > _OVERFITTING_THAT_REDRAWS

    def scoring_options(self) -> dict[str, Any]:
        return self.sampling.model_dump()

    @property
    def is_on_latents(self) -> bool:
        return self.diffusion.space == "latents"

    @property
    def stores_guide(self) -> bool:
        return self.diffusion.guide_kimg > 0

    @property
    def guide_is_blind(self) -> bool:
        """Whether the guide is asked without the label, which gives both kinds of guidance for one call."""
        return self.stores_guide and self.diffusion.label_dropout > 0

    @property
    def holds_images_back(self) -> bool:
        return self.diffusion.augment > 0 and self.diffusion.overfitting > 0

    @property
    def reframed_images(self) -> int:
        return round(1000 * self.diffusion.views_kimg)

    def space_shape(self, shape: ImageShape) -> ImageShape:
        if not self.is_on_latents:
            return shape
        pictures = 1 + shape.channels - shape.colours  # alpha or a mask is encoded as a grey picture of its own
        return shape.reduced(PIXELS_A_LATENT)._replace(channels=pictures * LATENT_CHANNELS)

    def check_fit(self, shape: ImageShape) -> None:
        if self.is_on_latents and shape.short_side < SMALLEST_FOR_LATENTS:
            raise InputError(
                f"Latents need images of {SMALLEST_FOR_LATENTS} px or more, and these have {shape.size_text}.",
                "Use --resolution 128, or train on pixels.",
            )
        if self.diffusion.views_kimg and not self.is_on_latents:
            raise InputError("Only latents have stored views.", "Set diffusion.views_kimg to 0.")
        if self.denoiser:
            if self.diffusion.augment or self.diffusion.views_kimg:
                raise InputError(
                    "Only the U-Net can be told of augmentations.",
                    "Set diffusion.augment and diffusion.views_kimg to 0.",
                )
            return
        if self.model.kind == "compact" and self.diffusion.process != "edm":
            raise InputError("The compact U-Net knows only EDM's times.", "Set diffusion.process to edm.")
        self.model.check_fit(self.space_shape(shape))
