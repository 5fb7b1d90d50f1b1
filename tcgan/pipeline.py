"""Whole commands: find or prepare the data, cluster it where that is asked for, and train."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tcgan import auto, device, ranks
from tcgan import recipe as recipes
from tcgan.clustering.job import Clustering, EncoderTraining
from tcgan.clustering.job import cluster as cluster_dataset
from tcgan.data.dataset import Dataset, is_dataset
from tcgan.data.label_file import is_label_file
from tcgan.data.prepare import LARGEST_DEFAULT_RESOLUTION, LabelSource, check_unambiguous, prepare
from tcgan.errors import InputError, UnavailableError
from tcgan.fine_tune import check_family
from tcgan.fit import Trained, fit, forecast, resolve, write_report_or_warn
from tcgan.model_file import model_info
from tcgan.request import Request
from tcgan.runs import Run, find_model, is_run
from tcgan.schema import Recipe
from tcgan.schema.common import PAPER_SAMPLES, Cluster, GeneratorRecipe, Selection
from tcgan.schema.encoder import EncoderRecipe
from tcgan.storage import is_vacant
from tcgan.study import Study, has_several_runs
from tcgan.text import listing
from tcgan.training.trackers import check_installed

log = logging.getLogger(__name__)


def dry_run(request: Request) -> list[tuple[Request, Recipe]]:
    """Each run's resolved recipe. Under --minutes its schedules are still those of its nominal length."""
    request = _with_init_file(request)
    runs = Study(request).runs() if has_several_runs(request) else [request]
    return [(run, _resolved(run)) for run in runs]


def _resolved(request: Request) -> Recipe:
    needs_data = request.data and (not request.recipe or is_dataset(Path(request.data)))
    recipe = resolve(request, _dataset(request) if needs_data else None)
    if recipe.data.resolution:
        recipe.check_fit(recipe.data.resolution)
    if not request.time_budget:
        recipes.check_schedule(recipe, has_classes=recipe.data.labels != "none")
    return recipe


def train(request: Request) -> Trained:
    """Start the runs that `request` describes, resume them, or leave them alone if they are finished."""
    request = _with_init_file(request)
    if not has_several_runs(request):
        return _train_one(request)
    study = Study(request)
    for run in study.runs():  # a mistake in the last variant must not wait for the others to train
        _ = run.draft if run.data else _resolved(run)
    folder, results = ranks.on_main(study.open_folder), []
    runs = study.runs(folder)
    for number, run in enumerate(runs, start=1):
        log.info("Run %d of %d: %s", number, len(runs), run.out)
        results.append(_train_one(run))
    report = ranks.on_main(lambda: write_report_or_warn(folder))
    return replace(results[-1], report=report, study=folder, runs=results)


def _with_init_file(request: Request) -> Request:
    if not request.init:
        return request
    path = find_model(request.init)[0]
    check_family(path, request.family)
    return replace(request, init=path)


def _train_one(request: Request) -> Trained:
    draft = request.draft
    check_installed(draft.train)
    ranks.on_main(lambda: _check_out(request.out))
    # A recipe that knows its resolution can be foretold before its data is downloaded.
    is_foretold = bool(request.recipe and not request.data and draft.data.resolution and not request.time_budget)
    if is_foretold and not (request.out and is_run(request.out) and Run(request.out).is_finished):
        forecast(_resolved(request))
    dataset, name = _dataset(request), draft.data.labels
    if name == "clusters" and not isinstance(draft, EncoderRecipe):
        clustering = cluster_dataset(dataset, draft.cluster)
        name = clustering.name
        log.info("Conditioning on the %d clusters of %s: %s", len(clustering.sizes), name, clustering.sheet)
    elif is_label_file(name):
        name = "classes"
    elif name == "classes" and not dataset.manifest.classes:
        log.info("These images have no classes. --labels clusters would condition on clusters of them.")
    trained = fit(request, dataset, dataset.labels(name), is_foretold)
    if isinstance(draft, GeneratorRecipe) and draft.eval.metrics:
        _score(trained)
    return trained


def _check_out(out: Path | None) -> None:
    if out and not is_run(out) and not is_vacant(out):
        raise InputError(f"{out} exists and is not a run's folder.", "Choose another --out.")


def _score(trained: Trained) -> None:
    """Score a run by its recipe's protocol, unless that is done or would outweigh the run."""
    from tcgan.scoring import evaluate

    run = Run(trained.run)
    recipe = run.record.recipe
    assert isinstance(recipe, GeneratorRecipe)
    if any(done.kimg == run.chosen().kimg and done.protocol.get("is_the_recipes") for done in run.evaluations()):
        return
    if 1000 * run.kimg < (recipe.eval.samples or PAPER_SAMPLES):
        log.info("So short a run is not scored unasked. To score it, run: tcgan eval %s", shlex.quote(str(run.path)))
        return
    try:
        evaluate(run.path)
    except (InputError, UnavailableError) as error:
        log.warning("%s could not be scored: %s", run.path, error)
    ranks.on_main(lambda: write_report_or_warn(run.path))


def cluster(
    data: str | Path | None,
    options: Mapping[str, Any] | None = None,
    *,
    recipe: str | None = None,
    name: str | None = None,
    resolution: int | None = None,
    training: EncoderTraining | None = None,
) -> Clustering:
    """Cluster `data`. `options` are keys of `[cluster]`; `recipe` is an encoder's, or has that section."""
    settings = {"data.labels": "clusters", **({} if resolution is None else {"data.resolution": resolution})}
    request = Request("diffusion", data, settings=settings)
    base: recipes.Table = {}
    if recipe:
        written = recipes.build(Request(recipe=recipe).table, recipe)
        request = replace(request, family=written.family, recipe=recipe)
        if isinstance(written, EncoderRecipe):
            base = {"encoder": written.contrast.method, "encoder_recipe": recipe}
        else:
            base = written.cluster.model_dump()
    config = recipes.validate(Cluster, recipes.merge(base, options or {}), "The options")
    return cluster_dataset(_dataset(request), config, name, training)


def _dataset(request: Request) -> Dataset:
    return Dataset(ranks.on_main(lambda: _find_or_prepare(request).path))


def _find_or_prepare(request: Request) -> Dataset:
    data = request.draft.data
    source = request.data or data.dataset
    if source is None:
        raise InputError(
            "There are no images to work on.", "Name a folder, an archive or a prepared dataset, or try --recipe demo."
        )
    # DATA replaces the recipe's dataset, and its subset and resolution with it.
    asked = {key: value for key, value in request.overrides.get("data", {}).items() if key in Selection.model_fields}
    if is_dataset(Path(source)):
        dataset = Dataset(Path(source))
        prepared = dataset.manifest.origin.selection.model_dump()
        if is_label_file(data.labels):
            raise InputError(f"{source} is already prepared, with its labels.", "Give the original images instead.")
        if clashes := [f"{key} {prepared[key]}, not {value}" for key, value in asked.items() if prepared[key] != value]:
            raise InputError(f"{source} was prepared with {listing(clashes)}.", "Give the original images instead.")
        return dataset
    if isinstance(request.data, str):
        check_unambiguous(request.data)
    selection = Selection(**asked) if request.data else data.selection
    if request.init and not selection.resolution:
        selection = selection.model_copy(update={"resolution": model_info(request.init).resolution})
    largest = LARGEST_DEFAULT_RESOLUTION if request.recipe else auto.largest_resolution(device.device().type)
    labels: LabelSource = "classes" if data.labels == "classes" else "optional"
    return prepare(
        source, selection, largest=largest, labels=Path(data.labels) if is_label_file(data.labels) else labels
    )
