import colorsys
import math

import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional as F

from tcgan.config.recipe import build
from tcgan.config.schema.encoder import ResNetConfig
from tcgan.models.encoder import views
from tcgan.models.encoder.objective import Moco, moco_loss, simclr_loss
from tcgan.models.encoder.resnet import ResNet
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tcgan.training.trainer import Trainer


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_resnets_are_torchvisions_with_a_small_stem(depth):
    theirs = getattr(torchvision.models, f"resnet{depth}")().eval()
    theirs.conv1, theirs.maxpool, theirs.fc = torch.nn.Conv2d(3, 64, 3, 1, 1, bias=False), *[torch.nn.Identity()] * 2
    ours, images = ResNet(ResNetConfig(depth=depth), 3).eval(), torch.randn(2, 3, 16, 16)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    expected = theirs(images)
    assert (ours(images) - expected).norm() < 1e-4 * expected.norm()


def test_the_losses_equal_their_definitions():
    z, queue = F.normalize(torch.randn(6, 4)), F.normalize(torch.randn(5, 4))

    def cost(anchor, positive, negatives):
        scores = [math.exp(anchor @ other / 0.5) for other in (positive, *negatives)]
        return -math.log(scores[0] / sum(scores))

    simclr = [cost(z[i], z[(i + 3) % 6], [z[j] for j in range(6) if j % 3 != i % 3]) for i in range(6)]
    assert simclr_loss(z, 0.5)[0] == pytest.approx(np.mean(simclr), rel=1e-5)
    moco = [cost(z[i], z[i + 3], queue) for i in range(3)]
    assert moco_loss(z[:3], z[3:], queue, 0.5)[0] == pytest.approx(np.mean(moco), rel=1e-5)


@pytest.fixture
def moco():
    table = {
        "family": "encoder",
        "train": {"batch_size": 8, "precision": "fp32"},
        "model": {"width": 4, "size": 16},
        "contrast": {"queue": 20, "key_momentum": 0.9, "norm_groups": 2},
        "optimizer": {"lr": 0.1},
    }
    recipe, pixels = build(table, "test"), np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), dtype=np.uint8)
    return Trainer(
        Moco(recipe, 3), Batches({IMAGE: PixelPlane(pixels)}, np.zeros(8, int), 8, False, 0), recipe.train, 0
    )


def test_mocos_key_encoder_trails_and_its_queue_turns_over(moco):
    objective = moco.objective
    moco.step()
    query, key = (next(encoder.parameters()).clone() for encoder in (objective.encoder, objective.key_encoder))
    queue = objective.queue.clone()
    moco.step()
    assert not torch.equal(query, key)
    torch.testing.assert_close(next(objective.key_encoder.parameters()), 0.9 * key + 0.1 * query)
    assert torch.equal(objective.queue[8:], queue[:12])


def test_mocos_keys_are_encoded_in_shuffled_groups_and_return_to_their_queries(moco, monkeypatch):
    objective, groups = moco.objective, []
    images = torch.arange(8.0).view(8, 1, 1, 1).expand(8, 3, 16, 16)
    monkeypatch.setattr(objective, "views", lambda batch: images.repeat(2, 1, 1, 1))

    def one_hot(module, inputs, output):
        groups.append(inputs[0][:, 0, 0, 0].long())
        return F.one_hot(groups[-1], 128)

    objective.key_encoder.register_forward_hook(one_hot)
    moco.step()
    assert [len(group) for group in groups] == [4, 4]
    assert torch.cat(groups).tolist() != list(range(8))
    assert objective.queue[:8].argmax(dim=1).tolist() == list(range(8))


def test_crops_stay_inside_the_image_and_cover_their_range_of_areas():
    axis = (torch.arange(64) + 0.5) / 64
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="xy")).expand(2000, -1, -1, -1)
    crops = views.crop(coordinates, 32, least_area=0.2, flip=True)
    width, height = ((crops[:, :, -1, -1] - crops[:, :, 0, 0]) * 32 / 31).unbind(1)
    assert (width < 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert ((width.abs() * height).min(), (width.abs() * height).max()) == pytest.approx((0.2, 1), abs=0.04)
    assert (crops[:, 1, 1:, 0] > crops[:, 1, :-1, 0]).all()


def test_colours_change_at_their_stated_rates():
    colour = torch.tensor([0.5, 0.3, 0.3])
    changed = views.recolour(colour.view(1, 3, 1, 1).expand(5000, -1, 2, 2))[:, :, 0, 0]
    grey, same = changed.std(dim=1) < 1e-6, (changed - colour).abs().amax(dim=1) < 1e-5
    assert (grey.float().mean(), same.float().mean()) == pytest.approx((0.2, 0.16), abs=0.02)
    hues = [(colorsys.rgb_to_hsv(*rgb)[0] + 0.5) % 1 - 0.5 for rgb in changed[~grey].tolist()]
    assert (min(hues), max(hues)) == pytest.approx((-0.1, 0.1), abs=0.01)
