"""What `tcgan doctor` finds: versions, the device, and each family's agreement with the CPU, speed and memory."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from tcgan.config.request import Request
from tcgan.errors import TcganError
from tcgan.runs.model_file import ModelInfo, load_tensors, save_tensors
from tcgan.system import cards, device, memory, progress
from tcgan.system.text import first_line
from tcgan.training.pace import Stopwatch
from tcgan.training.trainer import Trainer
from tcgan.workflows.doctor import steps
from tcgan.workflows.train.defaults import resolve

SECONDS_TIMED = 3.0
_SIDE = 32
_PACKAGES = "tcgan", "torch", "torchvision", "accelerate", "diffusers", "timm", "numpy", "pillow", "typer"
# The gradient's distance from the CPU's, as a share of its length. A wrong kernel gives about 1 or more.
_TOLERANCES = {"fp32": 0.05, "bf16": 0.8, "fp16": 0.8}
_COMPACT = {"model.kind": "compact", "diffusion.space": "pixels", "diffusion.augment": 0.5, "optimizer.muon": True}
TRIALS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "GAN": ("gan", {}),
    "GAN on pixels, with R1": ("gan", {"model.discriminator": "pixels"}),
    "diffusion": ("diffusion", {}),
    "diffusion, as on latents": ("diffusion", _COMPACT),
    "encoder": ("encoder", {}),
}


@dataclass
class Finding:
    """How one kind of training went."""

    name: str
    errors: dict[str, float] = field(default_factory=dict)  # by precision, against the CPU's float32
    images_per_second: float | None = None
    memory_bytes: int | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """All that a bug report needs of a machine. It names no user, host or path."""

    machine: dict[str, str]
    findings: list[Finding]
    faults: list[str]


def examine() -> Diagnosis:
    precision = device.resolve_precision("auto")
    machine = {
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}; Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
        "device": f"{device.description()}, in {precision}",
        "cards": ", ".join(f"{card.name} (driver {card.driver})" for card in cards.listed()) or "none from NVIDIA",
        "free memory": f"{memory.free_bytes() / 1e9:.1f} GB",
        "peak speed": f"{device.peak_operations_per_second(precision) / 1e12:.2f} TFLOP/s",
        "defaults": "those of a fast card" if device.is_fast() else "those of a laptop",
    }
    infos = {name: _model_of(*trial) for name, trial in TRIALS.items()}
    with progress.task("Taking the CPU's steps", None):
        references = _on_the_cpu(list(infos.values()))
    findings = []
    with progress.task("Comparing and timing", len(infos)) as update:
        for (name, info), reference in zip(infos.items(), references, strict=True):
            findings.append(_tried(name, info, reference, precision))
            update(len(findings))
    faults = [cards.fault(), *(f"{found.name}: {found.fault}" for found in findings if found.fault)]
    return Diagnosis(machine, findings, list(filter(None, faults)))


def _model_of(family: str, settings: Mapping[str, Any]) -> ModelInfo:
    asked = {"data.resolution": _SIDE, "train.batch_size": 16, **settings}
    recipe = resolve(Request(family, settings=asked), None)
    return ModelInfo(
        recipe=recipe,
        resolution=_SIDE,
        channels=3,
        classes=["a", "b"],
        class_sizes=[8, 8],
        kimg=0,
        dataset_fingerprint="",
    )


def _on_the_cpu(infos: list[ModelInfo]) -> list[list[Tensor]]:
    """Get each model's gradients from another process, since a process has only one device."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.safetensors") for number in range(len(infos))]
        for path, info in zip(paths, infos, strict=True):
            save_tensors(path, {}, info, steps.KIND)
        command = [sys.executable, "-P", "-m", steps.__name__, folder]
        done = subprocess.run(command, env=os.environ | {"ACCELERATE_USE_CPU": "1"}, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise TcganError(f"The steps on the CPU failed: {reason}", "Please report this.")
        found = (load_tensors(path, ModelInfo, steps.KIND)[0] for path in paths)
        return [[tensors[key].clone() for key in sorted(tensors)] for tensors in found]


def _tried(name: str, info: ModelInfo, reference: list[Tensor], usual_precision: str) -> Finding:
    finding = Finding(name)
    try:
        for precision in dict.fromkeys(["fp32", usual_precision]):
            trainer = steps.trainer_for(info, precision)
            pairs = zip(steps.gradients(trainer), reference, strict=True)
            error = float(torch.stack([(own - right).norm() / right.norm() for own, right in pairs]).max())
            finding.errors[precision] = error
            if not error <= _TOLERANCES[precision] and not finding.fault:
                remedy = "Set ACCELERATE_USE_CPU=1" if precision == "fp32" else "Use --set train.precision=fp32"
                finding.fault = f"its gradient in {precision} is not the CPU's. {remedy}, and please report this."
        finding.images_per_second, finding.memory_bytes = _timed(trainer)
    except Exception as error:  # whatever a device lacks is what this is here to find
        finding.fault = f"{type(error).__name__}: {first_line(error)}"
    return finding


def _timed(trainer: Trainer) -> tuple[float, int]:
    """Images a second, and the memory that the device then holds."""
    stopwatch = Stopwatch(trainer)
    started = time.perf_counter()
    with device.tuned_for_training():
        while trainer.steps_done < 3 or time.perf_counter() - started < SECONDS_TIMED:
            with stopwatch:
                trainer.step()
    stopwatch.catch_up()
    if device.device().type == "cuda":
        return stopwatch.images_per_second, torch.cuda.memory_reserved()
    on_mps = device.device().type == "mps"
    return (
        stopwatch.images_per_second,
        torch.mps.driver_allocated_memory() if on_mps else psutil.Process().memory_info().rss,
    )
