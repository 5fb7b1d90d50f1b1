"""The sections that all recipes share."""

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
Betas = Annotated[list[Decay], Field(min_length=2, max_length=2)]
Kimg = Annotated[float, Field(gt=0, le=1e8)]

Tracker = Literal["tensorboard", "wandb", "mlflow"]

PAPER_SAMPLES = 50_000


def ramp(kimg: float, start: float, end: float) -> float:
    """0 until `start`, rising to 1 at `end`. Equal ends make a step."""
    return 1.0 if kimg >= end else (kimg - start) / (end - start) if kimg > start else 0.0


class Metric(StrEnum):
    fid = "fid"
    kid = "kid"
    pr = "pr"
    dc = "dc"
    inception_score = "is"
    variety = "variety"
    accuracy = "accuracy"
    copies = "copies"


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
    fit: Literal["crop", "pad"] = "crop"
    """Make an image square by cropping its centre, or by padding it with black."""


class Data(Selection):
    dataset: str | None = None
    """A dataset's name, or the path of a folder, archive or prepared dataset."""
    labels: str = "classes"
    """`classes`, `none`, a label set, a label file, or `clusters` for those that `[cluster]` describes."""
    mirror: bool = False
    """Also train on the images' left-right flips."""
    balance: bool = False
    """Show every class equally often, however many images it has."""

    @property
    def selection(self) -> Selection:
        return Selection(**self.model_dump(include=set(Selection.model_fields)))


class Train(Section):
    total_kimg: Kimg = 25_000
    """Length of the run, in thousands of real images shown."""
    minutes: PositiveFloat | None = None
    """A time budget, as `--minutes` gives."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    """Images a step."""
    micro_batch_size: PositiveInt | None = None
    """Images a forward pass; gradients add up to a whole batch. Unset: the whole batch."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 where the hardware computes in it, and fp32 elsewhere."""
    compile: Literal["auto", "off", "on", "graphs"] = "auto"
    """`torch.compile`. `auto` uses it for long runs on CUDA; `graphs` adds CUDA graphs."""
    ema_half_life: NonNegativeFloat = 20
    """Half-life of the weight average, in kimg."""
    ema_ramp: NonNegativeFloat = 0.05
    """Cap on that half-life, as a share of the images shown so far; 0 for no cap."""
    snapshot_every_kimg: PositiveFloat = 200
    """Distance between snapshots, each of which is checked."""
    check_samples: Annotated[int, Field(ge=0, le=50_000)] = 500
    """Most samples in a check, which takes fewer where these would slow the run; 0 for a preview alone."""
    check_features: Literal["textures", "inception"] = "textures"
    """What the check's distance is measured on. A run too short to afford Inception uses textures."""
    best_within: NonNegativeFloat = 0.1
    """The best snapshot is the newest whose distance is within this share of the lowest."""
    checkpoint_every_minutes: PositiveFloat = 10
    """Longest time between checkpoints."""
    keep_snapshots: PositiveInt = 10
    """Most snapshots kept from along the run, besides the best and the two newest."""
    trackers: list[Tracker] = Field(default=[])
    """Also log to these: tensorboard, wandb or mlflow."""

    def steps(self, kimg: float) -> int:
        """The whole steps that cover `kimg`."""
        return max(math.ceil(round(1000 * kimg / self.batch_size, 6)), 1)


class Eval(Section):
    features: str | None = None
    """The network that `tcgan eval` uses unless `--features` names one. Unset: the standard one."""
    metrics: list[Annotated[Metric, Field(strict=False)]] | None = None
    """Its metrics, unless `--metric` names some. A recipe that sets them is scored when it has trained."""
    samples: Annotated[int, Field(ge=4, le=1_000_000)] | None = None
    """Its samples, unless `--samples` is given. Unset: 50,000, or 1,000 on a CPU."""
    split: Literal["train", "heldout"] = "train"
    """Its real images, unless `--split` is given."""
    per_class: bool = False
    """It also scores each class by itself."""
    snapshot: Literal["best", "last"] = "best"
    """The snapshot that stands for the run."""


class Cluster(Section):
    k: Annotated[int, Field(ge=1, le=100_000)] | Literal["auto"] = "auto"
    """Number of clusters."""
    encoder: str = "dinov2"
    """dinov2, a timm model, pixels, moco, simclr, moco-v3, or the path of a trained encoder."""
    checkpoint: str | None = None
    """The file of moco-v3's weights."""
    encoder_recipe: str | None = None
    """How moco or simclr is trained. Unset: settings that suit the data and the device."""
    seed: Seed = 0
    """Seed of k-means, and of an encoder that is trained for it."""


class Rate(Section):
    lr: PositiveFloat = 1e-4
    """Learning rate."""
    warmup_kimg: NonNegativeFloat = 0
    """It rises from 0 until here."""
    decay_kimg: NonNegativeFloat = 0
    """It falls along a half cosine until here; 0 for a constant rate."""
    decay_to: Share = 0.0
    """The share of it that is then left."""
    weight_decay: NonNegativeFloat = 0
    """Weight decay."""


class BaseRecipe(Section):
    description: str = ""
    """One line for `tcgan recipes`."""
    seed: Seed = 0
    """Seed of the weights and of all draws in training."""
    data: Data = Data()
    train: Train = Train()
    reported: dict[str, str | float] = {}
    """Published figures and their source. Never inherited."""

    def check_fit(self, resolution: int) -> None:
        """Refuse settings that do not fit together, or do not fit images of this size."""


class GeneratorRecipe(BaseRecipe):
    cluster: Cluster = Cluster()
    eval: Eval = Eval()
