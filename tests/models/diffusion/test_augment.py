"""The augmentation does to each image exactly what it tells the network."""

import numpy as np
import pytest
import torch

from tcgan.models.diffusion.augment import PARAMETERS, augment, augment_latents
from tests.helpers import TINY_UNET, final_state

SIDE = 32


def test_each_image_moves_by_the_parameters_that_are_reported():
    axis = (2 * torch.arange(SIDE) + 1) / SIDE - 1
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    moved, told = augment(coordinates.expand(300, -1, -1, -1), 0.5)
    checked = 0
    for image, (scale, aspect, right, down, mirrored, upended, cos, sin) in zip(moved, told.numpy(), strict=True):
        stretch = np.diag(
            [2 ** (0.2 * (scale + aspect)) * (1 - 2 * mirrored), 2 ** (0.2 * (scale - aspect)) * (1 - 2 * upended)]
        )
        shift = np.round(SIDE / 8 * np.array([[right], [down]])) * 2 / SIDE
        source = np.array([[cos + 1, -sin], [sin, cos + 1]]) @ stretch @ coordinates.flatten(1).numpy() + shift
        is_inside = np.abs(source).max(axis=0) < 0.8  # beyond that the image is reflected
        np.testing.assert_allclose(image.flatten(1)[:, is_inside], source[:, is_inside], atol=0.01)
        checked += is_inside.sum()
    assert checked > 100_000


def test_transforms_fire_at_their_chance_and_untouched_images_report_zeros():
    images = torch.rand(4000, 1, 8, 8)
    moved, told = augment(images, 0.2)
    assert told.shape == (4000, PARAMETERS)
    assert (told != 0).float().mean(dim=0).tolist() == pytest.approx([0.2] * 5 + [0.1, 0.2, 0.2], abs=0.02)
    is_untouched = (told == 0).all(dim=1)
    assert is_untouched.float().mean() == pytest.approx(0.8**5 * 0.9, abs=0.03)
    torch.testing.assert_close(moved[is_untouched], images[is_untouched])


def test_latents_are_only_rearranged_until_the_strength_passes_a_half():
    latents = 3 * torch.randn(400, 4, 16, 16)
    moved, told = augment_latents(latents, 0.5)
    assert not told[:, 5:].any()
    for before, after, (mirrored, upended, transposed, right, down, *_) in zip(latents, moved, told, strict=True):
        padded = np.pad((before.mT if transposed else before), [(0, 0), (16, 16), (16, 16)], "symmetric")
        top, left = 16 + round(2 * float(down)), 16 + round(2 * float(right))
        window = padded[:, top : top + 16, left : left + 16][:, :: -1 if upended else 1, :: -1 if mirrored else 1]
        np.testing.assert_allclose(after, window, atol=1e-3)
    assert told[:, :3].mean() == pytest.approx(0.4, abs=0.05)
    assert not augment_latents(latents, 0.0)[1].any()
    assert augment_latents(latents, 1.0)[1][:, 7].mean() == pytest.approx(0.5, abs=0.08)


def test_training_learns_an_embedding_of_the_augmentations(cli, photos):
    command = ["train-dm", photos, *TINY_UNET, "--set", "diffusion.augment=0.5", "--kimg", 0.016, "--out", "run"]
    before = final_state(cli.json(*command)["run"])["objective.hints.weight"]
    after = final_state(cli.json(*command, "--set", "train.total_kimg=0.024")["run"])["objective.hints.weight"]
    assert (before != after).any(dim=0).all()
