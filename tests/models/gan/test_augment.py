"""ADA against slow, literal implementations in SciPy, and against its stated distributions."""

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from scipy.spatial.transform import Rotation

from tcgan.config.schema.gan import Ada
from tcgan.models.gan import augment as ada
from tcgan.models.gan.warp import LOW_PASS, warp

EVERYTHING = ["blit", "geometry", "color", "filter", "noise", "cutout"]


def draws(count, p, seed=0):
    return ada.Draws(np.random.default_rng(seed), count, p)


def literal_warp(plane, matrix):
    size = len(plane)
    padded = np.pad(plane, size - 1, mode="reflect")
    spread = np.zeros((2 * len(padded),) * 2)
    spread[::2, ::2] = padded
    doubled = signal.convolve2d(np.pad(spread, (6, 5)), 4 * np.outer(LOW_PASS, LOW_PASS), mode="valid")
    axis = np.arange(2 * (size + 6)) - (2 * (size + 6) - 1) / 2
    x, y = np.meshgrid((axis + 0.5) / 2, (axis + 0.5) / 2)
    source = 2 * np.einsum("ij,jhw->ihw", matrix[:2], np.stack([x, y, np.ones_like(x)])) - 0.5
    sampled = ndimage.map_coordinates(doubled, source[::-1] + (len(doubled) - 1) / 2, order=1, mode="grid-constant")
    return signal.correlate2d(sampled[1:-1, 1:-1], np.outer(LOW_PASS, LOW_PASS), mode="valid")[::2, ::2]


@pytest.mark.parametrize("p", [0.2, 1.0])
def test_warp_equals_the_literal_pipeline(p):
    images, drawn = torch.rand(40, 3, 16, 16), draws(40, p)
    maps = ada.blit_maps(drawn, 16) @ ada.geometry_maps(drawn, 16)
    expected = [literal_warp(image[1].numpy(), matrix) for image, matrix in zip(images, maps, strict=True)]
    np.testing.assert_allclose(warp(images, maps)[:, 1], expected, atol=2e-4)


def test_a_whole_pixel_shift_moves_pixels_exactly():
    images = torch.rand(1, 1, 16, 16)
    shifted = warp(images, np.array([[[1.0, 0, 2], [0, 1, -1], [0, 0, 1]]]))
    np.testing.assert_allclose(shifted[0, 0], np.pad(images[0, 0], 2, mode="reflect")[1:17, 4:20], atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_equals_the_five_transforms_in_turn(channels):
    matrix, offset = ada.color_maps(draws(20, 0.8), channels)
    same, v = draws(20, 0.8), np.ones(3) / np.sqrt(3)
    drawn = zip(same.normal(0.2), same.factor(0.5), same.choice(2), same.uniform(np.pi), same.factor(1), strict=True)
    for index, (brightness, contrast, flip, hue, saturation) in enumerate(drawn):
        start = np.random.default_rng(index).normal(size=channels)
        colour = (np.broadcast_to(start, 3) + brightness) * contrast
        colour = Rotation.from_rotvec(hue * v).apply(colour - 2 * flip * v * (v @ colour))
        colour = v * (v @ colour) + saturation * (colour - v * (v @ colour))
        np.testing.assert_allclose(matrix[index] @ start + offset[index, :, 0], colour[:channels], atol=1e-9)


def test_geometry_fires_at_its_stated_rates_and_strengths():
    blit, geometry = ada.blit_maps(draws(40_000, 0.4), 64), ada.geometry_maps(draws(40_000, 0.4), 64)
    assert (np.linalg.det(blit) < 0).mean() == pytest.approx(0.2, abs=0.01)
    assert (np.abs(blit[:, 0, 1]) > 0.5).mean() == pytest.approx(0.2, abs=0.01)
    assert np.abs(blit[:, :2, 2]).max() == pytest.approx(8)
    assert (geometry[:, 0, 1] != 0).mean() == pytest.approx(0.4, abs=0.01)
    singular = np.log2(np.linalg.svd(geometry[:, :2, :2], compute_uv=False))
    for octaves in (singular.mean(axis=1), (singular[:, 0] - singular[:, 1]) / 2):  # scale, then stretch
        assert np.mean(octaves**2) == pytest.approx(0.4 * 0.2**2, rel=0.05)
    shifts = np.linalg.solve(geometry[:, :2, :2], geometry[:, :2, 2:])
    assert np.mean(shifts**2) == pytest.approx(0.4 * 8**2, rel=0.05)


def test_the_filter_bank_splits_the_spectrum_into_octaves():
    bank = ada.filter_bank()
    np.testing.assert_allclose(bank.sum(axis=0), np.eye(43)[21], atol=1e-12)
    response = np.abs(np.fft.rfft(bank, 64))[:, [0, 6, 12, 32]]
    assert response.argmax(axis=0).tolist() == [0, 1, 2, 3]


def test_band_filtering_equals_scipys():
    images, gains = torch.rand(3, 3, 16, 16), ada.band_gains(draws(3, 1.0))
    for image, result, taps in zip(images, ada._filter_bands(images, gains), gains @ ada.filter_bank(), strict=True):
        rows = ndimage.correlate1d(image.numpy(), taps, axis=1, mode="mirror")
        np.testing.assert_allclose(result, ndimage.correlate1d(rows, taps, axis=2, mode="mirror"), atol=1e-4)


def test_noise_and_cutout_have_their_stated_sizes():
    ones = torch.ones(4000, 1, 16, 16)
    assert (ada.augment(ones, 0.5, ["noise"]) - 1).square().mean() == pytest.approx(0.5 * 0.1**2, rel=0.1)
    cut = (ada.augment(ones, 0.5, ["cutout"]) == 0).sum(dim=(1, 2, 3))
    assert (cut > 0).float().mean() == pytest.approx(0.5, abs=0.03)
    assert cut.max() == 64


def test_the_pipeline_has_correct_first_and_second_derivatives():
    def pipeline(images):
        torch.manual_seed(1)
        return ada.augment(images, 0.7, EVERYTHING)

    x, u, v = (torch.randn(6, 3, 16, 16, requires_grad=True) for _ in range(3))
    linear_part = pipeline(v) - pipeline(torch.zeros_like(v))
    (gradient,) = torch.autograd.grad(pipeline(x), x, u, create_graph=True)
    torch.testing.assert_close((gradient * v).sum(), (linear_part * u).sum(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(torch.autograd.grad(gradient, u, v)[0], linear_part, rtol=1e-3, atol=1e-4)


def test_the_controller_steps_toward_its_target_within_bounds():
    assert ada.adjusted_probability(0.1, 0.9, 256, Ada()) == pytest.approx(0.1 + 256 / 500_000)
    assert ada.adjusted_probability(0.1, 0.5, 256, Ada()) == pytest.approx(0.1 - 256 / 500_000)
    assert ada.adjusted_probability(0.0, 0.5, 256, Ada()) == 0
    assert ada.adjusted_probability(0.8, 0.9, 256, Ada(max_p=0.8)) == 0.8
