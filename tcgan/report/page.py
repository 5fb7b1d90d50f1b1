"""One self-contained HTML page for one run or several, with its plots and tables also as files."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tcgan.errors import InputError
from tcgan.report.plots import draw, plots_of
from tcgan.report.summary import summarise
from tcgan.report.tables import FORMATS, Table, runs_by_cell, tables_of
from tcgan.runs.run import REPORT, RUNS_FOLDER, Run, all_runs, is_run, newest_run
from tcgan.runs.study import is_study
from tcgan.system.storage import OWN_PICTURES, file_names, is_vacant, mark_as_own, numbered, replacing, write_csv
from tcgan.system.text import number

MOST_RUNS = 50
MATCHES = "matches.html"
_SIGNATURE = b'<meta name="generator" content="tcgan">'


@dataclass(frozen=True)
class Report:
    """Where a report's files are, and what it concludes."""

    path: Path
    files: list[Path]
    verdicts: dict[str, list[str]]
    tables: list[Table]


def _groups(paths: Sequence[Path]) -> dict[str, list[Run]]:
    """Name the groups of runs that share a colour: single runs, or a study's cells with their seeds."""
    if len(paths) == 1 and is_study(paths[0]):
        return {cell.folder: runs for cell, runs in runs_by_cell(paths[0]) if runs}
    runs = []
    for path in paths:
        found = [Run(path)] if is_run(path) else sorted(all_runs(path), key=lambda run: run.path)
        if not found:
            raise InputError(f"{path} is not a run's folder, and holds none.", "Name one, such as runs/demo.")
        runs += found
    runs = runs or [newest_run()]
    return {name: [run] for name, run in zip(file_names(run.name for run in runs), runs, strict=True)}


def _is_own(page: Path) -> bool:
    with page.open("rb") as file:
        return _SIGNATURE in file.read(512)


def _write_matches(page: str, path: Path) -> None:
    """Write the pictures that hold training images. They stay in the run's folder, wherever its report goes."""
    with suppress(OSError):  # a run that is read-only can still be reported on
        if not path.exists() or _is_own(path):
            with replacing(path) as draft:
                draft.write_text(page, encoding="utf-8", errors="replace")


def write_report(paths: Sequence[Path] = (), out: Path | None = None) -> Report:
    """Report on runs, or on folders of runs; by default the newest. A single run's report goes in its folder."""
    groups = _groups(paths)
    study = paths[0] if len(paths) == 1 and is_study(paths[0]) else None
    if len(groups) > MOST_RUNS:
        if not study:
            raise InputError(f"A report holds at most {MOST_RUNS} runs, and these are {len(groups)}.", "Name fewer.")
        groups = {}  # its tables alone
    firsts = {name: runs[0] for name, runs in groups.items()}
    out = out or (study or (next(iter(firsts.values())).path if len(groups) == 1 else RUNS_FOLDER)) / REPORT
    if out.exists() and not _is_own(out):
        raise InputError(f"{out} exists, and is not a report of tcgan's.", "Choose another --out.")
    folder = next(
        p for p in numbered(out.with_name(f"{out.stem}-files")) if is_vacant(p) or (p / OWN_PICTURES).exists()
    )
    summaries = [summarise(run, name) for name, run in firsts.items()]
    tables = tables_of(study) if study else []
    plots = [(plot, draw(plot, list(firsts.values()), list(groups))) for plot in plots_of(list(groups.values()))]

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "png": lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}",
        "number": lambda cell: cell if isinstance(cell, str) else number(cell),
    }
    page = environment.get_template("template.html").render(
        runs=summaries, plots=plots, tables=tables, study=study and study.resolve().name
    )
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")

    for summary, run in zip(summaries, firsts.values(), strict=True):
        _write_matches(environment.get_template("matches.html").render(run=summary), run.path / MATCHES)

    mark_as_own(folder)
    files = []
    for plot, data in plots:
        files.append(folder / f"{plot.name}.png")
        files[-1].write_bytes(data)
    for summary in (summary for summary in summaries if summary.classes):
        files.append(folder / f"{summary.name}-classes.csv")
        write_csv(files[-1], [list(summary.classes[0]), *(list(row.values()) for row in summary.classes)])
    for style, suffix in (("markdown", "md"), ("csv", "csv"), ("latex", "tex")) if tables else ():
        files.append(folder / f"tables.{suffix}")
        files[-1].write_text(FORMATS[style](tables), encoding="utf-8")
    return Report(out, files, {summary.name: summary.concerns + summary.verdict for summary in summaries}, tables)
