"""Whole commands: find or prepare the data, cluster it where that is asked for, and train."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tcgan import auto, device
from tcgan import recipe as recipes
from tcgan.cluster.job import Clustering, EncoderTraining
from tcgan.cluster.job import cluster as cluster_dataset
from tcgan.data.dataset import Dataset, is_dataset
from tcgan.data.prepare import LARGEST_DEFAULT_RESOLUTION, check_unambiguous, prepare
from tcgan.errors import InputError
from tcgan.request import Request
from tcgan.runs import is_run
from tcgan.schema import Recipe
from tcgan.schema.common import Cluster, Selection
from tcgan.schema.encoder import EncoderRecipe
from tcgan.storage import is_vacant
from tcgan.text import listing
from tcgan.train import Trained, fit, forecast, resolve

log = logging.getLogger(__name__)


def dry_run(request: Request) -> Recipe:
    """The resolved recipe. Under --minutes its schedules are still those of its nominal length."""
    needs_data = request.data and (not request.recipe or is_dataset(Path(request.data)))
    recipe = resolve(request, _dataset(request) if needs_data else None)
    if recipe.data.resolution:
        recipe.check_fit(recipe.data.resolution)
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
        forecast(dry_run(request))
    dataset, name = _dataset(request), draft.data.labels
    if name == "clusters" and not isinstance(draft, EncoderRecipe):
        clustering = cluster_dataset(dataset, draft.cluster)
        name = clustering.name
        log.info("Conditioning on the %d clusters of %s: %s", len(clustering.sizes), name, clustering.sheet)
    elif name == "classes" and not dataset.manifest.classes:
        log.info("These images have no classes. --labels clusters would condition on clusters of them.")
    return fit(request, dataset, dataset.labels(name), is_foretold)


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
        written = recipes.build(recipes.read(recipes.locate(recipe)), recipe)
        request = replace(request, family=written.family, recipe=recipe)
        if isinstance(written, EncoderRecipe):
            base = {"encoder": written.contrast.method, "encoder_recipe": recipe}
        else:
            base = written.cluster.model_dump()
    config = recipes.validate(Cluster, recipes.merge(base, options or {}), "The options")
    return cluster_dataset(_dataset(request), config, name, training)


def _dataset(request: Request) -> Dataset:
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
        if clashes := [f"{key} {prepared[key]}, not {value}" for key, value in asked.items() if prepared[key] != value]:
            raise InputError(f"{source} was prepared with {listing(clashes)}.", "Give the original images instead.")
        return dataset
    if isinstance(request.data, str):
        check_unambiguous(request.data)
    selection = Selection(**asked) if request.data else data.selection
    largest = LARGEST_DEFAULT_RESOLUTION if request.recipe else auto.largest_resolution(device.device().type)
    return prepare(source, selection, largest=largest, labels="classes" if data.labels == "classes" else "optional")
