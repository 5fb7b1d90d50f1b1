"""Rewrites the tables of keys at the end of recipes.md from the schema. A test checks that they are current."""

import json
from pathlib import Path

from tcgan.recipe import fields_of
from tcgan.schema import RECIPES

PAGE = Path(__file__).with_name("recipes.md")
HEADING = "## Keys\n"


def rows(recipe, kind=None):
    for key, field in fields_of(recipe, kind):
        default = "" if field.default in (None, "", {}) else f"`{json.dumps(field.default)}`"
        yield f"| `{key}` | {default} | {field.description} |\n"


def page():
    by_family = {family: list(rows(recipe)) for family, recipe in RECIPES.items()}
    groups = {
        "Every recipe": [row for row in by_family["gan"] if row in by_family["encoder"]],
        "GANs and diffusion models": [row for row in by_family["gan"] if row in by_family["diffusion"]],
        "GANs": by_family["gan"],
        "BigGAN and ContraGAN": [row for row in rows(RECIPES["gan"], "biggan") if row.startswith("| `model.")],
        "Diffusion models": by_family["diffusion"],
        "Encoders": by_family["encoder"],
    }
    text, shared = PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING, set()
    for position, (title, lines) in enumerate(groups.items()):
        text += f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"
        text += "".join(line for line in lines if line not in shared)
        shared |= set(lines) if position < 2 else set()
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
