"""Transparency, rectangles, masks and patches in `prepare`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tcgan
from tcgan.data import patches
from tcgan.system.pixels import to_image
from tests.helpers import picture, put, sprite, textured, write_classes, write_defects


def test_white_icons_keep_their_shapes_unless_they_are_flattened(cli):
    for number in range(6):
        put(f"icons/{number}.png", sprite(number))
    dataset = tcgan.prepare("icons", strict=True)
    for pixels, name in zip(dataset.pixels(), dataset.files(), strict=True):
        expected = np.asarray(sprite(int(name[0])))
        assert (np.asarray(to_image(pixels, "alpha")) == expected * (expected[:, :, 3:] > 0)).all()
    flat = tcgan.prepare("icons", background="336699").pixels()
    assert (flat.shape[3], flat[0, 0, 0].tolist()) == (3, [0x33, 0x66, 0x99])
    assert "colour's name" in cli.refusal("prepare", "icons", "--background", "blurple")


def test_hidden_colours_never_bleed_into_edges_and_padding_is_transparent():
    put("icons/0.png", sprite(1, (62, 31), "red"))
    put("icons/1.png", size=(62, 31))
    dataset = tcgan.prepare("icons", resolution=32, fit="pad")
    assert not dataset.pixels()[:, :8, :, 3].any()
    image = np.asarray(to_image(dataset.pixels()[list(dataset.files()).index("0.png")], "alpha")).astype(int)
    assert np.abs(image[image[:, :, 3] > 32][:, :3] - [255, 0, 0]).max() <= 12
    assert (tcgan.prepare("icons", resolution=32, fit="pad", background="white").pixels()[:, :8] == 255).all()


def test_a_stray_transparent_image_is_flattened_and_named():
    photos = write_classes(Path("photos"), {"all": 30})
    put(photos / "all/logo.png", sprite(0, colour="red"))
    manifest = tcgan.prepare(photos).manifest
    assert (manifest.extra, [remark.file for remark in manifest.altered]) == (None, ["all/logo.png"])
    assert manifest.fingerprint == tcgan.prepare(photos, background="white").manifest.fingerprint


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(96, 64)], "96x64"),
        ([(48, 48)], 48),
        ([(300, 200), (330, 220)], "192x128"),
        ([(75, 100)], "64x80"),
        ([(96, 64), (64, 96)], 64),
    ],
)
def test_a_shared_shape_is_kept(sizes, expected):
    for number, size in enumerate(sizes * 2):
        put(f"set/{number}.png", size=size)
    assert tcgan.prepare("set").manifest.resolution == expected


def test_a_rectangle_is_cropped_from_the_centre_however_it_is_typed(cli):
    put("set/0.png", picture(0, (48, 48)))
    assert (tcgan.prepare("set", resolution="48 × 16").pixels()[0] == np.asarray(picture(0, (48, 48)))[16:32]).all()
    assert cli.json("prepare", "set", "--resolution", "48X16")["path"] == "data/set-48x16px"
    assert "multiples of 16" in cli.refusal("prepare", "set", "--resolution", "100x64")


def test_pixel_art_gains_no_colours():
    put("art/0.png", textured(0, (8, 8)))
    pixels = tcgan.prepare("art", resolution=32, resample="nearest").pixels()[0]
    assert (pixels == np.asarray(textured(0, (8, 8))).repeat(4, 0).repeat(4, 1)).all()


@pytest.mark.parametrize(
    "masks",
    [
        "{folder}/{number}.png",
        "{folder}/{number}_mask.png",
        "{root}/mask/{label}/{number}.png",
        "{root}/ground_truth/{label}/{number}_gt.bmp",
    ],
)
def test_masks_are_paired_and_patches_hold_what_they_mark(masks):
    source = shutil.make_archive("plates", "gztar", ".", write_defects("mask_set", masks=masks))
    dataset = tcgan.prepare(source, resolution=32)
    manifest = dataset.manifest
    assert (manifest.classes, manifest.extra, manifest.skipped) == ({"good": 4, "spot": 4}, "mask", [])
    grey, marks = np.moveaxis(dataset.pixels(), 3, 0)
    assert (marks > 0).sum(axis=(1, 2)).tolist() == [0] * 4 + [48] * 4
    assert grey[marks > 0].max() < 64 < grey[marks == 0].min()


def test_masks_can_be_dropped_ignored_named_or_resized_whole(cli):
    write_defects("set", masks="{root}/drawn/{label}/{number}.png")
    assert cli.json("prepare", "set", "--masks", "drawn", "--patches", 0)["resolution"] == "96x64"
    write_defects("beside")
    dropped, ignored = (cli.json("prepare", "beside", "--masks", choice) for choice in ("drop", "none"))
    assert (dropped["images"], dropped["extra"], ignored["images"]) == (8, None, 16)


def test_photographs_of_masks_and_second_formats_are_not_masks():
    write_classes(Path("faces"), {"with_mask": 3, "without": 3}, draw=textured)
    assert tcgan.prepare("faces").manifest.classes == {"with_mask": 3, "without": 3}
    for suffix in (".jpg", ".png"):
        write_classes(Path("twice"), {"a": 3}, suffix)
    assert tcgan.prepare("twice").manifest.images == 6


def test_a_missing_or_misshapen_mask_is_named(cli):
    write_defects("set")
    Path("set/images/spot/0.png").unlink()
    put("set/images/spot/1.png", Image.new("L", (64, 64)))
    reasons = [remark["reason"] for remark in cli.json("prepare", "set")["skipped"]]
    assert reasons == ["has no mask", "its mask has another shape (64 × 64 px)"]


def test_mvtec_trains_on_its_defects_and_says_so(cli):
    for folder in ("train/good", "test/good", "test/crack", "test/hole"):
        for number in range(3):
            put(f"bottle/{folder}/00{number}.png", textured((folder, number)))
            if "good" not in folder:
                put(f"bottle/ground_truth/{folder[5:]}/00{number}_mask.png", sprite(number).getchannel("A"))
    result = cli("prepare", "bottle")
    assert "as in MVTec" in result.stderr
    assert "crack (3), good (3), hole (3)" in result.stdout
    assert "3 held out" in result.stdout
    assert cli.json("prepare", "bottle", "--masks", "drop")["images"] == 3


def test_patches_keep_the_scale_and_one_side_of_the_holdout():
    write_classes(Path("slides"), {"all": 4}, size=(100, 70), draw=textured)
    dataset = tcgan.prepare("slides", resolution=32, patches=5, holdout=0.25)
    files = list(dataset.files())
    assert (len(files), len(set(files[:15])), len(set(files[15:]) - set(files[:15]))) == (20, 3, 1)
    whole = np.asarray(Image.open(Path("slides", files[0])))
    windows = np.lib.stride_tricks.sliding_window_view(whole, (32, 32, 3))
    assert (windows == dataset.pixels()[0]).all(axis=(3, 4, 5)).sum() == 1


@given(st.integers(16, 80), st.integers(16, 80), st.integers(1, 9), st.integers(0, 999))
def test_patches_lie_inside_the_image_and_touch_a_mark(width, height, count, seed):
    random = np.random.default_rng(seed)
    is_marked = np.zeros((height, width), bool)
    top, left = random.integers((height, width))
    is_marked[top : top + random.integers(1, 60), left : left + random.integers(1, 60)] = True
    around = patches.around(is_marked, (16, 12), count, random)
    for left, top in around + patches.spread((width, height), (16, 12), count, random):
        assert is_marked[top : top + 12, left : left + 16].shape == (12, 16)
    assert all(is_marked[top : top + 12, left : left + 16].any() for left, top in around)
