import pytest
import torch

from tcgan.config.schema.common import Rate
from tcgan.training import rates


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (Rate(lr=2.0), [2, 2, 2, 2, 2]),
        (Rate(lr=2.0, warmup_kimg=50), [0, 1, 2, 2, 2]),
        (Rate(lr=2.0, decay_kimg=100), [2, 1 + 0.5**0.5, 1, 0, 0]),
        (Rate(lr=2.0, warmup_kimg=100, decay_kimg=100, decay_to=0.5), [0, (1.5 + 0.5**1.5) / 4, 0.75, 1, 1]),
    ],
)
def test_the_rate_warms_up_and_falls_along_a_half_cosine(rate, expected):
    optimizer = torch.optim.SGD([{"params": torch.zeros(1)}, {"params": torch.zeros(1)}])
    for kimg, value in zip((0, 25, 50, 100, 300), expected, strict=True):
        rates.follow(optimizer, rate, kimg)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([value, value])
