"""The options and output of `tcgan report`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from tcgan import api
from tcgan.cli import terminal
from tcgan.report.tables import FORMATS


def report(
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]…", help="Runs, or folders of runs. Default: the newest run.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The HTML file. Default: report.html in the run, or in runs/.")
    ] = None,
    style: Annotated[
        Literal["terminal", "markdown", "csv", "latex"],
        typer.Option("--format", help="How to print the table of a recipe's variants."),
    ] = "terminal",
    as_json: terminal.Json = False,
) -> None:
    """Write one HTML page that shows whether runs are good, collapsed or copying."""
    with terminal.reporting():
        result = api.write_report(*runs or (), out=out)
    if as_json:
        terminal.print_json(asdict(result))
        return
    if style != "terminal" and result.tables:
        terminal.print_lines(FORMATS[style](result.tables))
        return
    terminal.print_tables(result.tables)
    if not result.tables:
        terminal.print_lines(*(f"{name}: {' '.join(verdict)}" for name, verdict in result.verdicts.items()))
    terminal.print_lines(f"Report: {result.path}")
