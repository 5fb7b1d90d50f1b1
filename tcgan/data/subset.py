"""Seeded subsets. Names are ranked by a hash, so a choice is the same on every system and version,
and a smaller subset lies within a larger one."""

import hashlib
from collections.abc import Iterable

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


def split_sizes(readable: list[Item], selection: Selection) -> tuple[int, int]:
    """Count the ranked images of one class that are trained on, and those after them that are held out."""
    offered = sum(not item.held_out for item in readable)
    count = min(max(round(offered * (1 - selection.holdout)), 1), offered, selection.per_class or offered)
    return count, min(len(readable) - count, _most_held_out(readable[0].label))
