"""Drawing samples that are not copies of training images."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tcgan.errors import TcganError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.sampling import ImageSampler

SPARE_SEED_STEP = 2**24  # more than one command draws, so a spare seed is no other image's
_MOST_TRIES = 10  # on average, for each image that is wanted
_TRIES_ALWAYS_ALLOWED = 100


class Drawn(NamedTuple):
    """One sample."""

    place: int  # among those that were asked for
    label: int
    seed: int
    pixels: np.ndarray
    copies_passed_over: int  # on the way to this one


def originals(
    sampler: ImageSampler, finder: CopyFinder | None, labels: Sequence[int], seeds: Sequence[int]
) -> Iterator[Drawn]:
    """Yield a sample for each label and seed. Where `finder` sees a copy, a spare seed's sample comes later instead."""
    pending = list(range(len(seeds)))
    tries = 0
    for attempt in range(2**32 // SPARE_SEED_STEP):
        own_seeds = [(seeds[place] + attempt * SPARE_SEED_STEP) % 2**32 for place in pending]
        audited = chain.from_iterable(
            zip(batch, finder.match(batch).is_copy if finder else [False] * len(batch), strict=True)
            for batch in sampler.batches(own_seeds, [labels[place] for place in pending])
        )
        copies = []
        for place, seed, (pixels, is_copy) in zip(pending, own_seeds, audited, strict=True):
            if is_copy:
                copies.append(place)
            else:
                yield Drawn(place, labels[place], seed, pixels, attempt)
        if not copies:
            return
        tries += len(pending)
        pending = copies
        if tries >= max(_MOST_TRIES * len(seeds), _TRIES_ALWAYS_ALLOWED):
            break
    raise TcganError(
        f"Of {tries:,} samples, only {len(seeds) - len(pending):,} are not copies of training images.",
        "Name an earlier snapshot's file, which copies less. `tcgan sample --keep-copies` draws them all the same.",
    )
