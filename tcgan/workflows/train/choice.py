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
_MOST_IMAGES_FOR_A_GAN = 100
# Pixels, not seconds, so that the same command makes the same choice. Encoding this many takes half of a minute.
_MOST_PIXELS_ENCODED_A_MINUTE = 100 * 128**2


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


def _reason_for_a_gan_instead(request: Request, dataset: Dataset) -> str | None:
    """Where the anchored GAN does at least as well as latents. That is known only for a slow device."""
    manifest = dataset.manifest
    if manifest.images <= _MOST_IMAGES_FOR_A_GAN:
        reason = f"a GAN, which does better than diffusion on as few as {manifest.images}"
    elif request.minutes and manifest.images * manifest.shape.area > request.minutes * _MOST_PIXELS_ENCODED_A_MINUTE:
        reason = f"a GAN, since diffusion would spend most of {request.minutes:g} minutes on encoding them"
    else:
        return None
    if is_fast() or has_run_on(request, dataset):
        return None
    return reason if family_named("gan").learns_quickly(manifest.shape, manifest.extra) else None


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
    if request.family == "diffusion" and (exception := _reason_for_a_gan_instead(request, dataset)):
        request = replace(request, family="gan")
        reason = exception
    log.info(
        "For images of %s, tcgan chooses %s. `tcgan %s` has more options.",
        *(manifest.shape.size_text, reason, request.draft.COMMAND),
    )
    return request
