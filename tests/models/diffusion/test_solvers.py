"""Every sampler on Gaussian data, for which the noise and the solution have closed forms."""

import math
from typing import get_args

import numpy as np
import pytest
import torch

from tcgan.config.schema.diffusion import Sampler
from tcgan.models.diffusion import solvers
from tcgan.models.diffusion.process import Edm, VariancePreserving, exactly, vp_level, vp_time

PROCESSES = {"vp": VariancePreserving(), "edm": Edm()}
MEAN, DEVIATION = 0.3, 0.5


def exact_noise(y, level):
    return level * (y - MEAN) / (DEVIATION**2 + level**2)


def test_the_vp_schedule_has_its_known_values():
    levels = [exactly(vp_level, time) for time in (1, 0.5, 1e-3, 1e-4)]
    assert [(1 + r**2) ** -0.5 for r in levels[:2]] == pytest.approx([0.00657159, 0.281183], rel=1e-5)
    assert [-math.log(levels[index]) for index in (0, 2, 3)] == pytest.approx([-5.024978, 4.557715, 5.751510])
    times = torch.logspace(-5, 0, 50)
    torch.testing.assert_close(vp_time(vp_level(times)), times, rtol=1e-5, atol=0)


def of_order(order):
    return lambda noise, y, levels: solvers.dpm_solver(noise, y, levels, [order] * (len(levels) - 1))


@pytest.mark.parametrize(
    ("solver", "order", "expected"),
    [
        (of_order(1), 1, [5.63e-2, 2.90e-2, 1.47e-2]),
        (solvers.heun, 2, [1.63e-2, 3.81e-3, 9.23e-4]),
        (of_order(2), 2, [7.74e-3, 1.86e-3, 4.56e-4]),
        (solvers.dpm_solver_plus_plus, 2, [6.50e-3, 1.75e-3, 4.44e-4]),
        (of_order(3), 3, [9.26e-5, 9.77e-6, 1.11e-6]),
    ],
    ids=["ddim", "heun", "dpm-solver-2", "dpm-solver++", "dpm-solver-3"],
)
def test_errors_are_the_known_ones_and_fall_at_the_solvers_order(solver, order, expected):
    high, low = exactly(vp_level, 1), exactly(vp_level, 1e-3)
    start = torch.tensor(math.hypot(1, high), dtype=torch.float64)  # x = 1
    ends = [solver(exact_noise, start, np.geomspace(high, low, count + 1).tolist()) for count in (20, 40, 80)]
    errors = [abs(float(y) / math.hypot(1, low) - 0.79908814) for y in ends]
    assert errors == pytest.approx(expected, rel=0.01)
    assert math.log2(errors[1] / errors[2]) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize(("calls", "mean", "deviation"), [(100, 0.30179, 0.50372), (1000, 0.30018, 0.50023)])
def test_euler_maruyama_has_its_exact_output_distribution(calls, mean, deviation):
    # The output is affine in the draws: row 0 gets none of them, and each other row exactly one.
    draws = iter(torch.eye(calls + 1, dtype=torch.float64)[1:])
    output = solvers.solve("euler-maruyama", calls, PROCESSES["vp"], exact_noise, lambda: next(draws))
    assert (output[0], (output[1:] - output[0]).norm()) == pytest.approx((mean, deviation), abs=1e-5)


def ideal_network(process):
    """What a perfectly trained network outputs, from each paper's own definitions."""

    def of_vp(x, time):
        alpha = torch.exp(-(0.1 * time / 999 + 9.95 * (time / 999) ** 2) / 2)
        return (1 - alpha**2).sqrt() * (x - alpha * MEAN) / (alpha**2 * DEVIATION**2 + 1 - alpha**2)

    def of_edm(x, time):
        sigma = (4 * time).exp()
        y = x * (sigma**2 + 0.25).sqrt()
        clean = (DEVIATION**2 * y + sigma**2 * MEAN) / (DEVIATION**2 + sigma**2)
        return (clean - 0.25 / (sigma**2 + 0.25) * y) / (0.5 * sigma / (sigma**2 + 0.25).sqrt())

    return of_vp if process == "vp" else of_edm


@pytest.mark.parametrize("name", PROCESSES)
@pytest.mark.parametrize("sampler", get_args(Sampler))
def test_each_sampler_draws_the_data_under_both_processes_within_its_calls(sampler, name):
    process, calls = PROCESSES[name], []

    def noise(y, level):
        calls.append(level)
        return process.noise(ideal_network(name), y, torch.full_like(y, level))

    output = solvers.solve(sampler, 200, process, noise, lambda: torch.randn(10_000, dtype=torch.float64))
    assert (output.mean(), output.std()) == pytest.approx((MEAN, DEVIATION), abs=0.02)
    assert len(calls) == (199 if sampler == "heun" else 200)


@pytest.mark.parametrize("sampler", get_args(Sampler))
@pytest.mark.parametrize("calls", [1, 2, 3])
def test_very_few_calls_still_end(sampler, calls):
    assert solvers.solve(sampler, calls, PROCESSES["vp"], exact_noise, lambda: torch.randn(3)).isfinite().all()


def test_the_papers_fifty_steps_are_fifty_calls():
    assert solvers.orders_for(50, 3) == [3] * 16 + [2]
    assert all(sum(solvers.orders_for(calls, order)) == calls for calls in range(1, 30) for order in (1, 2, 3))


def test_edms_weight_gives_its_networks_output_unit_loss():
    process, level, y = PROCESSES["edm"], torch.tensor([0.01, 1.0, 50.0]), torch.zeros(3)
    error = process.noise(lambda x, time: x + 1, y, level) - process.noise(lambda x, time: x, y, level)
    torch.testing.assert_close(process.weight(level) * error**2, torch.ones(3))


@pytest.mark.parametrize("sampler", get_args(Sampler))
def test_a_sampler_goes_on_from_a_given_state_and_level(sampler):
    level = 0.4
    clean = MEAN + DEVIATION * torch.randn(20_000, dtype=torch.float64)
    start = solvers.Start(clean + level * torch.randn_like(clean), level)
    output = solvers.solve(sampler, 60, PROCESSES["vp"], exact_noise, lambda: torch.randn_like(clean), start)
    assert (output.mean(), output.std()) == pytest.approx((MEAN, DEVIATION), abs=0.02)
    # The ODE only rescales its start, while the SDE draws from the posterior.
    kept = DEVIATION**2 / (DEVIATION**2 + level**2)
    assert np.corrcoef(clean, output)[0, 1] == pytest.approx(
        kept if sampler == "euler-maruyama" else kept**0.5, abs=0.02
    )


@pytest.mark.parametrize("sampler", get_args(Sampler))
def test_a_hook_sees_each_falling_level_and_its_state_is_the_one_that_goes_on(sampler):
    levels = []

    def hold_the_first(y, level):
        levels.append(level)
        return y.index_fill(0, torch.tensor([0]), 7.0)

    def run(hook):
        torch.manual_seed(0)
        return solvers.solve(sampler, 12, PROCESSES["edm"], exact_noise, lambda: torch.randn(2), hook=hook)

    assert run(hold_the_first).tolist() == [7, run(None)[1]]
    assert len(levels) >= 5
    assert levels == sorted(set(levels), reverse=True)
    assert levels[-1] <= PROCESSES["edm"].lowest_level
