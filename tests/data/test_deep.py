"""Images of more than 8 bits."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import tcgan
from tcgan.data.deep import bounds_of
from tests.helpers import picture

COLOUR = np.asarray(picture(0, (32, 32)))
GREY = np.linspace(0, 255, 1024).round().reshape(32, 32).astype(np.uint8)


def prepared(*arrays, window=None, **options):
    Path("deep").mkdir(exist_ok=True)
    for number, values in enumerate(arrays):
        tifffile.imwrite(f"deep/{number}.tif", values, **options)
    return tcgan.prepare("deep", window=window)


def assert_close(dataset, expected):
    assert np.abs(dataset.pixels()[0].squeeze().astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (GREY / np.float32(250), {}),
        (GREY.astype("u2") * 257, {"compression": "lzw"}),
        (GREY.astype("u2") * 2 + 29_000, {"byteorder": ">"}),
        (GREY.astype("i2") * 8 - 1000, {"bigtiff": True}),
        (65535 - GREY.astype("u2") * 257, {"photometric": "miniswhite"}),
        (np.rot90(GREY).astype("f8"), {"extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_any_range_of_greys_gets_full_contrast(values, options):
    assert_close(prepared(values, **options), GREY)


@pytest.mark.parametrize("stray", [-9999, 1e30, np.nan, np.inf, -3.4e38])
@pytest.mark.parametrize("rows", [1, 12])
def test_hot_and_missing_pixels_do_not_flatten_the_set(stray, rows):
    values = GREY.astype("f4")
    values[10 : 10 + rows, :rows] = stray
    dataset = prepared(values)
    assert dataset.manifest.window == (0, 255)
    assert (dataset.pixels()[0, :, 16:, 0] == GREY[:, 16:]).all()


def test_a_declared_value_for_no_data_is_black_however_near_it_lies():
    values = GREY.astype("u2") + 100
    values[5] = 400
    dataset = prepared(values, extratags=[(42113, "s", 0, "400")])
    assert (dataset.manifest.window, dataset.pixels()[0, 5].max()) == ((100, 355), 0)


@pytest.mark.parametrize("planar", [False, True])
def test_deep_colour_stays_in_colour(planar):
    values = COLOUR.astype("u2") * 16
    options = {"planarconfig": "separate"} if planar else {}
    assert_close(prepared(values.transpose(2, 0, 1) if planar else values, photometric="rgb", **options), COLOUR)


def test_float_colour_and_twelve_bits_in_a_png():
    assert_close(prepared(COLOUR / np.float32(255), photometric="rgb"), COLOUR)
    Path("png").mkdir()
    Path("png/0.png").write_bytes(imagecodecs.png_encode(COLOUR.astype("u2") * 16))
    assert_close(tcgan.prepare("png"), COLOUR)


def test_the_window_is_shown_and_can_be_set(cli):
    prepared(GREY.astype("u2") * 4)
    assert "from 0 to 1023" in cli("prepare", "deep", "--overwrite").stderr
    assert_close(tcgan.prepare("deep", window=(0, 2040)), GREY / 2)
    assert "a higher one for white" in cli.refusal("prepare", "deep", "--window", 5, 5)


def test_many_bands_are_unsupported_and_not_damaged(cli):
    prepared(GREY.astype("u2"))
    tifffile.imwrite("deep/bands.tif", np.zeros((32, 32, 13), "u2"), photometric="minisblack", planarconfig="contig")
    Path("deep/scene.exr").write_bytes(b"v/1\x01")
    assert ["not supported" in remark["reason"] for remark in cli.json("prepare", "deep")["skipped"]] == [True] * 2
    Path("set.7z").write_bytes(b"7z")
    assert "not supported" in cli.refusal("prepare", "set.7z")


@given(st.floats(-1e4, 1e4), st.floats(0.01, 1e3), st.integers(0, 99))
def test_bounds_follow_any_offset_and_gain(offset, gain, seed):
    values = np.random.default_rng(seed).uniform(size=1000) * gain + offset
    assert bounds_of(values) == (values.min(), values.max())
