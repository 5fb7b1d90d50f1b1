"""Decoding in parallel to a scratch file, from which the splits are then written in their own order."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from tcgan.data.decode import Decoded, decode, window_for
from tcgan.data.sources import Content, Source, UnreadableError
from tcgan.data.twins import signatures_of
from tcgan.system import progress
from tcgan.system.threads import in_threads

_FILES_PER_JOB = 8
# A row an image rather than an object, because there may be millions. `channels` is 0 until it is decoded.
_SLOT = np.dtype([("offset", "i8"), ("channels", "u1"), ("is_deep", "?"), ("notes", "u1"), ("digest", "V32")])


class Spool:
    """Decoded images in a scratch file, each known by its place in `files`."""

    def __init__(self, file: IO[bytes], files: Sequence[str], resolution: int, pads: bool) -> None:
        self.file = file
        self.files = files
        self.resolution = resolution
        self.pads = pads
        self.slots = np.zeros(len(files), _SLOT)
        self.window: tuple[float, float] | None = None
        self._kinds_of_notes: list[list[str]] = []
        self._span = np.inf, -np.inf

    def fill(self, source: Source, skipped: dict[str, str]) -> None:
        def decoded(job: tuple[int, Content | UnreadableError]) -> tuple[int, Decoded | UnreadableError]:
            place, content = job
            try:
                if isinstance(content, UnreadableError):
                    raise content
                return place, decode(self.files[place], content, self.resolution, self.pads, source.framing)
            except UnreadableError as error:
                return place, error

        with progress.task("Decoding", len(self.files)) as update, warnings.catch_warnings(action="ignore"):
            for done, (place, outcome) in enumerate(
                in_threads(decoded, self._fetched(source), _FILES_PER_JOB), start=1
            ):
                if isinstance(outcome, Decoded):
                    self._store(place, outcome)
                else:
                    skipped[self.files[place]] = str(outcome)
                update(done)
        self._reduce_to_8_bits()

    def _fetched(self, source: Source) -> Iterator[tuple[int, Content | UnreadableError]]:
        """Yield the files in the source's order, since going back in a compressed archive means reading it again."""
        places = {name: place for place, name in enumerate(self.files)}
        for name in (name for name in source.names if name in places):
            try:
                yield places[name], source.fetch(name)
            except UnreadableError as error:
                yield places[name], error

    def notes(self, place: int) -> list[str]:
        return self._kinds_of_notes[self.slots["notes"][place]]

    def _store(self, place: int, image: Decoded) -> None:
        data = image.pixels.tobytes()
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(data)
        if image.notes not in self._kinds_of_notes:
            self._kinds_of_notes.append(image.notes)
        if image.span:
            self._span = min(self._span[0], image.span[0]), max(self._span[1], image.span[1])
        notes = self._kinds_of_notes.index(image.notes)
        self.slots[place] = offset, image.pixels.shape[2], bool(image.span), notes, hashlib.sha256(data).digest()

    def _load(self, place: int) -> np.ndarray:
        offset, channels, is_deep, *_ = self.slots[place].item()
        dtype = np.dtype(np.float32 if is_deep else np.uint8)
        shape = (self.resolution, self.resolution, -1)
        self.file.seek(offset)
        return np.frombuffer(self.file.read(self.resolution**2 * channels * dtype.itemsize), dtype).reshape(shape)

    def _reduce_to_8_bits(self) -> None:
        for place in np.flatnonzero(self.slots["is_deep"]).tolist():
            black, white = self.window = window_for(*self._span)
            levels = np.rint((self._load(place).clip(black, white) - black) * (255 / (white - black)))
            self._store(place, Decoded(levels.astype(np.uint8), [*self.notes(place), "reduced to 8 bits"]))

    def signatures(self, places: np.ndarray) -> np.ndarray:
        return signatures_of(map(self._load, places))

    def export(self, places: np.ndarray, channels: int, path: Path) -> None:
        """Write a .npy file an image at a time."""
        with path.open("wb") as file:
            shape = len(places), self.resolution, self.resolution, channels
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for pixels in map(self._load, places):
                file.write(pixels.data if pixels.shape[2] == channels else pixels.repeat(channels, axis=2).data)
