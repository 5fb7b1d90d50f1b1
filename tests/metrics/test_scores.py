import numpy as np
import pytest
import torch
from scipy import linalg
from scipy.spatial.distance import cdist

from tcgan.metrics import scores


def gaussians(count, width, shift=0.0, seed=0):
    random = np.random.default_rng(seed)
    return torch.tensor(random.normal(size=(count, width)) @ random.normal(size=(width, width)) / 3 + shift).float()


@pytest.mark.parametrize("counts", [(300, 200), (300, 10), (8, 10)])
def test_frechet_distance_equals_the_textbook_formula(counts):
    real, fake = gaussians(counts[0], 16), gaussians(counts[1], 16, 0.3, seed=1)
    real[:, 0] = 1  # a dead feature makes the covariance singular
    a, b = (np.cov(x.numpy().T, bias=True) for x in (real, fake))
    overlap = np.sqrt(linalg.eigvals(a @ b)).real.sum()
    expected = float((real.mean(0) - fake.mean(0)).square().sum()) + np.trace(a + b) - 2 * overlap
    assert scores.frechet_distance(real, fake) == pytest.approx(expected, rel=1e-5)


def test_frechet_distance_of_a_shifted_and_scaled_copy_is_known():
    x = gaussians(500, 8)
    x -= x.mean(dim=0)
    assert scores.frechet_distance(x, x) == pytest.approx(0, abs=1e-6)
    assert scores.frechet_distance(x, 3 * x + 2) == pytest.approx(8 * 4 + 4 * float(x.square().mean(0).sum()), rel=1e-5)


def unbiased_mmd(x, y):
    def kernel(a, b):
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    within = sum(kernel(z, z).fill_diagonal_(0).sum() / (len(z) * (len(z) - 1)) for z in (x, y))
    return float(within - 2 * kernel(x, y).mean())


def test_kid_of_small_sets_is_the_unbiased_mmd():
    real, fake = gaussians(60, 8), gaussians(60, 8, 0.5, seed=1)
    assert scores.kernel_distance(real, fake)[0] == pytest.approx(unbiased_mmd(real, fake), rel=1e-5)


@pytest.mark.parametrize("subset", [50, 300], ids=["subset by subset", "whole kernel"])
def test_kid_over_subsets_estimates_the_mmd_and_repeats(subset, monkeypatch):
    monkeypatch.setattr(scores, "KID_SUBSET_SIZE", subset)
    real, fake = gaussians(900, 8), gaussians(700, 8, 1.0, seed=1)
    kid = scores.kernel_distance(real, fake, seed=3)
    assert kid[0] == pytest.approx(unbiased_mmd(real, fake), rel=0.08)
    assert kid == scores.kernel_distance(real, fake, seed=3) != scores.kernel_distance(real, fake, seed=4)


def test_precision_and_recall_equal_a_brute_force_count(monkeypatch):
    monkeypatch.setattr(scores, "_BLOCK_VALUES", 5000)
    real, fake = gaussians(300, 5, 1000), gaussians(200, 5, 1000.2, seed=1)

    def share_inside(points, others):
        radii = np.sort(cdist(others, others), axis=1)[:, 3]
        return (cdist(points, others) <= radii).any(axis=1).mean()

    expected = share_inside(fake, real), share_inside(real, fake)
    assert 0.05 < min(expected) < max(expected) < 0.95
    assert scores.precision_recall(real, fake) == pytest.approx(expected)


def test_a_collapsed_model_is_precise_without_recall():
    real = gaussians(300, 5)
    precision, recall = scores.precision_recall(real, real[:1] + 1e-3 * gaussians(100, 5, seed=1))
    assert precision == 1
    assert recall < 0.01


@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_kids_standard_error_is_about_its_scatter_over_fresh_images(shift):
    kids, errors = zip(
        *(scores.kernel_distance(torch.randn(200, 8), torch.randn(150, 8) + shift) for _ in range(60)), strict=True
    )
    assert 0.8 < np.mean(errors) / np.std(kids) < 1.7
