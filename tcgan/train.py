"""From a training request to a finished run: its data, its folder, its recipe, and the loop."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcgan import auto, device
from tcgan import recipe as recipes
from tcgan.check import QuickCheck
from tcgan.data.dataset import Dataset, Labels, is_dataset
from tcgan.data.layout import MixedLayoutError
from tcgan.data.prepare import LARGEST_DEFAULT_RESOLUTION, prepare
from tcgan.errors import InputError, listing
from tcgan.families import make_objective
from tcgan.model_file import ModelInfo
from tcgan.request import Request
from tcgan.runs import RUNS_FOLDER, Run, RunRecord, all_runs, is_run, locked
from tcgan.schema import Recipe, Selection
from tcgan.storage import digest, file_name, is_vacant, numbered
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


def dry_run(request: Request) -> Recipe:
    """The resolved recipe. Under --minutes its schedules are still those of its nominal length."""
    dataset = _dataset(request) if request.data and (not request.recipe or is_dataset(Path(request.data))) else None
    recipe = _resolve(request, dataset)
    if not request.time_budget:
        recipes.check_schedule(recipe, has_classes=recipe.data.labels != "none")
    return recipe


def train(request: Request) -> Trained:
    """Start the run that `request` describes, resume it, or leave it alone if it is finished."""
    draft = request.draft
    if request.out and not is_run(request.out) and not is_vacant(request.out):
        raise InputError(f"{request.out} exists and is not a run's folder.", "Choose another --out.")
    # A recipe that knows its resolution can be foretold before its data is downloaded.
    is_foretold = bool(request.recipe and not request.data and draft.data.resolution and not request.time_budget)
    if is_foretold:
        _forecast(request.resolve())
    dataset = _dataset(request)
    labels = dataset.labels(draft.data.labels)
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
                _forecast(recipe)
            run.record.dataset = str(dataset.path.resolve())
            info = _info(recipe, dataset, labels)
            trainer = _trainer(info, dataset, labels)
            log.info(
                "Training %s for %g kimg on %s (%s): %s images of %d px, %s.",
                *(run.path, recipe.train.total_kimg, device.device(), trainer.precision),
                *(f"{dataset.manifest.images:,}", info.resolution, f"{len(labels.names) or 'no'} classes"),
            )
            Loop(run, trainer, info, QuickCheck(dataset, info)).train()
    last, best = run.snapshot_path(run.last()), run.snapshot_path(run.best())
    return Trained(run.path, last, best, run.kimg, run.record.images_per_second)


def _dataset(request: Request) -> Dataset:
    data = request.draft.data
    source = request.data or data.dataset
    if source is None:
        raise InputError(
            "There are no images to train on.", "Name a folder, an archive or a prepared dataset, or try --recipe demo."
        )
    # DATA replaces the recipe's dataset, and its subset and resolution with it.
    asked = {key: value for key, value in request.overrides.get("data", {}).items() if key in Selection.model_fields}
    if is_dataset(Path(source)):
        dataset = Dataset(Path(source))
        prepared = dataset.manifest.origin.selection.model_dump()
        if clashes := [f"{key} {prepared[key]}, not {value}" for key, value in asked.items() if prepared[key] != value]:
            raise InputError(f"{source} was prepared with {listing(clashes)}.", "Give the original images instead.")
        return dataset
    selection = Selection(**asked) if request.data else data.selection
    largest = LARGEST_DEFAULT_RESOLUTION if request.recipe else auto.largest_resolution(device.device().type)
    try:
        return prepare(source, selection, largest=largest)
    except MixedLayoutError:
        if data.labels == "classes":
            raise
        return prepare(source, selection, largest=largest, ignore_classes=True)


def _resolve(request: Request, dataset: Dataset | None, kimg: float | None = None) -> Recipe:
    chosen: recipes.Table = {}
    if not request.recipe:
        kind = device.device().type
        resolution = dataset.manifest.resolution if dataset else request.draft.data.resolution
        chosen = auto.choose(request, resolution or auto.largest_resolution(kind), kind)
        kimg = kimg or request.kimg or request.asked.get("train.total_kimg") or auto.default_kimg(kind)
    recipe = request.resolve(chosen, kimg)
    if dataset is None:
        return recipe
    # The dataset's name rather than its path, which a shared model should not carry.
    origin = dataset.manifest.origin
    data = recipe.data.model_copy(update={"dataset": Path(origin.source).name, **origin.selection.model_dump()})
    return recipe.model_copy(update={"data": data})


def _forecast(recipe: Recipe) -> None:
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
    recipe = _resolve(request, dataset)
    if minutes := request.time_budget:
        trial = _trainer(_info(recipe, dataset, labels), dataset, labels)
        recipe = _resolve(request, dataset, pace.kimg_within(minutes, trial))
    recipes.check_schedule(recipe, has_classes=bool(labels.names))
    name = Path(request.recipe).stem if request.recipe else request.family
    name = f"{dataset.manifest.name}-{name}" if request.data or not request.recipe else name
    path = request.out or next(path for path in numbered(RUNS_FOLDER / file_name(name)) if is_vacant(path))
    return Run(path, RunRecord(request=identity, recipe=recipe, dataset=str(dataset.path.resolve())))


def _info(recipe: Recipe, dataset: Dataset, labels: Labels) -> ModelInfo:
    manifest = dataset.manifest
    return ModelInfo(
        recipe=recipe,
        resolution=manifest.resolution,
        channels=manifest.channels,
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
