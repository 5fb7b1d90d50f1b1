"""Choosing the number of clusters: the largest that the features support."""

import math

import numpy as np

from tcgan.clustering.kmeans import Job, count_distinct, kmeans
from tcgan.data.dataset import evenly_spaced
from tcgan.data.labels import Trial
from tcgan.metrics.agreement import nmi_beyond_chance

LEAST_CLUSTER_SIZE = 20
LEAST_AGREEMENT = 0.7
_HOPELESS_AGREEMENT = 0.6
_TRIAL_DIMENSIONS = 64
_POINTS_FOR_AXES = 5000
_MOST_VALUES_TRIED_WHOLE = 2**20
_CANDIDATES = (2, 5, 10, 20, 50, 100, 200, 500, 1000)


def _principal_components(points: np.ndarray) -> np.ndarray:
    """Project points onto the leading axes of a sample of them, which hold what k-means can find."""
    sample = evenly_spaced(points, _POINTS_FOR_AXES).astype(np.float32)
    sample -= sample.mean(axis=0)
    axes = np.random.default_rng(0).standard_normal((points.shape[1], _TRIAL_DIMENSIONS), dtype=np.float32)
    for _ in range(4):
        axes = np.linalg.qr(sample.T @ (sample @ axes)).Q
    return points @ axes


def choose_k(points: np.ndarray, seed: int) -> tuple[np.ndarray, list[Trial]]:
    """Cluster at the largest K that has no tiny cluster and on which two seeds agree, or else give one cluster."""
    most = count_distinct(points, int(max(min(math.sqrt(len(points)), len(points) / (2 * LEAST_CLUSTER_SIZE)), 2)))
    is_reduced = points.shape[1] > _TRIAL_DIMENSIONS and points.size > _MOST_VALUES_TRIED_WHOLE
    tried = _principal_components(points) if is_reduced and np.isfinite(points.sum()) else points
    chosen = np.zeros(len(points), dtype=np.int64)
    trials: list[Trial] = []
    candidates = [k for k in _CANDIDATES if k <= most]
    # The large values cost the most, so each is tried only while smaller ones still show some promise.
    for group in filter(None, [candidates[:4], *([k] for k in candidates[4:])]):
        if trials and not any(trial.agreement >= _HOPELESS_AGREEMENT for trial in trials[-2:]):
            break
        results = kmeans(tried, [Job(k, seed + offset) for k in group for offset in (0, 1)])
        for k, first, second in zip(group, results[::2], results[1::2], strict=True):
            smallest = int(np.bincount(first).min())
            agreement = nmi_beyond_chance(first, second)
            passes = smallest >= LEAST_CLUSTER_SIZE and agreement >= LEAST_AGREEMENT
            trials.append(Trial(k=k, smallest=smallest, agreement=agreement, passes=passes))
            if passes:
                chosen = first
    return chosen, trials
