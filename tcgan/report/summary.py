"""What the report says of one run: its verdict, its tables and its pictures."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from tcgan.config.recipe import as_toml
from tcgan.config.schema import Recipe
from tcgan.config.schema.common import PAPER_SAMPLES
from tcgan.data.dataset import SHEET, evenly_spaced
from tcgan.data.labels import LABELS_FOLDER, categories_of
from tcgan.report.tables import is_papers_protocol
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.run import Run
from tcgan.runs.snapshots import Snapshot
from tcgan.runs.verdict import collapsed_classes, concerns
from tcgan.system.grids import grid, png_bytes
from tcgan.system.text import number

_MOST_STAGES = 10
_MOST_EVOLVING_ROWS = 10

Row = dict[str, str | float | None]


@dataclass
class Summary:
    """One run's part of the page."""

    name: str
    recipe: str
    state: str
    verdict: list[str] = field(default_factory=list)
    concerns: list[str] = field(default_factory=list)
    pictures: list[tuple[str, str, bytes]] = field(default_factory=list)  # title, caption, PNG
    classes: list[Row] = field(default_factory=list)
    collapsed: list[str] = field(default_factory=list)
    scores: list[tuple[str, list[Row]]] = field(default_factory=list)  # a protocol, and the scores under it


def summarise(run: Run, name: str) -> Summary:
    recipe = run.record.recipe
    progress = (
        f"Finished at {run.kimg:g} kimg" if run.is_finished else f"At {run.kimg:g} of {recipe.train.total_kimg:g} kimg"
    )
    speed = f", {run.record.images_per_second:,.0f} images/s" if run.record.images_per_second else ""
    summary = Summary(
        name,
        as_toml(recipe),
        f"{progress}{speed}; {recipe.family}, on {recipe.data.dataset} at {recipe.data.resolution} px.",
    )
    if not run.record.snapshots:
        summary.verdict = ["There is no snapshot to judge yet."]
        return summary
    best = run.chosen()
    evaluations = run.evaluations()
    _judge(run, best, summary)
    _add_pictures(run, best, summary)
    summary.classes = _class_rows(best, evaluations)
    summary.collapsed = collapsed_classes(best)
    latest = {(e.kimg, str(e.protocol), tuple(e.scores)): e for e in evaluations}
    summary.scores = [(e.caption, _score_rows(e, recipe)) for e in latest.values()]
    if recipe.reported:
        changed = run.record.changed
        note = f" This run departs from the recipe in {', '.join(changed)}." if changed else ""
        summary.verdict.append(
            f"Published figures ({recipe.reported.get('source', 'no source given')}) appear beside scores under the "
            f"paper's protocol: the standard networks, {PAPER_SAMPLES:,} samples and the training images.{note}"
        )
    return summary


def _role(run: Run) -> str:
    return "best" if run.chosen() == run.best() else "last"


def _judge(run: Run, best: Snapshot, summary: Summary) -> None:
    recipe = run.record.recipe
    history = run.record.snapshots
    checked = [snapshot for snapshot in history if snapshot.findings]
    if not best.findings or not checked[0].findings:
        summary.verdict.append(f"The newest snapshot, at {best.kimg:g} kimg, has no scores.")
        return
    findings = best.findings
    first = checked[0].findings
    change = (
        f", from {number(first.distance)} at {checked[0].kimg:g} kimg"
        if checked[0] != best and first.protocol == findings.protocol
        else ""
    )
    summary.verdict.append(
        f"The {_role(run)} snapshot is at {best.kimg:g} kimg. "
        f"Its distance on {findings.network} is {number(findings.distance)}{change}."
    )
    if not best.settled:
        summary.verdict.append("The transition is not over, so the samples may not follow their classes yet.")
    elif findings.accuracy:
        summary.verdict.append(
            f"A crude probe puts {findings.accuracy[0]:.0%} of the samples in the class asked for, "
            f"and {findings.accuracy[1]:.0%} of the real images in theirs."
        )
    of_best = concerns(recipe, history[: history.index(best) + 1])
    summary.concerns = list(of_best.values())
    if findings.classes:
        mean = fmean(found.variety for found in findings.classes.values())
        summary.verdict.append(
            f"Its samples have {mean:.0%} of the real images' variety, and {findings.copy_rate:.0%} are near copies."
        )
    if not of_best:
        summary.verdict.append(
            "The check finds no collapse and no copying."
            if findings.classes and best.settled
            else "The check finds no copying."
        )
    later = concerns(recipe, history[: history.index(checked[-1]) + 1])
    summary.concerns += [
        f"Later, at {checked[-1].kimg:g} kimg: {text}" for key, text in later.items() if key not in of_best
    ]


def _add_pictures(run: Run, best: Snapshot, summary: Summary) -> None:
    def add(title: str, caption: str, path: Path) -> None:
        with suppress(FileNotFoundError):
            summary.pictures.append((title, caption, path.read_bytes()))

    is_encoder = not run.record.recipe.DRAWS_IMAGES
    caption = (
        "Each row is an image, then its nearest neighbours."
        if is_encoder
        else f"The {_role(run)} snapshot, at {best.kimg:g} kimg, without truncation."
    )
    add("Neighbours" if is_encoder else "Samples", caption, run.pictures(best).grid)
    stages = [snapshot for snapshot in run.record.snapshots if run.pictures(snapshot).firsts.exists()]
    stages = [stages[place] for place in evenly_spaced(np.arange(len(stages))[::-1], _MOST_STAGES)[::-1]]
    if len(stages) > 1:
        columns = [np.load(run.pictures(stage).firsts)[:_MOST_EVOLVING_ROWS] for stage in stages]
        names = [category.caption for category in categories_of(run.record.classes)]
        when = ", ".join(
            f"{number(s.kimg)}" + (f" (λ {s.status['transition']:.2g})" if "transition" in s.status else "")
            for s in stages
        )
        image = grid(list(zip(names, np.stack(columns, axis=1), strict=False)))
        summary.pictures.append(
            ("Through training", f"One fixed latent a row. Columns are at kimg {when}.", png_bytes(image))
        )
    add(
        "Nearest training images",
        "The samples that are nearest to being copies, above their matches.",
        run.pictures(best).nearest,
    )
    dataset = Path(run.record.dataset)
    if run.record.label_set not in ("classes", "none"):
        add("Clusters", "Training images, a cluster to a row.", dataset / LABELS_FOLDER / run.record.label_set / SHEET)


def _class_rows(best: Snapshot, evaluations: list[Evaluation]) -> list[Row]:
    """The best snapshot's check, and beside it that snapshot's newest `eval --per-class`."""
    rows: dict[str, Row] = {}
    if best.findings:
        network = best.findings.network
        for name, found in best.findings.classes.items():
            rows[name] = {
                "class": name or "all",
                f"check distance ({network})": found.distance,
                "check variety": found.variety,
            }
    for evaluation in [e for e in evaluations if e.per_class and e.kimg == best.kimg][-1:]:
        for name, scores in evaluation.per_class.items():
            labelled = {
                f"{key} ({net})" if (net := evaluation.networks.get(key, "none")) != "none" else key: value
                for key, value in scores.items()
            }
            rows.setdefault(name, {"class": name}).update(labelled)
    columns = dict.fromkeys(key for row in rows.values() for key in row)
    return [{key: row.get(key) for key in columns} for row in rows.values()]


def _score_rows(evaluation: Evaluation, recipe: Recipe) -> list[Row]:
    rows: list[Row] = []
    for name, value in evaluation.scores.items():
        network = evaluation.networks[name]
        published = recipe.reported.get(name) if is_papers_protocol(evaluation, name, recipe) else None
        rows.append(
            {"score": name, "network": network, "measured": value}
            | ({"published": published} if recipe.reported else {})
        )
    return rows
