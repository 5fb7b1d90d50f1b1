import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline

import tcgan
from tcgan.config import recipe
from tcgan.models.diffusion.process import process_of
from tcgan.models.families import make_objective
from tcgan.runs.model_file import ModelInfo, save_model
from tests.helpers import TINY_GAN, contents, perturbed, write_classes


@pytest.fixture
def onnxruntime():
    return pytest.importorskip("onnxruntime", reason="it has no build for this Python yet")


def saved_model(table, classes):
    described = {"resolution": 16, "channels": 3, "kimg": 1, "dataset_fingerprint": "f00d"}
    info = ModelInfo(recipe=recipe.build(table, ""), classes=classes, class_sizes=[3] * len(classes), **described)
    network = perturbed(make_objective(info).model())
    save_model(Path("model.safetensors"), network, info, {})
    return network, info


def run_card(card):
    """Run the card's own example, and give its variables."""
    exec(Path(card).read_text(encoding="utf-8").partition("```python")[2].partition("```")[0], variables := {})
    return variables


def assert_onnx_draws_the_same(session, model, count):
    latent = session.get_inputs()[0].shape[1]
    inputs = {"z": np.float32([np.random.RandomState(seed).randn(latent) for seed in range(count)])}
    if model.classes:
        inputs["labels"] = np.ones(count, dtype=np.int64)
    theirs = session.run(None, inputs)[0].transpose(0, 2, 3, 1) * 127.5 + 127.5
    assert np.abs(theirs - np.array(model.generate(count, classes=model.classes[1:2]))).max() <= 1


def test_onnxruntime_draws_what_tcgan_draws_and_the_card_tells_the_rest(cli, tmp_path, onnxruntime):
    write_classes(Path("set"), {"<b>|x": 6, "`dog`": 6})
    cli.json("train-gan", "set", "--kimg", 0.016, *TINY_GAN)
    cli.json("eval", "--features", "pixels", "--samples", 10)
    result = cli.json("export", "--format", "onnx", "--out", "model.onnx")
    session = run_card(result["card"])["session"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == ["<b>|x", "`dog`"]
    assert_onnx_draws_the_same(session, tcgan.load(noise="const"), count=3)
    card = Path(result["card"]).read_text(encoding="utf-8")
    assert all(part in card for part in (r"| 0 | \<b\>\|x | 6 |", "| fd |", "channel_max = 8", "None took part"))
    for folder in (tmp_path, Path(tcgan.__file__).parent):
        assert str(folder).encode() not in Path("model.onnx").read_bytes() + card.encode()
    before = contents(".")
    assert "exists" in cli.refusal("export", "--format", "onnx", "--out", "model.onnx")
    assert "--format onnx for a GAN" in cli.refusal("export", "--format", "diffusers", "--out", "other")
    assert contents(".") == before


def test_a_biggan_without_classes_takes_no_labels(onnxruntime):
    saved_model({"model": {"kind": "biggan", "width": 4}, "loss": {"path_length_weight": 0, "style_mixing": 0}}, [])
    tcgan.export("model.safetensors", "onnx", "model.onnx")
    assert_onnx_draws_the_same(onnxruntime.InferenceSession("model.onnx"), tcgan.load("model.safetensors"), count=1)


SMALL = {"width": 8, "multipliers": [1, 2], "blocks": 1, "norm_groups": 4, "heads": 2, "attention": []}


def test_diffusers_draws_what_tcgan_draws(cli):
    diffusion, sampling = {"process": "edm", "label_dropout": 0.1}, {"guidance": 1.5}
    saved_model(
        {"family": "diffusion", "model": SMALL | {"patch": 2}, "diffusion": diffusion, "sampling": sampling}, ["a", "b"]
    )
    pipeline = run_card(cli.json("export", "model.safetensors", "--format", "diffusers", "--out", "out")["card"])[
        "pipeline"
    ]
    latents = torch.tensor(np.float32([np.random.RandomState(seed).randn(3, 16, 16) for seed in range(2)]))
    theirs = np.array(pipeline(class_labels=["b", 1], latents=latents).images, dtype=int)
    assert np.abs(theirs - np.array(tcgan.load("model.safetensors", guidance=1.5).generate(2, classes="b"))).max() <= 1
    assert len(pipeline(3, num_inference_steps=2).images) == 3


@pytest.mark.parametrize(
    ("model", "diffusion", "kind"),
    [
        ({}, {"process": "vp"}, "DDPMPipeline"),
        ({"attention": [16], "resampling": "residual"}, {"process": "vp"}, "TcganPipeline"),
        ({"modulation": "added"}, {"process": "discrete", "schedule": {"time_scale": 0.25}}, "TcganPipeline"),
    ],
)
def test_diffusers_predicts_the_same_noise_at_the_same_levels(model, diffusion, kind):
    network, info = saved_model({"family": "diffusion", "model": SMALL | model, "diffusion": diffusion}, [])
    assert run_card(tcgan.export("model.safetensors", "diffusers", "out").card)["images"][0].size == (16, 16)
    pipeline = DiffusionPipeline.from_pretrained("out", trust_remote_code=kind != "DDPMPipeline")
    assert type(pipeline).__name__ == kind
    x, steps = torch.randn(2, 3, 16, 16), torch.tensor([50, 700])
    signal = pipeline.scheduler.alphas_cumprod[steps].view(-1, 1, 1, 1)
    with torch.no_grad():
        theirs = (
            pipeline.unet(x, steps).sample
            if kind == "DDPMPipeline"
            else pipeline.predict(pipeline.unet, x, steps, None)
        )
        ours = process_of(info.recipe.diffusion).noise(
            lambda x, time: network(x, time, steps), x / signal.sqrt(), (1 / signal - 1).sqrt()
        )
    assert (ours - theirs).norm() < 1e-3 * ours.norm()


def test_a_dataset_goes_to_stylegans_layout_and_comes_back_whole(cli, photos):
    dataset = cli.json("prepare", photos)
    assert "prepared dataset" in cli.refusal("export", photos, "--format", "stylegan", "--out", "set.zip")
    card = cli.json("export", dataset["path"], "--format", "stylegan", "--out", "set.zip")["card"]
    with zipfile.ZipFile("set.zip") as archive:
        assert json.loads(archive.read("dataset.json"))["labels"][-1] == ["00000/img00000015.png", 2]
    again = cli.json("prepare", "set.zip")
    assert (again["fingerprint"], again["classes"]) == (dataset["fingerprint"], dataset["classes"])
    assert "| 2 | owl | 4 |" in Path(card).read_text(encoding="utf-8")
