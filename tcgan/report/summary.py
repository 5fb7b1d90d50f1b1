"""What the report says of one run: its verdict, its tables and its pictures."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.config.recipe import as_toml
from tcgan.config.schema import Recipe
from tcgan.config.schema.common import PAPER_SAMPLES
from tcgan.data.dataset import SHEET, evenly_spaced
from tcgan.data.labels import LABELS_FOLDER, categories_of
from tcgan.report.tables import is_papers_protocol
from tcgan.runs.evaluation import MEASURES, Evaluation
from tcgan.runs.run import Run
from tcgan.runs.snapshots import Snapshot
from tcgan.runs.verdict import collapsed_classes, judge_run
from tcgan.system.grids import grid, png_bytes
from tcgan.system.text import number

_MOST_STAGES = 10
_MOST_EVOLVING_ROWS = 10

Row = dict[str, str | float | None]


class Picture(NamedTuple):
    """A picture for a page."""

    title: str
    caption: str
    png: bytes


@dataclass
class Summary:
    """One run's part of the page."""

    name: str
    recipe: str
    state: str
    verdict: list[str] = field(default_factory=list)
    concerns: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    matches: list[Picture] = field(default_factory=list)  # which hold training images, and so stay out of the report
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
    verdict = judge_run(run)
    summary.concerns = list(verdict.warnings.values())
    summary.verdict = verdict.remarks
    if not run.record.snapshots:
        return summary
    best = run.chosen()
    evaluations = run.evaluations()
    summary.pictures = list(_shareable_pictures(run, best))
    summary.matches = list(_pictures_of_training_images(run, best))
    summary.classes = _class_rows(best, evaluations)
    summary.collapsed = collapsed_classes(best)
    latest = {(e.kimg, str(e.protocol), tuple(e.scores)): e for e in evaluations}.values()
    summary.scores = [(" ".join([e.caption, *e.remarks]), _score_rows(e, recipe)) for e in latest]
    summary.concerns += dict.fromkeys(f"In eval: {text}" for e in latest if e.kimg == best.kimg for text in e.warnings)
    if recipe.reported:
        changed = run.record.changed
        note = f" This run departs from the recipe in {', '.join(changed)}." if changed else ""
        summary.verdict.append(
            f"Published figures ({recipe.reported.get('source', 'no source given')}) appear beside scores under the "
            f"paper's protocol: the standard networks, {PAPER_SAMPLES:,} samples and the training images.{note}"
        )
    return summary


def _picture(title: str, caption: str, path: Path) -> Iterator[Picture]:
    with suppress(OSError):
        yield Picture(title, caption, path.read_bytes())


def _is_shareable(snapshot: Snapshot) -> bool:
    """Whether a snapshot's pictures are free of copies, which tcgan 0.1 did not blank out."""
    return not snapshot.findings or snapshot.findings.measures == MEASURES or not snapshot.findings.copy_rate


def _shareable_pictures(run: Run, best: Snapshot) -> Iterator[Picture]:
    if not run.record.recipe.DRAWS_IMAGES:
        return
    pictures = run.pictures(best)
    if _is_shareable(best):
        blanked = " Copies of training images are crossed out." if pictures.without_copies.exists() else ""
        yield from _picture("Samples", f"At {best.kimg:g} kimg, without truncation.{blanked}", pictures.shareable_grid)
    columns: list[tuple[Snapshot, np.ndarray]] = []
    for snapshot in filter(_is_shareable, run.record.snapshots):
        with suppress(OSError, ValueError, EOFError):  # it was pruned, or is damaged
            images = np.load(run.pictures(snapshot).firsts)
            if images.dtype == np.uint8 and images.ndim == 4 and images.size and images.shape[3] <= 4:
                columns.append((snapshot, images[:_MOST_EVOLVING_ROWS]))
    columns = [column for column in columns if column[1].shape == columns[-1][1].shape]
    if len(columns) > 1:
        columns = [columns[place] for place in evenly_spaced(np.arange(len(columns))[::-1], _MOST_STAGES)[::-1]]
        names = [category.caption for category in categories_of(run.record.classes)]
        when = ", ".join(
            number(s.kimg) + (f" (λ {s.status['transition']:.2g})" if "transition" in s.status else "")
            for s, _ in columns
        )
        image = grid(
            list(zip(names, np.stack([images for _, images in columns], axis=1), strict=False)), run.record.extra
        )
        yield Picture("Through training", f"One fixed latent a row. Columns are at kimg {when}.", png_bytes(image))


def _pictures_of_training_images(run: Run, best: Snapshot) -> Iterator[Picture]:
    pictures = run.pictures(best)
    if not run.record.recipe.DRAWS_IMAGES:
        yield from _picture("Neighbours", "Each row is an image, then its nearest neighbours.", pictures.grid)
        return
    caption = "The samples that are nearest to being copies, above their matches."
    yield from _picture("Nearest training images", caption, pictures.nearest)
    if pictures.without_copies.exists() or not _is_shareable(best):
        yield from _picture("Samples", "With their copies.", pictures.grid)
    if run.record.label_set not in ("classes", "none"):
        sheet = Path(run.record.dataset, LABELS_FOLDER, run.record.label_set, SHEET)
        yield from _picture("Clusters", "Training images, a cluster to a row.", sheet)


def _class_rows(best: Snapshot, evaluations: list[Evaluation]) -> list[Row]:
    """The best snapshot's check, and beside it that snapshot's newest `eval --per-class`."""
    rows: dict[str, Row] = {}
    if best.findings:
        network = best.findings.network
        for name, found in best.findings.classes.items():
            rows[name] = {
                "class": name or "all",
                f"check distance ({network})": found.distance,
                "variety": found.variety,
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
