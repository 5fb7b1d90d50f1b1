"""Finding, merging, overriding, scaling and checking recipes."""

import tomllib
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ValidationError

from tcgan.errors import InputError, suggest
from tcgan.schema import RECIPES, DiffusionRecipe, GanRecipe, Recipe

Table = dict[str, Any]
Model = TypeVar("Model", bound=BaseModel)

_PACKAGED = Path(__file__).parent / "_recipes"
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1] / "recipes"
MOST_RECIPE_BYTES = 2**20
MOST_FILES_READ = 2000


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


def _parse(path: Path) -> Table:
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
    return table


def read(path: Path) -> dict[str, Table]:
    """By variant, a recipe file's table merged over its ancestors'. Without variants, its one name is ""."""
    return _read(path, (), count())


def _read(path: Path, descendants: tuple[Path, ...], files_read: Iterator[int]) -> dict[str, Table]:
    if path.resolve() in descendants:
        raise InputError(f"{path} extends itself.", "Remove the loop from `extends`.")
    if next(files_read) > MOST_FILES_READ or len(descendants) > 100:
        raise InputError(f"{descendants[0]} extends too many files.", "Shorten the chain of `extends`.")
    table = _parse(path)
    variants = table.pop("variants", {"": {}})
    if not isinstance(variants, dict) or not variants or not all(isinstance(v, dict) for v in variants.values()):
        raise InputError(f"{path}: each variant must be a table.", "Write [variants.NAME], and its keys below.")

    def parents(of: Table) -> list[dict[str, Table]]:
        names = [names] if isinstance(names := of.pop("extends", []), str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: `extends` must name recipes.", 'Write extends = "base/stylegan2-ada".')
        return [_read(locate(name, path.parent), (*descendants, path.resolve()), files_read) for name in names]

    shared, result = parents(table), {}
    for name, variant in variants.items():
        ancestors = shared + parents(variant)
        varied = [ancestor for ancestor in ancestors if "" not in ancestor]
        if len(varied) + bool(name) > 1:
            raise InputError(f"{path} has more than one set of variants.", "Extend a recipe that has none.")
        for final_name in varied[0] if varied else [name]:
            inherited = [ancestor.get(final_name, ancestor.get("", {})) for ancestor in ancestors]
            inherited = [{k: v for k, v in a.items() if k not in ("reported", "description")} for a in inherited]
            result[final_name] = _layered([*inherited, table, variant])
    return result


def _layered(tables: list[Table]) -> Table:
    result: Table = {}
    for table in tables:
        result, keys = merge(result, table), dict(flattened(table))
        if "train.total_kimg" in keys and "train.minutes" not in keys:
            # Inherited minutes would override the length that this table asks for.
            result["train"] = {key: value for key, value in result["train"].items() if key != "minutes"}
    return result


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> Table:
    """Tables merge, unless their `kind` changes; everything else replaces."""
    result = dict(base)
    for key, value in (item for override in overrides for item in override.items()):
        old = result.get(key)
        merges = isinstance(old, dict) and isinstance(value, dict)
        if merges and old and "kind" in old and value.get("kind", old["kind"]) != old["kind"]:
            merges = False
        result[key] = merge(old or {}, value) if merges else value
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


def given(**values: Any) -> Table:
    return {key: value for key, value in values.items() if value is not None}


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
        kind = path.pop(1) if path[1:2] in (["stylegan2"], ["biggan"]) else None  # pydantic names a union's branch
        known = dict(fields_of(model, kind))
        if fault["type"] == "union_tag_invalid":
            given = fault["input"]["kind"]
            raise InputError(f"{origin}: model.kind cannot be {given!r}.", "Choose stylegan2 or biggan.") from None
        if fault["type"] == "extra_forbidden":
            key = next(iter(dict(flattened(nested({".".join(path): fault["input"]})))), ".".join(path))
            raise InputError(f"{origin}: unknown key {key}.", suggest(key, known)) from None
        while len(path) > 1 and ".".join(path) not in known:
            path.pop()  # pydantic appends a list's index or a union's branch
        rule = "It must be a table" if fault["type"] == "model_type" else fault["msg"].replace("Input", "It")
        raise InputError(f"{origin}: {'.'.join(path)} cannot be {fault['input']!r}.", f"{rule}.") from None


def fields_of(model: type[BaseModel], kind: str | None = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a schema, with its pydantic field. Of alternative tables, `kind`'s or the first."""
    for name, field in model.model_fields.items():
        options = [get_args(o)[0] if get_origin(o) is Annotated else o for o in get_args(field.annotation)]
        tables = [o for o in options or [field.annotation] if isinstance(o, type) and issubclass(o, BaseModel)]
        if tables:
            chosen = next((table for table in tables if getattr(table(), "kind", None) == kind), tables[0])
            yield from fields_of(chosen, kind, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def build(table: Mapping[str, Any], origin: str) -> Recipe:
    family = table.get("family", "gan")
    if not isinstance(family, str) or family not in RECIPES:
        raise InputError(f"{origin}: family cannot be {family!r}.", suggest(str(family), RECIPES))
    return validate(RECIPES[family], table, origin)


def as_table(recipe: Recipe) -> Table:
    return recipe.model_dump(mode="json", exclude_none=True)


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(as_table(recipe))


def scaled(recipe: Recipe, total_kimg: float) -> Table:
    """The same recipe at another length: every key that ends in `_kimg` moves in proportion."""
    table, old_total = as_table(recipe), recipe.train.total_kimg
    lengths = {key: value for key, value in flattened(table) if key.endswith("_kimg")}
    new = {key: float(f"{value * total_kimg / old_total:.12g}") for key, value in lengths.items()}
    return merge(table, nested(new))


def check_schedule(recipe: Recipe, has_classes: bool) -> None:
    if isinstance(recipe, GanRecipe):
        prefix, applies = "transition.", recipe.model.conditioning == "transitional"
    elif isinstance(recipe, DiffusionRecipe):
        prefix, applies = "diffusion.labels_", True
    else:
        return
    keys, total = dict(flattened(as_table(recipe))), recipe.train.total_kimg
    start, end = keys[f"{prefix}start_kimg"], keys[f"{prefix}end_kimg"]
    if end < start:
        raise InputError(
            f"{prefix}end_kimg ({end:g}) comes before {prefix}start_kimg ({start:g}).",
            "Swap them, or set both. Equal values make a step.",
        )
    if end > total and has_classes and applies:
        raise InputError(
            f"{prefix}end_kimg ({end:g}) lies beyond train.total_kimg ({total:g}).",
            "Lower it, or shorten the run with --kimg, which moves the transition too.",
        )
