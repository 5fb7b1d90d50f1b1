"""Decoding in parallel to a scratch file, from which the splits are then written in their own order."""

import hashlib
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from tcgan import progress
from tcgan.data.decode import Decoded, decode, window_for
from tcgan.data.sources import Content, Source, UnreadableError

_FILES_PER_JOB = 8

Outcome = tuple[str, Decoded | UnreadableError]


def _decode_all(contents: list[tuple[str, Content | UnreadableError]], resolution: int) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for name, content in contents:
        try:
            outcomes.append((name, content if isinstance(content, Exception) else decode(name, content, resolution)))
        except UnreadableError as error:
            outcomes.append((name, error))
    return outcomes


def _fetched(source: Source, names: Iterable[str]) -> Iterator[tuple[str, Content | UnreadableError]]:
    for name in names:
        try:
            yield name, source.fetch(name)
        except UnreadableError as error:
            yield name, error


def _decoded(source: Source, names: set[str], resolution: int) -> Iterator[Outcome]:
    """Read in the source's order while threads decode, never far ahead of the consumer."""
    workers = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 32)
    contents = _fetched(source, (name for name in source.stamps if name in names))
    pending: deque[Future[list[Outcome]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while job := list(islice(contents, _FILES_PER_JOB)):
            pending.append(pool.submit(_decode_all, job, resolution))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


class Slot(NamedTuple):
    offset: int
    channels: int
    digest: bytes
    span: tuple[float, float] | None
    notes: list[str]


class Spool:
    def __init__(self, file: IO[bytes], resolution: int) -> None:
        self.file, self.resolution = file, resolution
        self.slots: dict[str, Slot] = {}
        self.window: tuple[float, float] | None = None

    def fill(self, source: Source, names: set[str], skipped: dict[str, str]) -> None:
        with progress.task("Decoding", len(names)) as update, warnings.catch_warnings(action="ignore"):
            for done, (name, outcome) in enumerate(_decoded(source, names, self.resolution), start=1):
                if isinstance(outcome, Decoded):
                    self._store(name, outcome)
                else:
                    skipped[name] = str(outcome)
                update(done)
        self._reduce_to_8_bits()

    def _store(self, name: str, image: Decoded) -> None:
        data = image.pixels.tobytes()
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(data)
        self.slots[name] = Slot(offset, image.pixels.shape[2], hashlib.sha256(data).digest(), image.span, image.notes)

    def _load(self, slot: Slot) -> np.ndarray:
        dtype, shape = np.dtype(np.float32 if slot.span else np.uint8), (self.resolution, self.resolution, -1)
        self.file.seek(slot.offset)
        return np.frombuffer(self.file.read(self.resolution**2 * slot.channels * dtype.itemsize), dtype).reshape(shape)

    def _reduce_to_8_bits(self) -> None:
        spans = {name: slot.span for name, slot in self.slots.items() if slot.span}
        if not spans:
            return
        black, white = self.window = window_for(min(s[0] for s in spans.values()), max(s[1] for s in spans.values()))
        for name in spans:
            levels = np.rint((self._load(self.slots[name]) - black) * (255 / (white - black))).clip(0, 255)
            self._store(name, Decoded(levels.astype(np.uint8), [*self.slots[name].notes, "reduced to 8 bits"]))

    def export(self, names: Sequence[str], channels: int, path: Path) -> None:
        """Write a .npy file an image at a time."""
        shape = self.resolution, self.resolution, channels
        with path.open("wb") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(names), *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for name in names:
                file.write(np.broadcast_to(self._load(self.slots[name]), shape).tobytes())
