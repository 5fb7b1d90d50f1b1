"""The device, its precision and its random numbers, chosen in one place."""

import ctypes
import hashlib
import os
import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import AutocastKwargs, is_bf16_available, parse_flag_from_env

from tcgan.errors import InputError

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@cache
def state() -> PartialState:
    several = int(os.environ.get("WORLD_SIZE", 1)) > 1
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    has_gpu = torch.cuda.is_available() and not on_cpu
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
        "cpu:gloo,cuda:nccl" if has_gpu else "gloo",
        os.environ.get("TCGAN_RENDEZVOUS", "env://"),
        timedelta(days=1),  # the others wait while the first downloads and prepares a dataset
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
    )


def device() -> torch.device:
    return state().device


def description() -> str:
    if device().type == "cpu":
        return f"a CPU with {torch.get_num_threads()} thread(s)"
    return torch.cuda.get_device_name() if device().type == "cuda" else device().type


def is_out_of_memory(error: Exception) -> bool:
    """The allocators of the CPU and of MPS raise a plain RuntimeError."""
    signs = "can't allocate memory", "not enough memory", "out of memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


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
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device().type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bf16" if native else "fp32"


@contextmanager
def autocast(precision: str) -> Iterator[None]:
    with accelerator().autocast(AutocastKwargs(enabled=precision == "bf16")):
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
    x = torch.ones(count, 256, 32, 32, device=device()).contiguous(memory_format=torch.channels_last)
    weight = torch.ones(256, 256, 3, 3, device=device())
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        with autocast(precision):
            torch.nn.functional.conv2d(x, weight, padding=1)
        synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * weight.numel() * count * 32 * 32 / min(seconds)
