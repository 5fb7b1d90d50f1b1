"""Finding the dataset that a command asks for, or preparing it on the way."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tcgan.config.request import DataRequest
from tcgan.data.dataset import Dataset, is_dataset
from tcgan.data.label_file import is_label_file
from tcgan.data.prepare import DEFAULT_SIZES, EarlierRuns, LabelSource, check_unambiguous, prepare
from tcgan.errors import InputError
from tcgan.system import device, ranks
from tcgan.system.text import listing


def largest_resolution() -> int:
    """The most that a raw folder is prepared at without a recipe, unless --resolution says otherwise."""
    return 128 if device.is_fast() else 32


def open_dataset(
    request: DataRequest,
    resolution: int | str | None = None,
    also_at: Sequence[int] = (),
    has_run: Callable[[Dataset], bool] | None = None,
) -> Dataset:
    """Find or prepare the images.

    Where the request names no size for raw ones, they come at `resolution`, or else at the largest that suits them of
    the usual sizes and `also_at`. `has_run` says whether the command has a run to resume on a dataset.
    """
    return Dataset(ranks.on_main(lambda: _find_or_prepare(request, resolution, also_at, has_run).path))


def _find_or_prepare(
    request: DataRequest,
    resolution: int | str | None,
    also_at: Sequence[int],
    has_run: Callable[[Dataset], bool] | None,
) -> Dataset:
    selection = request.selection
    if is_dataset(Path(request.source)):
        return _prepared(request)
    if isinstance(request.typed, str):
        check_unambiguous(request.typed)
    if resolution and not selection.resolution:
        selection = selection.model_copy(update={"resolution": resolution})
    labels: LabelSource = "classes" if request.labels == "classes" else "optional"
    if is_label_file(request.labels):
        labels = Path(request.labels)
    usual = [size for size in DEFAULT_SIZES if request.recipe or size <= largest_resolution()]
    earlier = EarlierRuns(usual, has_run) if has_run else None
    sizes = [*usual, *also_at]
    return prepare(
        request.source, selection, sizes=sizes, keeps_shape=not request.recipe, labels=labels, earlier=earlier
    )


def _prepared(request: DataRequest) -> Dataset:
    """Open a prepared dataset, unless the command asks for something that only preparing could change."""
    dataset = Dataset(Path(request.source))
    remedy = "Give the original images instead."
    if is_label_file(request.labels):
        raise InputError(f"{dataset.path} is already prepared, with its labels.", remedy)
    own = dataset.manifest.origin.selection.model_dump()
    asked = request.selection.model_dump(include=set(request.settings))
    if clashes := [f"{key} {own[key]}, not {value}" for key, value in asked.items() if own[key] != value]:
        raise InputError(f"{dataset.path} was prepared with {listing(clashes)}.", remedy)
    return dataset
