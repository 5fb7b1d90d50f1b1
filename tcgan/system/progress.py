"""Progress of long jobs. The library reports it; whoever is `watching` draws it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Update(Protocol):
    """Reports how much of a task is done."""

    def __call__(self, done: float, status: str = "") -> None: ...


Display = Callable[[str, float | None], AbstractContextManager[Update]]


@contextmanager
def _silent(description: str, total: float | None) -> Iterator[Update]:
    yield lambda done, status="": None


_display: ContextVar[Display] = ContextVar("display", default=_silent)
_interruption: ContextVar[Callable[[], None]] = ContextVar("interruption", default=lambda: None)


@contextmanager
def task(description: str, total: float | None) -> Iterator[Update]:
    raise_if_interrupted = _interruption.get()
    with _display.get()(description, total) as show:

        def update(done: float, status: str = "") -> None:
            raise_if_interrupted()
            show(done, status)

        yield update


@contextmanager
def _setting[Value](variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def watching(display: Display = _silent) -> AbstractContextManager[None]:
    return _setting(_display, display)


def interruptible_by(interruption: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `interruption` whenever a job makes progress; it may raise to end the job."""
    return _setting(_interruption, interruption)
