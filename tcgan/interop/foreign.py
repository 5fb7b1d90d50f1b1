"""What each reader of another tool's files gives."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from tcgan.errors import InputError
from tcgan.system.torch_file import read_torch_file

Renames = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]


class ForeignModel(NamedTuple):
    """Another tool's model, in tcgan's terms."""

    recipe: dict[str, Any]
    resolution: int
    channels: int
    classes: int
    weights: dict[str, Tensor]  # under tcgan's names, as in a model file
    credit: str


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def read_weights(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a PyTorch file that holds nothing but tensors."""
    remedy = "tcgan imports StyleGAN2 .pkl files, OpenAI's diffusion checkpoints and diffusers folders."
    try:
        with warnings.catch_warnings(action="ignore"):
            weights = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except Exception:  # a file that is not one fails in any of many ways
        raise InputError(f"{path} is not a whole file of plain weights.", remedy) from None
    if not isinstance(weights, Mapping) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{path} holds more than named weights.", remedy)
    return {str(name).removeprefix("module."): value for name, value in weights.items()}
