"""What the loop needs to know of a model: which losses update which weights, and how often."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from tcgan.training.batches import Batch, Batches

Stats = dict[str, Tensor]  # means over the batch; a name that starts with _ is not logged
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Phase(NamedTuple):
    """One loss, and the optimiser that it drives."""

    optimizer: Optimizer
    loss: Callable[[Batch], tuple[Tensor, Stats]]
    every_steps: int = 1
    # Adds the loss's random draws to a micro-batch as planes, so that its result is the same in any number of passes.
    draw: Callable[[Batch], Batch] = lambda batch: batch


class Objective(nn.Module):
    """A model's networks and losses. All that a run must remember lies in `state_dict()` and the optimisers."""

    def model(self) -> nn.Module:
        """The network whose average the snapshots hold."""
        raise NotImplementedError

    def auxiliary_networks(self) -> dict[str, nn.Module]:
        """Other networks that a snapshot holds, so that training can start from it."""
        return {}

    def phases(self) -> Sequence[Phase]:
        """Make the optimisers, which must be fused. Called once, when the weights are on their device."""
        raise NotImplementedError

    def can_split_batches(self) -> bool:
        """Whether smaller passes may stand in for one, unasked: not where a loss compares the images of a pass."""
        return True

    def is_capturable(self) -> bool:
        """Whether its phases launch the same operations at every step, with schedules that they read from tensors."""
        return False

    def use_compiler(self, compiled: Compiler) -> None:
        """Swap in compiled forms of the passes that are differentiated only once."""

    def watch(self, trained: Batch, held_back: Batch) -> None:
        """Keep some examples that are trained on and some that are not, for a recipe that holds images back."""

    def fit(self, batches: Batches) -> None:
        """Measure what must be known of the images before the first step."""

    def adopt_weights(self, batches: Batches) -> None:
        """Set any controllers to go on from weights that were just copied from another model."""

    def prepare_step(self, images_seen: int) -> None:
        """Follow the schedules, on the host. Random draws here are the same in every process."""

    def track(self, stats: Stats) -> None:
        """Update running values from the whole batch's statistics, on the device and without waiting for it."""

    def conclude_step(self, step: int) -> None:
        """Read back from the device what the host needs in order to prepare later steps."""

    def simulate_mid_run(self) -> None:
        """Make the next steps cost what steps in mid-run do, because they are being timed."""

    def status(self) -> dict[str, float]:
        """Scheduled values for the log and the display."""
        return {}

    def is_settled(self) -> bool:
        """Whether the model has its final conditioning, so that its snapshot may be called best."""
        return True
