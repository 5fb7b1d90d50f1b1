"""How well two partitions, or features and labels, agree."""

import numpy as np
import torch
from torch import Tensor

from tcgan.metrics.scores import squared_distances

KNN_NEIGHBOURS = 20
_MOST_KNN_QUERIES = 10_000


def _entropy(labels: np.ndarray) -> float:
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-(shares * np.log(shares)).sum())


def _pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * (b.max() + 1) + b


def nmi(a: np.ndarray, b: np.ndarray) -> float:
    """Mutual information over the mean of the two entropies."""
    total = _entropy(a) + _entropy(b)
    return 2 * (total - _entropy(_pairs(a, b))) / total if total else 1.0


def nmi_beyond_chance(a: np.ndarray, b: np.ndarray) -> float:
    """NMI, rescaled to about 0 for unrelated partitions, however many clusters they have."""
    chance = nmi(a, np.random.default_rng(0).permutation(b))
    return (nmi(a, b) - chance) / (1 - chance) if chance < 1 else 1.0


def purity(clusters: np.ndarray, classes: np.ndarray) -> float:
    """The share of images that are of their cluster's commonest class."""
    pairs, counts = np.unique(_pairs(clusters, classes), return_counts=True)
    commonest = np.zeros(clusters.max() + 1)
    np.maximum.at(commonest, pairs // (classes.max() + 1), counts)
    return float(commonest.sum() / len(classes))


def nearest(features: Tensor, queries: Tensor, count: int) -> Tensor:
    """Find the indices of the other points nearest to each index in `queries`, nearest first."""
    found = []
    done = 0
    for distances in squared_distances(features[queries], features):
        distances.scatter_(1, queries[done : done + len(distances), None], torch.inf)
        found.append(distances.topk(min(count, len(features) - 1), largest=False).indices)
        done += len(distances)
    return torch.cat(found)


def knn_accuracy(features: Tensor, classes: np.ndarray) -> float:
    """The share of images whose class wins the vote of their nearest other images."""
    count = min(len(features), _MOST_KNN_QUERIES)
    truth = torch.from_numpy(classes)
    queries = torch.arange(count) * len(features) // count
    votes = truth[nearest(features, queries, KNN_NEIGHBOURS)]
    # Of classes with equal votes, the nearest neighbour's wins.
    winners = (votes[:, :, None] == votes[:, None, :]).sum(dim=2).argmax(dim=1, keepdim=True)
    return float((votes.gather(1, winners)[:, 0] == truth[queries]).double().mean())
