"""A study's scores as a paper's tables, with mean and spread over seeds, beside the published figures."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from tcgan.config.schema import Recipe
from tcgan.config.schema.common import PAPER_SAMPLES
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.run import Run, all_runs
from tcgan.runs.study import Cell, StudyRecord
from tcgan.system.storage import STUDY_RECORD, harmless_cell
from tcgan.system.text import listing, markdown, markdown_table, number

_NOT_TABULATED = ("kid_stderr", "is_std", "accuracy_of_real")


@dataclass(frozen=True)
class Figure:
    """One score of one cell, over its seeds, beside the published one."""

    row: str
    column: str
    score: str
    network: str
    values: list[float]  # one a seed
    published: float | None
    is_comparable: bool

    @property
    def spread(self) -> float | None:
        return stdev(self.values) if len(self.values) > 1 else None

    def __str__(self) -> str:
        measured = number(fmean(self.values)) if self.values else "-"
        if self.spread is not None:
            measured += f" ± {number(self.spread, 2)}"
        return (
            measured
            if self.published is None
            else f"{measured} ({self.published:g}{'' if self.is_comparable else '*'})"
        )


@dataclass(frozen=True)
class Table:
    """A table's text, and the figures behind it."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]
    figures: list[Figure]


def is_papers_protocol(evaluation: Evaluation, score: str, recipe: Recipe) -> bool:
    protocol = evaluation.protocol
    return bool(
        protocol["counts"]["fake"] == PAPER_SAMPLES
        and evaluation.is_against_training_images
        and not protocol.get("resizing", "").startswith("clean")
        and protocol.get("sampling", {}).items() >= recipe.scoring_options().items()
        and evaluation.networks[score] == ("vgg16" if score.endswith(("precision", "recall")) else "inception")
    )


def runs_by_cell(folder: Path) -> list[tuple[Cell, list[Run]]]:
    cells = StudyRecord.read(folder / STUDY_RECORD).cells
    return [(cell, sorted(all_runs(folder / cell.folder), key=lambda run: run.record.recipe.seed)) for cell in cells]


def tables_of(folder: Path) -> list[Table]:
    """Scores under different protocols never share a table."""
    cells = runs_by_cell(folder)
    # By protocol, cell and score: each finished run's newest evaluation of the snapshot that stands for it.
    found: dict[str, dict[tuple[str, str], dict[Run, Evaluation]]] = {}
    for cell, runs in cells:
        for run in (run for run in runs if run.is_finished):
            kimg = run.chosen().kimg
            for evaluation in (evaluation for evaluation in run.evaluations() if evaluation.kimg == kimg):
                for score in (
                    s for s, value in evaluation.scores.items() if value is not None and s not in _NOT_TABULATED
                ):
                    found.setdefault(evaluation.protocol_sentence(across_datasets=True), {}).setdefault(
                        (cell.folder, score), {}
                    )[run] = evaluation
    changed = dict.fromkeys(change for _, runs in cells for run in runs for change in run.record.changed)
    departures = [f"These runs depart from the recipe in {listing(changed, 10)}."] if changed else []
    tables = []
    for protocol, scored in (found or {"": {}}).items():
        figures = [figure for cell, _ in cells for figure in _figures(cell, scored)]
        tables += _arranged(figures, [cell for cell, _ in cells], protocol, departures)
    return tables


def _figures(cell: Cell, scored: dict[tuple[str, str], dict[Run, Evaluation]]) -> list[Figure]:
    published = {score: value for score, value in cell.reported.items() if not isinstance(value, str)}
    scores = [score for folder, score in scored if folder == cell.folder]
    figures = []
    measured = {re.sub("fd$", "fid", score) for score in scores}
    for score in [*scores, *(score for score in published if score not in measured)]:
        runs = scored.get((cell.folder, score), {})
        figures.append(
            Figure(
                cell.row,
                cell.column,
                score,
                next((evaluation.networks[score] for evaluation in runs.values()), ""),
                [evaluation.scores[score] or 0.0 for evaluation in runs.values()],
                published.get(re.sub("fd$", "fid", score)),
                all(
                    is_papers_protocol(e, score, run.record.recipe) and not run.record.changed
                    for run, e in runs.items()
                ),
            )
        )
    return figures


def _arranged(figures: list[Figure], cells: list[Cell], protocol: str, departures: list[str]) -> list[Table]:
    """Arrange a table for each score where a study has columns, or else one table whose columns are the scores."""
    rows = dict.fromkeys(cell.row for cell in cells)
    columns = list(dict.fromkeys(cell.column for cell in cells))

    def kind(figure: Figure) -> str:
        return re.sub("fd$", "fid", figure.score)

    names = {kind(figure): figure.score for figure in figures}
    names |= {kind(f): f"{f.score} ({f.network})" if f.network != "none" else f.score for f in figures if f.values}
    groups = {name: [f for f in figures if kind(f) == score] for score, name in names.items()}
    tables = []
    for title, group in ({"Scores": figures} if columns == [""] else groups).items():
        texts = {(f.row, names[kind(f)] if columns == [""] else f.column): str(f) for f in group}
        headings = list(names.values()) if columns == [""] else columns
        seeds = sorted({len(figure.values) for figure in group} - {0})
        notes = [protocol or "Nothing is scored yet; `tcgan eval` on this folder scores its runs."]
        if max(seeds, default=0) > 1:
            notes.append(f"Mean ± standard deviation over {' or '.join(map(str, seeds))} seeds.")
        if any(figure.published is not None for figure in group):
            notes.append("Published figures are in brackets.")
        if any(figure.published is not None and not figure.is_comparable for figure in group):
            notes.append("* Not comparable: the run or its scoring is not the paper's.")
        body = [[row, *(texts.get((row, heading), "") for heading in headings)] for row in rows]
        tables.append(Table(title, ["", *headings], [row for row in body if any(row[1:])], notes + departures, group))
    return tables


def as_markdown(tables: Sequence[Table]) -> str:
    blocks = [
        f"### {markdown(t.title)}\n\n{markdown_table(t.headings, t.rows)}\n\n{markdown(' '.join(t.notes))}\n"
        for t in tables
    ]
    return "\n".join(blocks)


def as_latex(tables: Sequence[Table]) -> str:
    spelt = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    spelt |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"} | {s: f"\\{s}" for s in "&%$#_{}"}

    def text(cell: str) -> str:
        return " ".join(cell.split()).translate(str.maketrans(spelt))

    lines = []
    for table in tables:
        first, *rest = (" & ".join(map(text, row)) + r" \\" for row in (table.headings, *table.rows))
        lines += [r"\begin{table}", rf"\caption{{{text(table.title)}. {text(' '.join(table.notes))}}}"]
        lines += [rf"\begin{{tabular}}{{l{'c' * (len(table.headings) - 1)}}}", r"\hline", first, r"\hline", *rest]
        lines += [r"\hline", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def as_csv(tables: Sequence[Table]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        ["row", "column", "score", "network", "seeds", "mean", "deviation", "published", "comparable", "protocol"]
    )
    for table in tables:
        for f in table.figures:
            measured = len(f.values), fmean(f.values) if f.values else None, f.spread
            cells = f.row, f.column, f.score, f.network, *measured, f.published, f.is_comparable, table.notes[0]
            writer.writerow(map(harmless_cell, cells))
    return file.getvalue()


FORMATS: dict[str, Callable[[Sequence[Table]], str]] = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
