import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from tcgan.clustering.choose import choose_k
from tcgan.clustering.kmeans import Job, kmeans
from tcgan.errors import InputError
from tcgan.metrics import agreement


def blobs(count, per_blob, width=16):
    random, truth = np.random.default_rng(0), np.repeat(np.arange(count), per_blob)
    return (random.normal(size=(count, width))[truth] * 10 + random.normal(size=(len(truth), width))).astype("f"), truth


def test_ten_blobs_are_found_from_every_seed():
    points, truth = blobs(10, 300)
    results = kmeans(points, [Job(10, seed) for seed in range(20)])
    assert sum(agreement.nmi(clusters, truth) > 0.999 for clusters in results) == 20


def test_every_point_counts_when_the_starts_come_from_a_sample():
    points = np.random.default_rng(0).normal(size=(60_000, 1)).astype("f")
    (clusters,) = kmeans(points, [Job(2, 0)])
    means = [points[clusters == cluster].mean() for cluster in (0, 1)]
    assert (np.abs(points - means).argmin(axis=1) == clusters).mean() > 0.9999


def test_results_repeat_are_ordered_by_size_and_have_no_empty_cluster():
    # Distinct points that float32 distances cannot tell apart leave faiss with empty clusters.
    points = (1000 + 1e-3 * np.random.default_rng(0).normal(size=(40, 4))).astype("f")
    first, again = kmeans(points, [Job(30, 2**32 - 1)] * 2)
    sizes = np.bincount(first).tolist()
    assert (first == again).all()
    assert (len(sizes), min(sizes), sorted(sizes, reverse=True)) == (30, 1, sizes)


@pytest.mark.parametrize(
    ("points", "message"),
    [(np.eye(3), "only 3 images"), (np.eye(3).repeat(5, axis=0), "duplicates"), (np.full((9, 2), np.nan), "NaN")],
)
def test_impossible_input_is_refused(points, message):
    with pytest.raises(InputError, match=message):
        kmeans(points, [Job(4, 0)])


def test_the_worker_never_meets_torch_nor_the_caller_faiss():
    script = "import sys, tcgan.clustering.kmeans; assert not {'torch', 'faiss'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    kmeans(np.eye(3), [Job(2, 0)])
    assert "faiss" not in sys.modules


def test_auto_finds_the_blobs_and_falls_back_to_one_cluster():
    points, truth = blobs(5, 60)
    clusters, trials = choose_k(points, 0)
    assert [(trial.k, trial.passes) for trial in trials] == [(2, True), (5, True)]
    assert agreement.nmi(clusters, truth) == pytest.approx(1)
    assert not choose_k(points[:30], 0)[0].any()


def test_agreement_scores_have_their_known_values():
    clusters, classes = np.array([0, 0, 0, 1]), np.array([0, 0, 1, 1])
    information = 0.5 * math.log(4 / 3) + 0.25 * math.log(2 / 3) + 0.25 * math.log(2)
    entropies = math.log(2) - 0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert agreement.nmi(clusters, classes) == pytest.approx(2 * information / entropies)
    assert agreement.purity(clusters, classes) == 0.75
    unrelated = np.random.default_rng(1).integers(50, size=(2, 1000))
    assert agreement.nmi(*unrelated) > 0.2
    assert agreement.nmi_beyond_chance(*unrelated) == pytest.approx(0, abs=0.02)


def test_knn_accuracy_never_counts_an_image_as_its_own_neighbour():
    points, truth = blobs(4, 50)
    assert agreement.knn_accuracy(torch.from_numpy(points), truth) == 1
    assert agreement.knn_accuracy(torch.from_numpy(points), np.arange(200)) == 0


def test_auto_tries_wide_features_in_fewer_dimensions_and_gives_up_on_noise():
    points, truth = blobs(5, 300, width=1000)
    assert agreement.purity(choose_k(points, 0)[0], truth) == 1
    noise = np.random.default_rng(0).normal(size=(3000, 64)).astype("f")
    assert [trial.k for trial in choose_k(noise, 0)[1]] == [2, 5, 10, 20]
