"""PyTorch's files, in its zip format and in the one before."""

import os
import pickle
from pathlib import Path

import pytest
import torch

from tcgan.system.torch_file import read_torch_file


def saved(content, is_zip=False):
    torch.save(content, "weights.pt", _use_new_zipfile_serialization=is_zip)
    return Path("weights.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_both_formats_give_back_what_was_saved(is_zip):
    matrix = torch.randn(4, 6)
    content = {
        "network": torch.nn.BatchNorm1d(3).state_dict(),
        "views": [matrix.t(), matrix[1:, ::2], matrix[:0]],
        "kinds": [matrix.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.int32, torch.bool)],
        "empty": torch.zeros(0),
        "weight": torch.nn.Parameter(torch.ones(2)),
        "epoch": 3,
    }
    torch.testing.assert_close(read_torch_file(saved(content, is_zip)), content, rtol=0, atol=0)


@pytest.mark.parametrize("is_zip", [True, False])
def test_neither_runs_code(is_zip):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    with pytest.raises(pickle.UnpicklingError):
        read_torch_file(saved({"weight": Payload()}, is_zip))
    assert not Path("ran").exists()


@pytest.mark.parametrize(("kept", "cause"), [(-1, "cut short"), (1000, "larger than the file")])
def test_an_old_file_that_ends_early_is_refused(kept, cause):
    path = saved({"weight": torch.ones(1000)})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(pickle.UnpicklingError, match=cause):
        read_torch_file(path)
