"""The images on the two sides of an evaluation: stored ones, or a model's samples."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.config.recipe import validate
from tcgan.config.schema.common import Selection
from tcgan.data.dataset import Dataset, Split, evenly_spaced, is_dataset, prepared_datasets
from tcgan.data.prepare import prepare
from tcgan.errors import InputError
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.run import Run

_LARGEST_RESOLUTION = 1024


class Stored(NamedTuple):
    """Images on the disk, with their labels."""

    pixels: np.ndarray
    labels: np.ndarray  # numbered like the classes being scored; -1 for any other

    def at_most(self, count: int) -> "Stored":
        return Stored(evenly_spaced(self.pixels, count), evenly_spaced(self.labels, count))


def open_images(path: Path, resolution: int | None, cleanup: ExitStack) -> Dataset:
    """A prepared dataset as it is, or a folder or archive prepared out of sight until `cleanup` closes."""
    if is_dataset(path):
        dataset = Dataset(path)
        if resolution not in (None, dataset.manifest.resolution):
            raise InputError(
                f"{path} is at {dataset.manifest.resolution} px, but the other images are at {resolution} px.",
                "Give the original images, or a dataset prepared at that resolution.",
            )
        return dataset
    out = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "images"
    selection = validate(Selection, {"resolution": resolution}, str(path))
    return prepare(path, selection, out=out, labels="optional", largest=_LARGEST_RESOLUTION)


def training_set(info: ModelInfo, run: Run | None) -> Dataset | None:
    recorded = [Dataset(Path(run.record.dataset))] if run and is_dataset(Path(run.record.dataset)) else []
    candidates = recorded + prepared_datasets()
    return next((found for found in candidates if found.manifest.fingerprint == info.dataset_fingerprint), None)


def real_images(info: ModelInfo, run: Run | None, named: Path | None, cleanup: ExitStack) -> Dataset:
    """Open the real images that are named, or else the model's own."""
    if dataset := open_images(named, info.resolution, cleanup) if named else training_set(info, run):
        return dataset
    name = info.recipe.data.dataset or "it was imported"
    raise InputError(
        f"The images that this model was trained on ({name}) are not under data/.",
        "Name them, or other real images, with --real PATH.",
    )


def stored(dataset: Dataset, split: Split, classes: Sequence[str], label_set: str = "classes") -> Stored:
    """A split, with its labels matched to `classes` by name. Clusters exist for training images only."""
    pixels = dataset.pixels(split)
    if label_set == "classes":
        names = list(dataset.manifest.classes)
        own = dataset.classes(split)
    elif split == "train" and label_set in dataset.label_sets():
        names, own = dataset.labels(label_set)[1:]
    else:
        names = []
        own = np.zeros(len(pixels), dtype=np.int64)
    numbers = {name: number for number, name in enumerate(classes)}
    return Stored(pixels, np.array([numbers.get(name, -1) for name in names] or [-1])[own])
