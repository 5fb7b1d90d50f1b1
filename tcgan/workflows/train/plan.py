"""A request is resolved once, here, into a plan. Whatever comes after reads the plan, and never the request."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tcgan.config import recipe as recipes
from tcgan.config.recipe import plugin_files
from tcgan.config.request import Request
from tcgan.config.schema import Recipe
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.errors import InputError
from tcgan.runs.model_file import ModelInfo, model_info
from tcgan.runs.run import RUNS_FOLDER, Run, RunRecord, is_run, locked
from tcgan.system import ranks
from tcgan.system.storage import file_name, is_vacant, numbered
from tcgan.system.text import listing
from tcgan.training import pace
from tcgan.training.trainer import check_shares
from tcgan.workflows.train.assembly import advice_on_memory, build_trainer, describe_model
from tcgan.workflows.train.defaults import resolve
from tcgan.workflows.train.identity import Identity, differences, existing_run, identity_of
from tcgan.workflows.train.snapshot_check import check_for

log = logging.getLogger(__name__)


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
    run = ranks.on_main(lambda: existing_run(request, identity)) or _new_run(request, identity, dataset, labels)
    with ExitStack() as held:

        def claim() -> Run:
            held.enter_context(locked(run.path))
            # Read again, since another process may have written to it before the lock was taken.
            return _reopened(run.path, request, identity) if is_run(run.path) else run

        run = ranks.on_main(claim)
        yield Plan(dataset, labels, describe_model(run.record.recipe, dataset, labels, credits), run, request.init)


def _reopened(path: Path, request: Request, identity: Identity) -> Run:
    run = Run(path)
    if changes := differences(run, request, identity):
        raise InputError(
            f"{path} holds another run: {listing(changes, 5)}.",
            "Choose another --out, or repeat that run's command. --set train.total_kimg=N extends it.",
        )
    table = recipes.merge(recipes.as_table(run.record.recipe), request.adjustments())
    run.record.recipe = recipes.build(table, request.origin)
    if edited := [
        name for name, now in plugin_files(run.record.recipe).items() if now not in run.record.plugins.values()
    ]:
        log.warning("%s has changed since %s began. To train it afresh, choose another --out.", listing(edited), path)
    return run


def _new_run(request: Request, identity: Identity, dataset: Dataset, labels: Labels) -> Run:
    recipe = resolve(request, dataset)
    recipe.check_fit(dataset.manifest.shape)
    check_shares(recipe.train.batch_size)
    if request.time_budget:
        recipe = resolve(request, dataset, kimg_within(request.time_budget, recipe, dataset, labels))
    recipe.check_schedule(has_classes=bool(labels.names))
    name = Path(request.recipe).stem if request.recipe else request.asked.get("contrast.method", request.family)
    if request.data or not request.recipe:
        name = f"{dataset.manifest.name}-{name}"
    record = RunRecord(
        request=identity,
        recipe=recipe,
        dataset=str(dataset.path.resolve()),
        label_set=labels.label_set,
        classes=labels.names,
        changed=request.departures(),
        plugins=plugin_files(recipe),
    )
    return Run(request.out or next(filter(is_vacant, numbered(RUNS_FOLDER / file_name(name)))), record)


def kimg_within(minutes: float, recipe: Recipe, dataset: Dataset, labels: Labels) -> float:
    """The length that fits a time budget, from some steps of a trainer that is then thrown away."""
    started = time.perf_counter()
    info = describe_model(recipe, dataset, labels, ())
    with advice_on_memory(recipe):
        trial = build_trainer(info, dataset, labels)
        # Compiling counts against the budget.
        minutes = max(minutes - (time.perf_counter() - started) / 60, minutes / 2)
        return pace.kimg_within(minutes, trial, check_for(dataset, labels, info).seconds)
