"""The images on the two sides of an evaluation: stored ones, or a model's samples."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.config.recipe import Table, given, validate
from tcgan.config.schema.common import Selection
from tcgan.data.dataset import Dataset, Split, evenly_spaced, is_dataset, prepared_datasets, read_rows
from tcgan.data.prepare import DEFAULT_SIZES, prepare
from tcgan.data.store import patches_of
from tcgan.data.twins import has_twin, signatures_of
from tcgan.errors import InputError
from tcgan.metrics.features import in_batches
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.run import Run
from tcgan.system.pixels import Extra

log = logging.getLogger(__name__)

NAME_TRAINING = "Name them with --training PATH."


class Stored(NamedTuple):
    """Images on the disk, with their labels."""

    pixels: np.ndarray
    labels: np.ndarray  # numbered like the classes being scored; -1 for any other

    def only(self, rows: np.ndarray) -> Stored:
        if len(rows) == len(self.labels):
            return self
        # Through a scratch file, so that memory does not grow with the set.
        shape = (len(rows), *self.pixels.shape[1:])
        with tempfile.TemporaryFile() as file:
            for part in np.array_split(rows, len(rows) // 256 + 1):
                file.write(read_rows(self.pixels, part).tobytes())
            file.flush()
            pixels = np.memmap(file, np.uint8, "r", shape=shape) if len(rows) else np.empty(shape, np.uint8)
        return Stored(pixels, self.labels[rows])

    def at_most(self, count: int) -> Stored:
        return self.only(evenly_spaced(np.arange(len(self.labels)), count))


def treatment_of(selection: Selection, extra: Extra | None) -> Table:
    """The settings under which other images come out like those of a dataset or a model."""
    kept = selection.model_dump(include={"resolution", "fit", "resample", "background", "window"}, exclude_none=True)
    # Masks decide where patches are cut, and are otherwise no part of any score.
    return kept | {
        "patches": patches_of(selection, extra == "mask"),
        "masks": selection.masks if extra == "mask" else "drop",
    }


def open_images(path: Path, treatment: Table, cleanup: ExitStack, is_opaque: bool = False) -> Dataset:
    """Open a prepared dataset as it is, or prepare a folder or archive out of sight until `cleanup` closes.

    The images must come at the resolution and fit of `treatment`, where it has those.
    """
    if not is_dataset(path):
        dataset = _prepare_aside(path, validate(Selection, treatment, str(path)), cleanup)
        is_unlike = is_opaque and dataset.manifest.extra == "alpha"
        return open_images(path, treatment | {"background": "white"}, cleanup) if is_unlike else dataset
    dataset = Dataset(path)
    manifest = dataset.manifest
    remedy = "Give the original images, or a dataset that was prepared the same way."
    if (resolution := treatment.get("resolution")) not in (None, manifest.resolution):
        raise InputError(f"{path} is at {manifest.resolution} px, but the other images are at {resolution} px.", remedy)
    if (fit := treatment.get("fit")) not in (None, own := manifest.origin.selection.fit):
        raise InputError(f"{path} was prepared with --fit {own}, but the other images with --fit {fit}.", remedy)
    if is_opaque and manifest.extra == "alpha":
        raise InputError(f"{path} is transparent, but the other images are not.", remedy)
    return dataset


def _prepare_aside(path: Path, selection: Selection, cleanup: ExitStack) -> Dataset:
    out = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "images"
    return prepare(path, selection, out=out, labels="optional", sizes=[*DEFAULT_SIZES, 512, 1024])


def dataset_with(fingerprint: str, run: Run | None) -> Dataset | None:
    """Find the prepared dataset whose fingerprint starts like this: where the run had it, or else under data/."""
    recorded = [Dataset(Path(run.record.dataset))] if run and is_dataset(Path(run.record.dataset)) else []
    candidates = chain(recorded, prepared_datasets()) if fingerprint else ()
    return next((found for found in candidates if found.manifest.fingerprint.startswith(fingerprint)), None)


class RealImages(NamedTuple):
    """The real images that a model is held against."""

    reference: Dataset  # what it is scored against, or what is topped up
    training: Dataset | None  # what it may have copied; None where those images cannot be found
    is_own: bool  # whether the reference is the dataset that it was trained on

    def needed_training(self, purpose: str) -> Dataset:
        if self.training is None:
            raise InputError(f"{purpose} needs the model's training images, which are not under data/.", NAME_TRAINING)
        return self.training


def real_images(
    info: ModelInfo, run: Run | None, real: Path | None, training: Path | None, cleanup: ExitStack
) -> RealImages:
    """Open the images that are named, or else the model's own. Others never stand in for its training set unasked."""
    own = None if training else dataset_with(info.dataset_fingerprint, run)
    treatment = treatment_of(info.recipe.data.selection, info.extra) if info.dataset_fingerprint else {}
    treatment |= {"resolution": info.resolution} | given(window=info.window and list(info.window))
    reference = open_images(real, treatment, cleanup, info.extra != "alpha") if real else None
    if training:
        named = open_images(training, treatment, cleanup, info.extra != "alpha")
        own = _as_trained(info, named, training, cleanup) or named
        if info.dataset_fingerprint not in ("", own.manifest.fingerprint):
            log.warning("%s is not exactly what the model was trained on. Copies of any others go unnoticed.", training)
    elif real and reference and not own:
        own = _as_trained(info, reference, real, cleanup)
    if not (reference := reference or own):
        name = info.recipe.data.dataset or "it was imported"
        raise InputError(
            f"The images that this model was trained on ({name}) are not under data/.",
            "Name them, or other real images, with --real PATH.",
        )
    is_own = reference is own or reference.manifest.fingerprint == info.dataset_fingerprint
    return RealImages(reference, own, is_own)


def _as_trained(info: ModelInfo, whole: Dataset, source: Path, cleanup: ExitStack) -> Dataset | None:
    """The model's training set, if `whole` is it, or if its subset of `source` is."""
    selection = info.recipe.data.selection
    if whole.manifest.fingerprint == info.dataset_fingerprint:
        return whole
    is_subset = selection.model_dump(exclude_defaults=True).keys() - treatment_of(selection, info.extra).keys()
    if info.dataset_fingerprint and not is_dataset(source) and is_subset:
        with suppress(InputError):  # other images may not have such a subset at all
            subset = _prepare_aside(source, selection, cleanup)
            return subset if subset.manifest.fingerprint == info.dataset_fingerprint else None
    return None


def stored_signatures(pixels: np.ndarray) -> np.ndarray:
    return signatures_of(chain.from_iterable(in_batches(pixels)))


def unseen_rows(images: Stored, training: Dataset, known_overlap: Sequence[int] = ()) -> np.ndarray:
    """The rows of the images that are not, and have no twin among, the training images."""
    if not len(images.labels):
        return np.arange(0)
    is_seen = has_twin(stored_signatures(images.pixels), stored_signatures(training.pixels()))
    is_seen[list(known_overlap)] = True
    return np.flatnonzero(~is_seen)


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
