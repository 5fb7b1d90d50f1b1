"""One optimisation step of any objective, and the state that the steps build up."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from tcgan.config.schema.common import Train
from tcgan.errors import DivergedError, InputError
from tcgan.system import device, ranks
from tcgan.training import ema
from tcgan.training.batches import Batch, Batches
from tcgan.training.objective import Objective, Stats

MOST_SKIPS_IN_A_ROW = 20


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
    phases: tuple[int, ...]  # the numbers of those that are due
    ema_decay: float


class Trainer:
    """Takes the steps of an objective, and keeps the average of its model."""

    def __init__(self, objective: Objective, batches: Batches, config: Train, seed: int) -> None:
        check_shares(config.batch_size)
        self.objective = objective.to(device.device())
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
        stats: Stats = {}
        if self.config.compile == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        with device.own_random_state():
            for number in step.phases:
                stats |= self._update(number, step.batch)
        ranks.average(self._local_statistics)
        self.average.update(step.ema_decay)
        self.objective.track(stats)
        return stats

    def conclude(self) -> None:
        """Read back what the host must know of the step."""
        self.objective.conclude_step(self.steps_done)
        self.steps_done += 1
        if self._skips.max() >= MOST_SKIPS_IN_A_ROW:
            raise DivergedError(f"{MOST_SKIPS_IN_A_ROW} updates in a row had non-finite gradients")

    def _update(self, number: int, batch: Batch) -> Stats:
        # Only this phase's weights take gradients, so the other network costs no more than it must.
        optimizer = self.phases[number].optimizer
        weights = self._weights[optimizer]
        for weight in weights:
            weight.requires_grad = True
        stats = self._accumulate(number, batch)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        ranks.average([*gradients, *stats.values()])
        is_broken = (~nn.utils.get_total_norm(gradients, foreach=device.device().type != "mps").isfinite()).float()
        self._skips[number].add_(1).mul_(is_broken)
        # A fused optimiser skips the update on the device, so the host need not wait to learn of it.
        optimizer.found_inf = is_broken  # type: ignore[attr-defined]
        optimizer.step()
        for weight in weights:
            weight.requires_grad = False
            weight.grad = None
        return stats

    def _accumulate(self, number: int, batch: Batch) -> Stats:
        count = len(batch.images)
        first = ranks.share(self.config.batch_size).start
        size = self.config.micro_batch_size or count
        means: Stats = {}
        for start in range(0, count, size):
            part = batch.part(slice(start, start + size))
            share = len(part.images) / count
            # Seeded by its place in the whole batch, whichever process takes it.
            device.reseed(self.seed, self.steps_done, number, first + start)
            with device.autocast(self.precision):
                loss, stats = self.phases[number].loss(part)
            device.accelerator().backward(loss * share)
            means = {name: means.get(name, 0) + value.detach() * share for name, value in stats.items()}
        return means

    def state(self) -> dict[str, Tensor]:
        tensors = {"steps_done": torch.tensor(self.steps_done)}
        tensors |= self.objective.state_dict(prefix="objective.")
        tensors |= self.average.network.state_dict(prefix="average.")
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
        for number, (optimizer, weights) in enumerate(self._weights.items()):
            state: dict[int, dict[str, Tensor]] = {}
            for key, value in under(f"optimizer{number}.").items():
                index, name = key.split(".")
                weight = weights[int(index)]
                # Fused optimisers walk memory in order, so a moment must be laid out like its weight.
                laid_out = torch.empty_like(weight).copy_(value) if value.ndim else value.clone()
                state.setdefault(int(index), {})[name] = laid_out
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
