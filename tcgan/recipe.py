"""Finding, merging, overriding, scaling and checking recipes."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli_w
from pydantic import BaseModel, ValidationError

from tcgan.errors import InputError, suggest
from tcgan.schema import RECIPES, Recipe
from tcgan.schema.gan import GanRecipe

Table = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

_PACKAGED = Path(__file__).parent / "_recipes"
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1] / "recipes"
MOST_RECIPE_BYTES = 2**20


def shipped_names() -> list[str]:
    names = (path.relative_to(SHIPPED).with_suffix("").as_posix() for path in SHIPPED.rglob("*.toml"))
    return sorted(names, key=lambda name: ("/" in name, name))


def locate(name: str, beside: Path = Path()) -> Path:
    """An existing file wins; otherwise the shipped recipe with exactly this name."""
    path = beside / Path(name.replace("\\", "/")).expanduser()
    short = Path(name.replace("\\", "/")).as_posix().removeprefix("recipes/").removesuffix(".toml")
    for candidate in (path, Path(f"{path}.toml")):
        if candidate.is_file():
            return candidate
    if short in shipped_names():
        return SHIPPED / f"{short}.toml"
    raise InputError(f"There is no recipe {name!r}, as a file or by name.", suggest(short, shipped_names()))


def read(path: Path, descendants: tuple[Path, ...] = ()) -> Table:
    """A recipe file's table, merged over its ancestors'."""
    if path.resolve() in descendants:
        raise InputError(f"{path} extends itself.", "Remove the loop from `extends`.")
    if path.stat().st_size > MOST_RECIPE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, so it is not a recipe.", "Give a TOML file.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    if not table:
        raise InputError(f"{path} sets nothing.", "Check that it was saved, or leave out --recipe.")
    parent = table.pop("extends", None)
    if parent is None:
        return table
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` must be one recipe's name.", 'Write extends = "base/stylegan2-ada".')
    inherited = read(locate(parent, path.parent), (*descendants, path.resolve()))
    if "train.total_kimg" in dict(flattened(table)) and isinstance(inherited.get("train"), dict):
        inherited["train"].pop("minutes", None)  # which would override the length that this file asks for
    return merge({key: value for key, value in inherited.items() if key not in ("reported", "description")}, table)


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> Table:
    """Tables merge and everything else replaces."""
    result = dict(base)
    for key, value in (item for override in overrides for item in override.items()):
        old = result.get(key)
        result[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def nested(flat: Mapping[str, Any]) -> Table:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    result: Table = {}
    for key, value in flat.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        result = merge(result, value)
    return result


def flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else a plain string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set {text} is not of the form KEY=VALUE.", "For example: --set transition.clip=0.5")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def validate(model: type[Model], table: Mapping[str, Any], origin: str) -> Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        fault = error.errors()[0]
        path = [str(part) for part in fault["loc"]]
        if fault["type"] == "extra_forbidden":
            key = next(iter(dict(flattened(nested({".".join(path): fault["input"]})))), ".".join(path))
            raise InputError(f"{origin}: unknown key {key}.", suggest(key, dict(fields_of(model)))) from None
        known = dict(fields_of(model))
        while len(path) > 1 and ".".join(path) not in known:
            path.pop()  # pydantic appends a list's index or a union's branch
        rule = "It must be a table" if fault["type"] == "model_type" else fault["msg"].replace("Input", "It")
        raise InputError(f"{origin}: {'.'.join(path)} cannot be {fault['input']!r}.", f"{rule}.") from None


def fields_of(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a schema, with its pydantic field."""
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) or (field.annotation,)
        if isinstance(kinds[0], type) and issubclass(kinds[0], BaseModel):
            yield from fields_of(kinds[0], f"{prefix}{name}.")
        else:
            yield prefix + name, field


def build(table: Mapping[str, Any], origin: str) -> Recipe:
    family = table.get("family", "gan")
    if not isinstance(family, str) or family not in RECIPES:
        raise InputError(f"{origin}: family cannot be {family!r}.", suggest(str(family), RECIPES))
    return validate(RECIPES[family], table, origin)


def as_table(recipe: Recipe) -> Table:
    return recipe.model_dump(exclude_none=True)


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(as_table(recipe))


def scaled(recipe: Recipe, total_kimg: float) -> Table:
    """The same recipe at another length: every key that ends in `_kimg` moves in proportion."""
    table, old_total = as_table(recipe), recipe.train.total_kimg
    lengths = {key: value for key, value in flattened(table) if key.endswith("_kimg")}
    new = {key: float(f"{value * total_kimg / old_total:.12g}") for key, value in lengths.items()}
    return merge(table, nested(new))


def check_schedule(recipe: Recipe, has_classes: bool) -> None:
    if not isinstance(recipe, GanRecipe):
        return
    start, end, total = recipe.transition.start_kimg, recipe.transition.end_kimg, recipe.train.total_kimg
    if end < start:
        raise InputError(
            f"transition.end_kimg ({end:g}) comes before transition.start_kimg ({start:g}).",
            "Swap them, or set both. Equal values make a step.",
        )
    if end > total and has_classes and recipe.model.conditioning == "transitional":
        raise InputError(
            f"transition.end_kimg ({end:g}) lies beyond train.total_kimg ({total:g}).",
            "Lower it, or shorten the run with --kimg, which moves the transition too.",
        )
