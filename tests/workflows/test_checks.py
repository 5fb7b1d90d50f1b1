from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from tcgan.config.request import Request
from tcgan.config.schema.common import Selection
from tcgan.data.prepare import prepare
from tcgan.metrics.features import features_of
from tcgan.metrics.scores import frechet_distance
from tcgan.metrics.textures import texture_extractor
from tcgan.models.gan import objective
from tcgan.models.sampling import ImageSampler
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.run import Run, RunRecord
from tcgan.runs.snapshots import ClassFindings, Findings, Snapshot
from tcgan.runs.verdict import concerns, new_concerns
from tcgan.workflows.train import snapshot_check as check
from tests.helpers import TINY_GAN

RECIPE = Request(recipe="demo").draft


def snapshot(kimg, distance=1.0, settled=True, copy_rate=0.0, variety=1.0, ada_p=0.0, network="pixels"):
    classes = {"cat": ClassFindings(distance=1, variety=variety)}
    findings = Findings(
        network=network,
        samples=9,
        distance=distance,
        accuracy=None,
        copy_rate=copy_rate,
        classes=classes,
    )
    return Snapshot(file=str(kimg), steps=kimg, kimg=kimg, settled=settled, status={"ada_p": ada_p}, findings=findings)


def best_of(snapshots, recipe=RECIPE):
    run = Run(Path("run"), RunRecord(request={}, recipe=recipe, dataset="", snapshots=snapshots))
    Path("run/snapshots").mkdir(parents=True, exist_ok=True)
    for one in snapshots:
        run.snapshot_path(one).touch()
    return run.best().kimg


def test_best_is_past_the_transition_not_copying_and_under_one_protocol():
    history = [
        snapshot(1, 0.1, settled=False),
        snapshot(2, 2),
        snapshot(3, 2.1),
        snapshot(4, 3),
        snapshot(5, 0.1, copy_rate=0.5),
    ]
    assert best_of(history) == 3
    assert best_of(history, Request(recipe="food101").draft) == 2
    assert best_of([*history, snapshot(6, 50, network="inception")]) == 6
    assert best_of(history[:1]) == 1
    assert best_of([history[0], history[-1], snapshot(6, copy_rate=0.9)]) == 5


def test_each_concern_is_raised_once_when_it_starts():
    history = [
        snapshot(1, variety=0.1, settled=False),
        snapshot(2, variety=0.1, ada_p=0.8),
        snapshot(3, variety=0.1, ada_p=0.8),
        snapshot(4, variety=0.1, ada_p=0.8, copy_rate=0.4),
    ]
    raised = [[text[:17] for text in new_concerns(RECIPE, history[:length])] for length in range(1, 5)]
    assert raised == [[], ["cat has collapsed"], ["ADA's p is stuck "], ["The model is copy"]]
    assert len(concerns(RECIPE, history)) == 3


def check_for(recipe, dataset):
    labels, manifest = dataset.labels("classes"), dataset.manifest
    shape = {"resolution": manifest.resolution, "channels": manifest.channels, "kimg": 0, "dataset_fingerprint": ""}
    return check.SampleCheck(
        dataset, labels, ModelInfo(recipe=recipe, classes=labels.names, class_sizes=labels.sizes, **shape)
    )


@pytest.mark.parametrize("fault", ["none", "collapse", "copying"])
def test_the_check_tells_good_collapsed_and_copying_samples_apart(monkeypatch, fault):
    dataset = prepare("demo", Selection(per_class=50))
    checker = check_for(RECIPE, dataset)
    pool = np.array(dataset.pixels("train" if fault == "copying" else "heldout")).reshape(10, 50, 32, 32, 1)

    class Replay(ImageSampler):
        def batches(self, seeds, labels):
            images = pool[labels, np.array(seeds) % 50]
            if fault == "collapse":  # one bag, at many brightnesses
                images[np.array(labels) == 1] = pool[1, 0] * np.linspace(0.3, 1, 50).reshape(-1, 1, 1, 1)
            yield images

    monkeypatch.setattr(check, "make_sampler", lambda network, info, options: Replay(None, info, None))
    latest = snapshot(1)
    latest.findings = checker(torch.nn.Identity(), Run(Path("run"), latest).pictures(latest))
    assert latest.findings.accuracy[0] > 0.6
    assert (
        list(concerns(RECIPE, [latest]))
        == {"none": [], "collapse": ["collapse ['bag']"], "copying": ["copying"]}[fault]
    )


def test_the_distance_on_textures_sees_a_blur():
    dataset = prepare("demo", Selection(per_class=50))
    extractor, fresh = texture_extractor(dataset.pixels()), dataset.pixels("heldout")
    real = features_of(extractor, dataset.pixels())
    sharp, blurred = (
        frechet_distance(real, features_of(extractor, x)) for x in (fresh, gaussian_filter(fresh, (0, 0.7, 0.7, 0)))
    )
    assert blurred > 3 * sharp


def test_a_check_is_sized_to_its_run(photos):
    dataset = prepare(photos, Selection(resolution=128))
    paper, short = (check_for(Request(recipe="food101", kimg=kimg).resolve(), dataset) for kimg in (8000, 80))
    assert (paper.wants_inception, paper.count > 20_000) == (True, True)
    assert (short.wants_inception, short.count) == (False, 250)


def test_warnings_reach_the_terminal_and_the_report(cli, photos, monkeypatch):
    monkeypatch.setattr(objective, "adjusted_probability", lambda p, sign, images, config: config.max_p)
    result = cli("train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN)
    assert "stuck at its ceiling" in result.stderr
    assert "stuck at its ceiling" in Path("run/report.html").read_text(encoding="utf-8")
