import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tcgan.training.muon import Muon, orthogonalised


@given(st.integers(1, 12), st.integers(24, 48), st.booleans())
def test_updates_keep_their_directions_and_lose_their_sizes(rows, columns, is_tall):
    matrix = torch.randn(rows, columns) * torch.linspace(0.2, 1, rows)[:, None]
    matrix = (matrix.T if is_tall else matrix) / matrix.norm()
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalised(matrix[None])[0] @ right.T
    assert torch.allclose(inner, inner.diag().diag(), atol=1e-3)
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25


def test_it_fits_a_convolution_and_skips_a_broken_update():
    teacher, student = (nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last) for _ in range(2))
    optimizer = Muon([student.weight], [student.bias], "fp32", lr=0.01)
    x = torch.randn(16, 4, 8, 8)

    def step(factor=1.0):
        loss = (student(x) - teacher(x).detach()).square().mean()
        (loss * factor).backward()
        optimizer.found_inf = torch.tensor(float(factor != 1))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    first = step()
    before = student.weight.clone(), optimizer.state[student.weight]["momentum"].clone()
    step(torch.nan)
    assert torch.equal(student.weight, before[0])
    assert torch.equal(optimizer.state[student.weight]["momentum"], before[1])
    assert min(step() for _ in range(100)) < first / 50
