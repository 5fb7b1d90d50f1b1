"""Writes commands.md, and the keys at the end of recipes.md, from the code. A test checks that they are current."""

import ast
import inspect
import json
from enum import EnumType
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typer.main import get_command

from tcgan.cli.app import app
from tcgan.config.recipe import fields_of
from tcgan.config.schema import RECIPES

PAGE = Path(__file__).with_name("recipes.md")
HEADING = "## Keys\n"
COMMANDS_START = """# Commands

With `--json` a command prints one document on standard output; progress goes to standard error. The exit status is 0
for success, 1 for a failure while running, 2 for a bad argument, recipe or file, and 128 plus the signal's number when
a run was stopped and saved.
"""


def meanings(section):
    """The docstring below each key of a section. Having pydantic read them would delay every command."""
    found = {}
    for owner in reversed([owner for owner in section.__mro__ if owner.__module__.startswith("tcgan.")]):
        for key, text in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[key.target.id] = text.value.value
    return found


def sections(base=BaseModel):
    for section in base.__subclasses__():
        yield from [section] if section.__module__.startswith("tcgan.config.schema") else []
        yield from sections(section)


@cache
def descriptions():
    return {id(section.model_fields[key]): text for section in sections() for key, text in meanings(section).items()}


def rows(recipe, kind=None):
    for key, field in fields_of(recipe, kind):
        default = "" if field.default in (None, "", {}) else f"`{json.dumps(field.default)}`"
        yield f"| `{key}` | {default} | {descriptions()[id(field)]} |\n"


def recipes_page():
    by_family = {family: list(rows(recipe)) for family, recipe in RECIPES.items()}
    groups = {
        "Every recipe": [row for row in by_family["gan"] if row in by_family["encoder"]],
        "GANs and diffusion models": [row for row in by_family["gan"] if row in by_family["diffusion"]],
        "GANs": by_family["gan"],
        "BigGAN and ContraGAN": [row for row in rows(RECIPES["gan"], "biggan") if row.startswith("| `model.")],
        "Diffusion models": by_family["diffusion"],
        "The compact U-Net": [row for row in rows(RECIPES["diffusion"], "compact") if row.startswith("| `model.")],
        "Encoders": by_family["encoder"],
    }
    text, shared = PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING, set()
    for position, (title, lines) in enumerate(groups.items()):
        text += f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(line for line in lines if line not in shared)
        shared |= set(lines) if position < 2 else set()
    return text


def choices(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return list(hint) if isinstance(hint, EnumType) else [name for part in get_args(hint) for name in choices(part)]


def usage(parameter, hint):
    if parameter.param_type_name == "argument":
        return parameter.metavar
    kind = "PATH" if "Path" in str(hint) else "N" if "int" in str(hint) or "float" in str(hint) else "TEXT"
    value = "" if parameter.is_flag else parameter.metavar or "|".join(choices(hint)) or kind
    return f"{', '.join(parameter.opts + parameter.secondary_opts)} {value}".strip().replace("|", "\\|")


def commands_page():
    text, tables = COMMANDS_START, {}
    for name, command in get_command(app).commands.items():
        hints = get_type_hints(command.callback)
        table = "".join(f"| `{usage(p, hints[p.name])}` | {p.help} |\n" for p in command.params if p.name != "as_json")
        first = tables.setdefault(table, name)
        options = f"| Option | Meaning |\n|---|---|\n{table}" if first == name else f"It has `{first}`'s options.\n"
        text += f"\n## {name}\n\n{command.help}\n\n{options}"
    return text


def pages():
    return {PAGE: recipes_page(), PAGE.with_name("commands.md"): commands_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
