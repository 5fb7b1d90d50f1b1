"""Balanced accuracy, and whether a difference in it is more than chance."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class Contest(NamedTuple):
    """One classifier's hits (seeds, held-out images), without synthetic images and with them."""

    rival: np.ndarray
    topped_up: np.ndarray


def class_weights(labels: np.ndarray) -> np.ndarray:
    """The weights under which a mean of hits is the mean of the classes' recalls."""
    return 1 / (np.bincount(labels)[labels] * len(np.unique(labels)))


def gain_of(contest: Contest, labels: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """The gain in balanced accuracy, and two of its standard errors."""
    weights = class_weights(labels)
    gains = contest.topped_up.mean(axis=0) - contest.rival.mean(axis=0)
    gain = float(gains @ weights)
    # Other held-out images would give another gain, and so would other seeds. Images of one group count as one.
    variance = np.square(np.bincount(groups, weights * (gains - gain))).sum()
    by_seed = (contest.topped_up.astype(float) - contest.rival) @ weights
    variance += by_seed.var(ddof=1) / len(by_seed) if len(by_seed) > 1 else 0
    return gain, 2 * float(variance) ** 0.5


def conclusion(contests: Mapping[str, Contest], labels: np.ndarray, groups: np.ndarray) -> str:
    clauses = []
    for name, contest in contests.items():
        gain, margin = gain_of(contest, labels, groups)
        outcome = "made no clear difference to" if abs(gain) <= margin else "helped" if gain > 0 else "hurt"
        clauses.append(f"{outcome} {name} ({100 * gain:+.1f} ± {100 * margin:.1f} points)")
    return f"Topping up {', '.join(clauses[:-1])}{' and ' * (len(clauses) > 1)}{clauses[-1]}."
