import signal
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, DiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import tcgan
from tcgan.config.shape import ImageShape
from tcgan.models.latents import autoencoder, kernels
from tcgan.models.latents.store import latent_planes
from tcgan.models.latents.views import reframed
from tcgan.models.loading import load_sampler
from tcgan.runs.run import Run
from tcgan.training.batches import FRAMING, IMAGE
from tests.helpers import ON_LATENTS, assert_same_state, during_step, picture, settings

SHAPE = ImageShape(8, 8, 4)


def latent_plane(*arguments, **options):
    return latent_planes(*arguments, **options)[IMAGE]


def images(*keys):
    return np.stack([picture(key, (64, 64)) for key in keys])


def as_tensor(pixels):
    return torch.tensor(pixels.copy()).permute(0, 3, 1, 2) / 127.5 - 1


@pytest.fixture
def encoded(monkeypatch):
    """Counts the images that pass through the encoder."""
    counts = []
    encode = autoencoder.Autoencoder.encode
    monkeypatch.setattr(autoencoder.Autoencoder, "encode", lambda self, x: counts.append(len(x)) or encode(self, x))
    return counts


@pytest.fixture
def command(stand_in, large_photos):
    return ["train-dm", large_photos, "--kimg", 0.08, *ON_LATENTS]


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4))
def test_folded_upsampling_is_exact(height, width, channels):
    convolution = nn.Conv2d(channels, 3, 3, padding=1)
    x = torch.randn(2, channels, height, width)
    expected = convolution(F.interpolate(x, scale_factor=2))
    torch.testing.assert_close(kernels.SubpixelUpsample(convolution)(x), expected, atol=1e-5, rtol=0)


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.integers(1, 4))
def test_winograds_convolution_is_exact_at_any_size(count, height, width, channels):
    convolution = nn.Conv2d(channels, 3, 3, padding=1).requires_grad_(False)
    x = torch.randn(count, channels, height, width)
    torch.testing.assert_close(kernels.WinogradConv(convolution)(x), convolution(x), atol=1e-4, rtol=0)


@pytest.mark.skipif(not kernels.has_fast_int8(), reason="This CPU has no VNNI")
@pytest.mark.parametrize(("offset", "spread"), [(0, 1), (5, 1), (-5, 1), (0, 1000), (0, 0)])
def test_eight_bit_convolutions_are_close_at_any_range(offset, spread):
    convolution = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    x = offset + spread * torch.randn(1, 32, 9, 7)
    assert (kernels.Int8Conv(convolution)(x) - convolution(x)).norm() <= 0.02 * convolution(x).norm()


def test_the_real_autoencoder_matches_diffusers_and_gives_images_back(hub):
    folder = hub(autoencoder.autoencoder_folder)
    stock = AutoencoderKL.from_pretrained(folder).requires_grad_(False)
    ours = autoencoder.load_autoencoder()
    x = as_tensor(images("real"))
    exact = stock.encode(x).latent_dist.mean
    latents = ours.encode(x).cpu()
    assert (latents / autoencoder.SCALE - exact).norm() < 0.1 * exact.norm()
    assert 0.3 < latents.std() < 0.8
    assert (ours.decode(exact * autoencoder.SCALE).cpu() - stock.decode(exact).sample).abs().mean() < 0.025
    quick = ours.decode(exact * autoencoder.SCALE, is_quick=True).cpu()
    assert 0.025 < (quick - stock.decode(exact).sample).abs().mean() < 0.04
    assert (ours.decode(latents).cpu() - x).abs().mean() < 0.08


def test_each_image_and_its_mirror_image_are_encoded_once(stand_in, encoded):
    coder = autoencoder.load_autoencoder()
    first = latent_plane(coder, images("a", "b", "a"), SHAPE, mirror=False)
    assert sum(encoded) == 2
    second = latent_plane(coder, images("new", "b", "a"), SHAPE, mirror=True)
    assert sum(encoded) == 2 + 1 + 3
    plain, mirrored = second.take(np.array([2, 2]), np.array([0, 1]))
    assert torch.equal(plain, first.take(np.array([0]), np.array([0]))[0])
    assert torch.equal(mirrored, coder.encode(as_tensor(images("a")[:, :, ::-1]))[0].half().float())


def test_views_depend_on_their_image_alone_and_are_told_of(stand_in, encoded):
    coder = autoencoder.load_autoencoder()
    first = latent_planes(coder, images("a", "b"), SHAPE, mirror=False, reframings=2)
    second = latent_planes(coder, images("b"), SHAPE, mirror=False, reframings=3)
    assert sum(encoded) == 2 * 3 + 1
    for name in (IMAGE, FRAMING):
        assert (first[name].values[:, 1] == second[name].values[:3, 0]).all()
    told = second[FRAMING].values[:, 0]
    assert not told[0].any()
    assert told[1:, :4].all()
    assert told[:, 4].tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("view", range(4))
def test_a_view_moves_the_centre_as_it_says_whether_or_not_it_is_mirrored(view):
    dot = np.zeros((1, 64, 96, 1), np.uint8)
    dot[:, 30:34, 46:50] = 255
    moved, ((zoom, turn, right, down, _),) = reframed(dot, view, mirror=True)
    found = np.argwhere(moved[0, :, :, 0] > 127).mean(axis=0) - (31.5, 47.5)
    expected = -complex(4.8 * right, 3.2 * down) * np.exp(-0.25j * turn) / 2 ** (0.2 * zoom)
    assert complex(*found[::-1]) == pytest.approx(expected, abs=0.6)


def test_a_sprites_views_are_transparent_beyond_its_frame():
    solid = np.full((1, 32, 32, 4), 255, np.uint8)
    views = np.concatenate([reframed(solid, view, mirror=True, has_alpha=True)[0] for view in range(4)])
    is_outside = (views == [128, 128, 128, 0]).all(axis=3)
    assert 0.05 < is_outside.mean() < 0.5
    assert (reframed(solid, 0, mirror=True)[0] == 255).all()


def test_encoding_goes_on_where_it_stopped(stand_in, encoded, monkeypatch):
    coder = autoencoder.load_autoencoder()
    pixels = images(*range(20))
    encode = autoencoder.Autoencoder.encode
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(autoencoder.Autoencoder, "encode", lambda *words: 1 / 0 if sum(encoded) > 17 else encode(*words))
        latent_plane(coder, pixels, SHAPE, mirror=False)
    encoded.clear()
    latent_plane(coder, pixels, SHAPE, mirror=False)
    assert sum(encoded) == 4


def test_a_damaged_cache_costs_only_time(stand_in, caplog):
    coder = autoencoder.load_autoencoder()
    before = latent_plane(coder, images(1, 2), SHAPE, mirror=False).values
    (cache,) = Path(".cache/latents").iterdir()
    cache.write_bytes(b"not a database" * 100)
    with pytest.raises(sqlite3.DatabaseError):
        sqlite3.connect(cache).execute("SELECT * FROM latents")
    assert (latent_plane(coder, images(1, 2), SHAPE, mirror=False).values == before).all()


def test_a_run_resumes_exactly_on_either_side_of_its_guide(cli, command, monkeypatch):
    command += ["--mirror", *settings("diffusion.guide_kimg=0.04", "model.dropout=0.1", "diffusion.views_kimg=0.016")]
    cli.json(*command, "--out", "unbroken")
    for step in (4, 15):
        during_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGINT))
        cli.refusal(*command, "--out", "run", status=130)
    cli.json(*command, "--out", "run")
    assert_same_state("unbroken", "run")


def test_the_guide_is_the_average_at_its_point_and_travels_in_the_file(cli, command):
    result = cli.json(*command, *settings("diffusion.guide_kimg=0.04", "train.snapshot_every_kimg=0.04"))
    run = Run(Path(result["run"]))
    early, last = (load_file(run.snapshot_path(snapshot)) for snapshot in run.record.snapshots)
    for name in (name for name in last if "/" not in name):
        assert torch.equal(last[f"guide/{name}"], early[name])
    assert not torch.equal(last["last_conv.weight"], early["last_conv.weight"])
    in_run = np.array(tcgan.load(result["model"]).generate(2))
    shared = tcgan.load(Path(result["model"]).rename("shared.safetensors"))
    assert in_run.shape == (2, 64, 64, 3)
    assert (np.array(shared.generate(2)) == in_run).all()
    assert (np.array(shared.generate(2, autoguidance=1)) != in_run).any()


def test_an_image_depends_on_its_seed_and_class_alone(cli, command):
    sampler = load_sampler(Path(cli.json(*command)["model"]))
    many = sampler.generate(range(sampler.batch_size + 1), [1] * (sampler.batch_size + 1))
    assert (sampler.generate([9, sampler.batch_size], [0, 1])[1] == many[-1]).all()


def test_grey_images_stay_grey_and_init_stays_on_latents(cli, command, large_photos):
    source = cli.json(*command)["run"]
    Path("grey").mkdir()
    for number in range(4):
        picture(number, (64, 64)).convert("L").save(f"grey/{number}.png")
    result = cli(
        "train-dm",
        "grey",
        "--init",
        source,
        "--kimg",
        0.032,
        "--out",
        "tuned",
        *settings("train.snapshot_every_kimg=1", "train.check_samples=4"),
    )
    assert result.exit_code == 0
    assert "Reset: none" in result.stderr
    assert Run(Path("tuned")).record.recipe.is_on_latents
    cli.json("sample", "tuned", "--count", 1, "--steps", 2, "--out", "out")
    with Image.open(next(Path("out").glob("*/0.png"))) as image:
        assert (image.mode, image.size) == ("L", (64, 64))


@pytest.mark.parametrize(
    "network", [[], settings("model.kind=unet", "model.multipliers=[1,1]", "model.blocks=1", "model.norm_groups=2")]
)
def test_an_export_draws_the_same_pictures(cli, command, network):
    # Guidance and large updates amplify the rounding of bf16, so they are pinned.
    pinned = settings("optimizer.lr=0.02", "optimizer.muon=false", "sampling.autoguidance=2.5", "sampling.steps=6")
    model = cli.json(*command, *network, *pinned)["model"]
    card = Path(cli.json("export", model, "--format", "diffusers", "--out", "exported")["card"]).read_text()
    assert "sd-vae-ft-mse" in card.replace("\\", "")
    assert not any(
        "tcgan." in line for file in Path("exported").rglob("*.py") for line in file.read_text().splitlines()
    )
    pipeline = DiffusionPipeline.from_pretrained("exported", trust_remote_code=True)
    noise = torch.tensor(np.random.RandomState(5).randn(1, 4, 8, 8)).float()
    theirs = np.array(pipeline(class_labels=["dog"], latents=noise).images[0]).astype(int)

    def distance(exact=False, **options):
        sampler = load_sampler(Path(model), options)
        sampler.uses_bf16 &= not exact
        return np.abs(sampler.generate([5], [1])[0] - theirs).mean()

    assert distance() < 1.5
    assert distance(exact=True) < 0.01
    assert distance(autoguidance=1) > 3 * distance()


@pytest.mark.parametrize(("asked", "level"), [([], 20), (settings("diffusion.highest_level=80"), 80)])
def test_the_highest_level_travels_in_the_file_and_its_export(cli, command, asked, level):
    model = cli.json(*command, *asked)["model"]
    cli.json("export", model, "--format", "diffusers", "--out", "exported")
    assert load_sampler(Path(model)).process.highest_level == level
    assert DiffusionPipeline.from_pretrained("exported", trust_remote_code=True).scheduler.config.sigma_max == level


def test_what_cannot_train_on_latents_is_named(cli, photos, large_photos, monkeypatch):
    assert "64 px or more" in cli.refusal("train-dm", photos, *settings("diffusion.space=latents"))
    monkeypatch.setenv("TCGAN_AUTOENCODER", "nowhere")
    assert "lacks config.json" in cli.refusal("train-dm", large_photos, "--kimg", 0.01, *ON_LATENTS)
