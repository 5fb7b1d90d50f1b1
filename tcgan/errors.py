"""Failures that are expected, and so are shown as a cause and a remedy rather than a traceback."""

from typing import Any


class TcganError(Exception):
    """Something failed while running."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())
        self.cause = cause
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, and an error may be passed to another process.
        return _rebuilt, (type(self), self.args), self.__dict__


def _rebuilt(kind: type[TcganError], arguments: tuple[Any, ...]) -> TcganError:
    return kind.__new__(kind, *arguments)


class InputError(TcganError):
    """An argument, recipe or file is wrong."""

    exit_status = 2


class NewerFormatError(InputError):
    """A later tcgan wrote the file, so it must not be taken for damaged and passed over."""


class TakenError(InputError):
    """Another command has written to the same place in the meantime."""


class UnavailableError(TcganError):
    """A download failed."""


class DivergedError(TcganError):
    """Training has produced numbers that are not finite."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"Training diverged: {sign}.", "Lower optimizer.lr, or use --set train.precision=fp32.")


class LostProcessError(TcganError):
    """One of several processes has died."""

    def __init__(self) -> None:
        super().__init__("Another process of this job has died.", "Run the same command to go on.")


class StoppedError(TcganError):
    """A signal ended a run, after its checkpoint was saved."""

    def __init__(self, signal_number: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.exit_status = 128 + signal_number
