import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgan.models.diffusion import objective
from tcgan.models.diffusion.overfitting import Overfitting
from tcgan.models.diffusion.process import Edm
from tcgan.runs.run import Run
from tcgan.training.batches import IMAGE, Batch, Batches
from tcgan.workflows.train.held_back import hold_back
from tests.helpers import ON_LATENTS, assert_same_state, during_step, settings, textured, write_classes

PICTURES = np.stack([textured(number) for number in range(100)])


def test_the_gap_ignores_harder_images_and_rises_with_memorising():
    trained = Batch({IMAGE: 0.2 * torch.randn(16, 4, 4, 4)}, torch.zeros(16, dtype=torch.int64))
    held_back = Batch({IMAGE: 0.6 * torch.randn(4, 4, 4, 4)}, torch.ones(4, dtype=torch.int64))

    def ignorant(x, time, labels):
        return torch.zeros_like(x)

    def memoriser(x, time, labels):
        level = (4 * time).exp().view(-1, 1, 1, 1)
        scale = (level**2 + 0.25).rsqrt()
        exact = (trained.images - 0.25 * scale * x) / (0.5 * level * scale)
        return exact * (labels == 0).view(-1, 1, 1, 1)

    overfitting = Overfitting()
    for _ in range(8):
        overfitting.measure(Edm(), ignorant, trained, held_back)
    assert overfitting.ratio < 0.7
    assert overfitting.gap() == pytest.approx(0, abs=1e-5)
    for _ in range(20):
        overfitting.measure(Edm(), memoriser, trained, held_back)
    assert overfitting.gap() == pytest.approx(1, abs=0.01)


@given(st.integers(1, 100), st.integers(1, 30), st.integers(1, 3))
def test_held_back_images_have_no_twin_in_training_and_empty_no_class(count, classes, burst):
    sources = np.arange(count).repeat(burst)
    labels = sources % min(classes, count)
    split = hold_back(PICTURES[sources], labels, map(str, range(len(labels))))
    if split is None:
        assert count < 40 or count // classes < 4
        return
    assert 2 <= len(split.held_back) <= 0.05 * count
    assert not set(sources[split.held_back]) & set(sources[split.trained])
    assert len(split.trained) == (count - len(split.held_back)) * burst
    assert (np.bincount(labels[split.trained]) >= 0.75 * np.bincount(labels)).all()


def test_a_steered_run_never_trains_on_what_it_holds_back_and_resumes_exactly(cli, stand_in, monkeypatch):
    photos = write_classes(Path("photos"), {"cat": 20, "dog": 20}, size=(64, 64), draw=textured)
    monkeypatch.setattr(objective, "EVERY_IMAGES", 8)
    gathered = []
    gather = Batches.gather
    monkeypatch.setattr(Batches, "gather", lambda self, rows, flips: gathered.append(rows) or gather(self, rows, flips))
    command = ["train-dm", photos, "--kimg", 0.16, *ON_LATENTS, *settings("diffusion.overfitting=0.001")]
    cli.json(*command, "--out", "unbroken")
    _, held_back, *steps = gathered
    assert len(held_back) == 2
    assert set(np.concatenate(steps)) == set(range(40)) - set(held_back)
    log = [entry for entry in Run(Path("unbroken")).log_entries() if "overfitting" in entry]
    assert log[-1]["overfitting"] != 0
    assert log[-1]["augmentation"] == pytest.approx(np.clip(2000 * log[-1]["overfitting"] - 1, 0, 1), abs=1e-3)
    during_step(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGINT))
    cli.refusal(*command, "--out", "run", status=130)
    cli.json(*command, "--out", "run")
    assert_same_state("unbroken", "run")
