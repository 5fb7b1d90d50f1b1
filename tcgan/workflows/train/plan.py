"""A request is resolved once, here, into a plan. Whatever comes after reads the plan, and never the request."""

import logging
import shlex
import time
import timeit
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tcgan.config import recipe as recipes
from tcgan.config.recipe import plugin_files
from tcgan.config.request import ADJUSTABLE, Request
from tcgan.config.schema import Recipe
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.errors import InputError
from tcgan.models.latents.views import MOST_VIEWS
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo, model_info
from tcgan.runs.run import RUNS_FOLDER, Run, RunRecord, is_run, locked
from tcgan.system import ranks
from tcgan.system.storage import file_name, new_folder
from tcgan.system.text import listing
from tcgan.training import pace
from tcgan.training.batches import PixelPlane
from tcgan.training.trainer import check_shares
from tcgan.workflows.image_sets import dataset_with
from tcgan.workflows.train.assembly import advice_on_memory, build_trainer, describe_model
from tcgan.workflows.train.defaults import resolve
from tcgan.workflows.train.fine_tune import with_labels_carried_over
from tcgan.workflows.train.identity import (
    IMAGES,
    LABELS,
    Identity,
    differences,
    existing_run,
    identity_of,
    labels_digest,
    mention_similar_run,
)
from tcgan.workflows.train.snapshot_check import check_for

log = logging.getLogger(__name__)

_MOST_MINUTES_UNASKED = 120


@dataclass(frozen=True)
class Plan:
    """All that one run needs: its data, its labels, its recipe and its folder."""

    dataset: Dataset
    labels: Labels
    info: ModelInfo  # which holds the resolved recipe
    run: Run
    init: Path | None  # the model whose weights it starts from

    @property
    def recipe(self) -> Recipe:
        return self.info.recipe


@contextmanager
def planned(request: Request, dataset: Dataset, labels: Labels) -> Iterator[Plan]:
    """Find or start the run that a request means, and hold its folder while the plan is carried out."""
    identity = identity_of(request, dataset, labels)
    credits = model_info(request.init).pretrained if request.init else []
    found = ranks.on_main(lambda: existing_run(request, identity))
    record = None if found else _new_record(request, identity, dataset, labels)
    with ExitStack() as held:

        def claim() -> Run:
            if path := found.path if found else request.out:
                held.enter_context(locked(path))
            else:
                assert record is not None
                mention_similar_run(request, identity, record.recipe.data.dataset)
                path = held.enter_context(new_folder(RUNS_FOLDER / _folder_name(request, dataset)))
            # Read again, since another process may have written to it before the lock was taken.
            return _reopened(path, request, identity) if is_run(path) else Run(path, record)

        run = ranks.on_main(claim)
        yield Plan(dataset, labels, describe_model(run.record.recipe, dataset, labels, credits), run, request.init)


@contextmanager
def planned_further(
    path: Path, kimg: float | None, minutes: float | None, settings: Mapping[str, Any]
) -> Iterator[Plan]:
    """Plan to go on with the run in `path`, with that budget added, and hold its folder meanwhile."""
    if fixed := [key for key, _ in recipes.flattened(recipes.nested(settings)) if key not in ADJUSTABLE]:
        raise InputError(
            f"{fixed[0]} cannot change within a run.",
            f"Start a new run with it, and with --init {shlex.quote(str(path))}.",
        )
    with ExitStack() as held:
        ranks.on_main(lambda: held.enter_context(locked(path)))
        run = Run(path)
        if "--init" in run.record.request and not run.record.steps:
            raise InputError(
                f"{path} stopped before it had saved its first weights.", "Repeat the command that began it."
            )
        _adjust(run, recipes.nested(settings))
        dataset, labels = _data_of(run)
        recipe = run.record.recipe
        if minutes:
            kimg = kimg_within(minutes, recipe, dataset, labels, is_extension=True)
        if kimg:
            _adjust(run, {"train": {"total_kimg": float(f"{max(recipe.train.total_kimg, run.kimg) + kimg:.12g}")}})
            run.record.changed = list(dict.fromkeys([*run.record.changed, "its budget"]))
        newest = run.snapshot_path(run.last()) if run.record.snapshots else None
        credits = model_info(newest).pretrained if newest and newest.exists() else []
        yield Plan(dataset, labels, describe_model(run.record.recipe, dataset, labels, credits), run, None)


def _data_of(run: Run) -> tuple[Dataset, Labels]:
    asked = run.record.request
    dataset = dataset_with(str(asked.get(IMAGES, "")), run)
    if dataset is None:
        raise InputError(
            f"The dataset of {run.path} is no longer at {run.record.dataset}, nor under data/.",
            f"Put it back, or prepare the same images again. For other images, train with --init {run.quoted}.",
        )
    labels = dataset.labels(run.record.label_set)
    if labels_digest(labels) != asked.get(LABELS):
        raise InputError(
            f"The labels in {dataset.path} are not those of {run.path}.", f"Train with --init {run.quoted}."
        )
    return dataset, labels


def _adjust(run: Run, changes: recipes.Table) -> None:
    run.record.recipe = recipes.build(recipes.merge(recipes.as_table(run.record.recipe), changes), str(run.path))


def _reopened(path: Path, request: Request, identity: Identity) -> Run:
    run = Run(path)
    if changes := differences(run, request, identity):
        raise InputError(
            f"{path} holds another run: {listing(changes, 5)}.",
            f"Choose another --out, or go on with that run as it is: {run.resume_command} --kimg N",
        )
    _adjust(run, request.adjustments())
    return run


def _folder_name(request: Request, dataset: Dataset) -> str:
    name = Path(request.recipe).stem if request.recipe else request.asked.get("contrast.method", request.family)
    return file_name(f"{dataset.manifest.name}-{name}" if request.data or not request.recipe else name)


def _new_record(request: Request, identity: Identity, dataset: Dataset, labels: Labels) -> RunRecord:
    recipe = resolve(request, dataset)
    recipe.check_fit(dataset.manifest.shape)
    check_shares(recipe.train.batch_size)
    if request.time_budget:
        recipe = resolve(request, dataset, kimg_within(request.time_budget, recipe, dataset, labels))
    elif not request.recipe and not request.kimg and "train.total_kimg" not in request.asked:
        affordable = kimg_within(_MOST_MINUTES_UNASKED, recipe, dataset, labels)
        recipe = resolve(request, dataset, affordable) if affordable < recipe.train.total_kimg else recipe
    if request.init:
        recipe = with_labels_carried_over(recipe, request, dataset, labels)
    recipe.check_schedule(has_classes=bool(labels.names))
    return RunRecord(
        request=identity,
        recipe=recipe,
        dataset=str(dataset.path.resolve()),
        label_set=labels.label_set,
        classes=labels.names,
        extra=dataset.manifest.extra,
        changed=request.departures(),
        plugins=plugin_files(recipe),
    )


def kimg_within(minutes: float, recipe: Recipe, dataset: Dataset, labels: Labels, is_extension: bool = False) -> float:
    """The length that fits a time budget, from some steps of a trainer that is then thrown away."""
    started = time.perf_counter()
    info = describe_model(recipe, dataset, labels, ())
    with advice_on_memory(recipe):
        trial = build_trainer(info, dataset, labels, is_trial=True)
        # Encoding and compiling count against the budget.
        spent = (time.perf_counter() - started) / 60
        if spent > max(minutes / 2, 1):
            log.warning("Getting ready took %.0f minutes, so this run will overrun its budget of %g.", spent, minutes)
        minutes = max(minutes - spent, minutes / 2)
        views = pace.Overhead(0, 0) if is_extension else _encoding_of_views(info, dataset)
        return pace.kimg_within(minutes, trial, check_for(dataset, labels, info, trial).seconds, is_extension, views)


def _encoding_of_views(info: ModelInfo, dataset: Dataset) -> pace.Overhead:
    if not (count := info.recipe.reframed_images):
        return pace.Overhead(0, 0)
    image = PixelPlane(dataset.pixels()[:1]).take(np.zeros(1, int), np.zeros(1, int))
    timings = timeit.repeat(lambda: space_of(info).encode(image).cpu(), repeat=3, number=1)
    seconds = min(timings) / ranks.count()
    return pace.Overhead(seconds * count / info.recipe.train.total_kimg, seconds * MOST_VIEWS * dataset.manifest.images)
