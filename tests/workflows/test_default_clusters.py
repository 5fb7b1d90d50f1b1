"""Images without labels are clustered unasked, for a new run on latents."""

import os
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tcgan.errors import UnavailableError
from tcgan.runs.run import Run
from tcgan.training import pace
from tcgan.workflows import pipeline
from tcgan.workflows.cluster import features
from tcgan.workflows.train import choice, plan
from tcgan.workflows.train.identity import has_run_on
from tests.helpers import ON_LATENTS, TINY_UNET, during_step, picture, put, settings

QUICKLY = settings("cluster.encoder=pixels", "diffusion.views_kimg=0", "diffusion.guide_kimg=0.004")


@pytest.fixture
def command(stand_in, monkeypatch):
    monkeypatch.setattr(choice, "_FEWEST_CLUSTERED", 42)
    for colour, count in (("red", 22), ("blue", 20)):
        for index in range(count):
            ground = Image.new("RGB", (64, 64), colour)
            put(f"loose/{colour}{index}.png", Image.blend(ground, picture((colour, index), (64, 64)), 0.3))
    return ["train-dm", "loose", "--kimg", 0.008, *ON_LATENTS, *QUICKLY]


def class_count(result):
    return len(Run(Path(result["run"])).record.classes)


def test_clusters_are_found_and_the_same_command_resumes(cli, command, monkeypatch):
    during_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    assert "--labels none" in cli.refusal(*command, status=130)
    result = cli.json(*command)
    assert class_count(result) == 2
    assert Run(Path(result["run"])).record.recipe.data.labels == "clusters"
    assert len(list(Path("runs").iterdir())) == 1


def test_a_run_that_began_without_labels_goes_on_without(cli, command):
    first = cli.json(*command, "--labels", "none")
    assert class_count(first) == 0
    assert cli.json(*command)["run"] == first["run"]
    assert not list(Path("data").glob("*/labels"))


def test_a_model_in_pixels_is_not_clustered(cli, command):
    assert class_count(cli.json("train-dm", "loose", "--resolution", 16, "--kimg", 0.008, *TINY_UNET, *QUICKLY)) == 0


@pytest.mark.parametrize("obstacle", ["too few", "one cluster", "no encoder", "a read-only dataset"])
def test_training_goes_on_without_clusters(cli, command, monkeypatch, obstacle):
    def unavailable(*arguments):
        raise UnavailableError("Could not get the weights.")

    if obstacle == "too few":
        Path("loose/red0.png").unlink()
    elif obstacle == "no encoder":
        monkeypatch.setattr(features, "ready_made", unavailable)
    elif obstacle == "a read-only dataset":  # root may write anywhere, so permissions would not do
        monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK)
    else:
        command += settings("cluster.k=1")
    assert class_count(cli.json(*command)) == 0


@pytest.mark.parametrize(("spent", "left"), [(30, 70), (80, 50)])
def test_clustering_counts_against_up_to_half_of_the_minutes(cli, command, monkeypatch, spent, left):
    budgets = []
    monkeypatch.setattr(pace, "kimg_within", lambda minutes, *others: budgets.append(minutes) or 0.008)
    monkeypatch.setattr(pipeline, "perf_counter", iter([0, 60 * spent]).__next__)
    monkeypatch.setattr(plan, "time", SimpleNamespace(perf_counter=lambda: 0))
    cli.json("train-dm", "loose", "--minutes", 100, *ON_LATENTS, *QUICKLY)
    assert budgets == [left]


def test_a_clustered_run_counts_as_begun_by_its_command(cli, command, monkeypatch):
    """Otherwise `tcgan train` could start a GAN beside it on a slower device."""
    requests = []
    dataset_for = pipeline.dataset_for
    monkeypatch.setattr(pipeline, "dataset_for", lambda request: requests.append(request) or dataset_for(request))
    assert class_count(cli.json(*command)) == 2
    request = requests[0]
    assert has_run_on(request, dataset_for(request))
    unlabelled = replace(request, settings={**request.settings, "data.labels": "none"})
    assert not has_run_on(unlabelled, dataset_for(request))
