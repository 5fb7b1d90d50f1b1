"""Filling a dataset's rare classes with samples that are not near copies of its images."""

import logging
from collections.abc import Iterator, Mapping
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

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


class Drawn(NamedTuple):
    """One sample."""

    label: int
    seed: int
    pixels: np.ndarray


def seed_ranges(counts: Mapping[int, int], first_seed: int) -> dict[int, range]:
    """Give each label seeds of its own, `MOST_TRIES` for each image that it needs."""
    bounds = accumulate((MOST_TRIES * number for number in counts.values()), initial=first_seed)
    return {label: range(*ends) for label, ends in zip(counts, pairwise(bounds), strict=True)}


def originals(sampler: ImageSampler, finder: CopyFinder, ranges: Mapping[int, range]) -> Iterator[Drawn]:
    """Yield the samples that each label needs, from the first of its seeds that give no copy."""
    passed_over = 0
    for label, seeds in ranges.items():
        wanted = len(seeds) // MOST_TRIES
        kept = 0
        batches = sampler.batches(seeds, [label] * len(seeds))
        audited = chain.from_iterable(zip(batch, finder.match(batch).is_copy, strict=True) for batch in batches)
        for seed, (pixels, is_copy) in zip(seeds, audited, strict=True):
            if is_copy:
                passed_over += 1
                continue
            yield Drawn(label, seed, pixels)
            kept += 1
            if kept == wanted:
                break
        else:
            raise TcganError(
                f"Of {len(seeds):,} samples of {sampler.info.categories[label].name}, only {kept:,} are not copies of "
                "training images.",
                "Name an earlier snapshot's file, which copies less.",
            )
    if passed_over:
        log.info("%s copies of training images were left out.", f"{passed_over:,}")
