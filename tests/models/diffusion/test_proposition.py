"""Proposition 1 of Bao et al.: conditioning on a partition of the data fits it at least as well."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tcgan.models.diffusion.process import VariancePreserving, denoise, draw_noise, vp_level
from tcgan.models.diffusion.solvers import solve

VP = VariancePreserving()


@given(threshold=st.floats(-2.5, 2.5))
def test_no_partition_raises_the_loss_of_the_best_gaussian_denoiser(threshold):
    torch.manual_seed(0)
    points = torch.randint(2, (20_000,)) * 4.0 - 2 + 0.5 * torch.randn(20_000)

    def loss_given(labels):
        mean, variance = (
            torch.where(labels, moment(points[labels]), moment(points[~labels] if (~labels).any() else points))
            for moment in (torch.mean, torch.var)
        )

        def network(x, time):
            alpha = (1 + vp_level(time / 999) ** 2).rsqrt()
            return (1 - alpha**2).sqrt() * (x - alpha * mean) / (alpha**2 * variance + 1 - alpha**2)

        torch.manual_seed(1)
        return float(denoise_at_random_levels(VP, network, points).loss)

    unconditional = loss_given(torch.ones_like(points, dtype=torch.bool))
    assert loss_given(points > threshold) < unconditional
    assert loss_given(torch.rand(20_000) < 0.3) == pytest.approx(unconditional, abs=1e-3)


def denoise_at_random_levels(process, network, clean):
    return denoise(process, network, clean, *draw_noise(process, clean))


def test_labels_lower_the_floor_of_the_denoising_loss():
    centres = torch.randint(2, (1_000_000,)) * 4.0 - 2

    def ideal(knows_label):
        def network(x, time):
            alpha = torch.exp(-(0.1 * time / 999 + 9.95 * (time / 999) ** 2) / 2)
            variance = alpha**2 * 0.25 + 1 - alpha**2
            centre = centres if knows_label else 2 * torch.tanh(2 * alpha * x / variance)
            return (1 - alpha**2).sqrt() * (x - alpha * centre) / variance

        return network

    floors = [
        denoise_at_random_levels(VP, ideal(knows), centres + 0.5 * torch.randn_like(centres)).loss
        for knows in (True, False)
    ]
    assert floors == pytest.approx([0.1733, 0.3026], abs=0.003)


def learn_eight_modes(labels_for):
    """The final loss, and the share of samples within three deviations of a mode."""
    angles = torch.arange(8) * math.pi / 4
    modes = 0.7 * torch.stack([angles.cos(), angles.sin()], dim=1)
    mlp = nn.Sequential(nn.Linear(11, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))

    def draw(count):
        truth = torch.randint(8, (count,))
        labels = torch.eye(8)[labels_for(truth)]
        return modes[truth] + 0.035 * torch.randn(count, 2), lambda x, t: mlp(
            torch.cat([x, t[:, None] / 999, labels], 1)
        )

    optimizer = torch.optim.Adam(mlp.parameters(), 3e-3)
    for _ in range(800):
        points, network = draw(256)
        optimizer.zero_grad()
        denoise_at_random_levels(VP, network, points).loss.backward()
        optimizer.step()
    with torch.no_grad():
        points, network = draw(4000)

        def noise(y, level):
            return VP.noise(network, y, torch.full((len(y), 1), level))

        samples = solve("euler-maruyama", 200, VP, noise, lambda: torch.randn(4000, 2))
        return denoise_at_random_levels(VP, network, points).loss, (
            torch.cdist(samples, modes).amin(dim=1) < 0.105
        ).float().mean()


def test_a_learned_model_gains_from_true_labels_but_not_from_random_ones():
    loss, on_a_mode = learn_eight_modes(lambda truth: truth)
    for useless in (torch.zeros_like, lambda truth: torch.randint_like(truth, 8)):
        other_loss, other_on_a_mode = learn_eight_modes(useless)
        assert other_loss > 2 * loss
        assert on_a_mode > 2 * other_on_a_mode
