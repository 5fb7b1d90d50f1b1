"""Checkpoints: the two newest are kept, so a damaged one can be survived."""

import logging
import zlib
from pathlib import Path

import torch
from torch import Tensor

from tcgan.errors import InputError, NewerFormatError
from tcgan.runs.model_file import load_tensors, save_tensors
from tcgan.system.storage import Record

log = logging.getLogger(__name__)


class _CheckpointInfo(Record):
    checksum: int


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _stored(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 9}.safetensors"))


def save(folder: Path, steps: int, tensors: dict[str, Tensor]) -> None:
    path = folder / f"step-{steps:09}.safetensors"
    save_tensors(path, tensors, _CheckpointInfo(checksum=_checksum(tensors)), "checkpoint")
    stored = _stored(folder)
    position = stored.index(path)
    # Any later ones were passed over as damaged.
    for other in stored[: max(position - 1, 0)] + stored[position + 1 :]:
        other.unlink()


def load_newest(folder: Path, expected: bool) -> dict[str, Tensor] | None:
    """The newest sound checkpoint. A run that should have one never restarts silently."""
    for path in reversed(_stored(folder)):
        try:
            tensors, info = load_tensors(path, _CheckpointInfo, "checkpoint")
            if _checksum(tensors) == info.checksum:
                return tensors
            log.warning("%s fails its checksum. Trying the checkpoint before it.", path)
        except NewerFormatError:
            raise
        except InputError as error:
            log.warning("%s Trying the checkpoint before it.", error.cause)
        expected = True
    if expected:
        raise InputError(
            f"{folder} holds no sound checkpoint to resume from.",
            "Restore one from a copy, or choose another --out to start again.",
        )
    return None
