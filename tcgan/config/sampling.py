"""What `sample` can be asked for, checked before any model is loaded."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from tcgan.config.recipe import given, validate
from tcgan.config.schema.common import Settings
from tcgan.errors import InputError

MOST_PICTURES = 1000
Location = str | PathLike[str]
TopUpMethod = Literal["samples", "variations", "blends", "painted"]
VideoFormat = Literal["gif", "webp", "mp4"]
Strength = Annotated[float, Field(ge=0, le=1)]

# Each flag, and those of which it needs one.
_NEEDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["real", "method", "reject"], ("top-up",)),
    **dict.fromkeys(["mask", "blend"], ("like",)),
    **dict.fromkeys(["video", "seconds", "fps", "size"], ("interpolate",)),
    "strength": ("like", "top-up"),
    "crossover": ("mix-styles",),
}
_EXCLUSIVE: dict[tuple[str, ...], str] = {
    ("count", "per-class", "top-up", "seeds"): "each set the number of images",
    ("seed", "seeds"): "each choose the seeds",
    ("top-up", "like", "interpolate", "mix-styles"): "draw different things",
    ("top-up", "keep-copies"): "do not go together, since topping up never keeps copies",
    ("mask", "blend"): "do not go together, since a mask belongs to one picture",
    **{
        ("training", other): f"do not go together, since --{other} looks for no copies"
        for other in ("keep-copies", "interpolate", "mix-styles")
    },
    **{
        ("boxes", other): "do not go together, since boxes are for single samples"
        for other in ("interpolate", "mix-styles")
    },
}


def check_flags(values: Mapping[str, Any]) -> None:
    """Refuse options that contradict each other, or that would have no effect."""
    flags = {name.replace("_", "-") for name, value in values.items() if value is not None and value is not False}
    for flag, needed in _NEEDS.items():
        if flag in flags and flags.isdisjoint(needed):
            raise InputError(f"--{flag} goes with --{' or --'.join(needed)}.", "Leave it out.")
    for group, reason in _EXCLUSIVE.items():
        if len(both := [f"--{flag}" for flag in group if flag in flags]) > 1:
            raise InputError(f"{' and '.join(both)} {reason}.", "Give one of them.")


class _Options(Settings):
    """Arguments from Python, where a NumPy integer is as good as any."""

    model_config = ConfigDict(strict=False)


class Variations(_Options):
    """Pictures to start from."""

    pictures: Annotated[list[Path], Field(min_length=1, max_length=MOST_PICTURES)]
    strength: Strength | None = None
    mask: Path | None = None
    blend: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.mask and len(self.pictures) > 1:
            raise InputError("A mask belongs to one picture.", "Give --like one.")
        if self.blend and len(self.pictures) < 2:
            raise InputError("A blend needs several pictures.", "Give --like two or more.")

    @property
    def own_strength(self) -> float:
        return 0.6 if self.strength is None else self.strength


def variations_of(
    pictures: Iterable[Location], strength: float | None, mask: Location | None, blend: bool
) -> Variations:
    paths = [Path(picture).expanduser() for picture in pictures]
    asked = given(pictures=paths, strength=strength, mask=mask and Path(mask).expanduser(), blend=blend)
    return validate(Variations, asked, "The options")


def checked_seeds(seeds: Iterable[int]) -> list[int]:
    """The seeds in their order, each once."""
    distinct = list(dict.fromkeys(map(operator.index, seeds)))
    if not distinct or not all(0 <= seed < 2**32 for seed in distinct):
        raise InputError(f"Seeds run from 0 to below {2**32:,}.", "Give --seeds one or more of those.")
    return distinct


class TopUp(_Options):
    """How to fill each class up to `size` images."""

    size: Annotated[int, Field(ge=1)]
    method: TopUpMethod = "samples"
    strength: Strength | None = None
    reject: bool = False

    def model_post_init(self, context: Any) -> None:
        if self.strength is not None and self.method not in ("variations", "blends"):
            raise InputError("--strength goes with --method variations or blends.", "Leave it out.")


class Video(_Options):
    """A looping animation."""

    video: VideoFormat = "gif"
    seconds: Annotated[float, Field(gt=0, le=600)] | None = None
    fps: Annotated[int, Field(ge=1, le=60)] = 20
    size: Annotated[int, Field(ge=16, le=2048)] | None = None


class SampleRequest(_Options):
    """All that one `sample` command is asked for, besides its model."""

    classes: list[str]
    count: PositiveInt | None = None
    per_class: PositiveInt | None = None
    seed: NonNegativeInt = 0
    seeds: list[int] | None = None
    variations: Variations | None = None
    crossover: Annotated[float, Field(gt=0, lt=1)] | None = None  # given where styles are mixed
    interpolate: Literal["latents", "classes"] | None = None
    video: Video = Video()
    top_up: TopUp | None = None
    real: Path | None = None
    training: Path | None = None
    keep_copies: bool = False
    boxes: Literal["yolo", "coco"] | None = None
    out: Path | None = None
    overwrite: bool = False

    def seeds_or(self, usual: int) -> Sequence[int]:
        """The seeds that were named, or else so many as were asked for from the first."""
        return self.seeds or range(self.seed, self.seed + (self.count or self.per_class or usual))
