import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tcgan
from tests.helpers import TINY_GAN, TINY_UNET, as_dict, pixels_of

UNTOUCHED = """
import logging, os, signal, sys, warnings
state = lambda: (dict(os.environ), list(logging.root.handlers), signal.getsignal(signal.SIGINT), list(warnings.filters))
before = state()
import tcgan
assert state() == before and "torch" not in sys.modules
"""


def test_importing_prints_nothing_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


def test_the_functions_do_what_the_commands_do_and_print_nothing(cli, photos, capsys):
    dataset = tcgan.prepare(photos, holdout=0.3)
    clusters = tcgan.cluster(dataset, k=2, encoder="pixels")
    trained = tcgan.train(dataset, kimg=0.016, settings=as_dict(TINY_GAN) | {"data.labels": clusters.name})
    images = tcgan.load(trained.run).generate(3, classes=["1"], seed=5)
    samples = tcgan.generate(classes="1", count=3, seed=5)
    scores = tcgan.evaluate(metrics="fid", features="pixels", samples=10).scores
    assert tcgan.write_report().path == trained.report
    assert capsys.readouterr().out == ""
    for image, seed in zip(images, (5, 6, 7), strict=True):
        assert (image.info["class"], image.info["seed"]) == ("1", seed)
        assert (np.asarray(image) == pixels_of(samples.path / f"1/{seed}.png")).all()
    assert cli.json("train-gan", dataset.path, "--kimg", 0.016, "--labels", clusters.name, *TINY_GAN)["model"] == str(
        trained.model
    )
    assert cli.json("eval", "--metric", "fid", "--features", "pixels", "--samples", 10)["scores"] == scores
    assert all(getattr(tcgan, name).__doc__ and callable(getattr(tcgan, name)) for name in tcgan.__all__)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tcgan.train("photos", family="vae"),
        lambda: tcgan.generate(count=0),
        lambda: tcgan.evaluate(metrics=["fidd"]),
        lambda: tcgan.load("nowhere"),
    ],
)
def test_bad_arguments_raise_input_errors(call):
    with pytest.raises(tcgan.InputError):
        call()


def test_tensorboard_finds_scalars_and_images_only_when_asked_for(cli, photos):
    command = ["train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN]
    cli.json(*command)
    assert not list(Path().rglob("*tfevents*"))
    cli.json(*command, "--set", "train.total_kimg=0.024", "--track", "tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("generator_loss")] == [20, 24]
    assert [event.step for event in events.Images("preview")] == [20, 24]
    assert "train.trackers" in cli.refusal(*command, "--track", "comet")


def test_a_gans_module_is_plain_differentiable_and_draws_its_samples(trained):
    model = tcgan.load(trained["run"])
    module = model.module
    z = torch.tensor(np.random.RandomState(5).randn(1, module.latent_dim), dtype=torch.float32, requires_grad=True)
    image = module(z, torch.tensor([1]))
    (drawn,) = model.generate(classes="dog", seed=5, noise="const")
    np.testing.assert_allclose((image.detach() * 127.5 + 127.5).clamp(0, 255)[0].permute(1, 2, 0), drawn, atol=1)
    image.square().sum().backward()
    assert z.grad.norm() > 0
    assert module.synthesis.start.grad.norm() > 0
    # An option holds for one call.
    assert model.generate(truncation=0.0)[0].tobytes() != model.generate()[0].tobytes()
    assert model.generate()[0].tobytes() == tcgan.load(trained["run"]).generate()[0].tobytes()
    with pytest.raises(tcgan.InputError, match="--steps does not apply"):
        model.generate(steps=3)


def test_a_diffusion_models_module_is_its_denoiser(photos):
    model = tcgan.load(tcgan.train(photos, family="diffusion", kimg=0.008, settings=as_dict(TINY_UNET)).run)
    x = torch.randn(2, 3, 16, 16, requires_grad=True)
    model.module(x, torch.zeros(2), torch.tensor([0, 1])).square().sum().backward()
    assert x.grad.norm() > 0
    assert model.generate(steps=2)[0].tobytes() == tcgan.load(model.path, steps=2).generate()[0].tobytes()
    assert model.generate(steps=2)[0].tobytes() != model.generate()[0].tobytes()
