"""Failures that are expected, and so are shown as a cause and a remedy rather than a traceback."""

import difflib
from collections.abc import Iterable

from tcgan.text import listing


class TcganError(Exception):
    """Something failed while running."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())
        self.cause = cause
        self.remedy = remedy


class InputError(TcganError):
    """An argument, recipe or file is wrong."""

    exit_status = 2


class UnavailableError(TcganError):
    """A download failed."""


class StoppedError(TcganError):
    """A signal ended a run, after its checkpoint was saved."""

    def __init__(self, signal_number: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.exit_status = 128 + signal_number


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or else list some choices."""
    names = list(choices)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {listing(names, 25)}."
