"""Which run a command means: the same request on the same data is the same run."""

from typing import Any

from tcgan.config import recipe as recipes
from tcgan.config.request import Request
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.runs.run import Run, all_runs, is_run
from tcgan.system.storage import digest, file_digest

Identity = dict[str, Any]

IMAGES = "the images"
LABELS = "the labels"


def identity_of(request: Request, dataset: Dataset, labels: Labels) -> Identity:
    identity = request.identity()
    identity[IMAGES] = dataset.manifest.fingerprint[:16]
    identity[LABELS] = digest([labels.names, labels.indices.tolist()])[:16]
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
    return [
        f"{key} was {settled.get(key, 'unset')}, and is now {identity.get(key, 'unset')}"
        for key in sorted(before.keys() | identity.keys())
        if settled.get(key) != identity.get(key)
    ]


def existing_run(request: Request, identity: Identity) -> Run | None:
    if request.out:
        return Run(request.out) if is_run(request.out) else None
    return next((run for run in all_runs() if not differences(run, request, identity)), None)
