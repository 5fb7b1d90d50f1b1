"""On identical features and images, the scores agree with clean-fid, torch-fidelity and prdc."""

import numpy as np
import pytest
import torch
from cleanfid import fid as cleanfid
from cleanfid.resize import build_resizer
from prdc import compute_prdc
from scipy import linalg
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

from tcgan.metrics import scores
from tcgan.metrics.networks import resize
from tests.metrics.test_scores import gaussians

REAL = gaussians(500, 12)
FAKE = 0.9 * REAL[torch.randperm(500, generator=torch.Generator().manual_seed(0))] + gaussians(500, 12, 0.2, seed=1) / 2


def over_n_minus_one(x):
    """tcgan divides covariances by N, like the papers; this gives it the peers' N − 1."""
    return x.mean(dim=0) + (x - x.mean(dim=0)) * (len(x) / (len(x) - 1)) ** 0.5


def test_frechet_distance(monkeypatch):
    sqrtm = linalg.sqrtm  # clean-fid passes an argument that newer SciPy has dropped
    monkeypatch.setattr(linalg, "sqrtm", lambda matrix, disp=True: sqrtm(matrix) if disp else (sqrtm(matrix), 0))
    ours = scores.frechet_distance(over_n_minus_one(REAL), over_n_minus_one(FAKE))
    assert ours == pytest.approx(cleanfid.fid_from_feats(REAL.numpy(), FAKE.numpy()), rel=1e-4)
    statistics = (metric_fid.fid_features_to_statistics(x) for x in (REAL, FAKE))
    assert [ours] == pytest.approx(list(metric_fid.fid_statistics_to_metric(*statistics, False).values()), rel=1e-4)
    assert scores.frechet_distance(REAL, FAKE) == pytest.approx(ours, rel=2 / 500)


def test_kid():
    ours, _ = scores.kernel_distance(REAL, FAKE)
    assert ours == pytest.approx(cleanfid.kernel_distance(REAL.double().numpy(), FAKE.double().numpy(), 2), rel=1e-4)
    theirs = metric_kid.kid_features_to_metric(
        REAL.double(), FAKE.double(), kid_subsets=2, kid_subset_size=500, verbose=False
    )
    assert ours == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-4)


def test_precision_recall_density_and_coverage():
    third, fifth = (compute_prdc(REAL.numpy(), FAKE.numpy(), neighbours) for neighbours in (3, 5))
    ours = scores.precision_recall(REAL, FAKE)
    assert ours == pytest.approx((third["precision"], third["recall"]))
    theirs = metric_prc.prc_features_to_metric(FAKE, REAL, verbose=False)
    assert ours == pytest.approx((theirs["precision"], theirs["recall"]))
    assert scores.density_coverage(REAL, FAKE) == pytest.approx((fifth["density"], fifth["coverage"]))


def test_inception_score():
    classifier = torch.randn(7, 12)
    logits = FAKE[np.random.default_rng(0).permutation(500)] @ classifier.t()
    theirs = metric_isc.isc_features_to_metric(logits, splits=10, shuffle=False)
    assert scores.inception_score(FAKE, classifier) == pytest.approx(tuple(theirs.values()), rel=1e-5)


@pytest.mark.parametrize("side", [32, 512])
def test_both_kinds_of_resizing(side):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)
    images = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    clean = resize(images, 299, "clean-bicubic")[0].permute(1, 2, 0)
    np.testing.assert_allclose(clean, build_resizer("clean")(pixels), atol=0.02)
    legacy = interpolate_bilinear_2d_like_tensorflow1x(images, size=(299, 299), align_corners=False)
    np.testing.assert_allclose(resize(images, 299, "tf1-bilinear"), legacy, atol=0.02)
