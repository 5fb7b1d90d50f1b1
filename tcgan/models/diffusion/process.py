"""Noising processes, all in one set of coordinates: y = x₀ + r·ε.

The VP SDE's x = α·x₀ + σ·ε is y = x/α at r = σ/α. A process says how a network turns y and r into an
estimate of ε, and how training draws and weighs r. Losses and samplers need nothing else.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tcgan.config.schema.diffusion import Diffusion, Schedule

Network = Callable[[Tensor, Tensor], Tensor]  # of its input and its time

_BETA_START = 0.1
_BETA_SLOPE = 19.9
_DATA_DEVIATION = 0.5
_PURE_NOISE = 160.0  # a cosine schedule runs far higher, where sampling steps would be wasted


def vp_beta(time: float) -> float:
    return _BETA_START + _BETA_SLOPE * time


def vp_level(time: Tensor) -> Tensor:
    """The noise level r = σ/α at a time of the VP SDE."""
    return (_BETA_START * time + _BETA_SLOPE / 2 * time**2).expm1().sqrt()


def vp_time(level: Tensor) -> Tensor:
    integral = level.square().log1p()
    return 2 * integral / (_BETA_START + (_BETA_START**2 + 2 * _BETA_SLOPE * integral).sqrt())


def exactly(function: Callable[[Tensor], Tensor], value: float) -> float:
    """A schedule at one point, in float64 on the host."""
    return float(function(torch.tensor(value, dtype=torch.float64, device="cpu")))


class Process(Protocol):
    """A noising process: its range of levels, and how a network's output becomes an estimate of ε."""

    highest_level: float
    lowest_level: float

    def draw_levels(self, count: int, device: torch.device) -> Tensor: ...

    def weight(self, level: Tensor) -> Tensor:
        """What the squared error in ε counts for."""

    def noise(self, network: Network, y: Tensor, level: Tensor) -> Tensor:
        """Estimate ε. `level` has a value for each row of `y`, and as many dimensions."""


class VariancePreserving:
    """The paper's: the network sees x and 999·t, and predicts ε."""

    highest_level = exactly(vp_level, 1.0)
    lowest_level = exactly(vp_level, 1e-4)

    def draw_levels(self, count: int, device: torch.device) -> Tensor:
        return vp_level(torch.rand(count, device=device).clamp(min=1e-5))

    def weight(self, level: Tensor) -> Tensor:
        return torch.ones_like(level)

    def noise(self, network: Network, y: Tensor, level: Tensor) -> Tensor:
        return network(y * (1 + level**2).rsqrt(), 999 * vp_time(level).flatten())


class Edm:
    """Karras et al. (2022): the network's input and target have unit variance at every level."""

    def __init__(
        self,
        log_level_mean: float = -1.2,
        log_level_deviation: float = 1.2,
        on_latents: bool = False,
        highest_level: float | None = None,
    ) -> None:
        self.log_level_mean = log_level_mean
        self.log_level_deviation = log_level_deviation
        # Latents change little outside the narrower range, so sampling steps would be wasted there.
        usual_highest, self.lowest_level = (20.0, 0.03) if on_latents else (80.0, 0.002)
        self.highest_level = highest_level or usual_highest

    def draw_levels(self, count: int, device: torch.device) -> Tensor:
        return (self.log_level_deviation * torch.randn(count, device=device) + self.log_level_mean).exp()

    def weight(self, level: Tensor) -> Tensor:
        return 1 + (level / _DATA_DEVIATION) ** 2

    def noise(self, network: Network, y: Tensor, level: Tensor) -> Tensor:
        # (y − D(y)) / r with EDM's D, arranged so that nothing is divided by a small r.
        scale = (level**2 + _DATA_DEVIATION**2).rsqrt()
        output = network(y * scale, level.log().flatten() / 4)
        return (level * scale * y - _DATA_DEVIATION * output) * scale


def betas_of(schedule: Schedule) -> Tensor:
    """Compute a schedule's β at each step, in float64 on the host."""
    shares = torch.linspace(0, 1, schedule.steps + (schedule.betas == "cosine"), dtype=torch.float64, device="cpu")
    if schedule.betas == "cosine":
        signal = ((shares + 0.008) / 1.008 * torch.pi / 2).cos().square()
        return (1 - signal[1:] / signal[:-1]).clamp(max=0.999)
    power = 2 if schedule.betas == "scaled-linear" else 1
    first = schedule.first_beta ** (1 / power)
    last = schedule.last_beta ** (1 / power)
    return (first + (last - first) * shares) ** power


class Discrete:
    """DDPM's chain of steps, as imported models have it. Between two steps, time is linear in log r."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.levels = (-(-betas_of(schedule)).log1p().cumsum(0)).expm1().sqrt().float()
        self.lowest_level = float(self.levels[0])
        self.highest_level = min(float(self.levels[-1]), _PURE_NOISE)

    def draw_levels(self, count: int, device: torch.device) -> Tensor:
        return self.levels[torch.randint(len(self.levels), (count,))].to(device)

    def weight(self, level: Tensor) -> Tensor:
        return {"noise": torch.ones_like(level), "velocity": 1 + level**2, "clean": level**2}[self.schedule.target]

    def noise(self, network: Network, y: Tensor, level: Tensor) -> Tensor:
        logs = self.levels.to(y.device).log()
        wanted = level.flatten().log()
        above = torch.searchsorted(logs, wanted).clamp(1, len(logs) - 1)
        step = above - ((logs[above] - wanted) / (logs[above] - logs[above - 1])).clamp(0, 1)
        alpha = (1 + level**2).rsqrt()
        output = network(y * alpha, step * self.schedule.time_scale)
        if self.schedule.target == "velocity":
            return alpha * (output + level * alpha * y)
        return output if self.schedule.target == "noise" else (y - output) / level


def process_of(config: Diffusion) -> Process:
    if config.process == "discrete":
        return Discrete(config.schedule)
    if config.process == "edm":
        return Edm(config.log_level_mean, config.log_level_deviation, config.space == "latents", config.highest_level)
    return VariancePreserving()


class Denoising(NamedTuple):
    """One attempt to find the noise in a batch."""

    noisy: Tensor  # y
    estimate: Tensor  # of ε
    loss: Tensor


def draw_noise(process: Process, clean: Tensor) -> tuple[Tensor, Tensor]:
    """A level r for each row, with as many dimensions as the batch, and its ε."""
    return process.draw_levels(len(clean), clean.device).view(-1, *[1] * (clean.ndim - 1)), torch.randn_like(clean)


def denoise(process: Process, network: Network, clean: Tensor, level: Tensor, noise: Tensor) -> Denoising:
    noisy = clean + level * noise
    estimate = process.noise(network, noisy, level)
    return Denoising(noisy, estimate, (process.weight(level) * (estimate - noise).square()).mean())
