"""Finding, merging, overriding, scaling and checking recipes."""

import tomllib
from collections.abc import Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ValidationError

from tcgan.config import registry
from tcgan.config.schema import RECIPES, Recipe
from tcgan.config.schema.common import GeneratorRecipe, Settings
from tcgan.errors import InputError
from tcgan.system.text import suggest

Table = dict[str, Any]

_PACKAGED = Path(__file__).parents[1] / "_recipes"
SHIPPED = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "recipes"
MOST_RECIPE_BYTES = 2**20
MOST_FILES_READ = 2000
_MODEL_KINDS = ("stylegan2", "biggan", "unet", "compact")
_PLUGIN_TABLES = ("generator", "discriminator", "denoiser", "terms", "features")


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


class _File(NamedTuple):
    """A recipe file, merged over its ancestors."""

    shared: Table  # what a variant that is added to it starts from
    variants: dict[str, Table]


def read(path: Path) -> dict[str, Table]:
    """Each variant's table, merged over the file's and its ancestors'. A recipe without variants has the name ""."""
    file = _read(path, (), count())
    return file.variants or {"": file.shared}


def _read(path: Path, descendants: tuple[Path, ...], files_read: Iterator[int]) -> _File:
    if path.resolve() in descendants:
        raise InputError(f"{path} extends itself.", "Remove the loop from `extends`.")
    if next(files_read) > MOST_FILES_READ or len(descendants) > 100:
        raise InputError(f"{descendants[0]} extends too many files.", "Shorten the chain of `extends`.")
    table = _parse(path)
    own = table.pop("variants", None)
    if own is not None and not (isinstance(own, dict) and own and all(isinstance(v, dict) for v in own.values())):
        raise InputError(f"{path}: each variant must be a table.", "Write [variants.NAME], and its keys below.")
    own = own or {}

    def parents(of: Table) -> list[_File]:
        names = of.pop("extends", [])
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{path}: `extends` must name recipes.", 'Write extends = "base/stylegan2-ada".')
        return [_read(locate(name, path.parent), (*descendants, path.resolve()), files_read) for name in names]

    def merged(name: str, ancestors: list[_File], variant: Table) -> Table:
        inherited = [ancestor.variants.get(name, ancestor.shared) for ancestor in ancestors]
        inherited = [{k: v for k, v in a.items() if k not in ("reported", "description")} for a in inherited]
        return _layered([*inherited, table, variant])

    ancestors = parents(table)
    studies = [ancestor.variants for ancestor in ancestors if ancestor.variants]
    variants = {}
    for name in dict.fromkeys(chain(*studies, own)):
        variant = own.get(name, {})
        further = parents(variant)
        if len(studies) > 1 or any(parent.variants for parent in further):
            raise InputError(
                f"{path} would multiply two sets of variants.", "Extend one study at most, at the top of the file."
            )
        variants[name] = merged(name, ancestors + further, variant)
    return _File(merged("", ancestors, {}), variants)


def _layered(tables: list[Table]) -> Table:
    result: Table = {}
    for table in tables:
        result = merge(result, table)
        keys = dict(flattened(table))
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


def validate[Model: BaseModel](model: type[Model], table: Mapping[str, Any], origin: str, prefix: str = "") -> Model:
    """Check a table against its schema, and name the first key that is wrong. `prefix` is the table's own key."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise _explained(error.errors()[0], model, origin, prefix) from None


def _explained(fault: Mapping[str, Any], model: type[BaseModel], origin: str, prefix: str) -> InputError:
    path = [str(part) for part in fault["loc"]]
    # pydantic names the branch of a union after the table's key.
    kind = path.pop(1) if path[:1] == ["model"] and len(path) > 1 and path[1] in _MODEL_KINDS else None
    known = dict(fields_of(model, kind))
    if fault["type"] == "union_tag_invalid":
        return InputError(
            f"{origin}: model.kind cannot be {fault['input']['kind']!r}.",
            f"Choose one of {fault['ctx']['expected_tags']}. A plug-in's network is named by "
            "generator.kind, discriminator.kind or denoiser.kind.",
        )
    if fault["type"] == "missing":
        return InputError(f"{origin}: {prefix}{'.'.join(path)} is missing.", "Add that key.")
    if fault["type"] == "extra_forbidden":
        key = next(iter(dict(flattened(nested({".".join(path): fault["input"]})))), ".".join(path))
        choices = [prefix + name for name in known]
        return InputError(
            f"{origin}: unknown key {prefix}{key}.", suggest(prefix + key, choices) if known else "Remove it."
        )
    while len(path) > 1 and ".".join(path) not in known and path[0] not in _PLUGIN_TABLES:
        path.pop()  # pydantic appends a list's index or a union's branch
    rule = "It must be a table" if fault["type"] in ("model_type", "dict_type") else fault["msg"].replace("Input", "It")
    return InputError(f"{origin}: {prefix}{'.'.join(path)} cannot be {fault['input']!r}.", f"{rule}.")


def fields_of(model: type[BaseModel], kind: str | None = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key of a schema, with its pydantic field. `kind` chooses among alternative tables."""
    for name, field in model.model_fields.items():
        options = [get_args(o)[0] if get_origin(o) is Annotated else o for o in get_args(field.annotation)]
        tables = [o for o in options or [field.annotation] if isinstance(o, type) and issubclass(o, Settings)]
        if tables:
            by_kind = {table.model_fields["kind"].default: table for table in tables if "kind" in table.model_fields}
            chosen = by_kind.get(kind, tables[0])
            yield from fields_of(chosen, kind, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def build(table: Mapping[str, Any], origin: str) -> Recipe:
    """Validate a recipe's table, with the settings of any plug-in's parts, and fill in the defaults."""
    family = table.get("family", "gan")
    if not isinstance(family, str) or family not in RECIPES:
        raise InputError(f"{origin}: family cannot be {family!r}.", suggest(str(family), RECIPES))
    recipe = validate(RECIPES[family], table, origin)
    completed: Table = {}
    for part in plugin_parts(recipe):
        for entry in registry.require(part.roles, part.kind, origin).values():
            settings = validate(entry.settings, part.settings, origin, f"{part.key}.")
            completed[part.key] = settings.model_dump(mode="json")
    return validate(RECIPES[family], merge(table, nested(completed)), origin) if completed else recipe


class PluginPart(NamedTuple):
    """A network or a loss term that a recipe takes from a plug-in."""

    key: str  # of its table in the recipe
    roles: tuple[Any, ...]
    kind: str
    settings: Table


def plugin_parts(recipe: Recipe) -> list[PluginPart]:
    parts = [
        PluginPart(role, (role,), network.kind, network.model_extra or {})
        for role, network in recipe.plugin_networks().items()
    ]
    if isinstance(recipe, GeneratorRecipe):
        for name, term in recipe.terms.items():
            parts.append(PluginPart(f"terms.{name}", recipe.TERM_ROLES, name, term.model_extra or {}))
        for name, settings in recipe.features.items():
            parts.append(PluginPart(f"features.{name}", ("features",), name, settings))
    return parts


def plugin_files(recipe: Recipe) -> dict[str, str]:
    """The SHA-256 of each plug-in that a recipe draws on, by its file's name."""
    entries = (
        e for part in plugin_parts(recipe) for e in registry.require(part.roles, part.kind, "The recipe").values()
    )
    return {entry.source.name: entry.source_digest for entry in entries if entry.source_digest}


def as_table(recipe: Recipe) -> Table:
    table = recipe.model_dump(mode="json", exclude_none=True)
    return {key: value for key, value in table.items() if value or key not in _PLUGIN_TABLES}


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(as_table(recipe))


def scaled(recipe: Recipe, total_kimg: float) -> Table:
    """The same recipe at another length: every key that ends in `_kimg` moves in proportion."""
    table = as_table(recipe)
    old_total = recipe.train.total_kimg
    lengths = {
        key: value for key, value in flattened(table) if key.endswith("_kimg") and isinstance(value, int | float)
    }
    new = {key: float(f"{value * total_kimg / old_total:.12g}") for key, value in lengths.items()}
    return merge(table, nested(new))
