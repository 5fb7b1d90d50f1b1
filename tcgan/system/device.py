"""The device, its precision and its random numbers, chosen in one place."""

import ctypes
import hashlib
import logging
import os
import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import AutocastKwargs, is_bf16_available, parse_flag_from_env
from torch import Tensor, nn

from tcgan.errors import InputError
from tcgan.system import cards
from tcgan.system.memory_format import laid_out, memory_format, placed
from tcgan.system.storage import cache_folder, digest, replacing

log = logging.getLogger(__name__)

_LONGEST_EXCHANGE = timedelta(minutes=20)
_OPERATIONS_OF_A_FAST_DEVICE = 1.5e13  # a second
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@cache
def state() -> PartialState:
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    if not on_cpu and (fault := cards.fault()):
        log.warning("%s tcgan uses the CPU instead, which is far slower.", fault)
        on_cpu = True
    has_gpu = torch.cuda.is_available() and not on_cpu
    if several and not on_cpu and torch.backends.mps.is_available():
        log.warning("Several processes cannot share a Mac's GPU, so they use its CPU. One process is usually faster.")
    if several and not torch.distributed.is_initialized():
        _join_the_others(has_gpu)
    _keep_freed_memory()
    # Without `cpu`, each of several processes on a CPU would take itself for the only one.
    return PartialState(cpu=on_cpu or (several and not has_gpu))


@cache
def accelerator() -> Accelerator:
    """The Accelerator, which only training makes, since it fixes a precision for the whole process."""
    on_cpu = device().type == "cpu"
    return Accelerator(mixed_precision="bf16" if is_bf16_available() else "no", cpu=on_cpu)


def _join_the_others(has_gpu: bool) -> None:
    if has_gpu and (wanted := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > torch.cuda.device_count():
        raise InputError(
            f"{wanted} processes need as many GPUs, and this machine has {torch.cuda.device_count()}.", "Start fewer."
        )
    torch.distributed.init_process_group(
        "gloo",
        os.environ.get("TCGAN_RENDEZVOUS", "env://"),
        timedelta(days=1),  # the others wait while the first downloads and prepares a dataset
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )


@cache
def tensor_group() -> Any:
    """The processes as they exchange the device's tensors. Windows has no NCCL, and gloo serves there.

    NCCL does not notice a dead process, so its exchanges get a short time. The long waits are all gloo's.
    """
    if device().type == "cuda" and torch.distributed.is_nccl_available():
        return torch.distributed.new_group(backend="nccl", timeout=_LONGEST_EXCHANGE)
    return None


def device() -> torch.device:
    return state().device


def upload(values: Tensor, to: torch.device | None = None) -> Tensor:
    """Copy values from the host without waiting for the device, which only pinned memory allows."""
    to = to or device()
    return (values.pin_memory() if to.type == "cuda" else values).to(to, non_blocking=to.type != "mps")


def settled[Network: nn.Module](network: Network) -> Network:
    """Move a network to the device. It keeps the layout that it was built in, unless the device cannot take that."""
    return placed(network, device()) if memory_format(device()) == torch.contiguous_format else network.to(device())


def description() -> str:
    if device().type == "cpu":
        return f"a CPU with {torch.get_num_threads()} thread(s)"
    return torch.cuda.get_device_name() if device().type == "cuda" else device().type


def _keep_freed_memory() -> None:
    """Stop glibc from handing each large tensor back to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def resolve_precision(precision: str) -> str:
    if precision == "bf16" and not is_bf16_available():
        raise InputError(f"This {device().type} device has no bf16.", "Use --set train.precision=fp32.")
    if precision != "auto":
        return precision
    if device().type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"  # older cards gain nothing
    return "bf16" if device().type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


@contextmanager
def autocast(precision: str) -> Iterator[None]:
    # Accelerate keeps one precision for a whole process, whereas fp16 may have to give way in mid-run.
    in_fp16 = torch.autocast(device().type, torch.float16) if precision == "fp16" else nullcontext()
    with accelerator().autocast(AutocastKwargs(enabled=precision == "bf16")), in_fp16:
        yield


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def reseed(*key: int | str) -> None:
    """Make torch's next draws a function of `key`. For use inside `own_random_state`."""
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if device().type != "cpu":
        torch.get_device_module(device()).manual_seed(seed)


def own_random_state() -> AbstractContextManager[None]:
    """Leave the caller's random state as it was, whatever is drawn or seeded inside."""
    others = [] if device().type == "cpu" else [device()]
    return torch.random.fork_rng(others, device_type=device().type if others else "cuda")


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Make torch's draws a function of `key`, and leave the caller's random state as it was."""
    with own_random_state():
        reseed(*key)
        yield


def synchronize() -> None:
    if device().type != "cpu":
        torch.accelerator.synchronize()


@contextmanager
def tuned_for_training() -> Iterator[None]:
    """Let cuDNN time its algorithms, which pays when shapes repeat."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def peak_operations_per_second(precision: str) -> float:
    """The speed of a wide convolution, which no training step exceeds by much."""
    count = 2 if device().type == "cpu" else 64
    x = laid_out(torch.ones(count, 256, 32, 32, device=device()))
    weight = torch.ones(256, 256, 3, 3, device=device())
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        with autocast(precision):
            torch.nn.functional.conv2d(x, weight, padding=1)
        synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * weight.numel() * count * 32 * 32 / min(seconds)


@cache
def is_fast() -> bool:
    """Whether the device affords a fast card's defaults. A GPU's answer is kept, so that it cannot flip."""
    if device().type == "cpu":  # which is far from the boundary
        return peak_operations_per_second(resolve_precision("auto")) >= _OPERATIONS_OF_A_FAST_DEVICE
    path = cache_folder() / "speeds" / digest([description(), platform.machine()])[:32]
    with suppress(OSError, ValueError):
        return float(path.read_text()) >= _OPERATIONS_OF_A_FAST_DEVICE
    speed = peak_operations_per_second(resolve_precision("auto"))
    with suppress(OSError), replacing(path, durable=False) as draft:
        draft.write_text(str(speed))
    return speed >= _OPERATIONS_OF_A_FAST_DEVICE
