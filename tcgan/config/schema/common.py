"""The sections that all recipes share."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)
from pydantic_core import PydanticCustomError

from tcgan.config.shape import ImageShape, Resolution
from tcgan.errors import InputError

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
    """A share that is 0 until `start` and rises to 1 at `end`. Equal ends make a step."""
    return 1.0 if kimg >= end else (kimg - start) / (end - start) if kimg > start else 0.0


def by_kind(default: str) -> Discriminator:
    """Choose among alternative tables by their `kind`, which the `default` one may leave out."""
    return Discriminator(
        lambda table: table.get("kind", default) if isinstance(table, dict) else getattr(table, "kind", default)
    )


def _colour(name: str) -> str:
    from PIL import ImageColor

    try:
        return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(re.sub(r"^[0-9a-fA-F]{6}$", r"#\g<0>", name.strip())))
    except ValueError:
        raise PydanticCustomError("colour", "Give a colour's name, or a code such as '#336699'") from None


def _rising(window: list[float]) -> list[float]:
    if window[0] >= window[1]:
        raise PydanticCustomError("window", "Give the value of black, and then a higher one for white")
    return window


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError, ValueError:
        raise PydanticCustomError("encoding", "Give an encoding's name, such as cp932, gbk or cp437") from None
    return name


Colour = Annotated[str, AfterValidator(_colour)]
Encoding = Annotated[str, AfterValidator(_encoding)]


class Metric(StrEnum):
    fid = "fid"
    kid = "kid"
    pr = "pr"
    dc = "dc"
    inception_score = "is"
    variety = "variety"
    accuracy = "accuracy"
    copies = "copies"


class Settings(BaseModel):
    """A table of a recipe. Its keys are typed and have defaults, and any other key is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class Selection(Settings):
    """Which of a source's images make a dataset, and at what size."""

    resolution: Resolution | None = None
    """A side in pixels, or a width and height as `"192x128"`. Unset: a named dataset's own, or one that suits."""
    classes: PositiveInt | None = None
    """Keep this many classes, chosen by `seed`."""
    per_class: PositiveInt | None = None
    """Keep at most this many images a class, chosen by `seed`."""
    holdout: Decay = 0.0
    """Share of each class to set aside for scoring."""
    seed: Seed = 0
    """Seed of the subset."""
    groups: str = "twins"
    """What stays on one side of the holdout: `twins`; also a pattern's or a CSV file's groups; or `none`."""
    fit: Literal["crop", "pad"] = "crop"
    """Bring an image to the shape by cropping its centre, or by padding it."""
    resample: Literal["lanczos", "nearest"] = "lanczos"
    """How it is resized; `nearest` keeps pixel art sharp."""
    background: Colour | None = None
    """Put transparent images on this colour, and pad with it. Unset: transparency is kept."""
    window: Annotated[list[float], Field(min_length=2, max_length=2), AfterValidator(_rising)] | None = None
    """The values that become black and white in images of more than 8 bits. Unset: found from the set."""
    patches: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Cut this many patches from each image, at its own scale; 0 for whole images. Unset: 1 with masks, or else 0."""
    masks: str = "auto"
    """`auto` pairs masks with their photographs; `drop` leaves them out; `none` sees none; or the masks' folder."""
    splits: Literal["auto", "none"] = "auto"
    """`none` takes folders such as train/ and test/ for classes."""
    include: list[str] = Field(default=[])
    """Keep only the files, or folders, that match one of these patterns."""
    exclude: list[str] = Field(default=[])
    """Leave out those that match one of these."""
    class_names: list[str] = Field(default=[])
    """Keep only these classes."""
    label_column: str | None = None
    """The column, or the array, that holds the labels. Unset: the one whose name says so."""
    encoding: Encoding | None = None
    """That of a zip's names, where they are not UTF-8."""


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


class Train(Settings):
    total_kimg: Kimg = 25_000
    """Length of the run, in thousands of real images shown."""
    minutes: PositiveFloat | None = None
    """A time budget, as `--minutes` gives."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 64
    """Images a step."""
    micro_batch_size: PositiveInt | None = None
    """Images a forward pass; gradients add up to a whole batch. Unset: as many as the memory holds."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware computes in it, fp16 with loss scaling on older cards, and else fp32."""
    compile: Literal["auto", "off", "on", "graphs"] = "auto"
    """On CUDA, `auto` replays steps as graphs and compiles long runs. `on` only compiles; `graphs` does both."""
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


class Eval(Settings):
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


class Cluster(Settings):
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


class Rate(Settings):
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


class PluginNetwork(BaseModel):
    """A network from a plug-in. The other keys are its own settings, which are checked once it is loaded."""

    model_config = ConfigDict(frozen=True, extra="allow", strict=True)
    kind: str


class PluginTerm(BaseModel):
    """A loss term from a plug-in. The other keys are its own settings."""

    model_config = ConfigDict(frozen=True, extra="allow", strict=True, allow_inf_nan=False)
    weight: float


class LabelFade(NamedTuple):
    """The schedule on which a model's labels fade in."""

    prefix: str  # of its keys in the recipe
    start_kimg: float
    end_kimg: float
    settled_kimg: float  # where it stops changing, which a clip brings forward
    is_used: bool


class BaseRecipe(Settings):
    """What every family's recipe holds, and what the rest of tcgan may ask of it without knowing its family."""

    COMMAND: ClassVar[str]
    NOUN: ClassVar[str]
    DRAWS_IMAGES: ClassVar[bool] = False
    NEEDS_WHOLE_BATCH: ClassVar[bool] = False
    TERM_ROLES: ClassVar[tuple[Any, ...]] = ()

    description: str = ""
    """One line for `tcgan recipes`."""
    seed: Seed = 0
    """Seed of the weights and of all draws in training."""
    data: Data = Data()
    train: Train = Train()
    reported: dict[str, str | float] = {}
    """Published figures and their source. Never inherited."""

    @property
    def is_on_latents(self) -> bool:
        return False

    @property
    def stores_guide(self) -> bool:
        return False

    @property
    def holds_images_back(self) -> bool:
        return False

    @property
    def reframed_images(self) -> int:
        """How many reframed views are encoded in all, besides the images themselves."""
        return 0

    def space_shape(self, shape: ImageShape) -> ImageShape:
        """The shape of what the networks work on, for images of this shape."""
        return shape

    def operations_per_image(self, shape: ImageShape) -> float:
        """Estimate what the built-in network takes to train on one image of this shape."""
        return self.model.operations_per_image(self.space_shape(shape))  # type: ignore[attr-defined]

    def check_fit(self, shape: ImageShape) -> None:
        """Refuse settings that do not fit together, or do not fit images of this shape."""

    def label_fade(self) -> LabelFade | None:
        return None

    def check_schedule(self, has_classes: bool) -> None:
        """Refuse labels that fade in backwards, or that would still be fading in at the end."""
        if not (fade := self.label_fade()):
            return
        end = f"{fade.prefix}end_kimg ({fade.end_kimg:g})"
        if fade.end_kimg < fade.start_kimg:
            raise InputError(
                f"{end} comes before {fade.prefix}start_kimg ({fade.start_kimg:g}).",
                "Swap them, or set both. Equal values make a step.",
            )
        if fade.end_kimg > self.train.total_kimg and has_classes and fade.is_used:
            raise InputError(
                f"{end} lies beyond train.total_kimg ({self.train.total_kimg:g}).",
                "Lower it, or shorten the run with --kimg, which moves the transition too.",
            )

    def plugin_networks(self) -> dict[Any, PluginNetwork]:
        """The networks that plug-ins supply, by role."""
        return {role: value for role, value in self if isinstance(value, PluginNetwork)}

    def keys_to_inherit(self) -> list[str]:
        """The keys and tables that a run without a recipe takes over from the model that it starts from."""
        return ["model", "optimizer.lr", *self.plugin_networks()]

    def label_settings_after(self, kimg: float) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keys by which a new run keeps the strength that labels had after `kimg`; and those that bound it."""
        return {}, {}

    def eval_settings(self) -> Eval:
        return Eval()

    def cluster_settings(self, path: str | None = None) -> dict[str, Any]:
        """The keys of `[cluster]` that this recipe, which was read from `path`, stands for."""
        raise NotImplementedError

    def feature_settings(self, name: str | None) -> dict[str, Any]:
        """The settings of a plug-in's feature network."""
        return {}

    def scoring_options(self) -> dict[str, Any]:
        """The sampling options that this recipe pins for `eval`."""
        return {}

    def collapse_remedy(self) -> str:
        """What to change when classes lose their variety."""
        return "Add images."

    def weak_labels_remedy(self) -> str | None:
        """What to change when samples ignore their labels, if any setting holds the labels back."""
        return None

    def is_memorising(self, status: Mapping[str, float]) -> bool:
        """Whether training's own measures show that samples redraw their images, which the audit can miss."""
        return False

    def schedule_concerns(self, statuses: Sequence[Mapping[str, float]]) -> dict[str, str]:
        """What is wrong with the scheduled values at the snapshots so far, keyed so that each is said once."""
        return {}


class GeneratorRecipe(BaseRecipe):
    """The recipe of a model that draws images."""

    DRAWS_IMAGES = True

    cluster: Cluster = Cluster()
    eval: Eval = Eval()
    terms: dict[str, PluginTerm] = {}
    """Loss terms from plug-ins, as `[terms.NAME]`: each has a `weight`, and its own settings."""
    features: dict[str, dict[str, Any]] = {}
    """The settings of feature networks from plug-ins, as `[features.NAME]`."""

    def eval_settings(self) -> Eval:
        return self.eval

    def cluster_settings(self, path: str | None = None) -> dict[str, Any]:
        return self.cluster.model_dump()

    def feature_settings(self, name: str | None) -> dict[str, Any]:
        return self.features.get(name or "", {})
