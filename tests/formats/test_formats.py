"""Files that a release wrote, which every later one must open. Never rewrite those under v1."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tcgan
from tcgan.data.dataset import Dataset
from tcgan.runs import Run
from tests.helpers import contents, pixels_of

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


@pytest.mark.parametrize(("model", "picture"), [(RUN, "gan.png"), ("diffusion.safetensors", "diffusion.png")])
def test_a_model_draws_what_it_drew(model, picture):
    (image,) = tcgan.load(model).generate(1, classes="b")
    assert np.abs(np.asarray(image).astype(int) - pixels_of(picture)).max() <= 1


def test_an_encoder_still_clusters():
    assert sum(tcgan.cluster("dataset", encoder="encoder.safetensors", k=2).sizes) == 10


def test_a_study_keeps_its_scores_and_its_run_resumes(cli):
    assert cli.json("report", "study")["tables"][0]["figures"][0]["values"] == [Run(RUN).evaluations()[0].scores["fd"]]
    assert "Resuming" in cli(*STUDY, "--set", "train.total_kimg=0.016").stderr
    assert Run(RUN).kimg == 0.016


def from_the_future(text):
    return json.dumps(json.loads(text) | {"format_version": 2})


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
    assert "has format version 2; this tcgan reads up to 1.\nUpgrade tcgan." in cli.refusal(*command)
    assert contents(RUN) == before
