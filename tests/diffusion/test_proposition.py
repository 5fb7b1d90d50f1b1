"""Proposition 1 of Bao et al.: conditioning on a partition of the data fits it at least as well."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from torch import nn

from tcgan.diffusion.process import PROCESSES, denoising_loss
from tcgan.diffusion.solvers import solve

VP = PROCESSES["vp"]
X, STEP = np.linspace(-6, 6, 4001, retstep=True)
COMPONENTS = np.stack([norm.pdf(X, -2, 0.5), norm.pdf(X, 2, 0.5)]) / 2
DENSITY = COMPONENTS.sum(axis=0)


def best_gaussian(mass):
    mean = np.average(X, weights=mass)
    return norm.pdf(X, mean, np.sqrt(np.average((X - mean) ** 2, weights=mass)))


def kl(q, p):
    return float((q * np.log(q / p)).sum() * STEP)


def chain(parts):
    """KL of the mixed conditional fits, their mean KL, and the KL of the unconditional fit."""
    shares, fits = parts.sum(axis=1) * STEP, [best_gaussian(part) for part in parts]
    mean_kl = sum(share * kl(part / share, fit) for share, part, fit in zip(shares, parts, fits, strict=True))
    return kl(DENSITY, shares @ fits), mean_kl, kl(DENSITY, best_gaussian(DENSITY))


def test_true_labels_close_the_gap_and_independent_labels_do_nothing():
    assert chain(COMPONENTS) == pytest.approx((0, 0, 0.72355), abs=1e-5)
    assert chain(np.outer([0.3, 0.7], DENSITY)) == pytest.approx((0.72355,) * 3, abs=1e-5)


@given(threshold=st.floats(-2.5, 2.5), softness=st.floats(0.3, 5))
def test_the_mixture_is_never_further_than_its_parts(threshold, softness):
    share = 1 / (1 + np.exp((X - threshold) / softness))
    mixed, mean_kl, _ = chain(np.stack([share, 1 - share]) * DENSITY)
    assert mixed <= mean_kl + 1e-9


@given(confusion=st.floats(0.01, 0.2))
def test_the_whole_chain_holds_when_each_part_is_easier_to_fit(confusion):
    mixed, mean_kl, unconditional = chain(
        np.array([[1 - confusion, confusion], [confusion, 1 - confusion]]) @ COMPONENTS
    )
    assert mixed <= mean_kl < unconditional


def test_labels_lower_the_floor_of_the_denoising_loss():
    centres = torch.randint(2, (1_000_000,)) * 4.0 - 2

    def ideal(knows_label):
        def network(x, time):
            alpha = torch.exp(-(0.1 * time / 999 + 9.95 * (time / 999) ** 2) / 2)
            variance = alpha**2 * 0.25 + 1 - alpha**2
            centre = centres if knows_label else 2 * torch.tanh(2 * alpha * x / variance)
            return (1 - alpha**2).sqrt() * (x - alpha * centre) / variance

        return network

    floors = [denoising_loss(VP, ideal(knows), centres + 0.5 * torch.randn_like(centres)) for knows in (True, False)]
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
        denoising_loss(VP, network, points).backward()
        optimizer.step()
    with torch.no_grad():
        points, network = draw(4000)

        def noise(y, level):
            return VP.noise(network, y, torch.full((len(y), 1), level))

        samples = solve("euler-maruyama", 200, VP, noise, lambda: torch.randn(4000, 2))
        return denoising_loss(VP, network, points), (torch.cdist(samples, modes).amin(dim=1) < 0.105).float().mean()


def test_a_learned_model_gains_from_true_labels_but_not_from_random_ones():
    loss, on_a_mode = learn_eight_modes(lambda truth: truth)
    for useless in (torch.zeros_like, lambda truth: torch.randint_like(truth, 8)):
        other_loss, other_on_a_mode = learn_eight_modes(useless)
        assert other_loss > 2 * loss
        assert on_a_mode > 2 * other_on_a_mode
