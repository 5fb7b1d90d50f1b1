"""Filling a dataset's rare classes with samples that are not near copies of its images."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from tcgan.data.dataset import Dataset
from tcgan.errors import InputError, TcganError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.sampling import ImageSampler
from tcgan.runs.model_file import ModelInfo
from tcgan.system.text import listing
from tcgan.workflows.image_sets import stored

log = logging.getLogger(__name__)

MOST_TRIES = 10  # for each image that is wanted


def shortfall(info: ModelInfo, dataset: Dataset, count: int) -> dict[int, int]:
    """Count the images that each of the dataset's classes lacks, by the model's label of the same name."""
    if not info.classes:
        if dataset.manifest.classes:
            raise InputError("This model has no classes to top up.", "Train it with the dataset's labels.")
        return {0: max(count - dataset.manifest.images, 0)}
    labels = stored(dataset, "train", info.classes, info.label_set).labels
    if (labels < 0).all():
        raise InputError("The model and the real images have no class in common.", "Name the folders alike.")
    if info.label_set == "classes" and (unknown := dataset.manifest.classes.keys() - set(info.classes)):
        log.warning("The model cannot draw %s.", listing(sorted(unknown)))
    return {
        int(label): max(count - int(size), 0) for label, size in np.column_stack(np.unique_counts(labels)) if label >= 0
    }


def originals(
    sampler: ImageSampler, finder: CopyFinder, counts: Mapping[int, int], first_seed: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield labels, seeds and images: for each label, the first of its seeds that give no near copy."""
    passed_over = 0
    for label, wanted in counts.items():
        seeds = range(first_seed, first_seed + MOST_TRIES * wanted)
        kept = 0
        upcoming = iter(seeds)
        for batch in sampler.batches(seeds, [label] * len(seeds)):
            for pixels, is_copy, seed in zip(batch, finder.are_copies(finder.match(batch)), upcoming, strict=False):
                if kept < wanted and not is_copy:
                    yield label, seed, pixels
                passed_over += bool(is_copy and kept < wanted)
                kept += not is_copy
            if kept >= wanted:
                break
        if kept < wanted:
            name = sampler.info.categories[label].name
            raise TcganError(
                f"Of {len(seeds):,} samples of {name}, only {kept:,} are not near copies of training images.",
                "Use an earlier snapshot, which copies less.",
            )
    if passed_over:
        log.info("%s near copies of training images were left out.", f"{passed_over:,}")
