import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tcgan.models.loading import load_sampler
from tcgan.runs.run import Run
from tests.helpers import TINY_UNET, assert_same_state, during_step, settings


@pytest.fixture
def model(cli, photos):
    return cli.json("train-dm", photos, "--kimg", 0.02, *TINY_UNET)["model"]


@pytest.mark.parametrize("process", ["vp", "edm"])
def test_it_learns_to_draw_each_class(cli, process):
    for label, level in (("dark", 40), ("light", 215)):
        Path("set", label).mkdir(parents=True)
        Image.new("L", (16, 16), level).save(f"set/{label}/0.png")
    changes = settings(f"diffusion.process={process}", "model.width=16", "model.multipliers=[1]", "model.norm_groups=1")
    changes += settings(
        "optimizer.lr=0.01", "train.batch_size=16", "train.precision=fp32", "train.snapshot_every_kimg=9"
    )
    result = cli.json("train-dm", "set", "--kimg", 8, *TINY_UNET, *changes)
    unguided = {"sampler": "euler-maruyama", "steps": 100, "autoguidance": 1}  # guidance would overshoot the levels
    images = load_sampler(Path(result["model"]), unguided).generate(range(8), [0] * 4 + [1] * 4)
    dark, light = images.reshape(2, -1).mean(axis=1)
    assert (dark, light) == pytest.approx(
        (40, 215), abs=10 if process == "edm" else 55
    )  # ε-prediction learns means slowly


def test_a_recipe_clusters_unlabelled_images_itself_and_resumes_exactly(cli, photos, monkeypatch):
    command = ["train-dm", photos / "cat", "--recipe", "demo-diffusion", "--kimg", 0.024, *TINY_UNET]
    command += settings("cluster.k=2", "model.dropout=0.1")
    cli.json(*command, "--out", "unbroken")
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    cli.refusal(*command, status=130)
    assert_same_state("unbroken", cli.json(*command)["run"])
    (label_set,) = Path("data").glob("*/labels/*/labels.json")
    cli.json("sample", "--count", 6, "--steps", 2, "--out", "out")
    sizes = np.bincount(json.loads(label_set.read_text())["clusters"]).tolist()
    assert [len(list(Path("out", name).iterdir())) for name in "01"] == sizes


@pytest.mark.parametrize("sampler", ["dpm-solver++", "euler-maruyama"])
def test_an_image_depends_on_its_seed_and_class_alone(model, sampler):
    generator = load_sampler(Path(model), {"sampler": sampler, "steps": 5, "guidance": 2})
    many = generator.generate(range(70), [1] * 70)
    assert (generator.generate([9, 66], [2, 1])[1] == many[66]).all()
    assert (many[0] != many[1]).any()


def test_guidance_of_zero_ignores_the_label(model):
    for guidance, is_same in ((0, True), (3, False)):
        images = load_sampler(Path(model), {"guidance": guidance, "steps": 3}).generate([0, 0], [0, 1])
        assert (images[0] == images[1]).all() == is_same


def test_eval_uses_the_recipes_sampler_and_records_it(cli, photos):
    pinned = settings("sampling.sampler=heun", "sampling.steps=3", "diffusion.label_dropout=0")
    cli.json("train-dm", photos, "--kimg", 0.004, *TINY_UNET, *pinned)
    scoring = ["eval", "--features", "pixels", "--samples", 8]
    assert cli.json(*scoring)["protocol"]["sampling"].items() >= {"sampler": "heun", "steps": 3, "clip": True}.items()
    assert cli.json(*scoring, "--sampler", "ddim")["protocol"]["sampling"]["sampler"] == "ddim"
    assert "label_dropout" in cli.refusal("sample", "--guidance", 2)


def test_options_of_the_other_family_are_refused(cli, model, trained, photos):
    assert "--truncation does not apply" in cli.refusal("sample", model, "--truncation", 0.5)
    assert "--steps does not apply" in cli.refusal("sample", trained["model"], "--steps", 5)
    assert "truncation cannot be 9" in cli.refusal("sample", trained["model"], "--truncation", 9)
    assert "steps cannot be 0" in cli.refusal("sample", model, "--steps", 0)
    assert "Use tcgan train-gan" in cli.refusal("train-dm", "--recipe", "demo")
    assert "not an encoder" in cli.refusal("cluster", photos, "--encoder", model)
    assert "leave nothing" in cli.refusal("train-dm", photos, "--set", "model.multipliers=[1,1,1,1,1]")
    assert "attention heads" in cli.refusal("train-dm", photos, "--set", "model.heads=5")


def test_labels_fade_in_and_the_best_snapshot_comes_after(cli, photos):
    fading = settings("diffusion.labels_start_kimg=0.008", "diffusion.labels_end_kimg=0.016")
    command = ["train-dm", photos, "--kimg", 0.024, *TINY_UNET, "--set", "train.snapshot_every_kimg=0.008"]
    snapshots = Run(Path(cli.json(*command, *fading)["run"])).record.snapshots
    assert [(s.status["transition"], s.settled) for s in snapshots] == [(0, False), (0.5, False), (1, True)]
    assert "lies beyond" in cli.refusal(*command, "--set", "diffusion.labels_end_kimg=1")


def test_a_shared_file_in_pixels_is_guided_as_its_run_is(model, tmp_path):
    shared = Path(shutil.copy(model, tmp_path / "shared.safetensors"))
    in_run, alone, unguided = (
        load_sampler(path, options).generate([0], [1])
        for path, options in ((Path(model), {}), (shared, {}), (shared, {"autoguidance": 1}))
    )
    assert (alone == in_run).all()
    assert (alone != unguided).any()


def test_autoguidance_of_zero_is_the_early_snapshot_and_needs_one(cli, photos):
    unguided = settings("train.snapshot_every_kimg=0.004", "diffusion.guide_kimg=0", "sampling.autoguidance=1")
    run = cli.json("train-dm", photos, "--kimg", 0.016, *TINY_UNET, *unguided)
    first = min(Path(run["run"], "snapshots").iterdir())
    early, guided, plain = (
        load_sampler(Path(path), options).generate([0], [1]).astype(int)
        for path, options in ((first, {}), (run["model"], {"autoguidance": 0.0}), (run["model"], {}))
    )
    assert np.abs(guided - early).max() <= 1 < np.abs(plain - early).max()
    assert "needs an earlier snapshot" in cli.refusal("sample", first, "--autoguidance", 2)
