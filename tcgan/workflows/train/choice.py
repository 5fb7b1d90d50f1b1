"""What training chooses by itself: the images' size and, under `tcgan train`, the family and the budget."""

import logging
from dataclasses import replace
from functools import partial

from tcgan.config.request import Request
from tcgan.data.dataset import Dataset
from tcgan.data.survey import USUAL_PATCH
from tcgan.models.families import family_named
from tcgan.runs.model_file import model_info
from tcgan.runs.run import find_model
from tcgan.system.device import is_fast
from tcgan.workflows.datasets import largest_resolution, open_dataset
from tcgan.workflows.train.identity import has_run_on

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 10
_BY_PREFERENCE = "diffusion", "gan"


def dataset_for(request: Request) -> Dataset:
    """Open a request's images. Raw ones come at the size of its first model, or the largest that its family learns."""
    opened = partial(open_dataset, request.data_request, has_run=partial(has_run_on, request))
    if request.init or request.recipe:
        return opened(model_info(request.init).resolution if request.init else None)
    family = family_named(request.family)
    if not (larger_sides := family.larger_sides(request.asked, not is_fast())):
        return opened()  # without fetching weights that the settings rule out
    dataset = opened(also_at=larger_sides)
    shape = dataset.manifest.shape
    largest = max(largest_resolution(), USUAL_PATCH if dataset.manifest.extra == "mask" else 0)
    is_learnable = shape.short_side <= largest or family.learns_quickly(shape, dataset.manifest.extra)
    return dataset if is_learnable else opened()


def _reason_to_fall_back(request: Request, dataset: Dataset) -> str | None:
    """Why the last family suits this job better than the preferred one. That is known only for a slow device."""
    manifest = dataset.manifest
    reason = family_named(request.family).reason_to_give_way(manifest.shape, manifest.images, request.minutes)
    if not reason or is_fast() or has_run_on(request, dataset):
        return None
    return reason if family_named(_BY_PREFERENCE[-1]).learns_quickly(manifest.shape, manifest.extra) else None


def with_family_chosen(request: Request) -> Request:
    """Turn a request without a family of its own into that of `train-gan` or `train-dm`, and say why."""
    if not request.kimg and not request.minutes:
        request = replace(request, minutes=DEFAULT_MINUTES)
    if request.init:
        recipe = model_info(find_model(request.init)[0]).recipe
        return replace(request, family=recipe.family) if recipe.DRAWS_IMAGES else request
    for family in _BY_PREFERENCE:
        request = replace(request, family=family)
        dataset = dataset_for(request)
        manifest = dataset.manifest
        if reason := family_named(family).reason_to_prefer(manifest.shape, manifest.extra):
            break
    if exception := _reason_to_fall_back(request, dataset):
        request = replace(request, family=_BY_PREFERENCE[-1])
        reason = exception
    log.info(
        "For images of %s, tcgan chooses %s. `tcgan %s` has more options.",
        *(manifest.shape.size_text, reason, request.draft.COMMAND),
    )
    return request
