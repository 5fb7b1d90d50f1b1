from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture
def vectors():
    if not (SHARED / "vectors").is_dir():
        pytest.skip("../shared/vectors, the recorded outputs of the authors' programs, is absent")
    return SHARED / "vectors"
