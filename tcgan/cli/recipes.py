from tcgan import recipe
from tcgan.cli import terminal
from tcgan.schema import COMMANDS


def recipes(as_json: terminal.Json = False) -> None:
    """List the recipes that come with tcgan."""
    rows = []
    for name in recipe.shipped_names():
        shipped = recipe.build(recipe.read(recipe.SHIPPED / f"{name}.toml"), name)
        rows.append({"name": name, "command": COMMANDS[shipped.family], "description": shipped.description})
    if as_json:
        terminal.print_json({"recipes": rows})
    else:
        terminal.print_table(list(rows[0]), [list(row.values()) for row in rows])
