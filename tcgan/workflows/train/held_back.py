"""Choosing the few training images that a run keeps unseen, to notice when it starts to memorise the others."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import numpy as np

from tcgan.data.dataset import evenly_spaced
from tcgan.data.groups import join_groups
from tcgan.data.twins import group_twins
from tcgan.workflows.image_sets import stored_signatures

_SHARE = 0.05
_FEWEST = 2
_MOST = 16
_SMALLEST_CLASS = 4  # a smaller one can spare no image
_COMPARED = 32


class HeldBack(NamedTuple):
    """Rows of the training set."""

    trained: np.ndarray
    compared: np.ndarray  # some of the trained ones
    held_back: np.ndarray


def hold_back(pixels: np.ndarray, labels: np.ndarray, files: Iterable[str]) -> HeldBack | None:
    """Hold back some images with their twins and their files' other patches, the same for every run.

    The result is None if too few can be spared.
    """
    groups = join_groups(group_twins(stored_signatures(pixels)), islice(files, len(labels)))
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    spare = np.bincount(labels) // _SMALLEST_CLASS
    wanted = min(int(_SHARE * len(members)), _MOST)
    chosen: list[np.ndarray] = []
    for group in np.random.default_rng(0).permutation(len(members)):
        if len(chosen) == wanted:
            break
        taken = np.bincount(labels[members[group]], minlength=len(spare))
        if (taken <= spare).all():
            spare -= taken
            chosen.append(members[group])
    if len(chosen) < _FEWEST:
        return None
    trained = np.setdiff1d(np.arange(len(labels)), np.concatenate(chosen))
    return HeldBack(trained, evenly_spaced(trained, _COMPARED), np.array([rows[0] for rows in chosen]))
