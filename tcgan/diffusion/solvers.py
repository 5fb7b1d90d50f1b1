"""Samplers. Each takes y down through noise levels r, given an estimate of ε; dy/dr = ε."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from torch import Tensor

from tcgan.diffusion.process import Process, exactly, vp_beta, vp_level, vp_time
from tcgan.schema.diffusion import Sampler

Noise = Callable[[Tensor, float], Tensor]
Levels = Sequence[float]

_LAST_EULER_MARUYAMA_TIME = 1e-3


def euler_maruyama(noise: Noise, y: Tensor, levels: Levels, fresh: Callable[[], Tensor]) -> Tensor:
    """The reverse VP SDE, stepped in its own x and t. A last step to r = 0 adds no noise."""
    for high, low in pairwise(levels):
        start, end = exactly(vp_time, high), exactly(vp_time, low)
        variance, alpha = vp_beta(start) * (start - end), (1 + high**2) ** -0.5
        x = alpha * y * (1 + variance / 2) - noise(y, high) * (variance / (alpha * high))
        y = (x + math.sqrt(variance) * fresh()) * math.sqrt(1 + low**2) if low else x
    return y


def heun(noise: Noise, y: Tensor, levels: Levels) -> Tensor:
    for high, low in pairwise(levels):
        slope = noise(y, high)
        if low:
            slope = (slope + noise(y + (low - high) * slope, low)) / 2
        y = y + (low - high) * slope
    return y


def dpm_solver(noise: Noise, y: Tensor, levels: Levels, orders: Sequence[int]) -> Tensor:
    """Single-step DPM-Solver (Lu et al., 2022), with an order for each interval. Order 1 is DDIM."""
    for (high, low), order in zip(pairwise(levels), orders, strict=True):
        y = _dpm_solver_step(noise, y, high, low, order)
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
    third, two_thirds = high * math.exp(-h / 3), high * math.exp(-2 * h / 3)
    change = noise(y + (third - high) * slope, third) - slope
    ahead = y + (two_thirds - high) * slope - 2 * two_thirds * phi(2 * h / 3) * change
    return y + (low - high) * slope - 1.5 * low * phi(h) * (noise(ahead, two_thirds) - slope)


def dpm_solver_plus_plus(noise: Noise, y: Tensor, levels: Levels) -> Tensor:
    """The second-order multistep form, which extrapolates the estimate of the clean image."""
    before: tuple[Tensor, float] | None = None
    for high, low in pairwise(levels):
        target = clean = y - high * noise(y, high)
        if before and low:
            target = clean + math.log(high / low) / (2 * math.log(before[1] / high)) * (clean - before[0])
        y, before = target.lerp(y, low / high), (clean, high)
    return y


def orders_for(calls: int, order: int) -> list[int]:
    """Spend exactly `calls`, at the highest order but for the end: 50 calls are 16 × 3 + 2."""
    whole, rest = divmod(calls, order)
    return [order] * whole + [rest] if rest else [order] * (whole - 1) + ([2, 1] if order == 3 else [order])


def _crowded_at_low_noise(process: Process, count: int) -> list[float]:
    """EDM's levels, and then 0."""
    return [*(np.linspace(process.highest_level ** (1 / 7), process.lowest_level ** (1 / 7), count) ** 7).tolist(), 0]


def solve(sampler: Sampler, calls: int, process: Process, noise: Noise, fresh: Callable[[], Tensor]) -> Tensor:
    """From pure noise to images, in at most `calls` estimates. `fresh` draws standard normal images."""
    y = fresh() * math.sqrt(1 + process.highest_level**2)
    if sampler == "euler-maruyama":
        times = np.linspace(exactly(vp_time, process.highest_level), _LAST_EULER_MARUYAMA_TIME, calls)
        return euler_maruyama(noise, y, [*(exactly(vp_level, time) for time in times), 0], fresh)
    if sampler == "ddim":
        return dpm_solver(noise, y, _crowded_at_low_noise(process, calls), [1] * calls)
    if sampler == "heun":
        return heun(noise, y, _crowded_at_low_noise(process, (calls + 1) // 2))
    if sampler == "dpm-solver++":
        return dpm_solver_plus_plus(noise, y, _crowded_at_low_noise(process, calls))
    orders = orders_for(calls, {"dpm-solver-1": 1, "dpm-solver-2": 2, "dpm-solver": 3}[sampler])
    return dpm_solver(
        noise, y, np.geomspace(process.highest_level, process.lowest_level, len(orders) + 1).tolist(), orders
    )
