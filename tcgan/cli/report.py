from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tcgan.cli import terminal


def report(
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]…", help="Runs, or folders of runs. Default: the newest run.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The HTML file. Default: report.html in the run, or in runs/.")
    ] = None,
    as_json: terminal.Json = False,
) -> None:
    """Write one HTML page that shows whether runs are good, collapsed or copying."""
    with terminal.reporting():
        from tcgan.report.page import write_report

        result = write_report(runs or (), out)
    if as_json:
        terminal.print_json(asdict(result))
        return
    terminal.print_lines(*(f"{name}: {' '.join(verdict)}" for name, verdict in result.verdicts.items()))
    terminal.print_lines(f"Report: {result.path}")
