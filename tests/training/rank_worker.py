"""What each process does in test_processes.py, and what one process does there for comparison."""

from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from tcgan.config.request import Request
from tcgan.models.families import make_objective
from tcgan.runs.model_file import ModelInfo
from tcgan.system import device, ranks
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tcgan.training.trainer import Trainer
from tests.helpers import TINY_GAN, TINY_RESNET, TINY_UNET, as_dict, picture


class Case(NamedTuple):
    family: str
    recipe: str | None
    settings: dict
    phases: int = 1
    shared: tuple = ()


HALVES = {"train.batch_size": 8, "train.micro_batch_size": 4}
GAN = as_dict(TINY_GAN) | HALVES | {"transition.start_kimg": 0, "transition.end_kimg": 0, "optimizer.lr": 1e-5}
GAN |= {"ada.target": 0.0, "ada.horizon_kimg": 0.5}
MOCO = {"contrast.queue": 16, "contrast.norm_groups": 2, "optimizer.lr": 1e-5}
CASES = {
    "gan": Case("gan", "base/stylegan2-ada", GAN, 4, ("objective.path_length_mean",)),
    "diffusion": Case("diffusion", None, as_dict(TINY_UNET) | HALVES),
    "simclr": Case("encoder", None, as_dict(TINY_RESNET) | {"contrast.method": "simclr"}),
    "moco": Case("encoder", None, as_dict(TINY_RESNET) | MOCO, 1, ("objective.queue",)),
    "poisoned gan": Case("gan", "base/stylegan2-ada", GAN | {"loss.path_length_weight": 0}),
}


def outcome(name, steps=17):
    """The state after a whole cycle of the regularisers, and each phase's gradient in the first step."""
    case = CASES[name]
    recipe = Request(case.family, recipe=case.recipe, settings=case.settings | {"train.precision": "fp32"}).draft
    described = {"resolution": 16, "channels": 3, "kimg": 0, "dataset_fingerprint": ""}
    with device.seeded(ranks.index()):  # the first process's weights must win
        objective = make_objective(ModelInfo(recipe=recipe, classes=["a", "b"], class_sizes=[8, 8], **described))
    # Views are drawn for a process's whole share at once, so fixed ones stand in.
    objective._two_views = lambda images, *_: torch.cat([images, images.flip(3)])
    pixels = np.array([picture(index) for index in range(16)])
    trainer = Trainer(objective, Batches({IMAGE: PixelPlane(pixels)}, np.arange(16) % 2, 8, False, 0), recipe.train, 0)
    gradients = []

    def note(optimizer, *_):
        if trainer.steps_done == 0:
            gradients.append(
                torch.cat([w.grad.flatten() for w in optimizer.param_groups[0]["params"] if w.grad is not None])
            )

    for optimizer in {phase.optimizer for phase in trainer.phases}:
        optimizer.register_step_pre_hook(note)
    backward, calls = device.accelerator().backward, []

    def poisoned(loss):
        calls.append(loss)
        backward(loss * torch.nan if name.startswith("poisoned") and ranks.index() == len(calls) == 1 else loss)

    with patch.object(device.accelerator(), "backward", poisoned):
        for _ in range(steps if name == "gan" else 3):
            trainer.step()
    return trainer.state(), gradients


if __name__ == "__main__":
    assert ranks.count() == 2
    torch.save({name: outcome(name) for name in CASES}, f"rank{ranks.index()}.pt")
