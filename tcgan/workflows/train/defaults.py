"""A request's recipe: the file's, or without one the settings that suit its data, device and budget."""

from pathlib import Path

from tcgan.config import recipe as recipes
from tcgan.config.request import Request
from tcgan.config.schema import Recipe
from tcgan.config.shape import ImageShape
from tcgan.data.dataset import Dataset
from tcgan.data.label_file import is_label_file
from tcgan.models.families import family_named
from tcgan.models.family import Circumstances
from tcgan.system.device import is_fast
from tcgan.workflows.datasets import largest_resolution
from tcgan.workflows.train.fine_tune import settings_from

_IMAGES_WITHOUT_DATA = 10_000  # what a dry run assumes


def resolve(request: Request, dataset: Dataset | None, kimg: float | None = None) -> Recipe:
    """Resolve a request's recipe, at the length `kimg` if its minutes have been turned into that."""
    if request.recipe:
        recipe = request.resolve(kimg=kimg)
    else:
        kimg = kimg or _budget_kimg(request)
        recipe = request.resolve(_chosen_settings(request, dataset, kimg), kimg)
    return _with_data_named(recipe, dataset, request.origin) if dataset else recipe


def _default_kimg(request: Request) -> float:
    return family_named(request.family).DEFAULT_KIMG[is_fast()]


def _budget_kimg(request: Request) -> float:
    return request.kimg or request.asked.get("train.total_kimg") or _default_kimg(request)


def _chosen_settings(request: Request, dataset: Dataset | None, kimg: float) -> recipes.Table:
    is_slow = not is_fast()
    # Wider networks learn more from each image but see fewer, so they need a longer budget to win.
    if request.time_budget:
        is_long = request.time_budget >= (120 if is_slow else 60)
    else:
        is_long = _budget_kimg(request) >= 2.5 * _default_kimg(request)
    nominal_shape = ImageShape.of(request.draft.data.resolution or largest_resolution())
    circumstances = Circumstances(
        shape=dataset.manifest.shape if dataset else nominal_shape,
        extra=dataset.manifest.extra if dataset else None,
        images=dataset.manifest.images if dataset else _IMAGES_WITHOUT_DATA,
        kimg=kimg,
        is_slow=is_slow,
        scale=(1 if is_slow else 2) * (2 if is_long else 1),
        asked=request.asked,
        inherited=settings_from(request.init) if request.init else {},
    )
    return recipes.merge(family_named(request.family).default_settings(circumstances), circumstances.inherited)


def _with_data_named(recipe: Recipe, dataset: Dataset, origin: str) -> Recipe:
    """Record the dataset and its subset in a recipe, by name, since a shared model must not carry paths."""
    source = dataset.manifest.origin
    table = recipes.as_table(recipe)
    table["data"] |= {"dataset": Path(source.source).name, **source.selection.model_dump()}
    for key in ("labels", "groups"):
        if is_label_file(table["data"][key]):
            table["data"][key] = Path(table["data"][key]).name
    for key in table.get("cluster", {}).keys() & {"encoder", "checkpoint", "encoder_recipe"}:
        if Path(table["cluster"][key]).is_absolute():
            table["cluster"][key] = Path(table["cluster"][key]).name
    return recipes.build(table, origin)
