"""Several processes that act as one. With a single process, everything here is a plain call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed

from tcgan.errors import LostProcessError, TcganError
from tcgan.system.device import state, tensor_group

_is_alone = ContextVar("is_alone", default=False)


def count() -> int:
    return 1 if _is_alone.get() else state().num_processes


def index() -> int:
    return 0 if _is_alone.get() else state().process_index


def share(length: int) -> slice:
    """This process's part of `length` things."""
    return slice(length * index() // count(), length * (index() + 1) // count())


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no narrower kind for a closed connection
        raise LostProcessError from error


def each[Result](job: Callable[[], Result]) -> list[Result]:
    """Run `job` in every process as if it were alone, and give all of them the results, or the first failure."""
    if count() == 1:
        return [job()]
    outcomes: list[Any] = [None] * count()
    name = f"Process {index()}"
    result = None
    failure = None
    told = None
    token = _is_alone.set(True)
    try:
        result = job()
    except Exception as error:
        failure = error
        told = error if isinstance(error, TcganError) else TcganError(f"{name} failed: {error!r}.")
    finally:
        _is_alone.reset(token)
    with _in_contact():
        distributed.all_gather_object(outcomes, (result, told))
    for error_of_any in filter(None, [failure, *(told for _, told in outcomes)]):
        raise error_of_any
    return [result for result, _ in outcomes]


def on_main[Result](job: Callable[[], Result]) -> Result:
    """Run `job` in the first process alone, and give all of them its result or its failure."""
    is_main = index() == 0
    return each(lambda: job() if is_main else None)[0]  # type: ignore[return-value]


def all_max(*values: int) -> list[int]:
    """Each value's maximum over the processes."""
    if count() == 1:
        return list(values)
    agreed = torch.tensor(values, dtype=torch.int64, device="cpu")
    with _in_contact():
        distributed.all_reduce(agreed, distributed.ReduceOp.MAX)
    return agreed.tolist()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        with _in_contact():
            distributed.all_reduce(total, group=tensor_group())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


def mean(x: Tensor) -> Tensor:
    """Average a tensor over the processes, differentiably."""
    return x if count() == 1 else _Sum.apply(x) / count()


def all_gather(x: Tensor) -> Tensor:
    """Every process's rows, in order and differentiably. Each must have as many."""
    if count() == 1:
        return x
    return _Sum.apply(torch.cat([x if place == index() else torch.zeros_like(x) for place in range(count())]))


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace float32 tensors by their means over the processes, in one exchange."""
    if count() > 1 and tensors:
        means = mean(torch.cat([tensor.flatten() for tensor in tensors])).split([t.numel() for t in tensors])
        for tensor, values in zip(tensors, means, strict=True):
            tensor.copy_(values.view(tensor.shape))


@torch.no_grad()
def copy_from_main(tensors: Sequence[Tensor]) -> None:
    if count() > 1:
        for tensor in tensors:
            received = tensor.contiguous()
            with _in_contact():
                distributed.broadcast(received, 0, tensor_group())
            tensor.copy_(received)
