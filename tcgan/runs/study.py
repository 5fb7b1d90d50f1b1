"""A recipe with variants or a sweep: its runs, their folders, and their places in a table."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tcgan.config import recipe as recipes
from tcgan.config.request import Request
from tcgan.errors import InputError
from tcgan.runs.run import RUNS_FOLDER
from tcgan.system.storage import STUDY_RECORD, Record, digest, file_name, file_names, is_vacant, numbered
from tcgan.system.text import suggest

MOST_RUNS = 1000


class Cell(BaseModel):
    """The runs that differ only in their seed."""

    row: str
    column: str
    folder: str  # within the study's; it holds seed-0, seed-1 and so on
    reported: dict[str, str | float]


class StudyRecord(Record):
    """The contents of a study's tcgan-study.json."""

    request: str  # a digest of the command, which finds this folder again
    description: str
    cells: list[Cell]


def is_study(path: Path) -> bool:
    return (path / STUDY_RECORD).is_file()


def _is_sweep(key: str) -> bool:
    return key.partition(".")[0] == "sweep"


def _sweep(request: Request, table: recipes.Table) -> dict[str, list[Any]]:
    """The swept keys and their values. A key that the command sets is no longer swept."""
    written = recipes.flattened({"sweep": table.get("sweep", {})})
    axes = {key.removeprefix("sweep."): values for key, values in [*written, *request.asked.items()] if _is_sweep(key)}
    for key, values in axes.items():
        if not isinstance(values, list) or not values or len(set(map(repr, values))) < len(values):
            raise InputError(
                f"{request.origin}: the sweep of {key} cannot be {values!r}.",
                "Give a list of different values, such as sweep.seed = [0, 1, 2].",
            )
    return axes


def has_several_runs(request: Request) -> bool:
    return "" not in request.variants or bool(_sweep(request, request.variants[""]))


class Study:
    """The runs of a request whose recipe has variants or a sweep."""

    def __init__(self, request: Request) -> None:
        self.request = request
        if request.variant and not any(map(self._is_chosen, request.variants)):
            raise InputError(
                f"{request.recipe} has no variant {request.variant!r}.", suggest(request.variant, request.variants)
            )
        self._settings = {key: value for key, value in request.asked.items() if not _is_sweep(key)}
        sweeps = {name: _sweep(request, table) for name, table in request.variants.items()}
        if sum(math.prod(map(len, sweep.values())) for sweep in sweeps.values()) > MOST_RUNS:
            raise InputError(f"{request.origin} describes more than {MOST_RUNS:,} runs.", "Shorten its sweep.")
        by_cell: dict[tuple[str, str], list[Request]] = {}
        for name, sweep in sweeps.items():
            axes = {key: values for key, values in sweep.items() if key not in self._settings}
            for values in product(*axes.values()):
                swept = dict(zip(axes, values, strict=True))
                run = replace(request, variant=name or None, swept=swept, settings=self._settings, out=None)
                row, _, column = name.partition("/")
                setting = ", ".join(f"{k.rpartition('.')[2]}={v}" for k, v in swept.items() if k != "seed")
                place = (row, ", ".join(filter(None, [column, setting]))) if row else (setting or "all", "")
                by_cell.setdefault(place, []).append(run)
        folders = file_names(("-".join(filter(None, place)) for place in by_cell), taken=[STUDY_RECORD])
        self.cells = [
            (Cell(row=row, column=column, folder=folder, reported=runs[0].draft.reported), runs)
            for ((row, column), runs), folder in zip(by_cell.items(), folders, strict=True)
        ]

    def _is_chosen(self, name: str) -> bool:
        """`--variant` names a variant, or the row or column of those that are named row/column."""
        return self.request.variant in (None, name, *name.split("/"))

    def runs(self, folder: Path = Path()) -> list[Request]:
        """List the runs that the command asks for: every cell's first seed, then the second, and so on."""
        places = [
            (turn, replace(run, out=folder / cell.folder / f"seed-{run.draft.seed}"))
            for cell, runs in self.cells
            for turn, run in enumerate(runs)
            if self._is_chosen(run.variant or "")
        ]
        return [run for _, run in sorted(places, key=lambda place: place[0])]

    def open_folder(self) -> Path:
        """Find or make the study's folder, and record its cells there."""
        request = self.request
        first = self.cells[0][1][0]
        # Seeds and single variants add to the same table.
        asked = {key: value for key, value in first.identity().items() if key in self._settings and key != "seed"}
        paths = [path and str(Path(path).resolve()) for path in (request.data, request.init)]
        recipe = request.recipe and recipes.locate(request.recipe)
        identity = digest([request.family, recipe and Path(recipe).name, paths, request.kimg, request.minutes, asked])
        name = "-".join(Path(part).stem for part in (request.data, request.recipe or request.family) if part)

        def fits(path: Path) -> bool:
            return StudyRecord.read(path / STUDY_RECORD).request == identity if is_study(path) else is_vacant(path)

        folder = request.out or next(filter(fits, numbered(RUNS_FOLDER / file_name(name))))
        if not is_study(folder) and not is_vacant(folder):
            raise InputError(f"{folder} exists, and does not hold a recipe's variants.", "Choose another --out.")
        earlier = StudyRecord.read(folder / STUDY_RECORD).cells if is_study(folder) else []
        cells = {cell.folder: cell for cell in [*earlier, *(cell for cell, _ in self.cells)]}
        description = first.draft.description if request.recipe else ""
        StudyRecord(request=identity, description=description, cells=list(cells.values())).write(folder / STUDY_RECORD)
        return folder
