"""How much better a denoiser does on its training images than on a few that were held back from it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tcgan.models.diffusion.process import Process, denoise
from tcgan.system import device, ranks
from tcgan.training.batches import Batch

EVERY_IMAGES = 2048
_LEVELS = 0.5, 1.0, 2.0  # where memorising shows first
_FEWEST_ROWS = 16  # a few images are each tried with several draws of noise
_MEASURES_FOR_A_BASELINE = 4  # by then a network denoises, but has not begun to memorise
_SMOOTHING = 0.3


class Overfitting(nn.Module):
    """The share by which the loss on trained images has fallen behind that on held-back ones.

    So few images differ in difficulty by chance, so the two losses' early ratio counts as no overfitting.
    """

    measures: Tensor
    baseline: Tensor
    ratio: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("measures", torch.zeros(()))
        self.register_buffer("baseline", torch.ones(()))
        self.register_buffer("ratio", torch.ones(()))

    def gap(self) -> Tensor:
        return 1 - self.ratio / self.baseline

    @torch.no_grad()
    def measure(self, process: Process, denoiser: Callable[..., Tensor], trained: Batch, held_back: Batch) -> None:
        ratio = ranks.mean(_loss(process, denoiser, trained) / _loss(process, denoiser, held_back))
        self.measures += 1
        is_early = self.measures <= _MEASURES_FOR_A_BASELINE
        self.ratio.lerp_(ratio, torch.where(self.measures == 1, 1.0, torch.where(is_early, 0.5, _SMOOTHING)))
        self.baseline.copy_(self.ratio.where(is_early, self.baseline))


def _loss(process: Process, denoiser: Callable[..., Tensor], batch: Batch) -> Tensor:
    """The denoising loss under the same noise every time."""
    repeats = -(-_FEWEST_ROWS // len(batch.labels))
    clean = batch.images.repeat(repeats, 1, 1, 1)
    labels = batch.labels.repeat(repeats)
    total = clean.new_zeros(())
    with device.seeded("overfitting"):
        for value in _LEVELS:
            level = clean.new_full((len(clean), 1, 1, 1), value)
            total += denoise(
                process, lambda x, time: denoiser(x, time, labels), clean, level, torch.randn_like(clean)
            ).loss
    return total
