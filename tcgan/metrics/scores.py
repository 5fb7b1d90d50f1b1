"""Fréchet distance, KID, and precision and recall, on features (N, D)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

KID_SUBSETS = 100
KID_SUBSET_SIZE = 1000
NEIGHBOURS = 3
_BLOCK_VALUES = 2**24


def _blocks(rows: Tensor, columns: int) -> tuple[Tensor, ...]:
    """Split rows so that a block's matrix against `columns` others stays small."""
    return rows.split(max(_BLOCK_VALUES // columns, 1))


def _centred(features: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
    """The mean, and blocks of rows whose Gram matrices add up to the covariance over N."""
    blocks = _blocks(features, features.shape[1])
    mean = torch.stack([block.sum(dim=0, dtype=torch.float64) for block in blocks]).sum(dim=0) / len(features)
    return mean, ((block - mean) / len(features) ** 0.5 for block in blocks)


def _mean_and_root(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and a matrix R of at most D rows whose RᵀR is the covariance."""
    mean, blocks = _centred(features)
    if len(features) <= features.shape[1]:
        return mean, torch.cat(list(blocks))
    covariance = mean.new_zeros(len(mean), len(mean))
    for block in blocks:
        covariance.addmm_(block.t(), block)
    triangle, failure = torch.linalg.cholesky_ex(covariance, upper=True)
    if not failure:
        return mean, triangle
    variances, axes = torch.linalg.eigh(covariance)  # singular, as when a feature is constant
    return mean, (axes * variances.clamp(min=0).sqrt()).t()


def frechet_distance(real: Tensor, fake: Tensor) -> float:
    """‖Δμ‖² + tr(Σ₁ + Σ₂ − 2√(Σ₁Σ₂)), in float64, with covariances over N as in StyleGAN2-ADA.

    The last trace is the sum of R₁R₂ᵀ's singular values, which is real for any number of samples.
    """
    (real_mean, real_root), (fake_mean, fake_root) = _mean_and_root(real), _mean_and_root(fake)
    shorter, longer = sorted((real_root, fake_root), key=len)
    cross = shorter @ longer.t()
    overlap = torch.linalg.eigvalsh(cross @ cross.t()).clamp(min=0).sqrt().sum()
    spread = real_root.square().sum() + fake_root.square().sum() - 2 * overlap
    return max(float((real_mean - fake_mean).square().sum() + spread), 0.0)


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    return (a @ b.t()).double().div_(a.shape[1]).add_(1).pow_(3)


def _kernel_sums(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    """For each pair of subsets (rows of indices), the kernel summed over all their pairs."""
    if len(a) * len(b) > of_a.numel() * of_b.shape[1]:
        return torch.stack([_kernel(a[i], b[j]).sum() for i, j in zip(of_a, of_b, strict=True)])
    # The subsets overlap so much that the whole kernel costs less than its parts.
    in_a, in_b = (
        torch.zeros(len(subsets), len(x), dtype=torch.float64).scatter_(1, subsets, 1.0).t()
        for x, subsets in ((a, of_a), (b, of_b))
    )
    return (torch.cat([_kernel(block, b) @ in_b for block in _blocks(a, len(b))]) * in_a).sum(dim=0)


def kernel_distance(real: Tensor, fake: Tensor, seed: int = 0) -> float:
    """KID: the unbiased MMD² under the kernel (x·y/D + 1)³, averaged over random subsets. Unscaled."""
    size, random = min(len(real), len(fake), KID_SUBSET_SIZE), np.random.default_rng(seed)

    def subsets_and_mean_within(x: Tensor) -> tuple[Tensor, Tensor]:
        subsets = torch.from_numpy(np.stack([random.choice(len(x), size, replace=False) for _ in range(KID_SUBSETS)]))
        with_itself = (torch.linalg.vector_norm(x, dim=1).double().square() / x.shape[1] + 1) ** 3
        return subsets, (_kernel_sums(x, x, subsets, subsets) - with_itself[subsets].sum(dim=1)) / (size * (size - 1))

    (of_real, within_real), (of_fake, within_fake) = subsets_and_mean_within(real), subsets_and_mean_within(fake)
    between = _kernel_sums(real, fake, of_real, of_fake) / size**2
    return float((within_real + within_fake - 2 * between).mean())


def squared_distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    norms = torch.linalg.vector_norm(columns, dim=1).square()
    for block in _blocks(rows, len(columns)):
        yield torch.addmm(norms, block, columns.t(), alpha=-2).add_(block.square().sum(dim=1, keepdim=True))


def _squared_radii(points: Tensor) -> Tensor:
    nearest = (block.topk(NEIGHBOURS + 1, largest=False).values for block in squared_distances(points, points))
    return torch.cat([values[:, -1] for values in nearest])


def precision_recall(real: Tensor, fake: Tensor) -> tuple[float, float]:
    """The share of fakes within some real point's third-neighbour ball, and of reals within a fake's."""
    centre = real.mean(dim=0)  # distances from products lose precision far from the origin
    real, fake = real - centre, fake - centre
    real_radii, fake_radii = _squared_radii(real), _squared_radii(fake)
    precise, recalled = 0, torch.zeros(len(real), dtype=torch.bool, device=real.device)
    for distances, radii in zip(squared_distances(fake, real), _blocks(fake_radii, len(real)), strict=True):
        precise += int((distances <= real_radii).any(dim=1).sum())
        recalled |= (distances <= radii[:, None]).any(dim=0)
    return precise / len(fake), int(recalled.sum()) / len(real)
