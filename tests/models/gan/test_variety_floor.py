"""The push between fakes that are more alike than their class's real images."""

import numpy as np
import pytest
import torch

from tcgan.config.request import Request
from tcgan.config.shape import ImageShape
from tcgan.models.gan.objective import GanObjective
from tcgan.models.gan.variety_floor import VarietyFloor
from tcgan.training.batches import IMAGE, Batches, PixelPlane


def batches_of(pixels, labels):
    return Batches({IMAGE: PixelPlane(pixels)}, np.array(labels), 4, False, 0)


def fitted(pixels, labels):
    batches = batches_of(pixels, labels)
    floor = VarietyFloor(max(labels) + 1)
    floor.fit(batches)
    return floor, batches.gather(batches.rows, np.zeros_like(batches.rows))


def noise(count, shape=(8, 8, 3)):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), dtype=np.uint8)


@pytest.mark.parametrize("shape", [(8, 8, 1), (16, 24, 3), (32, 32, 4)])
@pytest.mark.parametrize("classes", [1, 4])
def test_real_variety_costs_next_to_nothing_and_one_picture_for_all_costs_the_most(shape, classes):
    floor, real = fitted(noise(40, shape), [number % classes for number in range(40)])
    assert floor(real.images, real.labels) < 0.03
    assert floor(real.images[:1].expand_as(real.images), real.labels) == pytest.approx(1, abs=0.01)


def test_another_exposure_of_one_picture_is_no_variety():
    floor, real = fitted(noise(20), [0] * 20)
    relit = real.images[:1] * torch.linspace(0.7, 1, 20).view(-1, 1, 1, 1) + torch.randn(20, 3, 1, 1)
    assert floor(relit, real.labels) > 0.95


def test_classes_without_variety_of_their_own_are_not_pushed_and_neither_are_strangers():
    pixels = noise(21)
    pixels[10:20] = pixels[10]
    floor, real = fitted(pixels, [0] * 10 + [1] * 10 + [2])
    alike = real.images[:1].repeat(5, 1, 1, 1).requires_grad_()
    sameness = floor(alike, torch.tensor([0, 1, 1, 2, 2]))
    sameness.backward()
    assert (sameness.item(), alike.grad.abs().max().item()) == pytest.approx((0, 0), abs=1e-6)


def test_a_generator_without_labels_that_draws_one_layout_is_pushed_to_vary():
    settings = {"model.channel_max": 8, "ada.transforms": [], "loss.variety_weight": 100}
    objective = GanObjective(Request(recipe="base/auto-gan", settings=settings).draft, ImageShape.of(16, 3), [])
    batches = batches_of(noise(16, (16, 16, 3)), [0] * 16)
    objective.fit(batches)
    optimizer = torch.optim.Adam(objective.generator.parameters(), 0.02)
    shortfalls = []
    for step in range(30):
        loss, stats = objective.generator_loss(batches.at(step))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        shortfalls.append(stats["sameness"].item())
    assert np.mean(shortfalls[-5:]) < np.mean(shortfalls[:5]) / 2
