import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import load_file

import tcgan
from tcgan.config.schema.diffusion import Schedule
from tcgan.interop.from_diffusers import download
from tcgan.models.diffusion.process import Discrete
from tcgan.models.loading import load_network
from tests.helpers import perturbed, pixels_of, settings


@pytest.mark.parametrize("name", ["transitional", "conditional"])
def test_a_pickle_gives_the_authors_pixels_is_scored_and_starts_a_run(cli, vectors, photos, name):
    model = cli.json("import", vectors / f"network-{name}.pkl", "--out", "model")["path"]
    cli.json("sample", model, "--per-class", 4, "--noise", "const", "--out", "drawn")
    drawn = np.array([[pixels_of(f"drawn/{label}/{seed}.png") for seed in range(4)] for label in range(5)])
    assert np.abs(drawn.astype(int) - np.load(vectors / f"network-{name}.npy")).max() <= 1
    assert "--real" in cli.refusal("eval", model, "--features", "pixels")
    assert cli.json("eval", model, "--real", photos, "--features", "pixels", "--samples", 20)["scores"]["fd"] > 0
    notes = cli("train-gan", photos, "--init", model, "--kimg", 0.016, *settings("train.check_samples=0")).stderr
    assert notes.partition("Reset: ")[2].removeprefix("λ, ").startswith("mapping.embedding, discriminator/embedding.")


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class HidesInAStorage:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(MakesAFolder()),)


@pytest.mark.parametrize("suffix", [".pkl", ".pt"])
@pytest.mark.parametrize(
    "contents", [MakesAFolder(), HidesInAStorage(), np.dtype(object), np.zeros(2), {"G_ema": 3}, [], b""], ids=type
)
def test_anything_outside_the_allow_list_is_refused_and_never_run(cli, contents, suffix):
    Path(f"model{suffix}").write_bytes(contents if isinstance(contents, bytes) else pickle.dumps(contents))
    assert f"model{suffix}" in cli.refusal("import", f"model{suffix}", "--out", "out.safetensors")
    assert [path.name for path in Path().iterdir()] == [f"model{suffix}"]


def test_classes_can_be_named_and_nothing_is_overwritten(cli, vectors):
    command = ["import", vectors / "network-conditional.pkl", "--out", "model.safetensors", "--class", *"abcd"]
    assert "has 5 classes" in cli.refusal(*command)
    cli.json(*command, "e")
    assert tcgan.load("model.safetensors").classes == list("abcde")
    assert "exists" in cli.refusal(*command, "e")
    assert "does not exist" in cli.refusal("import", "models/net.pkl", "--out", "other")


@pytest.mark.parametrize(
    ("name", "flags"),
    [("iddpm", "--diffusion_steps 4000"), ("adm", "--num_head_channels 16 --use_new_attention_order True")],
)
def test_openais_checkpoints_give_the_authors_outputs(cli, vectors, photos, name, flags):
    tensors = load_file(vectors / f"{name}.safetensors")
    weights = {key.removeprefix("unet."): value for key, value in tensors.items() if key.startswith("unet.")}
    for key in ("out.2.weight", "out.2.bias"):  # as with a learned variance
        weights[key] = torch.cat([weights[key], torch.ones_like(weights[key])])
    torch.save(weights, "ema.pt")
    assert "--flags" in cli.refusal("import", "ema.pt", "--out", "model")
    assert "--img_size" in cli.refusal("import", "ema.pt", "--out", "model", "--flags", "--img_size 16")
    flags += " --image_size 16 --noise_schedule cosine --learn_sigma True"
    model = cli.json("import", "ema.pt", "--out", "model", "--flags", flags)["path"]
    network, info = load_network(Path(model))
    output = network(tensors["in.x"], tensors["in.time"], tensors["in.labels"])
    assert (output - tensors["out.noise"]).norm() < 1e-4 * tensors["out.noise"].norm()
    schedule = info.recipe.diffusion.schedule
    assert (schedule.betas, schedule.steps * schedule.time_scale) == ("cosine", 1000)
    run = tcgan.train(photos, family="diffusion", init=model, kimg=0.016, settings={"train.check_samples": 0})
    assert tcgan.load(run.run).info.recipe.diffusion.schedule == schedule


def assert_same_noise(model, theirs, scheduler):
    network, info = load_network(Path(model))
    process, steps = Discrete(info.recipe.diffusion.schedule), torch.tensor([3, 400, 900])
    signal = scheduler.alphas_cumprod[steps].view(-1, 1, 1, 1)
    x, labels = torch.randn(3, 3, info.resolution, info.resolution), torch.zeros(3, dtype=torch.int64)
    level = process.levels[steps].view(-1, 1, 1, 1)
    torch.testing.assert_close(level, (1 / signal - 1).sqrt(), rtol=1e-3, atol=0)
    with torch.no_grad():
        ours = process.noise(lambda x, time: network(x, time, labels), x / signal.sqrt(), level)
        output = theirs(x, steps).sample
    expected = {
        "epsilon": output,
        "v_prediction": signal.sqrt() * output + (1 - signal).sqrt() * x,
        "sample": (x - signal.sqrt() * output) / (1 - signal).sqrt(),
    }[scheduler.config.prediction_type]
    assert (ours - expected).norm() < 1e-3 * expected.norm()


DDPM = {"freq_shift": 1, "flip_sin_to_cos": False, "downsample_padding": 0, "attention_head_dim": None, "norm_eps": 0.1}


@pytest.mark.parametrize(
    ("options", "schedule"),
    [
        (DDPM, {}),
        ({}, {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}),
        ({"attn_norm_num_groups": 4}, {"beta_schedule": "scaled_linear", "prediction_type": "sample"}),
    ],
)
def test_a_diffusers_folder_predicts_the_same_noise(cli, options, schedule):
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    theirs = perturbed(UNet2DModel(16, block_out_channels=[8, 16], norm_num_groups=4, **blocks, **options))
    DDPMPipeline(theirs, scheduler := DDPMScheduler(**schedule)).save_pretrained("theirs")
    assert_same_noise(cli.json("import", "theirs", "--out", "model")["path"], theirs, scheduler)
    config = Path("theirs/unet/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"act_fn": "gelu"}))
    assert "act_fn" in cli.refusal("import", "theirs", "--out", "other")


def test_a_model_from_the_hub_predicts_the_same_noise(cli, hub):
    folder = hub(download, "google/ddpm-cifar10-32")
    model = cli.json("import", "google/ddpm-cifar10-32", "--out", "model")["path"]
    assert_same_noise(model, UNet2DModel.from_pretrained(folder), DDPMScheduler.from_pretrained(folder))


def test_a_discrete_process_trains_each_target_with_unit_weight():
    for target, wanted in (("noise", lambda x, e, a, s: e), ("velocity", lambda x, e, a, s: a * e - s * x)):
        process = Discrete(Schedule(target=target))
        level, clean, noise = process.draw_levels(5, torch.device("cpu"))[:, None], *torch.randn(2, 5, 3)
        alpha = (1 + level**2).rsqrt()
        output = wanted(clean, noise, alpha, level * alpha) + 0.5
        error = process.noise(lambda x, time, output=output: output, clean + level * noise, level) - noise
        torch.testing.assert_close(process.weight(level) * error**2, torch.full((5, 3), 0.25), rtol=1e-2, atol=0)
