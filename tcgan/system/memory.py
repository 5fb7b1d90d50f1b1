"""The device's memory: how much is free, and going on when it runs out."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from tcgan.system.device import device


def free_bytes() -> int:
    if device().type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if device().type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available


def is_out_of_memory(error: Exception) -> bool:
    """The allocators of the CPU and of MPS raise a plain RuntimeError."""
    signs = "can't allocate memory", "not enough memory", "out of memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def in_halves(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Apply a function that treats each row by itself: to all at once or, if memory runs out, to each half in turn."""
    try:
        return function(rows)
    except (RuntimeError, MemoryError) as error:
        if len(rows) < 2 or not is_out_of_memory(error):
            raise
    # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
    return torch.cat([in_halves(function, half) for half in rows.tensor_split(2)])


def bytes_kept_for_gradients(forward: Callable[[], object]) -> int:
    """The size of the distinct tensors that a forward pass saves for its backward pass."""
    storages = {}

    def saved(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage()._cdata] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
        forward()
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())
