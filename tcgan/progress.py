"""Progress of long jobs. The library reports it; whoever is `watching` draws it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Update(Protocol):
    def __call__(self, done: float, status: str = "") -> None: ...


Display = Callable[[str, float | None], AbstractContextManager[Update]]


@contextmanager
def _silent(description: str, total: float | None) -> Iterator[Update]:
    yield lambda done, status="": None


_display: ContextVar[Display] = ContextVar("display", default=_silent)


def task(description: str, total: float | None) -> AbstractContextManager[Update]:
    return _display.get()(description, total)


@contextmanager
def watching(display: Display = _silent) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)
