"""The images that a command wants, and drawing them without copies of training images."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from tcgan.data.sample_manifest import NO_COPY, NOT_SEARCHED, VARIATION
from tcgan.errors import InputError, TcganError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.sampling import ImageSampler, Like
from tcgan.system.pixels import mask_of

MOST_IMAGES = 10_000_000
SPARE_SEED_STEP = 2**24  # more than one command draws, so a spare seed is no other image's
_MOST_TRIES = 10  # on average, for each image that is wanted
_TRIES_ALWAYS_ALLOWED = 100
_MOST_REJECTIONS = 2  # of one image, so that a classifier that errs cannot empty a class
_MOST_MASK_REJECTIONS = 7


class Source(NamedTuple):
    """The picture that an image is made from."""

    name: str
    is_training_image: bool
    label: int
    share: float = 0.0  # of the image's soft label, which stays with the picture's class


@dataclass(frozen=True)
class Order:
    """The images that a command wants. Every sequence has an entry for each."""

    labels: Sequence[int]
    seeds: Sequence[int]
    finder: CopyFinder | None = None  # of the copies that are passed over
    sources: Sequence[Source] = ()
    prefixes: Sequence[str] = ()  # of the files' names, where several images share a class and a seed
    like: Like | None = None
    options: str = ""  # whatever else the images depend on, in words
    classify: Callable[[np.ndarray], np.ndarray] | None = None  # by which images outside their class are drawn again
    is_marked: Mapping[int, bool] = field(default_factory=dict)  # by label, where the real masks agree on it
    finish: Callable[[int, np.ndarray], np.ndarray] = lambda place, pixels: pixels

    def varies_training_image(self, place: int) -> bool:
        return bool(self.sources) and self.sources[place].is_training_image

    def contradicts_masks(self, label: int, pixels: np.ndarray) -> bool:
        """Whether an image lacks the mask that its class should have, or has one where its class never does."""
        return label in self.is_marked and self.is_marked[label] != bool(mask_of(pixels).getbbox())

    def audit(self, place: int) -> str:
        """What is known of whether an image repeats a training image."""
        return VARIATION if self.varies_training_image(place) else NO_COPY if self.finder else NOT_SEARCHED


class Drawn(NamedTuple):
    """One sample."""

    place: int  # among those that were asked for
    label: int
    seed: int
    pixels: np.ndarray
    copies_passed_over: int  # on the way to this one


def too_many() -> InputError:
    return InputError(
        f"One command draws at most {MOST_IMAGES:,} images, with seeds from 0 to below {2**32:,}.",
        "Ask for fewer, or lower --seed.",
    )


def labels_and_seeds(counts: Mapping[int, int], seed: int, shared: bool = False) -> tuple[list[int], list[int]]:
    """Give each image its label and its seed.

    Seeds count on from one class to the next, since a seed draws much the same picture under every label. Only a grid,
    which is there to show that, has them `shared`.
    """
    total = sum(counts.values())
    if total > MOST_IMAGES or not 0 <= seed <= 2**32 - (max(counts.values()) if shared else total):
        raise too_many()
    labels = [label for label, number in counts.items() for _ in range(number)]
    offsets = chain.from_iterable(map(range, counts.values())) if shared else range(total)
    return labels, [seed + offset for offset in offsets]


def fulfil(sampler: ImageSampler, order: Order, share: slice = slice(None)) -> Iterator[Drawn]:
    """Yield a share of an order's images. In place of a copy, a spare seed's sample comes later."""
    pending = list(range(len(order.seeds))[share])
    wanted = len(pending)
    copies = Counter[int]()
    tries = 0
    for attempt in range(2**32 // SPARE_SEED_STEP):
        seeds = [(order.seeds[place] + attempt * SPARE_SEED_STEP) % 2**32 for place in pending]
        labels = [order.labels[place] for place in pending]
        batches = sampler.batches(seeds, labels, like=order.like and order.like.at(pending))
        judged = chain.from_iterable(_judged(batch, order, attempt < _MOST_REJECTIONS) for batch in batches)
        again = []
        for place, label, seed, (pixels, is_copy, seen_as) in zip(pending, labels, seeds, judged, strict=True):
            # A variation is meant to be like its picture, and is marked instead.
            is_copy = is_copy and not (order.like and order.varies_training_image(place))
            if is_copy:
                copies[place] += 1
            has_wrong_mask = attempt < _MOST_MASK_REJECTIONS and order.contradicts_masks(label, pixels)
            if is_copy or has_wrong_mask or seen_as not in (None, label):
                again.append(place)
            else:
                yield Drawn(place, label, seed, order.finish(place, pixels), copies[place])
        if not again:
            return
        tries += len(pending)
        pending = again
        if tries >= max(_MOST_TRIES * wanted, _TRIES_ALWAYS_ALLOWED):
            break
    raise TcganError(
        f"Of {tries:,} samples, only {wanted - len(pending):,} are not copies of training images.",
        "Name an earlier snapshot's file, which copies less. `tcgan sample --keep-copies` draws them all the same.",
    )


def _judged(batch: np.ndarray, order: Order, classifies: bool) -> Iterator[tuple[np.ndarray, bool, int | None]]:
    are_copies = order.finder.match(batch).is_copy if order.finder else [False] * len(batch)
    seen_as = order.classify(batch) if order.classify and classifies else [None] * len(batch)
    return zip(batch, are_copies, seen_as, strict=True)
