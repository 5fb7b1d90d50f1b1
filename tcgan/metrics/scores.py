"""Distances between sets of features (N, D), and how well each covers the other."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

KID_SUBSETS = 100
KID_SUBSET_SIZE = 1000
NEIGHBOURS = 3
DENSITY_NEIGHBOURS = 5
SCORE_SPLITS = 10
_BLOCK_VALUES = 2**24


def _blocks(rows: Tensor, columns: int) -> tuple[Tensor, ...]:
    """Split rows so that a block's matrix against `columns` others stays small."""
    return rows.split(max(_BLOCK_VALUES // columns, 1))


def _centred(features: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
    """The mean, and blocks of rows whose Gram matrices add up to the covariance over N."""
    blocks = _blocks(features, features.shape[1])
    mean = torch.stack([block.sum(dim=0, dtype=torch.float64) for block in blocks]).sum(dim=0) / len(features)
    return mean, ((block - mean) / len(features) ** 0.5 for block in blocks)


class Gaussian(NamedTuple):
    """A Gaussian fitted to features, in float64, with the covariance over N as in StyleGAN2-ADA."""

    mean: Tensor
    root: Tensor  # R, of at most D rows, whose RᵀR is the covariance

    @classmethod
    def fit(cls, features: Tensor) -> Gaussian:
        mean, blocks = _centred(features)
        if len(features) <= features.shape[1]:
            return cls(mean, torch.cat(list(blocks)))
        covariance = torch.as_tensor(sum(block.T @ block for block in map(Tensor.numpy, blocks)))  # NumPy does half
        triangle, failure = torch.linalg.cholesky_ex(covariance, upper=True)
        if not failure:
            return cls(mean, triangle)
        variances, axes = torch.linalg.eigh(covariance)  # singular, as when a feature is constant
        return cls(mean, (axes * variances.clamp(min=0).sqrt()).t())

    def distance(self, other: Gaussian) -> float:
        """‖Δμ‖² + tr(Σ₁ + Σ₂ − 2√(Σ₁Σ₂)). That root's trace is the sum of R₁R₂ᵀ's singular values, so it is real."""
        shorter, longer = sorted((self.root, other.root), key=len)
        cross = shorter @ longer.t()
        overlap = torch.linalg.eigvalsh(cross @ cross.t()).clamp(min=0).sqrt().sum()
        spread = shorter.square().sum() + longer.square().sum() - 2 * overlap
        return max(float((self.mean - other.mean).square().sum() + spread), 0.0)


def frechet_distance(real: Tensor, fake: Tensor) -> float:
    return Gaussian.fit(real).distance(Gaussian.fit(fake))


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    # In NumPy, which halves the work where `a` is `b`; its threads and torch's would wait on each other.
    base = a.numpy() @ b.numpy().T / a.shape[1] + 1
    return torch.from_numpy(np.multiply(base * base, base, dtype=np.float64))


def _kernel_sums(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    """Sum the kernel over all the pairs of points of each pair of subsets, which are rows of indices."""
    if len(a) * len(b) >= of_a.numel() * of_b.shape[1]:
        rows = a.numpy()
        columns = b.numpy()
        parts = (
            (part := rows[i], part if a is b else columns[j]) for i, j in zip(of_a.numpy(), of_b.numpy(), strict=True)
        )
        return torch.tensor([_kernel(*map(torch.from_numpy, pair)).numpy().sum() for pair in parts])
    # The subsets overlap so much that the whole kernel costs less than its parts.
    in_a, in_b = (
        torch.zeros(len(subsets), len(x), dtype=torch.float64).scatter_(1, subsets, 1.0).t()
        for x, subsets in ((a, of_a), (b, of_b))
    )
    return (torch.cat([_kernel(block, b) @ in_b for block in _blocks(a, len(b))]) * in_a).sum(dim=0)


def kernel_distance(real: Tensor, fake: Tensor, seed: int = 0) -> tuple[float, float]:
    """KID and its standard error: the unbiased MMD² under (x·y/D + 1)³, averaged over subsets. Unscaled."""
    size = min(len(real), len(fake), KID_SUBSET_SIZE)
    random = np.random.default_rng(seed)
    # Subsets are dealt from shuffles, so that all images count equally. Two deals then say as much as more would.
    most = max(len(real), len(fake))
    count = KID_SUBSETS if most <= 2 * KID_SUBSET_SIZE else min(2 * math.ceil(most / size), KID_SUBSETS)

    def subsets_and_mean_within(x: Tensor) -> tuple[Tensor, Tensor]:
        per_deal = len(x) // size
        deals = [random.permutation(len(x))[: per_deal * size] for _ in range(math.ceil(count / per_deal))]
        subsets = torch.from_numpy(np.concatenate(deals)).view(-1, size)[:count]
        with_itself = (torch.linalg.vector_norm(x, dim=1).double().square() / x.shape[1] + 1) ** 3
        return subsets, (_kernel_sums(x, x, subsets, subsets) - with_itself[subsets].sum(dim=1)) / (size * (size - 1))

    (of_real, within_real) = subsets_and_mean_within(real)
    (of_fake, within_fake) = subsets_and_mean_within(fake)
    between = _kernel_sums(real, fake, of_real, of_fake) / size**2
    estimates = within_real + within_fake - 2 * between

    # The subsets overlap, so their scatter misses most of the error: that of having only these images.
    few = [x[torch.from_numpy(random.permutation(len(x))[:KID_SUBSET_SIZE])] for x in (real, fake)]
    across = _kernel(*few)
    variance = estimates.var() / count
    for x, images, to_other in zip(few, (len(real), len(fake)), (across.mean(dim=1), across.mean(dim=0)), strict=True):
        influence = _kernel(x, x).fill_diagonal_(0).sum(dim=1) / (len(x) - 1) - to_other
        variance += 4 * influence.var() / images
    return float(estimates.mean()), float(variance.sqrt())


def squared_distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """The matrix of squared distances, a block of rows at a time."""
    centre = columns.mean(dim=0)  # distances from products lose precision far from the origin
    columns = columns - centre
    norms = torch.linalg.vector_norm(columns, dim=1).square()
    for block in (block - centre for block in _blocks(rows, len(columns))):
        yield torch.addmm(norms, block, columns.t(), alpha=-2).add_(block.square().sum(dim=1, keepdim=True))


def _squared_radii(points: Tensor, neighbours: int) -> Tensor:
    nearest = (block.topk(neighbours + 1, largest=False).values for block in squared_distances(points, points))
    return torch.cat([values[:, -1] for values in nearest])


def precision_recall(real: Tensor, fake: Tensor) -> tuple[float, float]:
    """The share of fakes within some real point's third-neighbour ball, and of reals within a fake's."""
    real_radii = _squared_radii(real, NEIGHBOURS)
    fake_radii = _squared_radii(fake, NEIGHBOURS)
    precise = 0
    recalled = torch.zeros(len(real), dtype=torch.bool, device=real.device)
    for distances, radii in zip(squared_distances(fake, real), _blocks(fake_radii, len(real)), strict=True):
        precise += int((distances <= real_radii).any(dim=1).sum())
        recalled |= (distances <= radii[:, None]).any(dim=0)
    return precise / len(fake), int(recalled.sum()) / len(real)


def density_coverage(real: Tensor, fake: Tensor) -> tuple[float, float]:
    """The real fifth-neighbour balls that hold a fake, on average and over five; and the share that hold any."""
    radii = _squared_radii(real, DENSITY_NEIGHBOURS)
    counts = torch.zeros(len(real), dtype=torch.int64, device=real.device)
    for distances in squared_distances(fake, real):
        counts += (distances < radii).sum(dim=0)
    return int(counts.sum()) / (DENSITY_NEIGHBOURS * len(fake)), int((counts > 0).sum()) / len(real)


def inception_score(fake: Tensor, classifier: Tensor, seed: int = 0) -> tuple[float, float]:
    """The mean and deviation of exp(mean KL(p(y|x) ‖ p(y))) over ten splits, without the output's bias."""
    values = []
    for split in np.array_split(np.random.default_rng(seed).permutation(len(fake)), min(SCORE_SPLITS, len(fake) // 2)):
        logs = (fake[torch.from_numpy(split)] @ classifier.t()).double().log_softmax(dim=1)
        marginal = logs.logsumexp(dim=0) - np.log(len(split))
        values.append(float((logs.exp() * (logs - marginal)).sum(dim=1).mean().exp()))
    return float(np.mean(values)), float(np.std(values))
