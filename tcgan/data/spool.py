"""Decoding in parallel to a scratch file, from which the splits are then written in their own order."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from tcgan.data.decode import Decoded, Treatment, decode, widened
from tcgan.data.deep import window_for
from tcgan.data.layout import Item
from tcgan.data.sources import Content, Source, UnreadableError, read_bytes
from tcgan.data.twins import SIGNATURE_SIZE, signature, signatures_of
from tcgan.system import progress
from tcgan.system.threads import in_threads

_FILES_PER_JOB = 8
_LEAST_TRANSPARENT_SHARE = 0.05  # fewer such images are strays among photographs
# A row a file rather than an object, because there may be millions. `channels` is 0 until it is decoded.
_SLOT = np.dtype(
    [("offset", "i8"), ("patches", "u2"), ("channels", "u1"), ("bounds", "f4", 2), ("notes", "u1"), ("digest", "V32")]
)

_Job = tuple[int, Content | UnreadableError, Content | None]  # a place, its file, and its mask


class Spool:
    """Decoded images in a scratch file, each known by its place in `items`."""

    def __init__(self, file: IO[bytes], items: Sequence[Item], treatment: Treatment) -> None:
        self.file = file
        self.items = items
        self.treatment = treatment  # what the images decide together is added to it
        self.slots = np.zeros(len(items), _SLOT)
        self._kinds_of_notes: list[list[str]] = []

    def fill(self, source: Source, skipped: dict[str, str]) -> None:
        """Decode every image, and then again those that depend on the set's window or on its transparency."""
        self.slots["bounds"] = np.nan
        self._decode(source, np.arange(len(self.items)), skipped)
        is_read = self.slots["channels"] > 0
        again = np.zeros_like(is_read)
        is_deep = is_read & np.isfinite(self.slots["bounds"][:, 0])
        if not is_deep.any():
            self.treatment = self.treatment._replace(window=None)
        elif not self.treatment.window:
            self.treatment = self.treatment._replace(window=window_for(self.slots["bounds"][is_deep]))
            again |= is_deep
        has_alpha = is_read & (self.slots["channels"] % 2 == 0)
        if not self.treatment.extra and has_alpha.any():
            if has_alpha.sum() < _LEAST_TRANSPARENT_SHARE * is_read.sum():
                self.treatment = self.treatment._replace(flattens=True)
                again |= has_alpha
            else:
                self.treatment = self.treatment._replace(extra="alpha")
                again |= is_read & ~has_alpha & self.treatment.pads
        if again.any():
            self._decode(source, np.flatnonzero(again), skipped)

    def _decode(self, source: Source, places: np.ndarray, skipped: dict[str, str]) -> None:
        def decoded(job: _Job) -> tuple[int, Decoded | UnreadableError]:
            place, content, mask = job
            try:
                if isinstance(content, UnreadableError):
                    raise content
                return place, decode(self.items[place].file, content, self.treatment, mask)
            except UnreadableError as error:
                return place, error

        per_job = max(_FILES_PER_JOB // max(self.treatment.patches, 1), 1)
        with progress.task("Decoding", len(places)) as update, warnings.catch_warnings(action="ignore"):
            for done, (place, outcome) in enumerate(in_threads(decoded, self._jobs(source, places), per_job), start=1):
                if isinstance(outcome, Decoded):
                    self._store(place, outcome)
                else:
                    skipped[self.items[place].file] = str(outcome)
                    self.slots["channels"][place] = 0
                update(done)

    def _jobs(self, source: Source, places: np.ndarray) -> Iterator[_Job]:
        """Yield the files in the source's order, since going back in a compressed archive means reading it again."""
        wanted = {self.items[place].file: place for place in places.tolist()}
        masks = self._set_aside(source, {self.items[place].mask for place in wanted.values()} - {""})
        for name in (name for name in source.names if name in wanted):
            try:
                mask: Content | None = None
                if (mask_name := self.items[wanted[name]].mask) in masks:
                    mask = io.BytesIO(self._read(*masks[mask_name]))
                elif mask_name:
                    mask = source.fetch(mask_name)
                yield wanted[name], source.fetch(name), mask
            except UnreadableError as error:
                yield wanted[name], error, None

    def _set_aside(self, source: Source, names: set[str]) -> dict[str, tuple[int, int]]:
        """Copy packed masks to the scratch file, since they may lie far from their photographs."""
        places = {}
        for name in (name for name in source.names if name in names):
            with suppress(UnreadableError):  # which is said when it is fetched again
                if not isinstance(content := source.fetch(name), Path | np.ndarray):
                    places[name] = self.file.seek(0, os.SEEK_END), self.file.write(read_bytes(content))
        return places

    def notes(self, place: int) -> list[str]:
        return self._kinds_of_notes[self.slots["notes"][place]]

    def _store(self, place: int, image: Decoded) -> None:
        data = image.pixels.tobytes()
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(data)
        if image.overview is not None:
            self.file.write(signature(image.overview).tobytes())
        item = self.items[place]
        notes = image.notes + ["given an empty mask"] * (self.treatment.extra == "mask" and not item.mask)
        if notes not in self._kinds_of_notes:
            self._kinds_of_notes.append(notes)
        count, _, _, channels = image.pixels.shape
        digest = hashlib.sha256(data).digest()
        self.slots[place] = offset, count, channels, image.bounds or np.nan, self._kinds_of_notes.index(notes), digest

    def _read(self, offset: int, size: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(size)

    def _extent(self, place: int) -> tuple[int, int]:
        offset, count, channels, *_ = self.slots[place].item()
        return offset, count * channels * self.treatment.size[0] * self.treatment.size[1]

    def _load(self, place: int) -> np.ndarray:
        shape = -1, *self.treatment.size[::-1], self.slots["channels"][place]
        return np.frombuffer(self._read(*self._extent(place)), np.uint8).reshape(shape)

    def signatures(self, places: np.ndarray) -> np.ndarray:
        if not self.treatment.patches:
            return signatures_of(self._load(place)[0] for place in places)
        return np.stack([np.frombuffer(self._read(sum(self._extent(p)), SIGNATURE_SIZE), np.int8) for p in places])

    def channels(self, places: np.ndarray) -> int:
        extra = self.treatment.extra
        return (3 if extra == "alpha" or self.slots["channels"][places].max() >= 3 else 1) + bool(extra)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """The place of each stored image's file."""
        return np.repeat(places, self.slots["patches"][places])

    def export(self, places: np.ndarray, channels: int, path: Path) -> None:
        """Write a .npy file an image at a time."""
        with path.open("wb") as file:
            shape = len(self.rows(places)), *self.treatment.size[::-1], channels
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            for place, is_whole in zip(places.tolist(), self.slots["channels"][places] == channels, strict=True):
                file.write(self._read(*self._extent(place)) if is_whole else widened(self._load(place), channels).data)
