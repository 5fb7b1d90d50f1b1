"""The default GAN's projected discriminator, and the transition that steers itself."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tcgan
from tcgan.config.request import Request
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.errors import UnavailableError
from tcgan.models.gan import projected
from tcgan.models.gan.diff_augment import _recoloured, diff_augment
from tcgan.models.gan.objective import GanObjective
from tcgan.models.gan.steering import Steering, spreads
from tcgan.runs.run import Run
from tcgan.training.batches import IMAGE, Batch
from tcgan.workflows.train.assembly import build_trainer, describe_model
from tcgan.workflows.train.defaults import resolve
from tests.helpers import assert_same_state, during_step, settings

SMALL = settings("model.channel_max=8", "train.batch_size=4", "train.check_samples=0", "train.snapshot_every_kimg=1")
pytestmark = pytest.mark.usefixtures("random_backbone")


def test_the_fast_backbone_has_timms_values_and_gradients(random_backbone):
    images, results = torch.randn(2, 3, 64, 64, requires_grad=True), []
    for network in (projected.backbone(), random_backbone(projected.BACKBONE)):
        features = network.forward_features(images)
        results.append([features, *torch.autograd.grad(features.square().sum(), images)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(("resolution", "channels"), [(16, 1), (64, 3), (256, 3)])
def test_any_size_gives_two_heads_of_patches(resolution, channels):
    network = projected.Discriminator(StyleGan2(), ImageShape.of(resolution, channels), 3)
    rows = network.projection(torch.randn(2, channels, resolution, resolution))
    assert network.heads(network.trunk(rows), torch.tensor([0, 2])).shape == (2, 2, 4, 16)


def test_diffaugment_blanks_a_shift_and_a_cut_out_of_the_stated_sizes():
    blank = (diff_augment(torch.full((2000, 3, 32, 32), 3.0)) == 0).float()
    kept_by_shift, cut_out = (1 - 20 / 9 / 32) ** 2, (14 / 32) ** 2
    assert blank.mean() == pytest.approx(1 - kept_by_shift * (1 - cut_out), abs=0.02)


def test_diffaugment_recolours_as_brightness_saturation_and_contrast_do_in_turn():
    images = torch.rand(5, 3, 32, 32)
    saturation, contrast, brightness = changes = torch.rand(3, 5, 1, 1, 1)
    found = _recoloured(images, changes[..., 0] - 0.5)
    expected = images + brightness - 0.5
    expected = expected.mean(dim=1, keepdim=True).lerp(expected, 2 * saturation)
    expected = expected.mean(dim=(1, 2, 3), keepdim=True).lerp(expected, contrast + 0.5)
    torch.testing.assert_close(found, expected)


def test_steering_raises_lambda_while_classes_vary_and_lowers_it_when_they_collapse():
    labels, steering = torch.arange(32) % 4, Steering(target=0.65, step_size=0.05)
    real, one_a_class = ((images, labels) for images in (torch.randn(32, 3, 8, 8), torch.randn(4, 3, 8, 8)[labels]))
    for fakes, variety, ceiling in ((real, 1, 0.8), (one_a_class, 0, 0.05), (real, 1, 0.8)):
        for _ in range(60):
            steering.update(spreads(*map(torch.stack, zip(fakes, real, strict=True))), most=0.8)
        assert (steering.share(), steering.ceiling) == pytest.approx((variety, ceiling), abs=0.01)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_generator_that_strays_outside_the_range_of_pixels_is_pulled_back(side):
    objective = GanObjective(
        Request(recipe="base/projected", settings={"model.channel_max": 8}).draft, ImageShape.of(16, 3), []
    )
    bias = objective.generator.synthesis.to_images[-1].bias
    bias.data.fill_(20 * side)
    objective.generator_loss(Batch({IMAGE: torch.zeros(2, 3, 16, 16)}, torch.zeros(2, dtype=torch.int64)))[0].backward()
    assert (side * bias.grad > 50).all()


@pytest.mark.parametrize(
    ("steering", "logged", "generator_clip"),
    [([], "sameness", 0.3), (settings("transition.variety_target=0.7"), "steered_share", 1)],
)
def test_it_is_the_default_says_so_resumes_exactly_and_can_be_fine_tuned(
    cli, photos, monkeypatch, steering, logged, generator_clip
):
    command = ["train-gan", photos, "--kimg", 0.04, *SMALL, *steering]
    assert "Apache-2.0" in cli(*command, "--out", "unbroken").stderr
    during_step(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    cli.refusal(*command, "--out", "run", status=143)
    cli.json(*command, "--out", "run")
    assert_same_state("unbroken", "run")
    assert logged in Path("run/log.jsonl").read_text()
    assert Run(Path("run")).record.recipe.transition.generator_clip == generator_clip
    assert 0 < tcgan.load("run").module.mapping.transition <= generator_clip
    assert "Reset: none" in cli(*command, "--init", "run").stderr
    monkeypatch.setattr(projected, "backbone", lambda: 1 / 0)  # sampling needs no download
    assert tcgan.load("run").info.pretrained == [projected.CREDIT]


def test_without_the_weights_the_default_falls_back_and_a_request_for_them_fails(cli, photos, monkeypatch):
    def unavailable(name):
        raise UnavailableError("No network.")

    monkeypatch.setattr(projected, "pretrained_timm", unavailable)
    command = ["train-gan", photos, "--kimg", 0.004, *SMALL]
    assert "pixels instead" in cli(*command, "--out", "run").stderr
    assert tcgan.load("run").info.pretrained == []
    assert "No network" in cli.refusal(*command, "--set", "model.discriminator=projected", status=1)


def test_the_class_loss_is_the_cross_entropy_of_a_linear_classifier_on_the_pooled_features():
    network = projected.Discriminator(StyleGan2(), ImageShape.of(16), 3).requires_grad_(False)
    rows = network.projection(torch.randn(4, 3, 16, 16))
    labels = [0, 2, 1, 2]
    pooled = rows[:, -576:].double().numpy()
    scaled = (pooled - pooled.mean(1, keepdims=True)) / np.sqrt(pooled.var(1, keepdims=True) + 1e-5) / 4
    logits = scaled @ network.class_embedding.weight.numpy().T + network.class_embedding.bias.numpy()
    expected = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[range(4), labels])
    assert network.class_loss(rows, torch.tensor(labels)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["gan", "diffusion"])
def test_the_devices_part_of_a_default_step_is_the_same_operations_on_the_same_shapes(photos, name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            steps[-1].append((function, [tensor.shape for tensor in args if isinstance(tensor, torch.Tensor)]))
            return function(*args, **(kwargs or {}))

    dataset = tcgan.prepare(photos)
    labels = dataset.labels("classes")
    recipe = resolve(Request(name, kimg=0.04, settings={"train.batch_size": 6, "data.mirror": True}), dataset)
    trainer = build_trainer(describe_model(recipe, dataset, labels, ()), dataset, labels)
    trainer.step()  # the optimisers make their state
    steps = []
    for _ in range(4):  # past an epoch's end, and through the transition
        prepared = trainer.prepare()
        steps.append([])
        with Recorder():
            trainer.execute(prepared)
        trainer.conclude()
    assert len(steps[0]) > 100
    assert all(step == steps[0] for step in steps)
