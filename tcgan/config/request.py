"""What a training command asks for, and the recipe that this resolves to."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tcgan.config import recipe as recipes
from tcgan.config.recipe import Table
from tcgan.config.schema import RECIPES, Recipe
from tcgan.config.schema.common import Data, Eval, Selection
from tcgan.errors import InputError
from tcgan.system.text import suggest

# These may change when a run is resumed.
ADJUSTABLE = {
    "train.total_kimg",
    "train.micro_batch_size",
    "train.precision",
    "train.checkpoint_every_minutes",
    "train.compile",
    "train.keep_snapshots",
    "train.trackers",
    *(f"eval.{key}" for key in Eval.model_fields),
}


def check_budget(kimg: float | None, minutes: float | None) -> None:
    if kimg is not None and minutes is not None:
        raise InputError("--kimg and --minutes both set the budget.", "Give one of them.")
    for flag, value in (("--kimg", kimg), ("--minutes", minutes)):
        if value is not None and not 0 < value <= 1e8:
            raise InputError(f"{flag} cannot be {value:g}.", "Give a number above 0, up to 100,000,000.")


@dataclass(frozen=True)
class DataRequest:
    """The images that a command asks for."""

    typed: str | Path | None  # DATA on the command line, which replaces the recipe's dataset and its subset
    settings: Mapping[str, Any]  # the keys of `Selection` that the command sets
    recipe: Data | None  # the recipe's own table, with those settings
    labels: str

    @property
    def source(self) -> str | Path:
        if source := self.typed or (self.recipe and self.recipe.dataset):
            return source
        raise InputError(
            "There are no images to work on.", "Name a folder, an archive or a prepared dataset, or try --recipe demo."
        )

    @property
    def selection(self) -> Selection:
        if self.recipe and not self.typed:
            return self.recipe.selection
        return recipes.validate(Selection, self.settings, "The options")


@dataclass(frozen=True)
class Request:
    """A training command's arguments, as they were given."""

    family: str = "gan"
    data: str | Path | None = None
    recipe: str | None = None
    out: Path | None = None
    kimg: float | None = None
    minutes: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted key
    variant: str | None = None
    swept: Mapping[str, Any] = field(default_factory=dict)  # this run's values of the recipe's sweep
    init: Path | None = None
    # Requests that are made from this one share it, so that a recipe's many variants are read once.
    _files: dict[Path, dict[str, Table]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def origin(self) -> str:
        if not self.recipe:
            return "The settings"
        name = f"{self.recipe}, variant {self.variant}" if self.variant else self.recipe
        return f"{name}, with its settings" if self.settings else name

    @cached_property
    def variants(self) -> dict[str, Table]:
        """The recipe file's tables, or the one that a run without a recipe starts from."""
        path = recipes.locate(self.recipe) if self.recipe else recipes.SHIPPED / "base" / f"auto-{self.family}.toml"
        variants = self._files[path] = self._files.get(path) or recipes.read(path)
        if self.variant and "" in variants:
            raise InputError(f"{self.recipe or 'A run without a recipe'} has no variants.", "Leave out --variant.")
        return variants

    @cached_property
    def table(self) -> Table:
        if (name := self.variant or "") not in self.variants:
            problem = f"has no variant {name!r}" if name else "has variants, and this needs a single run"
            raise InputError(f"{self.recipe} {problem}.", suggest(name, self.variants))
        table = {key: value for key, value in self.variants[name].items() if key != "sweep"}
        return recipes.merge(table, recipes.nested(self.swept))

    @cached_property
    def overrides(self) -> Table:
        return recipes.nested(self.settings)

    @cached_property
    def draft(self) -> Recipe:
        """The recipe before the data, the device and the budget have had their say."""
        check_budget(self.kimg, self.minutes)
        base = recipes.build({"family": self.family} | self.table, replace(self, settings={}).origin)
        if base.family != self.family:
            raise InputError(f"{self.recipe} is a {base.family} recipe.", f"Use tcgan {RECIPES[base.family].COMMAND}.")
        if self.settings.get("family", self.family) != self.family:
            raise InputError("The command sets the family.", "Leave out --set family.")
        return recipes.build(recipes.merge(recipes.as_table(base), self.overrides), "--set")

    @cached_property
    def asked(self) -> dict[str, Any]:
        """The settings by dotted key, however they were nested."""
        return dict(recipes.flattened(self.overrides))

    @property
    def data_request(self) -> DataRequest:
        settings = {
            key: value for key, value in self.overrides.get("data", {}).items() if key in Selection.model_fields
        }
        data = self.draft.data
        typed = self.data or (None if self.recipe else data.dataset)
        return DataRequest(typed, settings, data if self.recipe else None, data.labels)

    @property
    def time_budget(self) -> float | None:
        """Minutes that must first be turned into kimg."""
        if self.minutes or self.kimg:
            return self.minutes
        return None if "train.total_kimg" in self.asked else self.draft.train.minutes

    def resolve(self, chosen: Table | None = None, kimg: float | None = None) -> Recipe:
        """The file, then what tcgan has `chosen`, then the budget's scaling, then the user's settings."""
        base = recipes.build(recipes.merge({"family": self.family}, self.table, chosen or {}), self.origin)
        # A recipe with a time budget has no length to preserve, so even a bare length scales it.
        kimg = kimg or self.kimg or (self.asked.get("train.total_kimg") if base.train.minutes else None)
        table = recipes.merge(recipes.scaled(base, kimg or base.train.total_kimg), self.overrides)
        table["train"] = table["train"] | {"minutes": self.time_budget}
        return recipes.build(table, self.origin)

    def identity(self) -> dict[str, Any]:
        """What makes two commands the same run, apart from their data.

        Only what the user wrote counts, so another device or a later tcgan resumes the same run.
        """
        written = dict(recipes.flattened(self.table)) if self.recipe else {"--recipe": "none"}
        written |= self.asked | {"--kimg": self.kimg, "--minutes": self.minutes}
        written |= {"family": self.family, "seed": self.draft.seed, "data.mirror": self.draft.data.mirror}
        return {
            key: value
            for key, value in written.items()
            if value is not None
            and key not in ADJUSTABLE
            and key.partition(".")[0] not in ("description", "reported", "cluster")
            and (not key.startswith("data.") or key in ("data.mirror", "data.balance"))
        }

    def departures(self) -> list[str]:
        """List how the command changes its recipe, other than by seed or by how it is computed."""
        flags = {"its data": self.data, "its budget": self.kimg or self.minutes, "its first weights": self.init}
        harmless = (ADJUSTABLE - {"train.total_kimg"}) | {"seed"}
        return [name for name, value in flags.items() if value] + [key for key in self.asked if key not in harmless]

    def adjustments(self) -> Table:
        """What this command changes in a run that it resumes."""
        written = dict(recipes.flattened(self.table)) if self.recipe else {}
        if self.kimg or self.time_budget:
            written.pop("train.total_kimg", None)
        return recipes.nested({key: value for key, value in (written | self.asked).items() if key in ADJUSTABLE})
