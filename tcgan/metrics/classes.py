"""Whether samples vary within their class, and belong to it."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # as shares of the features' mean scatter
_MOST_PROBE_IMAGES = 20_000


def variety(real: Tensor, fake: Tensor) -> float:
    """The samples' total variance as a share of the real images'."""
    if min(len(real), len(fake)) < 2 or not (spread := float(real.var(dim=0).sum())):
        return math.nan
    return float(fake.var(dim=0).sum()) / spread


class Probe:
    """A ridge classifier on real features. Its ridge is the one that is best with each image left out."""

    def __init__(self, features: Tensor, labels: np.ndarray, ridge_share: float | None = None) -> None:
        step = math.ceil(len(features) / _MOST_PROBE_IMAGES)
        x = features[::step].double()
        truth = torch.from_numpy(labels[::step])
        self.mean = x.mean(dim=0)
        targets = F.one_hot(truth).double()
        self.offset = targets.mean(dim=0)
        left, strengths, right = torch.linalg.svd(x - self.mean, full_matrices=False)
        along = left.t() @ (targets - self.offset)
        power = strengths.square()
        self.accuracy = -1.0  # on the real images, each left out in turn
        for share in [ridge_share] if ridge_share else _RIDGES:
            ridge = share * 10 * power.mean() + 1e-12
            kept = power / (power + ridge)
            leverage = (left.square() @ kept + 1 / len(x))[:, None]
            left_out = (left @ (kept[:, None] * along) + self.offset - leverage * targets) / (1 - leverage + 1e-12)
            accuracy = float((left_out.argmax(dim=1) == truth).double().mean())
            if accuracy >= self.accuracy:
                self.accuracy = accuracy
                self.ridge_share = share
                self.weights = right.t() @ ((strengths / (power + ridge))[:, None] * along)

    def predict(self, features: Tensor) -> np.ndarray:
        scores = features @ self.weights.float() + (self.offset - self.mean @ self.weights).float()
        return scores.argmax(dim=1).numpy()
