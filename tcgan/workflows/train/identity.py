"""Which run a command means: the same request on the same data is the same run."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tcgan.config import recipe as recipes
from tcgan.config.request import Request
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.runs.run import Run, all_runs, is_run
from tcgan.system.storage import digest, file_digest
from tcgan.system.text import listing

log = logging.getLogger(__name__)

Identity = dict[str, Any]

IMAGES = "the images"
LABELS = "the labels"


def labels_digest(labels: Labels) -> str:
    return digest([labels.names, labels.indices.tolist()])[:16]


def identity_of(request: Request, dataset: Dataset, labels: Labels) -> Identity:
    identity = request.identity()
    identity[IMAGES] = dataset.manifest.fingerprint[:16]
    identity[LABELS] = labels_digest(labels)
    if request.init:
        identity["--init"] = file_digest(request.init)[:16]
    return identity


def differences(run: Run, request: Request, identity: Identity) -> list[str]:
    """Say how a command differs from the one that started `run`."""
    before = dict(run.record.request)
    if "train.total_kimg" in request.asked and request.out and not (request.kimg or request.minutes):
        # Extending a named run need not repeat its budget.
        before = {key: value for key, value in before.items() if key not in ("--kimg", "--minutes")}
    # A setting may also be spelt out at the value that the run already has.
    settled = dict(recipes.flattened(recipes.as_table(run.record.recipe))) | before
    changed = [key for key in sorted(before.keys() | identity.keys()) if settled.get(key) != identity.get(key)]
    return [
        f"{key} have changed"
        if key in (IMAGES, LABELS)
        else f"{key} was {settled.get(key, 'unset')}, and is now {identity.get(key, 'unset')}"
        for key in changed
        if key != LABELS or IMAGES not in changed
    ]


def _possible_runs(request: Request) -> Iterable[Run]:
    """The run in the request's --out, or without that any run."""
    if request.out:
        return [Run(request.out)] if is_run(request.out) else []
    return all_runs()


def existing_run(request: Request, identity: Identity) -> Run | None:
    runs = (run for run in _possible_runs(request) if request.out or not differences(run, request, identity))
    return next(runs, None)


def has_run_on(request: Request, dataset: Dataset) -> bool:
    """Whether this command began a run on `dataset`, going by the name of its labels."""
    identity = identity_of(request, dataset, dataset.labels("none"))
    return any(
        run.record.recipe.data.labels == Path(request.draft.data.labels).name
        and not differences(run, request, identity | {LABELS: run.record.request.get(LABELS)})
        for run in _possible_runs(request)
    )


def mention_similar_run(request: Request, identity: Identity, dataset_name: str | None) -> None:
    """Before a new run starts, say how the nearest earlier one on these images differs, and how to go on with it."""
    similar = [
        (differences(run, request, identity), run)
        for run in all_runs()
        if run.record.steps
        and run.record.recipe.family == request.family
        and (run.record.recipe.data.dataset == dataset_name or run.record.request.get(IMAGES) == identity[IMAGES])
    ]
    if not similar:
        return
    changes, run = min(similar, key=lambda pair: len(pair[0]))
    advice = f"To train that one further instead: {run.resume_command} --minutes N"
    if run.record.request.get(IMAGES) != identity[IMAGES] and not request.init and run.record.recipe.DRAWS_IMAGES:
        advice = f"To start from what that one has learnt, add --init {run.quoted}"
    start = f"from {request.init}" if request.init else "from nothing"
    log.warning(
        "This starts a new run %s, since it differs from %s: %s. %s", start, run.path, listing(changes, 5), advice
    )
