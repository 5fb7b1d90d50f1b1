"""Choosing the number of clusters: the largest that the features support."""

import math

import numpy as np

from tcgan.clustering.kmeans import Job, count_distinct, kmeans
from tcgan.data.labels import Trial
from tcgan.metrics.agreement import nmi_beyond_chance

LEAST_CLUSTER_SIZE = 20
LEAST_AGREEMENT = 0.7
_CANDIDATES = (2, 5, 10, 20, 50, 100, 200, 500, 1000)


def choose_k(points: np.ndarray, seed: int) -> tuple[np.ndarray, list[Trial]]:
    """The clusters at the largest K with no tiny cluster on which two seeds agree; or else one cluster."""
    most = count_distinct(points, int(max(min(math.sqrt(len(points)), len(points) / (2 * LEAST_CLUSTER_SIZE)), 2)))
    candidates = [k for k in _CANDIDATES if k <= most]
    results = kmeans(points, [Job(k, seed + offset) for k in candidates for offset in (0, 1)] or [Job(1, seed)])
    chosen = np.zeros(len(points), dtype=np.int64)
    trials = []
    for k, first, second in zip(candidates, results[::2], results[1::2], strict=False):
        smallest = int(np.bincount(first).min())
        agreement = nmi_beyond_chance(first, second)
        passes = smallest >= LEAST_CLUSTER_SIZE and agreement >= LEAST_AGREEMENT
        trials.append(Trial(k=k, smallest=smallest, agreement=agreement, passes=passes))
        if passes:
            chosen = first
    return chosen, trials
