"""What the loop needs to know of a model: which losses update which weights, and how often."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

Stats = dict[str, Tensor]


class Batch(NamedTuple):
    images: Tensor  # float32 (N, C, R, R) in [-1, 1]
    labels: Tensor  # int64 (N,); zeros without labels


class Phase(NamedTuple):
    optimizer: Optimizer
    loss: Callable[[Batch], tuple[Tensor, Stats]]
    every_steps: int = 1


class Objective(nn.Module):
    """All that a run must remember lies in `state_dict()` and the phases' optimisers."""

    def model(self) -> nn.Module:
        """The network whose average the snapshots hold."""
        raise NotImplementedError

    def phases(self) -> Sequence[Phase]:
        """Make the optimisers. Called once, when the weights are on their device."""
        raise NotImplementedError

    def before_step(self, images_seen: int) -> None:
        """Follow the schedules."""

    def after_step(self, step: int, stats: Stats) -> None:
        """React to the statistics of a finished step."""

    def assume_typical_load(self) -> None:
        """Make the next steps cost what steps in mid-run do, because they are being timed."""

    def status(self) -> dict[str, float]:
        """Scheduled values for the log and the display."""
        return {}

    def is_settled(self) -> bool:
        """Whether the model has its final conditioning, so that its snapshot may be called best."""
        return True
