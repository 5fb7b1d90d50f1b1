"""Every key of a recipe, with its type, range and default."""

import math
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

Resolution = Literal[16, 32, 64, 128, 256, 512, 1024]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[int, Field(ge=1, le=4096)]
Depth = Annotated[int, Field(ge=1, le=32)]
Transform = Literal["blit", "geometry", "color", "filter", "noise", "cutout"]


class Metric(StrEnum):
    fid = "fid"
    kid = "kid"
    pr = "pr"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Selection(Section):
    """Which of a source's images make a dataset, and at what size."""

    resolution: Resolution | None = None
    """Side in pixels. Unset: the named dataset's own, or one that suits the images."""
    classes: PositiveInt | None = None
    """Keep this many classes, chosen by `seed`."""
    per_class: PositiveInt | None = None
    """Keep at most this many images a class, chosen by `seed`."""
    holdout: Decay = 0.0
    """Share of each class to set aside for scoring."""
    seed: Seed = 0
    """Seed of the subset."""


class Data(Selection):
    dataset: str | None = None
    """A dataset's name, or the path of a folder, archive or prepared dataset."""
    labels: str = "classes"
    """`classes`, `none`, or the name of another label set of the dataset."""
    mirror: bool = False
    """Also train on the images' left-right flips."""

    @property
    def selection(self) -> Selection:
        return Selection(**self.model_dump(include=set(Selection.model_fields)))


class Train(Section):
    total_kimg: Annotated[float, Field(gt=0, le=1e8)] = 25_000
    """Length of the run, in thousands of real images shown."""
    minutes: PositiveFloat | None = None
    """A time budget, as `--minutes` gives."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    """Images a step."""
    micro_batch_size: PositiveInt | None = None
    """Images a forward pass; gradients add up to a whole batch. Unset: the whole batch."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware computes in it, and fp32 elsewhere."""
    ema_half_life: NonNegativeFloat = 20
    """Half-life of the weight average, in kimg."""
    ema_ramp: NonNegativeFloat = 0.05
    """Cap on that half-life, as a share of the images shown so far; 0 for no cap."""
    snapshot_every_kimg: PositiveFloat = 200
    """Distance between snapshots, each with a preview and a quick score."""
    check_samples: Annotated[int, Field(ge=0, le=50_000)] = 500
    """Samples behind that score, a Fréchet distance on pixels; 0 for no score."""
    checkpoint_every_minutes: PositiveFloat = 10
    """Longest time between checkpoints."""

    def steps(self, kimg: float) -> int:
        """The whole steps that cover `kimg`."""
        return max(math.ceil(round(1000 * kimg / self.batch_size, 6)), 1)


class Eval(Section):
    features: str | None = None
    """The network that `tcgan eval` uses unless `--features` names one. Unset: the standard one."""


class Sampling(Section):
    """How a trained model draws."""

    truncation: Annotated[float, Field(ge=-2, le=2)] = 1.0
    noise: Literal["random", "const"] = "random"


class StyleGan2(Section):
    kind: Literal["stylegan2"] = "stylegan2"
    """The architecture."""
    conditioning: Literal["transitional", "stock"] = "transitional"
    """`transitional` fades the labels in; `stock` is StyleGAN2's own, on from the first step."""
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

    def operations_per_image(self, resolution: int) -> float:
        """Training takes about twelve forward passes of either network, nearly all of it convolutions."""
        sizes = (2**power for power in range(3, resolution.bit_length()))
        return 12 * 2 * 9 * sum(r**2 * self.width(r) * (self.width(r) + self.width(r // 2) / 4) for r in sizes)


class Transition(Section):
    start_kimg: NonNegativeFloat = 2000
    """λ is 0 until here."""
    end_kimg: NonNegativeFloat = 4000
    """λ would reach 1 here. Equal ends make a step."""
    clip: Share = 1.0
    """λ stops rising at this value."""
    generator_clip: Share = 1.0
    """A further cap on λ in the generator alone, where strong labels crowd out variety."""

    def weight(self, kimg: float) -> float:
        """λ after `kimg` thousand images."""
        if kimg >= self.end_kimg:
            return self.clip
        if kimg <= self.start_kimg:
            return 0.0
        return min((kimg - self.start_kimg) / (self.end_kimg - self.start_kimg), self.clip)


class GanLoss(Section):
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


class Adam(Section):
    lr: PositiveFloat = 0.0025
    """Learning rate."""
    betas: Annotated[list[Decay], Field(min_length=2, max_length=2)] = [0.0, 0.99]
    """Adam's two decay rates."""


class Ada(Section):
    transforms: list[Transform] = ["blit", "geometry", "color"]
    """Any of blit, geometry, color, filter, noise and cutout; none turns ADA off."""
    target: Share = 0.6
    """The controller steers the mean sign of the real images' logits to this."""
    horizon_kimg: PositiveFloat = 500
    """p can go from 0 to 1 in this many kimg."""
    max_p: Share = 1.0
    """Ceiling of p."""


class BaseRecipe(Section):
    description: str = ""
    """One line for `tcgan recipes`."""
    seed: Seed = 0
    """Seed of the weights and of all draws in training."""
    data: Data = Data()
    train: Train = Train()
    eval: Eval = Eval()
    reported: dict[str, str | float] = {}
    """Published figures and their source. Never inherited."""


class GanRecipe(BaseRecipe):
    family: Literal["gan"] = "gan"
    """Which command trains it."""
    model: StyleGan2 = StyleGan2()
    transition: Transition = Transition()
    loss: GanLoss = GanLoss()
    optimizer: Adam = Adam()
    ada: Ada = Ada()


Recipe = GanRecipe
RECIPES: dict[str, type[Recipe]] = {"gan": GanRecipe}
COMMANDS = {"gan": "train-gan"}
