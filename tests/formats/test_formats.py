"""Files that a release wrote, which every later one must open. Never rewrite those under v1."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tcgan
from tcgan.data.dataset import Dataset
from tcgan.models.gan import projected
from tcgan.runs.run import Run
from tests.helpers import contents, final_state, pixels_of, settings

STUDY = ["train-gan", "dataset", "--recipe", "study.toml", "--out", "study"]
RUN = Path("study/all/seed-0")


@pytest.fixture(autouse=True)
def stored(isolated):
    shutil.copytree(Path(__file__).with_name("v1"), ".", dirs_exist_ok=True)


def test_a_dataset_and_its_label_set_open():
    dataset = Dataset(Path("dataset"))
    assert (dataset.manifest.classes, dataset.pixels("heldout").shape) == ({"a": 5, "b": 5}, (4, 16, 16, 1))
    assert len(set(dataset.files())) == 14
    assert sum(dataset.labels("pair").sizes) == 10


@pytest.mark.parametrize(
    ("model", "picture"),
    [
        (RUN, "gan.png"),
        ("diffusion.safetensors", "diffusion.png"),
        ("projected", "projected.png"),
        ("diffusion-run", "diffusion-run.png"),
    ],
)
def test_a_model_draws_what_it_drew(model, picture):
    (image,) = tcgan.load(model).generate(1, classes="b", keep_copies=True)
    assert np.abs(np.asarray(image).astype(int) - pixels_of(picture)).max() <= 1


def test_an_encoder_still_clusters():
    assert sum(tcgan.cluster("dataset", encoder="encoder.safetensors", k=2).sizes) == 10


def test_a_study_keeps_its_scores_and_its_run_resumes(cli):
    assert cli.json("report", "study")["tables"][0]["figures"][0]["values"] == [Run(RUN).evaluations()[0].scores["fd"]]
    assert "Resuming" in cli(*STUDY, "--set", "train.total_kimg=0.016").stderr
    assert Run(RUN).kimg == 0.016


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("projected", ["train-gan", *settings("model.channel_max=4", "model.latent_dim=8")]),
        ("diffusion-run", ["train-dm", *settings("model.width=8", "model.multipliers=[1]")]),
    ],
)
def test_a_default_run_trains_on_under_its_own_command(cli, hub, run, words):
    if run == "projected":
        hub(projected.backbone)
    before = final_state(run)
    began_with = settings("train.batch_size=4", "train.snapshot_every_kimg=1", "train.check_samples=10")
    cli.json(*words, "dataset", "--kimg", 0.016, "--out", run, *began_with, "--set", "train.total_kimg=0.02")
    after = final_state(run)
    assert (before["steps_done"], after["steps_done"], after.keys()) == (4, 5, before.keys())
    moves = [(after[name] - before[name]).abs().max() for name in before if name.startswith("average.")]
    assert 0 < max(moves) < 0.1


def from_the_future(text):
    return json.dumps(json.loads(text) | {"format_version": 99})


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("dataset/tcgan-dataset.json", STUDY),
        ("dataset/labels/pair/labels.json", ["train-gan", "dataset", "--labels", "pair"]),
        ("study/tcgan-study.json", ["report", "study"]),
        (f"{RUN}/tcgan-run.json", ["sample", RUN]),
        (f"{RUN}/scores.jsonl", ["report", RUN]),
        (f"{RUN}/checkpoints/*", [*STUDY, "--set", "train.total_kimg=0.016"]),
        ("diffusion.safetensors", ["sample", "diffusion.safetensors"]),
    ],
)
def test_a_file_from_a_newer_version_is_refused_and_left_alone(cli, pattern, command):
    path = max(Path().glob(pattern))
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            metadata = {key: from_the_future(text) for key, text in file.metadata().items()}
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)
    else:
        path.write_text(from_the_future(path.read_text(encoding="utf-8")), encoding="utf-8")
    before = contents(RUN)
    assert re.search(r"has format version 99; this tcgan reads up to \d.\nUpgrade tcgan", cli.refusal(*command))
    assert contents(RUN) == before
