"""Each metric as named scores, overall and class by class."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcgan.config.schema.common import Metric
from tcgan.metrics import scores
from tcgan.metrics.classes import Probe, variety
from tcgan.metrics.networks import STANDARD, Extractor
from tcgan.system.device import device

log = logging.getLogger(__name__)

FEWEST_IMAGES = {
    Metric.fid: 2,
    Metric.kid: 2,
    Metric.pr: scores.NEIGHBOURS + 1,
    Metric.dc: scores.DENSITY_NEIGHBOURS + 1,
}
Scores = dict[str, float]


class Labelled(NamedTuple):
    """Images' features (N, D), with their labels."""

    features: Tensor
    labels: np.ndarray  # -1 for an image of none of the classes

    def of(self, label: int) -> Tensor:
        return self.features[torch.from_numpy(self.labels == label)]


def between_sets(metric: Metric, extractor: Extractor, real: Tensor, fake: Tensor, seed: int) -> Scores:
    """A metric that compares two sets. Its scores are NaN if either is too small."""
    names = {
        Metric.fid: ["fid" if extractor.name == STANDARD else "fd"],
        Metric.kid: ["kid", "kid_stderr"],
        Metric.pr: ["precision", "recall"],
        Metric.dc: ["density", "coverage"],
    }[metric]
    values: Sequence[float]
    if min(len(real), len(fake)) < FEWEST_IMAGES[metric]:
        values = [math.nan] * len(names)
    elif metric == Metric.fid:
        values = [scores.frechet_distance(real, fake)]
    elif metric == Metric.kid:
        values = scores.kernel_distance(real, fake, seed)
    else:
        measure = scores.precision_recall if metric == Metric.pr else scores.density_coverage
        values = measure(real.to(device()), fake.to(device()))
    return dict(zip(names, values, strict=True))


def measure(
    metric: Metric, extractor: Extractor, real: Labelled, fake: Labelled, classes: int, seed: int
) -> tuple[Scores, list[Scores]]:
    """A metric's overall scores, and each class's where it has those anyway."""
    if metric == Metric.inception_score:
        assert extractor.classifier is not None
        return dict(
            zip(("is", "is_std"), scores.inception_score(fake.features, extractor.classifier, seed), strict=True)
        ), []
    if metric == Metric.variety:
        rows = [{"variety": variety(real.of(label), fake.of(label))} for label in range(classes)]
        return (mean_of(rows) if rows else {"variety": variety(real.features, fake.features)}), rows
    if metric == Metric.accuracy:
        if classes < 2:
            log.warning("There is no accuracy without at least two classes on both sides.")
            return {"accuracy": math.nan}, []
        known = real.labels >= 0
        probe = Probe(real.features[torch.from_numpy(known)], real.labels[known])
        hits = probe.predict(fake.features) == fake.labels
        overall = {"accuracy": float(hits.mean()), "accuracy_of_real": probe.accuracy}
        return overall, [{"accuracy": share} for share in shares_by_class(hits, fake.labels, classes)]
    return between_sets(metric, extractor, real.features, fake.features, seed), []


def shares_by_class(flags: np.ndarray, labels: np.ndarray, classes: int) -> list[float]:
    return [float(chosen.mean()) if len(chosen := flags[labels == label]) else math.nan for label in range(classes)]


def mean_of(rows: Sequence[Scores]) -> Scores:
    """Each score's mean over the classes that have it."""
    known = {name: [row[name] for row in rows if not math.isnan(row[name])] for name in rows[0]}
    return {name: float(np.mean(values)) if values else math.nan for name, values in known.items()}
