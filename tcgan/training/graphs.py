"""Replaying all of a step's passes and updates as one CUDA graph, which the host launches at once."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from tcgan.system.device import device
from tcgan.system.text import first_line
from tcgan.training.batches import Batch
from tcgan.training.objective import Stats

log = logging.getLogger(__name__)

Phases = tuple[int, ...]

CAPTURED_STEP = 4  # those before it create the optimisers' state, and let cuDNN choose its algorithms


def make_capturable(optimizers: Sequence[Optimizer]) -> None:
    """Put the learning rates on the device, where a graph reads them anew each time."""
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = torch.as_tensor(group["lr"], device=device())
        group["capturable"] = True


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch  # the tensors that it reads
    stats: Stats  # and those that it writes


class Graphs:
    """Runs `updates`, through a graph for each set of phases once that has warmed up."""

    def __init__(self, updates: Callable[[Phases, Batch], Stats]) -> None:
        self.updates = updates
        self.has_failed = False
        self._steps: dict[Phases, int] = {}
        self._captured: dict[Phases, _Captured] = {}
        self._stream = torch.cuda.Stream()

    def __call__(self, phases: Phases, batch: Batch) -> Stats:
        self._steps[phases] = self._steps.get(phases, 0) + 1
        if self._steps[phases] == CAPTURED_STEP and not self.has_failed:
            self._capture(phases, batch)
        if captured := self._captured.get(phases):
            torch._foreach_copy_(captured.batch.tensors(), batch.tensors())
            captured.graph.replay()
            return captured.stats
        # On the stream that will capture, since autograd remembers where it first met each weight.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            stats = self.updates(phases, batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return stats

    def _capture(self, phases: Phases, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        inputs = Batch({name: plane.clone() for name, plane in batch.planes.items()}, batch.labels.clone())
        # A capture that fails gives back neither the random generator nor the stream.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        uncaptured = generator.clone_state()
        try:
            with torch.cuda.stream(self._stream), torch.cuda.graph(graph, stream=self._stream):
                stats = self.updates(phases, inputs)
        except RuntimeError as error:  # nothing has run, so the step can still be taken
            log.warning("Training goes on without CUDA graphs: %s", first_line(error))
            self.has_failed = True
            self._captured.clear()
            generator.graphsafe_set_state(uncaptured)
        else:
            self._captured[phases] = _Captured(graph, inputs, stats)
