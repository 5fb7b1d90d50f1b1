"""One self-contained HTML page for one run or several, with its plots and tables also as files."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from tcgan.errors import InputError
from tcgan.report.plots import draw, plots_of
from tcgan.report.summary import summarise
from tcgan.runs import REPORT, RUNS_FOLDER, Run, all_runs, is_run, newest_run
from tcgan.storage import file_names, is_vacant, numbered, replacing, write_csv
from tcgan.text import number

MOST_RUNS = 50
_SIGNATURE = b'<meta name="generator" content="tcgan">'


@dataclass(frozen=True)
class Report:
    path: Path
    files: list[Path]
    verdicts: dict[str, list[str]]


def _runs(paths: Sequence[Path]) -> list[Run]:
    runs = []
    for path in paths:
        found = [Run(path)] if is_run(path) else sorted(all_runs(path), key=lambda run: run.path)
        if not found:
            raise InputError(f"{path} is not a run's folder, and holds none.", "Name one, such as runs/demo.")
        runs += found
    if len(runs) > MOST_RUNS:
        raise InputError(f"A report holds at most {MOST_RUNS} runs, and these are {len(runs)}.", "Name fewer.")
    return runs or [newest_run()]


def _is_own(page: Path) -> bool:
    with page.open("rb") as file:
        return _SIGNATURE in file.read(512)


def write_report(paths: Sequence[Path] = (), out: Path | None = None) -> Report:
    """Report on runs, or on folders of runs; by default the newest. A single run's report goes in its folder."""
    runs = _runs(paths)
    out = out or (runs[0].path if len(runs) == 1 else RUNS_FOLDER) / REPORT
    if out.exists() and not _is_own(out):
        raise InputError(f"{out} exists, and is not a report of tcgan's.", "Choose another --out.")
    folder = next(p for p in numbered(out.with_name(f"{out.stem}-files")) if is_vacant(p) or (p / ".tcgan").exists())
    names = file_names(run.path.resolve().name for run in runs)
    summaries = [summarise(run, name) for run, name in zip(runs, names, strict=True)]
    plots = [(plot, draw(plot, runs, names)) for plot in plots_of(runs)]

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "png": lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}",
        "number": lambda cell: cell if isinstance(cell, str) else number(cell),
    }
    page = environment.get_template("template.html").render(runs=summaries, plots=plots)
    with replacing(out) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")

    folder.mkdir(exist_ok=True)
    (folder / ".tcgan").touch()
    files = []
    for plot, data in plots:
        files.append(folder / f"{plot.name}.png")
        files[-1].write_bytes(data)
    for summary in (summary for summary in summaries if summary.classes):
        files.append(folder / f"{summary.name}-classes.csv")
        write_csv(files[-1], [list(summary.classes[0]), *(list(row.values()) for row in summary.classes)])
    return Report(out, files, {summary.name: summary.concerns + summary.verdict for summary in summaries})
