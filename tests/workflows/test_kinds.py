"""Transparent, rectangular and masked images, from training to export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tcgan
from tcgan.config.request import Request
from tcgan.config.shape import ImageShape
from tcgan.models.families import family_named
from tcgan.models.family import Circumstances
from tcgan.models.gan import projected
from tcgan.models.gan.losses import margin_penalty
from tcgan.models.gan.warp import warp
from tcgan.models.planes import for_other_tools, is_translucent
from tcgan.workflows.sample.boxes import boxes_of
from tests.helpers import (
    ON_LATENTS,
    TINY_GAN,
    TINY_RESNET,
    TINY_UNET,
    final_state,
    pixels_of,
    put,
    settings,
    sprite,
    write_defects,
)

SCORES = "--features", "pixels", "--samples", 8, "--metric", "kid", "variety", "copies"


@pytest.fixture
def sprites():
    for number in range(6):
        put(f"sprites/{'ab'[number % 2]}/{number}.png", sprite(number, (48, 32), "red"))
    return "sprites"


def check_run(cli, run, size):
    """Sample and score a run on sprites."""
    folder = Path(cli.json("sample", run, "--per-class", 4, "--keep-copies")["path"])
    with Image.open(folder / "a/0.png") as image:
        assert (image.mode, image.size) == ("RGBA", size)
    assert np.isfinite(cli.json("eval", run, *SCORES)["scores"]["kid"])
    assert cli.json("eval", "--real", "sprites", "--fake", folder, *SCORES)["protocol"]["counts"]["fake"] == 8


def test_a_gan_on_transparent_rectangles(cli, sprites):
    regularised = settings("loss.path_length_weight=2", "ada.horizon_kimg=0.001", "ada.target=0")
    run = cli.json("train-gan", sprites, "--kimg", 0.024, *TINY_GAN, *regularised)["run"]
    check_run(cli, run, (48, 32))
    assert cli.json("sample", run, "--interpolate", "classes", "--count", 1)["images"] == 48
    onnxruntime = pytest.importorskip("onnxruntime")
    tcgan.export(run, "onnx", "model.onnx")
    z = np.random.RandomState(3).randn(1, 16).astype(np.float32)
    (theirs,) = onnxruntime.InferenceSession("model.onnx").run(None, {"z": z, "labels": np.array([0])})
    ours = np.asarray(tcgan.load(run, noise="const").generate(classes=["a"], seed=3, keep_copies=True)[0])
    difference = np.abs((theirs[0].transpose(1, 2, 0) + 1) * 127.5 - ours)
    assert difference[:, :, 3].max() <= 1
    assert difference[ours[:, :, 3] > 128].max() <= 4


@pytest.mark.parametrize(("words", "size"), [(TINY_UNET, (48, 32)), ([*ON_LATENTS, "--resolution", "96x64"], (96, 64))])
def test_diffusion_on_transparent_rectangles(cli, sprites, stand_in, words, size):
    run = cli.json("train-dm", sprites, "--kimg", 0.008, *words)["run"]
    check_run(cli, run, size)
    tcgan.export(run, "diffusers", "exported")
    pipeline = DiffusionPipeline.from_pretrained("exported", trust_remote_code=True)
    (image,) = pipeline(class_labels=["a"], num_inference_steps=2).images
    assert (image.mode, image.size) == ("RGBA", size)


@pytest.mark.parametrize("resolution", ["48x32", "16x80", 48])
def test_the_projected_discriminator_takes_any_shape_with_a_mask(cli, hub, resolution):
    hub(projected.backbone)
    words = "--resolution", resolution, "--kimg", 0.004, *TINY_GAN, *settings("model.discriminator=projected")
    (image,) = tcgan.load(cli.json("train-gan", write_defects("plates"), *words)["run"]).generate(keep_copies=True)
    assert (image.mode, image.info["mask"].size) == ("L", image.size)


def test_the_projected_gan_learns_where_no_sprite_reaches(cli, hub, sprites):
    hub(projected.backbone)
    run = cli.json("train-gan", sprites, "--kimg", 0.008, *TINY_GAN, *settings("model.discriminator=projected"))["run"]
    coverage = final_state(run)["objective.coverage"]
    assert ((coverage > 0).numpy() == np.any([np.asarray(sprite(n, (48, 32)))[:, :, 3] for n in range(6)], 0)).all()
    inside = torch.where(coverage > 0, 1.0, -1.0).expand(2, 4, -1, -1)
    assert (margin_penalty(inside, coverage), margin_penalty(inside.abs(), coverage)) == (0, 2)


def test_networks_that_need_a_size_say_so(cli, sprites):
    words = sprites, "--resolution", "48x32", "--kimg", 0.004
    assert "--resolution 32" in cli.refusal("train-gan", *words, "--recipe", "methods/biggan")
    assert "multiples of 32" in cli.refusal(
        "train-dm", sprites, "--resolution", "80x64", *settings("model.multipliers=[1, 1, 1, 1, 1]")
    )


def test_an_encoder_sees_the_colours_alone(cli, sprites):
    assert cli.json("cluster", sprites, "--k", 2, "--encoder", "moco", "--kimg", 0.008, *TINY_RESNET)["name"]


def test_samples_come_with_masks_and_boxes_that_are_never_lost(cli):
    run = cli.json("train-gan", write_defects("plates"), "--kimg", 0.004, *TINY_GAN)["run"]
    words = "sample", run, "--out", "drawn", "--per-class", 2, "--keep-copies"
    cli.json(*words, "--boxes", "coco")
    cli.json(*words, "--boxes", "coco", "--seed", 2)
    cli.json(*words, "--boxes", "yolo")
    coco = json.loads(Path("drawn/annotations.json").read_text())
    assert (len(coco["images"]), Path("drawn/classes.txt").read_text()) == (8, "good\nspot\n")
    for image in coco["images"]:
        stem = f"drawn/{image['file_name'][:-4]}"
        boxes = [list(box[:4]) for box in boxes_of(pixels_of(f"{stem}_mask.png") > 0)]
        assert [row["bbox"] for row in coco["annotations"] if row["image_id"] == image["id"]] == boxes
        lines = np.array(Path(f"{stem}.txt").read_text().split(), float).reshape(-1, 5)[:, 1:] * 64
        assert np.allclose(
            np.hstack([lines[:, :2] - lines[:, 2:] / 2, lines[:, 2:]]), np.reshape(boxes, (-1, 4)), atol=1e-3
        )
    assert coco["annotations"]
    assert cli.json("prepare", "drawn")["extra"] == "mask"
    Path("drawn/spot/0.txt").write_text("corrected")
    assert "holds other boxes" in cli.refusal(*words, "--boxes", "yolo")


def test_boxes_need_masks_and_ignore_specks(cli, trained):
    assert "draws masks" in cli.refusal("sample", "--boxes", "yolo")
    is_marked = np.zeros((8, 12), bool)
    is_marked[1:3, 4:9] = is_marked[7, 0] = True
    assert boxes_of(is_marked) == [(4, 1, 5, 2, 10)]


def test_nearly_transparent_is_transparent_and_edges_keep_their_colour():
    alpha = torch.tensor([0.05, 0.5, 0.95])
    drawn = torch.stack([alpha, -alpha, -alpha, 2 * alpha - 1]).view(1, 4, 1, 3)
    assert torch.allclose(
        for_other_tools(drawn, "alpha")[0, :, 0].T, torch.tensor([[0, 0, 0, -1.0], [1, -1, -1, 0], [1, -1, -1, 1]])
    )


def test_haze_is_removed_from_cut_outs_and_kept_in_smoke():
    smoke = torch.full((1, 4, 8, 8), -0.4)
    cut_out = -torch.ones(1, 4, 8, 8)
    cut_out[:, 3, :4] = 1
    cut_out[:, 3, 4] = -0.4
    assert (is_translucent(smoke), is_translucent(cut_out)) == (True, False)
    assert for_other_tools(smoke, "alpha", translucent=True)[:, 3].mean() == pytest.approx(-0.4, abs=0.03)
    assert (for_other_tools(smoke, "alpha")[:, 3] == -1).all()
    assert (for_other_tools(cut_out, "alpha")[:, 3, 4] > -1).all()


def test_a_warp_moves_a_rectangle_by_pixels():
    images = torch.nn.functional.interpolate(torch.randn(1, 2, 4, 6), (32, 48), mode="bicubic")
    moved = warp(images, np.array([[[1, 0, 5.0], [0, 1, 2], [0, 0, 1]]]))
    assert torch.allclose(moved[:, :, :-2, :-5], images[:, :, 2:, 5:], atol=0.01)


def test_a_run_on_a_folder_that_now_prepares_otherwise_still_resumes(cli, sprites):
    """The earlier rules made squares on white, and recorded neither."""
    dataset = tcgan.prepare(sprites, resolution=32, background="white")
    record = dataset.path / "tcgan-dataset.json"
    stored = json.loads(record.read_text())
    del stored["origin"]["rules"], stored["origin"]["selection"]["background"]
    record.write_text(json.dumps(stored))
    words = "--kimg", 0.004, *TINY_GAN
    run = cli.json("train-gan", dataset.path, *words)["run"]
    assert cli.json("train-gan", sprites, *words)["run"] == run
    assert cli.json("prepare", sprites, "--resolution", 32)["extra"] == "alpha"
    assert tcgan.load(cli.json("train-gan", sprites, *words, "--seed", 1)["run"]).info.extra == "alpha"


@given(st.integers(1, 64), st.integers(1, 64), st.sampled_from(["gan", "diffusion"]), st.booleans())
def test_the_defaults_fit_every_size(width, height, family, on_latents):
    shape = ImageShape(16 * height, 16 * width, 4)
    space = "latents" if on_latents and shape.short_side >= 64 else "pixels"
    asked = {"diffusion.space": space} if family == "diffusion" else {"model.discriminator": "pixels"}
    chosen = family_named(family).default_settings(Circumstances(shape, "alpha", 100, 200, True, 1, asked, {}))
    recipe = Request(family, settings=asked).resolve(chosen)
    recipe.check_fit(shape)
    assert recipe.is_on_latents == (asked.get("diffusion.space") == "latents")
