"""From a request and its data to a finished run: its folder, its recipe, and the loop."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcgan import auto, device
from tcgan import recipe as recipes
from tcgan.check import QuickCheck
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.errors import InputError, StoppedError
from tcgan.families import make_objective
from tcgan.model_file import ModelInfo
from tcgan.request import Request
from tcgan.runs import REPORT, RUNS_FOLDER, Run, RunRecord, all_runs, is_run, locked
from tcgan.schema import Recipe
from tcgan.storage import digest, file_name, is_vacant, numbered
from tcgan.text import listing
from tcgan.training import pace
from tcgan.training.batches import Batches
from tcgan.training.loop import Loop
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    run: Path
    model: Path
    best: Path
    kimg: float
    images_per_second: float | None
    report: Path


def fit(request: Request, dataset: Dataset, labels: Labels, is_foretold: bool = False) -> Trained:
    """Start, resume or leave alone the run of `request` on this data."""
    identity = request.identity() | {
        "the images": dataset.manifest.fingerprint[:16],
        "the labels": digest([labels.names, labels.indices.tolist()])[:16],
    }
    run = _existing_run(request, identity) or _new_run(request, identity, dataset, labels)
    with locked(run.path):
        if is_run(run.path):
            run = _reopened(run.path, request, identity)
        if run.is_finished:
            log.info("%s is finished. To extend it, add --set train.total_kimg=N.", run.path)
        else:
            recipe = run.record.recipe
            if not is_foretold:
                forecast(recipe)
            run.record.dataset = str(dataset.path.resolve())
            info = _info(recipe, dataset, labels)
            trainer = _trainer(info, dataset, labels)
            log.info(
                "Training %s for %g kimg on %s (%s): %s images of %d px, %s.",
                *(run.path, recipe.train.total_kimg, device.device(), trainer.precision),
                *(f"{dataset.manifest.images:,}", info.resolution, f"{len(labels.names) or 'no'} classes"),
            )
            try:
                Loop(run, trainer, info, QuickCheck(dataset, labels, info)).train()
            except StoppedError:
                _write_report(run)
                raise
            _write_report(run)
    last, best = run.snapshot_path(run.last()), run.snapshot_path(run.best())
    return Trained(run.path, last, best, run.kimg, run.record.images_per_second, run.path / REPORT)


def _write_report(run: Run) -> None:
    from tcgan.report.page import write_report  # matplotlib would delay the first step

    try:
        write_report([run.path])
    except Exception as error:  # the model is saved, and that is what the command was for
        log.warning("The report could not be written: %s", error)


def resolve(request: Request, dataset: Dataset | None, kimg: float | None = None) -> Recipe:
    chosen: recipes.Table = {}
    if not request.recipe:
        kind = device.device().type
        resolution = dataset.manifest.resolution if dataset else request.draft.data.resolution
        images = dataset.manifest.images if dataset else 10_000
        chosen = auto.choose(request, resolution or auto.largest_resolution(kind), images, kind)
        kimg = kimg or auto.budget_kimg(request, kind)
    recipe = request.resolve(chosen, kimg)
    if dataset is None:
        return recipe
    # Names rather than paths, which a shared model should not carry.
    origin = dataset.manifest.origin
    table = recipes.as_table(recipe)
    table["data"] |= {"dataset": Path(origin.source).name, **origin.selection.model_dump()}
    for key in table.get("cluster", {}).keys() & {"encoder", "checkpoint", "encoder_recipe"}:
        if Path(table["cluster"][key]).is_absolute():
            table["cluster"][key] = Path(table["cluster"][key]).name
    return recipes.build(table, request.origin)


def forecast(recipe: Recipe) -> None:
    assert recipe.data.resolution is not None
    pace.forecast(recipe.train, recipe.model.operations_per_image(recipe.data.resolution))


def _differences(run: Run, request: Request, identity: dict[str, Any]) -> list[str]:
    before = dict(run.record.request)
    if "train.total_kimg" in request.asked and request.out and not (request.kimg or request.minutes):
        # Extending a named run need not repeat its budget.
        before = {key: value for key, value in before.items() if key not in ("--kimg", "--minutes")}
    # A setting may also be spelt out at the value that the run already has.
    settled = dict(recipes.flattened(recipes.as_table(run.record.recipe))) | before
    return [
        f"{key} was {settled.get(key, 'unset')}, and is now {identity.get(key, 'unset')}"
        for key in sorted(before.keys() | identity.keys())
        if settled.get(key) != identity.get(key)
    ]


def _existing_run(request: Request, identity: dict[str, Any]) -> Run | None:
    if request.out:
        return Run(request.out) if is_run(request.out) else None
    return next((run for run in all_runs() if not _differences(run, request, identity)), None)


def _reopened(path: Path, request: Request, identity: dict[str, Any]) -> Run:
    run = Run(path)
    if differences := _differences(run, request, identity):
        raise InputError(
            f"{path} holds another run: {listing(differences, 5)}.",
            "Choose another --out, or repeat that run's command. --set train.total_kimg=N extends it.",
        )
    table = recipes.merge(recipes.as_table(run.record.recipe), request.adjustments())
    run.record.recipe = recipes.build(table, request.origin)
    return run


def _new_run(request: Request, identity: dict[str, Any], dataset: Dataset, labels: Labels) -> Run:
    recipe = resolve(request, dataset)
    recipe.check_fit(dataset.manifest.resolution)
    if minutes := request.time_budget:
        info = _info(recipe, dataset, labels)
        trial = _trainer(info, dataset, labels)
        recipe = resolve(request, dataset, pace.kimg_within(minutes, trial, QuickCheck(dataset, labels, info).seconds))
    recipes.check_schedule(recipe, has_classes=bool(labels.names))
    name = Path(request.recipe).stem if request.recipe else request.asked.get("contrast.method", request.family)
    name = f"{dataset.manifest.name}-{name}" if request.data or not request.recipe else name
    path = request.out or next(path for path in numbered(RUNS_FOLDER / file_name(name)) if is_vacant(path))
    record = RunRecord(
        request=identity,
        recipe=recipe,
        dataset=str(dataset.path.resolve()),
        label_set=labels.label_set,
        classes=labels.names,
        changed=request.departures(),
    )
    return Run(path, record)


def _info(recipe: Recipe, dataset: Dataset, labels: Labels) -> ModelInfo:
    manifest = dataset.manifest
    return ModelInfo(
        recipe=recipe,
        resolution=manifest.resolution,
        channels=manifest.channels,
        label_set=labels.label_set,
        classes=labels.names,
        class_sizes=labels.sizes,
        kimg=0,
        dataset_fingerprint=manifest.fingerprint,
    )


def _trainer(info: ModelInfo, dataset: Dataset, labels: Labels) -> Trainer:
    recipe = info.recipe
    with device.seeded(recipe.seed, "weights"):
        objective = make_objective(info)
    batches = Batches(dataset.pixels(), labels.indices, recipe.train.batch_size, recipe.data.mirror, recipe.seed)
    return Trainer(objective, batches, recipe.train, recipe.seed)
