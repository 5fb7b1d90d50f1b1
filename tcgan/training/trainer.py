"""One optimisation step of any objective, and the state that the steps build up."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tcgan.config.schema.common import Train
from tcgan.errors import DivergedError, InputError
from tcgan.system import device, memory, ranks
from tcgan.training import ema
from tcgan.training.batches import Batch, Batches
from tcgan.training.graphs import CAPTURED_STEP, Graphs, Phases, make_capturable
from tcgan.training.loss_scale import LossScales
from tcgan.training.objective import Objective, Stats

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 20
_TRIAL_SIZES = 2, 4
_PEAK_OVER_KEPT = 1.6  # a backward pass has tensors of its own, and the allocator leaves gaps
_COPIES_OF_A_WEIGHT = 5  # its gradient, moments and casts, and a checkpoint's


def check_shares(batch_size: int) -> None:
    if batch_size % ranks.count():
        fitting = [str(count) for count in range(1, min(batch_size, 64) + 1) if batch_size % count == 0]
        raise InputError(
            f"{ranks.count()} processes cannot share a batch of {batch_size} equally.",
            f"Start one of these numbers: {', '.join(fitting)}.",
        )


class PreparedStep(NamedTuple):
    """What the host hands to the device for one step."""

    batch: Batch
    phases: Phases  # the numbers of those that are due
    ema_decay: float


class Trainer:
    """Takes the steps of an objective, and keeps the average of its model."""

    def __init__(self, objective: Objective, batches: Batches, config: Train, seed: int) -> None:
        check_shares(config.batch_size)
        self.objective = device.settled(objective)
        ranks.copy_from_main([*objective.parameters(), *objective.buffers()])
        self.batches = batches
        self.config = config
        self.seed = seed
        self.precision = device.resolve_precision(config.precision)
        self.average = ema.Average(objective.model())
        self.phases = objective.phases()
        self.steps_done = 0
        self._weights: dict[torch.optim.Optimizer, list[nn.Parameter]] = {
            phase.optimizer: [weight for group in phase.optimizer.param_groups for weight in group["params"]]
            for phase in self.phases
        }
        self._skips = torch.zeros(len(self.phases), device=device.device())  # in a row, by phase
        self._loss_scales = LossScales(len(self.phases)).to(device.device()) if self.precision == "fp16" else None
        self._graphs: Graphs | None = None
        own_share = config.batch_size // ranks.count()
        self.pass_size = min(config.micro_batch_size or own_share, own_share)  # which falls where memory is short
        self._local_statistics = [
            statistic
            for module in objective.modules()
            if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d)
            for statistic in module.buffers()
            if statistic.is_floating_point()
        ]
        objective.requires_grad_(False)

    @property
    def images_seen(self) -> int:
        return self.steps_done * self.config.batch_size

    def step(self) -> Stats:
        stats = self.execute(self.prepare())
        self.conclude()
        return {name: value for name, value in stats.items() if not name.startswith("_")}

    def prepare(self) -> PreparedStep:
        """Do the host's part of the next step: gather its batch, follow the schedules and choose its phases."""
        with device.seeded(self.seed, "step", self.steps_done):
            self.objective.prepare_step(self.images_seen)
        return PreparedStep(
            batch=self.batches.at(self.steps_done, ranks.share(self.config.batch_size)),
            phases=tuple(n for n, phase in enumerate(self.phases) if self.steps_done % phase.every_steps == 0),
            ema_decay=ema.decay(self.config, self.images_seen),
        )

    def execute(self, step: PreparedStep) -> Stats:
        """Do the device's part of a step, in which the same phases take the same shapes every time."""
        if self.config.compile == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        with device.own_random_state():
            if self._graphs:  # a graph cannot reseed, so its phases share the step's stream
                device.reseed(self.seed, self.steps_done)
            stats = (self._graphs or self.updates)(step.phases, step.batch)
        ranks.average(self._local_statistics)
        self.average.update(step.ema_decay)
        self.objective.track(stats)
        return stats

    def conclude(self) -> None:
        """Read back what the host must know of the step."""
        self.objective.conclude_step(self.steps_done)
        self.steps_done += 1
        if self._skips.is_cpu:
            self.check_updates()

    def check_updates(self) -> None:
        """Stop a run whose updates keep being skipped. This waits for the device, so the loop calls it only to log."""
        if float(self._skips.max()) < MOST_SKIPS_IN_A_ROW:
            return
        if self.precision != "fp16" or self.config.precision == "fp16":
            raise DivergedError(f"{MOST_SKIPS_IN_A_ROW} updates in a row had non-finite gradients")
        log.warning("fp16 keeps overflowing, so training goes on in fp32, which is slower.")
        self.precision = "fp32"
        self._loss_scales = None
        self._graphs = None
        self._skips.zero_()

    def can_be_captured(self) -> bool:
        return self.objective.is_capturable() and ranks.count() == 1

    def use_graphs(self) -> None:
        make_capturable(list(self._weights))
        self._graphs = Graphs(self.updates)

    @property
    def untypical_steps(self) -> int:
        """How many of the first steps say nothing of the speed. A graph's first replay also uploads it."""
        return CAPTURED_STEP + 1 if self._graphs else 2

    def fit_into(self, free_bytes: int) -> None:
        """Take no more images a pass than this much memory holds, going by two trial passes that change nothing."""
        if not self.objective.can_split_batches() or self.pass_size <= _TRIAL_SIZES[0]:
            return
        buffers = [(buffer, buffer.clone()) for buffer in self.objective.buffers()]
        batch = self.batches.gather(*np.zeros((2, max(_TRIAL_SIZES)), np.int64))

        def forward(count: int) -> list[Any]:
            self.objective.requires_grad_(True)
            with device.autocast(self.precision):
                return [phase.loss(phase.draw(batch.part(slice(count)))) for phase in self.phases]

        with device.seeded(self.seed, "memory"):
            few, more = (memory.bytes_kept_for_gradients(partial(forward, count)) for count in _TRIAL_SIZES)
        self.objective.requires_grad_(False)
        for buffer, before in buffers:
            buffer.copy_(before)
        an_image = _PEAK_OVER_KEPT * (more - few) / (_TRIAL_SIZES[1] - _TRIAL_SIZES[0])
        fixed = _COPIES_OF_A_WEIGHT * sum(weight.nbytes for weight in self.objective.parameters())
        while self.pass_size > 1 and fixed + self.pass_size * an_image > free_bytes:
            self.pass_size = -(-self.pass_size // 2)

    def updates(self, phases: Phases, batch: Batch) -> Stats:
        stats: Stats = {}
        for number in phases:
            stats |= self._update(number, batch)
        return stats

    def _update(self, number: int, batch: Batch) -> Stats:
        optimizer = self.phases[number].optimizer
        with self.gradients_of(number, batch) as (gradients, stats):
            norm = nn.utils.get_total_norm(gradients, foreach=device.device().type in ("cpu", "cuda"))
            is_broken = (norm * 0).nan_to_num_(1)  # 1 for an infinite norm too
            self._skips[number].add_(1).mul_(is_broken)
            if self._loss_scales:
                self._loss_scales.update(number, is_broken)
            # A fused optimiser skips the update on the device, so the host need not wait to learn of it.
            optimizer.found_inf = is_broken  # type: ignore[attr-defined]
            optimizer.step()
        return stats

    @contextmanager
    def gradients_of(self, number: int, batch: Batch) -> Iterator[tuple[list[Tensor], Stats]]:
        """Give a phase's weights their gradients over all processes, and take those away again."""
        weights = self._weights[self.phases[number].optimizer]
        try:
            stats = self._accumulate_within_memory(number, batch, weights)
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            ranks.average([*gradients, *stats.values()])
            if self._loss_scales:
                self._loss_scales.unscale(number, gradients)
            yield gradients, stats
        finally:
            for weight in weights:
                weight.requires_grad = False
                weight.grad = None

    def _accumulate_within_memory(self, number: int, batch: Batch, weights: Sequence[nn.Parameter]) -> Stats:
        while True:
            # Only this phase's weights take gradients, so the other network costs no more than it must.
            for weight in weights:
                weight.requires_grad = True
                weight.grad = None
            try:
                return self._accumulate(number, batch)
            except (RuntimeError, MemoryError) as error:
                is_capturing = self._graphs and torch.cuda.is_current_stream_capturing()
                can_halve = self.pass_size > 1 and self.objective.can_split_batches() and not is_capturing
                if not can_halve or not memory.is_out_of_memory(error):
                    raise
            self.pass_size = -(-self.pass_size // 2)
            log.info("The memory ran out, so each pass now takes %d images. The batch stays the same.", self.pass_size)

    def _accumulate(self, number: int, batch: Batch) -> Stats:
        phase = self.phases[number]
        count = len(batch.images)
        first = ranks.share(self.config.batch_size).start
        size = self.config.micro_batch_size or count
        means: Stats = {}
        for start in range(0, count, size):
            if not self._graphs:  # seeded by its place in the whole batch, whichever process takes it
                device.reseed(self.seed, self.steps_done, number, first + start)
            with device.autocast(self.precision):
                micro_batch = phase.draw(batch.part(slice(start, start + size)))
            for row in range(0, len(micro_batch.images), self.pass_size):
                part = micro_batch.part(slice(row, row + self.pass_size))
                share = len(part.images) / count
                weight = len(part.images) / (start + row + len(part.images))  # in the running means
                with device.autocast(self.precision):
                    loss, stats = phase.loss(part)
                scale = self._loss_scales.scales[number] if self._loss_scales else 1
                device.accelerator().backward(loss * (share * scale) if share < 1 or self._loss_scales else loss)
                for name, value in stats.items():
                    means[name] = means[name].lerp(value.detach(), weight) if name in means else value.detach()
        return means

    def state(self) -> dict[str, Tensor]:
        tensors = {"steps_done": torch.tensor(self.steps_done)}
        tensors |= self.objective.state_dict(prefix="objective.")
        tensors |= self.average.network.state_dict(prefix="average.")
        tensors |= self._loss_scales.state_dict(prefix="fp16.") if self._loss_scales else {}
        for number, optimizer in enumerate(self._weights):
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}.{index}.{name}": value for name, value in moments.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}

        self.steps_done = int(tensors["steps_done"])
        self.objective.load_state_dict(under("objective."))
        self.average.network.load_state_dict(under("average."))
        if self._loss_scales and under("fp16."):
            self._loss_scales.load_state_dict(under("fp16."))
        for number, (optimizer, weights) in enumerate(self._weights.items()):
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in under(f"optimizer{number}.").items():
                index, name = key.split(".")
                weight = weights[int(index)]
                # Fused optimisers walk memory in order, so a moment must be laid out like its weight.
                laid_out = torch.empty_like(weight).copy_(value) if value.ndim else value.clone()
                state.setdefault(int(index), {})[name] = laid_out
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
