"""One step of each family, from weights, images and random numbers that are the same on every device."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.models.families import make_objective
from tcgan.runs.model_file import ModelInfo, load_tensors, save_tensors
from tcgan.system import device
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tcgan.training.trainer import Trainer

KIND = "gradients"
_DRAWS = torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.multinomial, Tensor.uniform_


class _DrawingOnTheHost(torch.overrides.TorchFunctionMode):
    """Draws random numbers on the CPU and then moves them, since each device has a generator of its own."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _DRAWS:
            return function(*args, **kwargs)
        if isinstance(first := args[0], Tensor):
            # The order of the draws follows the layout, which differs between devices too.
            drawn = function(first.cpu().contiguous(), *args[1:], **kwargs)
            return first.copy_(drawn) if function is Tensor.uniform_ else drawn.to(first.device)
        return function(*args, **kwargs | {"device": "cpu"}).to(kwargs.get("device", "cpu"))


def trainer_for(info: ModelInfo, precision: str) -> Trainer:
    train = info.recipe.train.model_copy(update={"precision": precision})
    info = info.model_copy(update={"recipe": info.recipe.model_copy(update={"train": train})})
    with device.seeded("doctor"), torch.no_grad():
        objective = make_objective(info)
        for weight in objective.parameters():  # layers that start at zero would hide any fault before them
            weight.add_(torch.randn(weight.shape), alpha=0.02)
        coarse = torch.rand(train.batch_size, info.channels, 6, 6)
    pixels = (255 * F.interpolate(coarse, info.shape[:2], mode="bilinear")).byte().permute(0, 2, 3, 1).numpy()
    labels = np.arange(len(pixels)) % len(info.categories)
    return Trainer(objective, Batches({IMAGE: PixelPlane(pixels)}, labels, len(pixels), False, 0), train, 0)


def gradients(trainer: Trainer) -> Iterator[Tensor]:
    """The gradient of each phase of the first step, without any update."""
    step = trainer.prepare()
    with device.own_random_state(), _DrawingOnTheHost(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for number in step.phases:
            with trainer.gradients_of(number, step.batch) as (parts, _):
                yield torch.cat([part.flatten() for part in parts]).cpu()


def _fill_in(folder: Path) -> None:
    """Add the float32 gradients to each file of the folder, which describes a model."""
    for path in sorted(folder.iterdir()):
        info = load_tensors(path, ModelInfo, KIND)[1]
        found = list(gradients(trainer_for(info, "fp32")))
        save_tensors(path, {str(phase): values for phase, values in enumerate(found)}, info, KIND)


if __name__ == "__main__":
    _fill_in(Path(sys.argv[1]))
