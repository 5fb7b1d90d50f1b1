"""From a request and its data to a finished run: its folder, its recipe, and the loop."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcgan import auto, device, ranks
from tcgan import recipe as recipes
from tcgan.check import QuickCheck
from tcgan.data.dataset import Dataset
from tcgan.data.label_file import is_label_file
from tcgan.data.labels import Labels
from tcgan.errors import InputError, StoppedError, TcganError
from tcgan.families import make_objective, pretrained_part
from tcgan.fine_tune import settings_from, start_from
from tcgan.model_file import ModelInfo, model_info
from tcgan.request import Request
from tcgan.runs import REPORT, RUNS_FOLDER, Run, RunRecord, all_runs, is_run, locked
from tcgan.schema import Recipe
from tcgan.storage import digest, file_digest, file_name, is_vacant, numbered
from tcgan.text import listing
from tcgan.training import compiler, pace
from tcgan.training.batches import Batches
from tcgan.training.loop import Loop
from tcgan.training.trainer import Trainer, check_shares

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    run: Path
    model: Path
    best: Path
    kimg: float
    images_per_second: float | None
    report: Path
    study: Path | None = None  # the folder of a recipe's several runs, of which this is the last
    runs: Sequence["Trained"] = ()


def fit(request: Request, dataset: Dataset, labels: Labels, is_foretold: bool = False) -> Trained:
    """Start, resume or leave alone the run of `request` on this data."""
    identity = request.identity() | {
        "the images": dataset.manifest.fingerprint[:16],
        "the labels": digest([labels.names, labels.indices.tolist()])[:16],
    }
    if request.init:
        identity["--init"] = file_digest(request.init)[:16]
    run = ranks.on_main(lambda: _existing_run(request, identity)) or _new_run(request, identity, dataset, labels)
    with ExitStack() as held:

        def claim() -> Run:
            held.enter_context(locked(run.path))
            return _reopened(run.path, request, identity) if is_run(run.path) else run

        run = ranks.on_main(claim)
        if run.is_finished:
            log.info("%s is finished. To extend it, add --set train.total_kimg=N.", run.path)
        else:
            if not is_foretold:
                forecast(run.record.recipe)
            try:
                _train(run, request, dataset, labels)
            except StoppedError:
                ranks.on_main(lambda: write_report_or_warn(run.path))
                raise
            ranks.on_main(lambda: write_report_or_warn(run.path))
        return ranks.on_main(lambda: _result(run))


def _result(run: Run) -> Trained:
    last, best = run.snapshot_path(run.last()), run.snapshot_path(run.best())
    return Trained(run.path, last, best, run.kimg, run.record.images_per_second, run.path / REPORT)


def _train(run: Run, request: Request, dataset: Dataset, labels: Labels) -> None:
    recipe = run.record.recipe
    run.record.dataset = str(dataset.path.resolve())
    info = _info(recipe, dataset, labels, request.init)
    with _advice_on_memory(recipe):
        trainer = _trainer(info, dataset, labels)
        if request.init and not run.record.steps:
            start_from(request.init, trainer, info)
        several = f"{ranks.count()} × " if ranks.count() > 1 else ""
        log.info(
            "Training %s for %g kimg on %s (%s): %s images of %d px, %s.",
            *(run.path, recipe.train.total_kimg, several + device.device().type, trainer.precision),
            *(f"{dataset.manifest.images:,}", info.resolution, f"{len(labels.names) or 'no'} classes"),
        )
        Loop(run, trainer, info, QuickCheck(dataset, labels, info)).train()


@contextmanager
def _advice_on_memory(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not device.is_out_of_memory(error):
            raise
        config = recipe.train
        setting = f"micro_batch_size={max((config.micro_batch_size or config.batch_size // ranks.count()) // 2, 1)}"
        if recipe.family == "encoder":  # whose loss needs the whole batch at once
            setting = f"batch_size={max(config.batch_size // 2, 2)}"
        raise TcganError(
            "The device ran out of memory.", f"Run the command again with --set train.{setting}."
        ) from None


def write_report_or_warn(folder: Path) -> Path:
    from tcgan.report.page import write_report  # matplotlib would delay the first step

    try:
        write_report([folder])
    except Exception as error:  # the model is saved, and that is what the command was for
        log.warning("The report could not be written: %s", error)
    return folder / REPORT


def resolve(request: Request, dataset: Dataset | None, kimg: float | None = None) -> Recipe:
    chosen: recipes.Table = {}
    if not request.recipe:
        kind = device.device().type
        resolution = dataset.manifest.resolution if dataset else request.draft.data.resolution
        images = dataset.manifest.images if dataset else 10_000
        inherited = settings_from(request.init) if request.init else {}
        chosen = auto.choose(request, resolution or auto.largest_resolution(kind), images, kind, inherited)
        kimg = kimg or auto.budget_kimg(request, kind)
    recipe = request.resolve(chosen, kimg)
    if dataset is None:
        return recipe
    # Names rather than paths, which a shared model should not carry.
    origin = dataset.manifest.origin
    table = recipes.as_table(recipe)
    table["data"] |= {"dataset": Path(origin.source).name, **origin.selection.model_dump()}
    if is_label_file(recipe.data.labels):
        table["data"]["labels"] = Path(recipe.data.labels).name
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
    check_shares(recipe.train.batch_size)
    if minutes := request.time_budget:
        info, started = _info(recipe, dataset, labels, request.init), time.perf_counter()
        with _advice_on_memory(recipe):
            trial = _trainer(info, dataset, labels)
            minutes = max(minutes - (time.perf_counter() - started) / 60, minutes / 2)  # compiling counts
            kimg = pace.kimg_within(minutes, trial, QuickCheck(dataset, labels, info).seconds)
        recipe = resolve(request, dataset, kimg)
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


def _info(recipe: Recipe, dataset: Dataset, labels: Labels, init: Path | None) -> ModelInfo:
    manifest, outside = dataset.manifest, [*(model_info(init).pretrained if init else []), pretrained_part(recipe)]
    if labels.label_set in dataset.label_sets():
        outside.append(dataset.label_set(labels.label_set).credit)
    return ModelInfo(
        recipe=recipe,
        resolution=manifest.resolution,
        channels=manifest.channels,
        label_set=labels.label_set,
        classes=labels.names,
        class_sizes=labels.sizes,
        kimg=0,
        dataset_fingerprint=manifest.fingerprint,
        pretrained=list(dict.fromkeys(filter(None, outside))),
    )


def _trainer(info: ModelInfo, dataset: Dataset, labels: Labels) -> Trainer:
    def make(recipe: Recipe) -> Trainer:
        with device.seeded(recipe.seed, "weights"):
            objective = make_objective(info.model_copy(update={"recipe": recipe}))
        data = recipe.data
        batches = Batches(
            dataset.pixels(), labels.indices, recipe.train.batch_size, data.mirror, recipe.seed, data.balance
        )
        return Trainer(objective, batches, recipe.train, recipe.seed)

    return compiler.compiled_trainer(info.recipe, make) if compiler.wanted(info.recipe) else make(info.recipe)
