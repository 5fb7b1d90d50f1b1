"""The anchored GAN: its prior over sketches, its anchors, and the commands on it."""

import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tcgan
from tcgan.config.request import Request
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.models.gan import anchored
from tcgan.models.gan.diff_augment import Augmentation, diff_augment
from tcgan.models.gan.prior import FEWEST_IMAGES, Prior, principal_axes
from tcgan.runs.model_file import ModelInfo, load_tensors
from tcgan.runs.run import find_model
from tcgan.workflows.train.assembly import build_trainer, describe_model
from tcgan.workflows.train.defaults import resolve
from tests.helpers import assert_same_state, during_step, settings, textured, write_classes

pytestmark = pytest.mark.usefixtures("random_backbone")

SMALL = settings("model.channel_max=8", "train.batch_size=4", "train.check_samples=0", "train.snapshot_every_kimg=1")
SMALL += settings("model.generator=anchored")
GRID = ImageShape(2, 2, 3)


@pytest.fixture
def textures():
    return write_classes(Path("textures"), {"cat": 8, "dog": 8}, size=(64, 64), draw=textured)


def fitted(sketches, labels, components):
    prior = Prior(GRID, components, int(labels.max()) + 1)
    prior.fit(sketches, labels, views=1)
    return prior


@given(st.integers(2, 20), st.integers(2, 20), st.integers(1, 24))
def test_principal_axes_are_the_singular_vectors_whichever_side_is_longer(count, width, wanted):
    rows = torch.randn(count, width, dtype=torch.float64, generator=torch.Generator().manual_seed(count * width))
    deviations, axes = principal_axes(rows, wanted)
    _, values, vectors = torch.linalg.svd(rows, full_matrices=False)
    rank = min(count, width, wanted)
    torch.testing.assert_close(deviations[:rank], values[:rank] / count**0.5)
    torch.testing.assert_close((axes[:rank] * vectors[:rank]).sum(dim=1).abs(), torch.ones(rank).double())
    assert axes.shape == (wanted, width)
    assert not axes[rank:].any()


def test_the_prior_has_each_classs_mean_and_covariance_and_its_codes_are_standard_normal():
    labels = torch.arange(20_000) % 2
    means = torch.randn(2, 12)
    roots = torch.randn(2, 12, 12) / 8 + torch.eye(12)
    sketches = means[labels] + (torch.randn(len(labels), 1, 12) @ roots[labels])[:, 0]
    prior = fitted(sketches, labels, components=12)
    drawn = prior(torch.randn(len(labels), 12), labels)
    codes = prior.codes_near(sketches, labels, torch.randn(len(labels), 12), deviation=0.6)
    for label in range(2):
        own = labels == label
        torch.testing.assert_close(drawn[own].mean(dim=0), means[label], atol=0.08, rtol=0)
        torch.testing.assert_close(drawn[own].t().cov(), roots[label].t() @ roots[label], atol=0.1, rtol=0)
        torch.testing.assert_close(codes[own].t().cov(), torch.eye(12), atol=0.06, rtol=0)
    exact = prior.codes_near(sketches, labels, codes, deviation=0)
    torch.testing.assert_close(prior(exact, labels), sketches, atol=1e-3, rtol=0)


@pytest.mark.parametrize("images", [1, FEWEST_IMAGES - 1])
def test_the_prior_of_a_few_images_holds_nothing_of_them(images):
    labels = torch.zeros(images, dtype=torch.int64)
    prior = fitted(torch.randn(images, 12), labels, components=6)
    for name, blank in Prior(GRID, 6, 1).state_dict().items():
        assert torch.equal(prior.state_dict()[name], blank)
    noise = torch.randn(images, 6)
    assert torch.equal(prior.codes_near(torch.randn(images, 12), labels, noise, 0.3), noise)


def test_a_rare_class_shares_the_others_gaussian_and_no_code_gives_a_training_images_sketch():
    sketches = torch.randn(9, 12)
    labels = torch.tensor([0] * 8 + [1])
    prior = fitted(sketches, labels, components=12)
    torch.testing.assert_close(prior.embedding.means[1], sketches.mean(dim=0))
    torch.testing.assert_close(prior.embedding.roots[1], torch.eye(12))
    assert prior.basis.any(dim=1).sum() == 4
    nearest = prior(prior.codes_near(sketches, labels, torch.zeros(9, 12), 0), labels)
    assert (nearest - sketches).norm(dim=1).min() > 0.1


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 4))
def test_the_generator_draws_any_shape(height, width, channels):
    shape = ImageShape(16 * height, 16 * width, channels)
    generator = anchored.Generator(StyleGan2(channel_max=2, latent_dim=4), shape, 2)
    assert generator(torch.randn(1, 4), torch.tensor([1])).shape == (1, *shape.channels_first)


def test_two_batches_can_be_augmented_alike():
    images = torch.randn(6, 4, 16, 32)
    choices = Augmentation.drawn_for(images)
    assert torch.equal(diff_augment(images, choices), diff_augment(images, choices))
    assert not torch.equal(diff_augment(images, choices), diff_augment(images))


@pytest.mark.parametrize("micro_batch_size", [8, 4])
def test_anchored_fakes_start_near_their_images(micro_batch_size):
    def plain_colour(key, size):
        return Image.new("RGB", size, tuple(torch.randint(256, (3,)).tolist()))

    dataset = tcgan.prepare(write_classes(Path("plain"), {"all": 24}, size=(64, 64), draw=plain_colour))
    asked = {
        "model.generator": "anchored",
        "model.channel_max": 8,
        "train.batch_size": 8,
        "train.micro_batch_size": micro_batch_size,
    }
    recipe = resolve(Request("gan", settings=asked), dataset)
    labels = dataset.labels("none")
    trainer = build_trainer(describe_model(recipe, dataset, labels, ()), dataset, labels)
    batch = trainer.batches.at(0)
    errors = (trainer.objective._draw(batch)[0] - batch.images).abs().mean(dim=(1, 2, 3))
    assert errors[:4].mean() < errors[4:].mean() / 2
    assert all(value.isfinite() for value in trainer.step().values())


def test_a_rare_class_in_a_large_set_gets_its_own_gaussian(monkeypatch):
    monkeypatch.setattr("tcgan.models.gan.anchors._MOST_CELLS_FITTED", 1)
    dataset = tcgan.prepare(write_classes(Path("photos"), {"common": 200, "rare": 5}))
    recipe = resolve(Request("gan", settings={"model.generator": "anchored", "model.channel_max": 8}), dataset)
    labels = dataset.labels("classes")
    trainer = build_trainer(describe_model(recipe, dataset, labels, ()), dataset, labels)
    rare = trainer.batches.gather(np.arange(200, 205), np.zeros(5, int))
    mean = trainer.objective.sketcher(rare.images).mean(dim=0)
    assert (trainer.average.network.mapping.prior.embedding.means[1] - mean).norm() < 0.1 * mean.norm()


@pytest.mark.parametrize(
    ("resolution", "asked", "is_anchored"),
    [
        (128, {}, True),
        (512, {}, True),
        (64, {}, True),
        (48, {}, False),
        (128, {"model.generator": "stylegan2"}, False),
        (128, {"model.discriminator": "pixels"}, False),
        (128, {"loss.style_mixing": 0.5}, False),
        (128, {"transition.start_kimg": 40}, False),
        (16, {"model.generator": "anchored"}, True),
    ],
)
def test_it_is_the_default_unless_a_setting_is_about_another_network(resolution, asked, is_anchored):
    recipe = resolve(Request("gan", settings={"data.resolution": resolution, **asked}), None)
    recipe.check_fit(ImageShape.of(resolution))
    assert (recipe.is_anchored, recipe.optimizer.muon) == (is_anchored, is_anchored)


@pytest.mark.parametrize(
    ("asked", "side"),
    [({}, 128), ({"model.generator": "stylegan2"}, 32), ({"ada.target": 0.5}, 32), ({"transition.clip": 0.5}, 32)],
)
def test_a_laptop_takes_large_photographs_at_128_px_only_for_it(asked, side):
    photos = write_classes(Path("large"), {"cat": 3}, size=(300, 300))
    ((_, recipe),) = tcgan.dry_run(photos, settings=asked)
    assert (recipe.data.resolution, recipe.is_anchored) == (side, side == 128)


def test_settings_that_do_not_fit_it_are_refused(cli, textures):
    command = "train-gan", textures, "--resolution", 64, "--kimg", 0.004
    assert "projected" in cli.refusal(*command, *settings("model.generator=anchored", "model.discriminator=pixels"))
    assert "Muon" in cli.refusal(*command, *settings("model.generator=stylegan2", "optimizer.muon=true"))


def test_it_resumes_exactly_and_fine_tuning_fits_the_prior_to_the_new_images(cli, textures, monkeypatch):
    options = ["--resolution", 64, "--kimg", 0.024, "--mirror", *SMALL]
    cli.json("train-gan", textures, *options, "--out", "unbroken")
    during_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGTERM))
    cli.refusal("train-gan", textures, *options, "--out", "run", status=143)
    cli.json("train-gan", textures, *options, "--out", "run")
    assert_same_state("unbroken", "run")
    assert "Reset: none" in cli("train-gan", textures, *options, "--init", "run").stderr

    others = write_classes(Path("others"), {"cat": 6, "dog": 6}, size=(64, 64))
    cli.json("train-gan", others, *options, "--init", "run", "--out", "tuned")
    before, after = (load_tensors(find_model(Path(run))[0], ModelInfo, "model")[0] for run in ("run", "tuned"))
    assert torch.equal(before["sketcher/fine.axes"], after["sketcher/fine.axes"])
    assert not torch.allclose(before["mapping.prior.basis"], after["mapping.prior.basis"])


def test_its_model_mixes_styles_varies_pictures_and_exports_without_the_backbone(cli, textures, monkeypatch):
    run = cli.json("train-gan", textures, "--resolution", 64, "--kimg", 0.008, *SMALL)["run"]
    monkeypatch.setattr("tcgan.models.gan.projected.backbone", lambda *dtype: 1 / 0)
    monkeypatch.setattr("tcgan.models.gan.projector.STEPS", 3)
    model = tcgan.load(run)
    model.generate(1)[0].save("own.png")
    cli.json("sample", run, "--mix-styles", "--truncation", 0.5)
    cli.json("sample", run, "--like", "own.png", "--count", 2)

    onnxruntime = pytest.importorskip("onnxruntime")
    cli.json("export", run, "--format", "onnx", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    z, labels = torch.randn(3, 128), torch.tensor([0, 1, 1])
    (images,) = session.run(None, {"z": z.numpy(), "labels": labels.numpy()})
    np.testing.assert_allclose(images, model.sampler.network(z, labels).clamp(-1, 1), atol=1e-3)
