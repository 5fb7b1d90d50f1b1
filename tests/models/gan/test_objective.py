from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import tcgan
from tcgan.config.recipe import build, merge, nested
from tcgan.config.schema.gan import Transition
from tcgan.config.shape import ImageShape
from tcgan.models.gan.objective import GanObjective
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tcgan.training.trainer import Trainer
from tests.helpers import TINY_GAN, as_dict

TINY = {
    "model": {"channel_base": 128, "channel_max": 8, "latent_dim": 8},
    "train": {"batch_size": 4, "precision": "fp32"},
    "transition": {"start_kimg": 0.004, "end_kimg": 0.012},
}


def trainer_for(changes=None, resolution=16, channels=3, sizes=(2, 2)):
    recipe = build(merge(TINY, nested(changes or {})), "test")
    pixels = np.random.default_rng(0).integers(0, 256, (4, resolution, resolution, channels), dtype=np.uint8)
    batches = Batches({IMAGE: PixelPlane(pixels)}, np.arange(4) % max(len(sizes), 1), recipe.train.batch_size, True, 0)
    return Trainer(GanObjective(recipe, ImageShape.of(resolution, channels), list(sizes)), batches, recipe.train, 0)


def test_lambda_follows_the_papers_schedule():
    weights = [Transition().weight(kimg) for kimg in (0, 2000, 2500, 4000, 8000)]
    assert weights == [0, 0, 0.25, 1, 1]
    assert [Transition(clip=0.2).weight(kimg) for kimg in (2200, 2400, 3000)] == pytest.approx([0.1, 0.2, 0.2])
    assert [Transition(start_kimg=5, end_kimg=5).weight(kimg) for kimg in (4.9, 5)] == [0, 1]


def test_lambda_reaches_the_loss_and_the_averaged_generator_each_under_its_cap():
    trainer, seen = trainer_for({"transition.generator_clip": 0.75}), []
    for _ in range(4):
        trainer.step()
        seen.append((trainer.objective.transition, float(trainer.average.network.mapping.transition)))
    assert seen == [(0, 0), (0, 0), (0.5, 0.5), (1, 0.75)]


def test_regularisers_are_lazy_and_adam_makes_up_for_them():
    trainer = trainer_for()
    steps = [trainer.step() for _ in range(17)]
    assert [step for step, stats in enumerate(steps) if "r1" in stats] == [0, 16]
    assert [step for step, stats in enumerate(steps) if "path_length" in stats] == [0, 4, 8, 12, 16]
    generator, _, discriminator, _ = (phase.optimizer.param_groups[0] for phase in trainer.phases)
    assert (generator["lr"], generator["betas"][1]) == pytest.approx((0.002, 0.99199), abs=1e-5)
    assert (discriminator["lr"], discriminator["betas"][1]) == pytest.approx((0.002353, 0.99059), abs=1e-5)


def test_the_papers_r1_weight_follows_from_resolution_and_batch():
    assert trainer_for({"train.batch_size": 64}, resolution=128).objective.r1_gamma == pytest.approx(0.0512)


def test_styles_mix_at_one_layer_nine_times_in_ten():
    objective, switches = trainer_for().objective, []
    for _ in range(400):
        styles, _ = objective._draw_styles(1)
        switches.append([layer for layer in range(1, 6) if not torch.equal(styles[layer], styles[layer - 1])])
    assert {tuple(switch) for switch in switches} == {(), (1,), (2,), (3,), (4,), (5,)}
    assert np.mean([len(switch) for switch in switches]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, {"sizes": ()}),
        ({"model.conditioning": "stock"}, {"channels": 1}),
        ({"train.precision": "bf16"}, {}),
        ({"train.batch_size": 1}, {}),
        ({"train.batch_size": 10, "train.micro_batch_size": 3}, {}),
        ({"ada.transforms": ["blit", "geometry", "color", "filter", "noise", "cutout"]}, {"channels": 1}),
        ({"train.batch_size": 1, "model.channel_base": 2048}, {"resolution": 1024, "channels": 1}),
    ],
    ids=["unconditional", "stock", "bf16", "one image", "micro-batches", "all of ADA", "1024 px"],
)
def test_a_step_with_all_four_phases_changes_both_networks(changes, shape):
    trainer = trainer_for(changes, **shape)
    objective = trainer.objective
    objective.ada_p = 0.9
    watched = objective.generator.synthesis.start, objective.discriminator.from_image.weight
    before = [weight.clone() for weight in watched]
    stats = trainer.step()
    assert len(stats) == 5
    assert all(value.isfinite() for value in stats.values())
    assert not any(torch.equal(*pair) for pair in zip(before, watched, strict=True))


@pytest.mark.parametrize(("kind", "weights"), [("faded", (1, 0.5)), ("full", (1, 1)), ("convex", (0.5, 0.5))])
@pytest.mark.parametrize("adversarial", ["logistic", "hinge"])
def test_the_heads_losses_are_weighed_as_the_paper_says(monkeypatch, kind, weights, adversarial):
    trainer = trainer_for({"transition.loss": kind, "loss.adversarial": adversarial})
    objective = trainer.objective
    objective.prepare_step(8)
    logits = np.array([0.5, -2.0])
    monkeypatch.setattr(objective.discriminator, "heads", lambda x, labels: torch.tensor(logits).expand(len(x), 2))
    if adversarial == "logistic":
        generator, discriminator = np.logaddexp(0, -logits), np.logaddexp(0, -logits) + np.logaddexp(0, logits)
    else:
        generator, discriminator = -logits, np.array([0.5 + 1.5, 3 + 0])
    batch = trainer.batches.at(0)
    assert objective.generator_loss(batch)[0] == pytest.approx(generator @ weights)
    assert objective.discriminator_loss(batch)[0] == pytest.approx(discriminator @ weights)


def test_a_gan_learns_to_draw_each_class():
    targets = np.full((2, 16, 16), 40, dtype=np.uint8)
    targets[0, :8], targets[1, :, :8] = 215, 215
    for name, pixels in zip(("top", "left"), targets, strict=True):
        Path("set", name).mkdir(parents=True)
        Image.fromarray(pixels).save(f"set/{name}/0.png")
    changes = {"train.batch_size": 8, "train.precision": "fp32", "train.snapshot_every_kimg": 9, "ada.transforms": []}
    changes |= {"transition.generator_clip": 1.0, "optimizer.lr": 0.01, "train.ema_ramp": 0.1}
    model = tcgan.load(tcgan.train("set", kimg=4, settings=as_dict(TINY_GAN) | changes).model)
    for name, pixels in zip(("top", "left"), targets, strict=True):
        # The mean of the two classes would be off by 44 levels.
        assert np.abs(np.array(model.generate(8, classes=name), dtype=int) - pixels).mean() < 25
