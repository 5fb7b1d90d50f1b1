"""Everything a command prints: notes and progress on standard error, its result on standard output."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from tcgan.cli import launch
from tcgan.config.registry import load_plugin
from tcgan.errors import InputError, LostProcessError, TcganError
from tcgan.system import progress
from tcgan.system.storage import finite_json
from tcgan.system.text import duration

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON document.")]

_SECONDS_BETWEEN_LINES = 15
_BAD_PATH = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)


def _text(value: object, style: str = "") -> Text:
    """Users' names reach the terminal as text: no markup, and no control characters."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(value)), style)


class _Notes(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix = Text("Warning: ", "yellow") if record.levelno >= logging.WARNING else Text()
        self.console.print(Text.assemble(prefix, _text(record.getMessage())), soft_wrap=True)


class _Pace:
    """Time left, from the later part of the progress so far: a resumed or partly cached job starts with a leap."""

    def __init__(self, total: float | None) -> None:
        self.total = total
        self.marks: list[tuple[float, float]] = []  # when, and how much was done, each time that the job's age doubled

    def describe(self, done: float, status: str) -> str:
        now = time.monotonic()
        if not self.marks or now - self.marks[-1][0] > self.marks[-1][0] - self.marks[0][0]:
            self.marks.append((now, done))
        since, done_then = self.marks[max(len(self.marks) - 2, 0)]
        if not self.total:
            return status
        parts = [f"{done / self.total:.0%}", status]
        if done_then < done < self.total:
            parts.append(f"{duration((now - since) / (done - done_then) * (self.total - done))} left")
        return "  ".join(filter(None, parts))


def _display(console: Console) -> progress.Display:
    @contextmanager
    def bar(description: str, total: float | None) -> Iterator[progress.Update]:
        label = TextColumn("{task.description}", markup=False)
        details = TextColumn("{task.fields[details]}", markup=False, table_column=Column(overflow="fold"))
        with Progress(label, BarColumn(12), details, console=console, transient=True, refresh_per_second=4) as bars:
            task = bars.add_task(description, total=total, details="")
            pace = _Pace(total)
            yield lambda done, status="": bars.update(task, completed=done, details=pace.describe(done, status))

    @contextmanager
    def lines(description: str, total: float | None) -> Iterator[progress.Update]:
        pace = _Pace(total)
        due = time.monotonic() + 3

        def update(done: float, status: str = "") -> None:
            nonlocal due
            details = pace.describe(done, status)
            if time.monotonic() >= due or (status and done == total):
                console.print(_text(f"{description}: {details}"), soft_wrap=True)
                due = time.monotonic() + _SECONDS_BETWEEN_LINES

        yield update

    return bar if console.is_terminal else lines


@contextmanager
def reporting(processes: int | None = None, plugins: Sequence[Path] | None = None) -> Iterator[None]:
    """Start the processes, load the plug-ins, show progress, and end on an expected error without a traceback.

    Of several processes only the first speaks, since all of them learn of any one's error.
    """
    console = Console(stderr=True, highlight=False, quiet=not launch.is_main())
    log = logging.getLogger("tcgan")
    notes = _Notes(console)
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with launch.processes(processes), progress.watching(_display(console)):
            for plugin in plugins or ():
                load_plugin(plugin.expanduser())
            yield
    except (TcganError, OSError) as error:
        kind = InputError if isinstance(error, _BAD_PATH) else TcganError
        failure = (
            error
            if isinstance(error, TcganError)
            else kind(str(error), "Check the path, its permissions and the free space.")
        )
        console.quiet = console.quiet and not isinstance(error, LostProcessError)  # it may be the first that died
        prefix = Text("Error: " if failure.exit_status <= 2 else "", "bold red")
        console.print(Text.assemble(prefix, _text(failure)), soft_wrap=True)
        raise typer.Exit(failure.exit_status) from None
    else:
        if not launch.is_main():
            raise typer.Exit
    finally:
        log.removeHandler(notes)
        log.propagate = True


def print_json(document: Any) -> None:
    sys.stdout.write(finite_json(document) + "\n")


def print_lines(*lines: object) -> None:
    for line in lines:
        Console(highlight=False).print(_text(line), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    Console(highlight=False, width=10_000).print(table)  # a number must never be folded or cut


def print_tables(tables: Iterable[Any]) -> None:
    for table in tables:
        print_lines(table.title)
        print_table(table.headings, table.rows)
        print_lines(*table.notes, "")


def print_verdict(warnings: Iterable[str], remarks: Iterable[str]) -> None:
    for warning in warnings:
        Console(highlight=False).print(Text.assemble(Text("Warning: ", "yellow"), _text(warning)), soft_wrap=True)
    print_lines(*remarks)
