"""Noticing an NVIDIA card that this PyTorch cannot use, and saying what would mend it."""

import os
import subprocess
from typing import NamedTuple

import torch

_CHOOSE_A_BUILD = "from https://pytorch.org/get-started/locally/"


class Card(NamedTuple):
    """A card, as its driver lists it."""

    name: str
    driver: str


def listed() -> list[Card]:
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        lines = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except OSError, subprocess.SubprocessError:
        return []
    return [Card(*line.rsplit(", ", 1)) for line in lines if ", " in line]


def _has_kernels() -> bool:
    """Whether this build has code for the first card: for its generation, or for the driver to compile."""
    major, minor = torch.cuda.get_device_capability(0)
    builds = [
        (kind, int(number.rstrip("af"))) for kind, _, number in (a.partition("_") for a in torch.cuda.get_arch_list())
    ]
    return not builds or any(n <= 10 * major + minor and (kind != "sm" or n // 10 == major) for kind, n in builds)


def fault() -> str | None:
    """Why a card that is present cannot be used, with the remedy."""
    if torch.cuda.is_available():
        if torch.version.hip or _has_kernels():
            return None
        return (
            f"This PyTorch has no code for the {torch.cuda.get_device_name(0)}. "
            f"Install a build for another CUDA version, {_CHOOSE_A_BUILD}; older cards need CUDA 12.6."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (cards := listed()):
        return None
    name, driver = cards[0]
    if not torch.version.cuda:
        return f"This PyTorch has no CUDA, so it cannot use the {name}. Install a build that has, {_CHOOSE_A_BUILD}."
    return (
        f"This PyTorch needs CUDA {torch.version.cuda}, and cannot start it on the {name} with driver {driver}. "
        f"Update the driver, or install a build for an older CUDA, {_CHOOSE_A_BUILD}."
    )
