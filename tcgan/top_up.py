"""Filling a dataset's rare classes with samples that are not near copies of its images."""

import logging
from collections.abc import Iterator, Mapping

import numpy as np

from tcgan.data.dataset import Dataset
from tcgan.errors import InputError, TcganError
from tcgan.eval_sets import stored
from tcgan.generator import ImageGenerator
from tcgan.metrics.copies import CopyFinder
from tcgan.model_file import ModelInfo
from tcgan.text import listing

log = logging.getLogger(__name__)

MOST_TRIES = 10  # for each image that is wanted


def shortfall(info: ModelInfo, dataset: Dataset, count: int) -> dict[int, int]:
    """By the model's label, how many images the dataset's class of that name lacks."""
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
    generator: ImageGenerator, finder: CopyFinder, counts: Mapping[int, int], first_seed: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Labels, seeds and images: for each label, the first of its seeds that give no near copy."""
    passed_over = 0
    for label, wanted in counts.items():
        seeds, kept = range(first_seed, first_seed + MOST_TRIES * wanted), 0
        upcoming = iter(seeds)
        for batch in generator.batches(seeds, [label] * len(seeds)):
            for pixels, is_copy, seed in zip(batch, finder.are_copies(finder.match(batch)), upcoming, strict=False):
                if kept < wanted and not is_copy:
                    yield label, seed, pixels
                passed_over += bool(is_copy and kept < wanted)
                kept += not is_copy
            if kept >= wanted:
                break
        if kept < wanted:
            name = (generator.info.classes or ["all"])[label]
            raise TcganError(
                f"Of {len(seeds):,} samples of {name}, only {kept:,} are not near copies of training images.",
                "Use an earlier snapshot, which copies less.",
            )
    if passed_over:
        log.info("%s near copies of training images were left out.", f"{passed_over:,}")
