"""Samplers. Each takes y down through noise levels r, given an estimate of ε; dy/dr = ε."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tcgan.config.schema.diffusion import Sampler
from tcgan.models.diffusion.process import Process, exactly, vp_beta, vp_level, vp_time

Noise = Callable[[Tensor, float], Tensor]
Levels = Sequence[float]
Hook = Callable[[Tensor, float], Tensor]  # given y and its level after each step, it returns the y to go on from

_LAST_EULER_MARUYAMA_TIME = 1e-3


class Start(NamedTuple):
    """A state to sample from, in place of pure noise."""

    y: Tensor
    level: float


def _unchanged(y: Tensor, level: float) -> Tensor:
    return y


def euler_maruyama(
    noise: Noise, y: Tensor, levels: Levels, fresh: Callable[[], Tensor], hook: Hook = _unchanged
) -> Tensor:
    """The reverse VP SDE, stepped in its own x and t. A last step to r = 0 adds no noise."""
    for high, low in pairwise(levels):
        start = exactly(vp_time, high)
        end = exactly(vp_time, low)
        variance = vp_beta(start) * (start - end)
        alpha = (1 + high**2) ** -0.5
        x = alpha * y * (1 + variance / 2) - noise(y, high) * (variance / (alpha * high))
        y = (x + math.sqrt(variance) * fresh()) * math.sqrt(1 + low**2) if low else x
        y = hook(y, low)
    return y


def heun(noise: Noise, y: Tensor, levels: Levels, hook: Hook = _unchanged) -> Tensor:
    for high, low in pairwise(levels):
        slope = noise(y, high)
        if low:
            slope = (slope + noise(y + (low - high) * slope, low)) / 2
        y = hook(y + (low - high) * slope, low)
    return y


def dpm_solver(noise: Noise, y: Tensor, levels: Levels, orders: Sequence[int], hook: Hook = _unchanged) -> Tensor:
    """Single-step DPM-Solver (Lu et al., 2022), with an order for each interval. Order 1 is DDIM."""
    for (high, low), order in zip(pairwise(levels), orders, strict=True):
        y = hook(_dpm_solver_step(noise, y, high, low, order), low)
    return y


def _dpm_solver_step(noise: Noise, y: Tensor, high: float, low: float, order: int) -> Tensor:
    slope = noise(y, high)
    if order == 1:
        return y + (low - high) * slope
    if order == 2:
        middle = math.sqrt(high * low)
        return y + (low - high) * noise(y + (middle - high) * slope, middle)

    def phi(z: float) -> float:
        return math.expm1(z) / z - 1

    h = math.log(high / low)
    third = high * math.exp(-h / 3)
    two_thirds = high * math.exp(-2 * h / 3)
    change = noise(y + (third - high) * slope, third) - slope
    ahead = y + (two_thirds - high) * slope - 2 * two_thirds * phi(2 * h / 3) * change
    return y + (low - high) * slope - 1.5 * low * phi(h) * (noise(ahead, two_thirds) - slope)


def dpm_solver_plus_plus(noise: Noise, y: Tensor, levels: Levels, hook: Hook = _unchanged) -> Tensor:
    """The second-order multistep form, which extrapolates the estimate of the clean image."""
    before: tuple[Tensor, float] | None = None
    for high, low in pairwise(levels):
        target = clean = y - high * noise(y, high)
        if before and low:
            target = clean + math.log(high / low) / (2 * math.log(before[1] / high)) * (clean - before[0])
        y = hook(target.lerp(y, low / high), low)
        before = clean, high
    return y


def orders_for(calls: int, order: int) -> list[int]:
    """Spend exactly `calls`, at the highest order but for the end: 50 calls are 16 × 3 + 2."""
    whole, rest = divmod(calls, order)
    return [order] * whole + [rest] if rest else [order] * (whole - 1) + ([2, 1] if order == 3 else [order])


def _edm_levels(highest: float, lowest: float, count: int) -> list[float]:
    """EDM's levels, which crowd at low noise, and then 0."""
    return [*(np.linspace(highest ** (1 / 7), lowest ** (1 / 7), count) ** 7).tolist(), 0]


def solve(
    sampler: Sampler,
    calls: int,
    process: Process,
    noise: Noise,
    fresh: Callable[[], Tensor],
    start: Start | None = None,
    hook: Hook | None = None,
) -> Tensor:
    """Take pure noise, or `start`, to clean values in at most `calls` estimates. `fresh` draws standard normals."""
    y, highest = start or Start(fresh() * math.sqrt(1 + process.highest_level**2), process.highest_level)
    lowest = process.lowest_level
    hook = hook or _unchanged
    if highest <= lowest:
        return y
    if sampler == "euler-maruyama":
        first_time = exactly(vp_time, highest)
        times = np.linspace(first_time, min(_LAST_EULER_MARUYAMA_TIME, first_time / 2), calls)
        return euler_maruyama(noise, y, [*(exactly(vp_level, time) for time in times), 0], fresh, hook)
    if sampler == "ddim":
        return dpm_solver(noise, y, _edm_levels(highest, lowest, calls), [1] * calls, hook)
    if sampler == "heun":
        return heun(noise, y, _edm_levels(highest, lowest, (calls + 1) // 2), hook)
    if sampler == "dpm-solver++":
        return dpm_solver_plus_plus(noise, y, _edm_levels(highest, lowest, calls), hook)
    orders = orders_for(calls, {"dpm-solver-1": 1, "dpm-solver-2": 2, "dpm-solver": 3}[sampler])
    return dpm_solver(noise, y, np.geomspace(highest, lowest, len(orders) + 1).tolist(), orders, hook)
