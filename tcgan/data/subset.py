"""Seeded subsets. Names are ranked by a hash, so a choice is the same on every system and version,
and a smaller subset lies within a larger one."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tcgan.config.schema.common import Selection
from tcgan.data.layout import Item
from tcgan.errors import InputError
from tcgan.system.text import printable

MOST_HELD_OUT_PER_CLASS = 1000
MOST_HELD_OUT_UNLABELLED = 10_000


def _rank(seed: int, name: str) -> bytes:
    return hashlib.sha256(f"{seed}/{name}".encode()).digest()


def _most_held_out(label: str) -> int:
    return MOST_HELD_OUT_PER_CLASS if label else MOST_HELD_OUT_UNLABELLED


def ranked(items: Iterable[Item], seed: int) -> list[Item]:
    def key(item: Item) -> bytes:
        # Wrapper folders and extensions differ between copies of a dataset, so they do not count.
        name = printable(item.file).rpartition("/")[2]
        return bytes([item.held_out]) + _rank(seed, f"{item.label}/{name.rpartition('.')[0] or name}")[:12]

    return sorted(sorted(items), key=key)


def candidates(items: Iterable[Item], selection: Selection) -> dict[str, list[Item]]:
    """List each chosen class's images that are worth decoding, best claim to the training split first."""
    by_class: dict[str, list[Item]] = {}
    for item in ranked(items, selection.seed):
        by_class.setdefault(item.label, []).append(item)
    classes = sorted(by_class, key=lambda label: _rank(selection.seed, label))
    available = sum(map(bool, classes))
    if selection.classes and selection.classes > available:
        raise InputError(
            f"{selection.classes} classes were asked for, but the source has {available}.",
            "Ask for fewer, or leave out --classes.",
        )
    return {
        label: by_class[label][: selection.per_class and selection.per_class + _most_held_out(label)]
        for label in classes[: selection.classes]
    }


class Splits(NamedTuple):
    """The places of the images on each side, in their ranked order."""

    train: np.ndarray
    heldout: np.ndarray
    twins_left_out: int  # images that were neither trained on nor fit to be held out


def sets_some_aside(items: Sequence[Item], selection: Selection) -> bool:
    return bool(selection.holdout or selection.per_class or any(item.held_out for item in items))


def split(items: Sequence[Item], groups: np.ndarray, selection: Selection) -> Splits:
    """Divide ranked images, which are ordered by class, so that tcgan puts no group on both sides.

    The source's own held-out images stay held out, whatever their groups.
    """
    classes = np.cumsum([False, *(a.label != b.label for a, b in pairwise(items))])
    is_offered = np.array([not item.held_out for item in items])
    is_trained = (
        is_offered & ~_held_groups(classes[is_offered], groups[is_offered], selection.holdout, groups.max())[groups]
    )
    train = []
    by_class = np.split(np.arange(len(items)), np.flatnonzero(np.diff(classes)) + 1)
    for places in by_class:
        train.append(places[is_trained[places]][: selection.per_class])
    is_trained[:] = False
    is_trained[np.concatenate(train)] = True
    is_twin = np.isin(groups, groups[is_trained]) & is_offered & ~is_trained
    heldout = []
    left_out = 0
    for places in (places for places in by_class if is_trained[places].any()):
        rest = places[~is_trained[places] & ~is_twin[places]]
        heldout.append(rest[: selection.per_class and _most_held_out(items[int(places[0])].label)])
        left_out += int(is_twin[places].sum())
    return Splits(np.concatenate(train), np.concatenate([np.empty(0, np.int64), *heldout]), left_out)


def _held_groups(classes: np.ndarray, groups: np.ndarray, share: float, last_group: int) -> np.ndarray:
    """Choose whole groups, lowest ranked first, while they bring their classes nearer to the held-out share."""
    is_held = np.zeros(last_group + 1, dtype=bool)
    if not share or not len(groups):
        return is_held
    remaining = np.bincount(classes)
    wanted = np.maximum(np.round(remaining * (1 - share)), 1)
    members: dict[int, Counter[int]] = {}
    for label, group in zip(classes.tolist(), groups.tolist(), strict=True):
        members.setdefault(group, Counter())[label] += 1
    for group, counts in reversed(members.items()):
        gain = sum(abs(remaining[c] - wanted[c]) - abs(remaining[c] - n - wanted[c]) for c, n in counts.items())
        if gain > 0 and all(remaining[c] > n for c, n in counts.items()):
            is_held[group] = True
            remaining[list(counts)] -= list(counts.values())
    return is_held
