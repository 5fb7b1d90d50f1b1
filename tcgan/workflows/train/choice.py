"""What `tcgan train` chooses by itself: the family, the size and the budget."""

import logging
from dataclasses import replace

from tcgan.config.request import Request
from tcgan.models.families import family_named
from tcgan.runs.model_file import model_info
from tcgan.runs.run import find_model
from tcgan.system.device import device
from tcgan.workflows.datasets import open_dataset

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 10
_BY_PREFERENCE = "diffusion", "gan"


def with_family_chosen(request: Request) -> Request:
    """Turn a request without a family of its own into that of `train-gan` or `train-dm`, and say why."""
    if not request.kimg and not request.minutes:
        request = replace(request, minutes=DEFAULT_MINUTES)
    if request.init:
        recipe = model_info(find_model(request.init)[0]).recipe
        return replace(request, family=recipe.family) if recipe.DRAWS_IMAGES else request
    on_cpu = device().type == "cpu"
    dataset = open_dataset(request.data_request, also_at=[128 if on_cpu else 256])
    shape = dataset.manifest.shape
    reasons = ((name, family_named(name).reason_to_prefer(shape)) for name in _BY_PREFERENCE)
    family, reason = next((name, reason) for name, reason in reasons if reason)
    request = replace(request, family=family)
    if family == _BY_PREFERENCE[0]:  # in pixels, the usual sizes are as large as learn in time
        request = replace(request, settings={**request.settings, "data.resolution": dataset.manifest.resolution})
    log.info(
        "For images of %s, tcgan chooses %s. `tcgan %s` has more options.",
        *(shape.size_text, reason, request.draft.COMMAND),
    )
    return request
