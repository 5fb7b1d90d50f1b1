"""The output of `tcgan doctor`."""

from dataclasses import asdict

import typer

from tcgan import api
from tcgan.cli import terminal


def doctor(as_json: terminal.Json = False) -> None:
    """Check that this machine trains as a CPU does, and print its speed, memory and versions."""
    with terminal.reporting():
        result = api.doctor()
    if as_json:
        terminal.print_json(asdict(result))
    else:
        terminal.print_lines(*(f"{name.capitalize()}: {value}" for name, value in result.machine.items()), "")
        rows = [
            [
                found.name,
                ", ".join(f"{error:.1e} in {precision}" for precision, error in found.errors.items()),
                f"{found.images_per_second:,.0f}" if found.images_per_second else "",
                f"{found.memory_bytes / 1e9:.1f} GB" if found.memory_bytes else "",
            ]
            for found in result.findings
        ]
        terminal.print_table(["at 32 px", "gradient's error", "img/s", "memory"], rows)
        terminal.print_verdict(result.faults, [] if result.faults else ["Every step agrees with the CPU's."])
    if result.faults:
        raise typer.Exit(1)
