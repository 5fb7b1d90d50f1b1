"""The options and output of `tcgan recipes`."""

from tcgan.cli import terminal
from tcgan.config import recipe
from tcgan.config.schema import RECIPES


def recipes(as_json: terminal.Json = False) -> None:
    """List the recipes that come with tcgan."""
    rows = []
    for name in recipe.shipped_names():
        variants = recipe.read(recipe.SHIPPED / f"{name}.toml")
        first = next(iter(variants.values()))
        command = RECIPES[first.get("family", "gan")].COMMAND
        names = list(filter(None, variants))
        rows.append({"name": name, "command": command, "variants": names, "description": first["description"]})
    if as_json:
        terminal.print_json({"recipes": rows})
    else:
        terminal.print_table(
            list(rows[0]), [list((row | {"variants": len(row["variants"]) or ""}).values()) for row in rows]
        )
