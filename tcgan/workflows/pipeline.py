"""The stages of `train` and `cluster`, in their one order: data, encoder, clusters, plan, training, scores."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tcgan.config import recipe as recipes
from tcgan.config.request import DataRequest, Request
from tcgan.config.schema import Recipe
from tcgan.config.schema.common import PAPER_SAMPLES, Cluster
from tcgan.config.shape import ImageShape
from tcgan.data.dataset import Dataset, is_dataset
from tcgan.data.label_file import is_label_file
from tcgan.data.labels import Labels
from tcgan.errors import InputError, UnavailableError
from tcgan.runs.run import Run, is_run, newest_run
from tcgan.runs.study import Study, has_several_runs, is_study
from tcgan.system import ranks
from tcgan.system.storage import is_vacant
from tcgan.training import pace
from tcgan.training.trackers import check_installed
from tcgan.workflows.cluster import features
from tcgan.workflows.cluster.label_sets import Clustering, add_label_set, check_clustering
from tcgan.workflows.datasets import open_dataset
from tcgan.workflows.evaluate.scoring import evaluate
from tcgan.workflows.train.choice import dataset_for
from tcgan.workflows.train.defaults import resolve
from tcgan.workflows.train.fine_tune import with_init_file
from tcgan.workflows.train.one_run import Trained, carry_out, write_report_or_warn
from tcgan.workflows.train.plan import planned, planned_further

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncoderTraining:
    """The budget and settings of an encoder that must first be trained."""

    kimg: float | None = None
    minutes: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def dry_run(request: Request) -> list[tuple[Request, Recipe]]:
    """Resolve each run's recipe. Under --minutes its schedules are still those of its nominal length."""
    request = with_init_file(request)
    runs = Study(request).runs() if has_several_runs(request) else [request]
    return [(run, _checked_recipe(run)) for run in runs]


def train(request: Request) -> Trained:
    """Start the runs that `request` describes, resume them, or leave them alone if they are finished."""
    request = with_init_file(request)
    if not has_several_runs(request):
        return _train_one(request)
    study = Study(request)
    for run in study.runs():  # a mistake in the last variant must not wait for the others to train
        _ = run.draft if run.data else _checked_recipe(run)
    folder = ranks.on_main(study.open_folder)
    runs = study.runs(folder)
    results = []
    for number, run in enumerate(runs, start=1):
        log.info("Run %d of %d: %s", number, len(runs), run.out)
        results.append(_train_one(run))
    return replace(results[-1], report=write_report_or_warn(folder), study=folder, runs=results)


def resume(path: Path | None, kimg: float | None, minutes: float | None, settings: Mapping[str, Any]) -> Trained:
    """Go on with a run, by default the newest, with a budget added to its length."""
    if path and not is_run(path):
        problem = "holds several runs" if is_study(path) else "is not a run's folder"
        raise InputError(f"{path} {problem}.", "Name one run, such as runs/demo.")
    with planned_further(path or newest_run(with_snapshot=False).path, kimg, minutes, settings) as plan:
        check_installed(plan.recipe.train)
        trained = carry_out(plan)
    _score(Run(trained.run))
    return trained


def cluster(
    data: str | Path | None,
    options: Mapping[str, Any],
    recipe: str | None,
    name: str | None,
    resolution: int | str | None,
    training: EncoderTraining,
) -> Clustering:
    """Cluster `data`. `options` are keys of `[cluster]`; `recipe` is an encoder's, or has that section."""
    selection = recipes.given(resolution=resolution)
    table = Request(recipe=recipe).table if recipe else {}
    written = recipes.build(recipes.merge(table, {"data": selection}), recipe) if recipe else None
    base = written.cluster_settings(recipe) if written else {}
    config = recipes.validate(Cluster, recipes.merge(base, options), "The options")
    dataset = open_dataset(DataRequest(data, selection, written.data if written else None, "clusters"))
    return _cluster(dataset, config, written.feature_settings(config.encoder) if written else {}, name, training)


def _cluster(
    dataset: Dataset, config: Cluster, settings: Mapping[str, Any], name: str | None, training: EncoderTraining
) -> Clustering:
    check_clustering(dataset, config, name)
    if config.encoder in features.TRAINABLE:
        extractor = features.trained(_train_encoder(dataset, config, training), dataset.manifest)
    elif training != EncoderTraining() or config.encoder_recipe:
        raise InputError(
            f"{config.encoder} is not trained here, so it takes no budget, settings or encoder recipe.",
            "Leave them out, or use --encoder moco or simclr.",
        )
    else:
        extractor = features.ready_made(config, settings, dataset.manifest)
    return add_label_set(dataset, extractor, config, name)


def _train_encoder(dataset: Dataset, config: Cluster, training: EncoderTraining) -> Path:
    settings = {**recipes.given(seed=config.seed or None), "contrast.method": config.encoder, **training.settings}
    request = Request("encoder", dataset.path, config.encoder_recipe, None, training.kimg, training.minutes, settings)
    with planned(request, dataset, dataset.labels("none")) as plan:
        _warn_if_long(plan.recipe, plan.run.path)
        return carry_out(plan).model


def _train_one(request: Request) -> Trained:
    draft = request.draft
    check_installed(draft.train)
    ranks.on_main(lambda: _check_out(request.out))
    # A recipe that knows its resolution can be timed before its data is downloaded.
    knows_its_size = bool(request.recipe and not request.data and draft.data.resolution and not request.time_budget)
    if knows_its_size:
        _warn_if_long(_checked_recipe(request), request.out)
    dataset = dataset_for(request)
    with planned(request, dataset, _labels(draft, dataset)) as plan:
        if not knows_its_size:
            _warn_if_long(plan.recipe, plan.run.path)
        trained = carry_out(plan)
    _score(Run(trained.run))
    return trained


def _labels(recipe: Recipe, dataset: Dataset) -> Labels:
    name = recipe.data.labels
    if name == "clusters":
        config = Cluster(**recipe.cluster_settings())
        clustering = _cluster(dataset, config, recipe.feature_settings(config.encoder), None, EncoderTraining())
        name = clustering.name
        log.info("Conditioning on the %d clusters of %s: %s", len(clustering.sizes), name, clustering.sheet)
    elif is_label_file(name):
        name = "classes"
    elif name == "classes" and not dataset.manifest.classes:
        log.info("These images have no classes. --labels clusters would condition on clusters of them.")
    return dataset.labels(name)


def _checked_recipe(request: Request) -> Recipe:
    """Resolve a request's recipe without downloading its dataset, and refuse what could not train."""
    needs_data = request.data and (not request.recipe or is_dataset(Path(request.data)))
    recipe = resolve(request, dataset_for(request) if needs_data else None)
    if recipe.data.resolution:
        recipe.check_fit(ImageShape.of(recipe.data.resolution))
    if not request.time_budget:
        recipe.check_schedule(has_classes=recipe.data.labels != "none")
    return recipe


def _check_out(out: Path | None) -> None:
    if out and not is_run(out) and not is_vacant(out):
        raise InputError(f"{out} exists and is not a run's folder.", "Choose another --out.")


def _warn_if_long(recipe: Recipe, folder: Path | None) -> None:
    """Estimate a new run's time from its arithmetic, which is known only for the built-in networks."""
    assert recipe.data.resolution is not None
    if not recipe.plugin_networks() and not (folder and is_run(folder)):
        shape = ImageShape.of(recipe.data.resolution)
        pace.warn_from_arithmetic(recipe.train, recipe.operations_per_image(shape))


def _score(run: Run) -> None:
    """Score a run by its recipe's protocol, if it has one, unless that is done or would outweigh the run."""
    protocol = run.record.recipe.eval_settings()
    if not protocol.metrics:
        return
    if any(done.kimg == run.chosen().kimg and done.protocol.get("is_the_recipes") for done in run.evaluations()):
        return
    if 1000 * run.kimg < (protocol.samples or PAPER_SAMPLES):
        log.info("So short a run is not scored unasked. To score it, run: tcgan eval %s", run.quoted)
        return
    try:
        evaluate(run.path)
    except (InputError, UnavailableError) as error:
        log.warning("%s could not be scored: %s", run.path, error)
    write_report_or_warn(run.path)
