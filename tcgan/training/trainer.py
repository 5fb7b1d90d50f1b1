"""One optimisation step of any objective, and the state that the steps build up."""

import torch
from torch import Tensor, nn

from tcgan import device
from tcgan.errors import TcganError
from tcgan.schema.common import Train
from tcgan.training import ema
from tcgan.training.batches import Batches
from tcgan.training.objective import Batch, Objective, Phase, Stats

MOST_SKIPS_IN_A_ROW = 20


class Trainer:
    def __init__(self, objective: Objective, batches: Batches, config: Train, seed: int) -> None:
        self.objective = objective.to(device.device())
        self.batches, self.config, self.seed = batches, config, seed
        self.precision = device.resolve_precision(config.precision)
        self.average = ema.Average(objective.model())
        self.phases = objective.phases()
        self.steps_done = 0
        self._weights: dict[torch.optim.Optimizer, list[nn.Parameter]] = {
            phase.optimizer: [weight for group in phase.optimizer.param_groups for weight in group["params"]]
            for phase in self.phases
        }
        self._skips = dict.fromkeys(self.phases, 0)
        objective.requires_grad_(False)

    @property
    def images_seen(self) -> int:
        return self.steps_done * self.config.batch_size

    def step(self) -> Stats:
        batch = self.batches.at(self.steps_done)
        stats: Stats = {}
        with device.seeded(self.seed, "step", self.steps_done):
            self.objective.before_step(self.images_seen)
            for phase in self.phases:
                if self.steps_done % phase.every_steps == 0:
                    stats |= self._update(phase, batch)
            self.average.update(ema.decay(self.config, self.images_seen))
            self.objective.after_step(self.steps_done, stats)
        self.steps_done += 1
        return stats

    def _update(self, phase: Phase, batch: Batch) -> Stats:
        # Only this phase's weights take gradients, so the other network costs no more than it must.
        weights = self._weights[phase.optimizer]
        for weight in weights:
            weight.requires_grad = True
        stats = self._accumulate(phase, batch)
        norm = nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None], foreach=True)
        self._skips[phase] = 0 if norm.isfinite() else self._skips[phase] + 1
        if not self._skips[phase]:
            phase.optimizer.step()
        for weight in weights:
            weight.requires_grad, weight.grad = False, None
        if self._skips[phase] >= MOST_SKIPS_IN_A_ROW:
            raise TcganError(
                f"Training diverged: {MOST_SKIPS_IN_A_ROW} updates in a row had non-finite gradients.",
                "Lower optimizer.lr, or use --set train.precision=fp32.",
            )
        return stats

    def _accumulate(self, phase: Phase, batch: Batch) -> Stats:
        size = self.config.micro_batch_size or self.config.batch_size
        means: Stats = {}
        for images, labels in zip(batch.images.split(size), batch.labels.split(size), strict=True):
            share = len(images) / len(batch.images)
            with device.autocast(self.precision):
                loss, stats = phase.loss(Batch(images, labels))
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
