"""Auditing a stream of images for copies, and naming each copy's source."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.data.dataset import Dataset, evenly_spaced
from tcgan.metrics.copies import CopyFinder
from tcgan.runs.evaluation import Copy
from tcgan.system.grids import GRID_COLUMNS, grid, png_bytes
from tcgan.system.storage import file_name, mark_as_own, write_beside

log = logging.getLogger(__name__)

AUDITS_FOLDER = Path("audits")
_MOST_PAIRS = 10**8  # of a sample and a training image
_FEWEST_AUDITED = 1000
_IMAGES_A_SEARCH = 128
_MOST_PICTURED = 50


class _Found(NamedTuple):
    place: int  # among all the images
    source: int
    likeness: float
    pixels: np.ndarray | None  # kept for the closest only


class Audit:
    """Looks for copies among `count` images as they go by, or among an even spread of them where they are very many."""

    def __init__(self, training: Dataset, count: int) -> None:
        self.training = training
        self.finder = CopyFinder(training.pixels())
        self.places = evenly_spaced(np.arange(count), max(_MOST_PAIRS // training.manifest.images, _FEWEST_AUDITED))
        self.found: list[_Found] = []  # the closest first

    def watch(self, batches: Iterable[np.ndarray], start: int) -> Iterator[np.ndarray]:
        """Pass on batches whose first image has the place `start`."""
        waiting: dict[int, np.ndarray] = {}
        for batch in batches:
            first, last = self.places.searchsorted([start, start + len(batch)])
            waiting |= {int(place): batch[place - start] for place in self.places[first:last]}
            start += len(batch)
            # Each search reads the whole training set, so it waits for enough samples.
            if len(waiting) >= _IMAGES_A_SEARCH:
                self._search(waiting)
                waiting = {}
            yield batch
        if waiting:
            self._search(waiting)

    def _search(self, images: Mapping[int, np.ndarray]) -> None:
        matches = self.finder.match(np.stack(list(images.values())))
        rows = zip(images.items(), matches.nearest.tolist(), matches.likeness.tolist(), matches.is_copy, strict=True)
        self.add(
            _Found(place, source, likeness, pixels) for (place, pixels), source, likeness, is_copy in rows if is_copy
        )

    def add(self, found: Iterable[_Found]) -> None:
        ranked = sorted([*self.found, *found], key=lambda copy: (-round(copy.likeness, 3), copy.place))
        self.found = ranked[:_MOST_PICTURED] + [copy._replace(pixels=None) for copy in ranked[_MOST_PICTURED:]]

    def flags(self) -> np.ndarray:
        """Whether each audited image is a copy."""
        return np.isin(self.places, [copy.place for copy in self.found])

    def copies(self, name_of: Callable[[int], str]) -> list[Copy]:
        sources = self.training.names_of([copy.source for copy in self.found])
        return [
            Copy(sample=name_of(c.place), source=sources[c.source], likeness=round(c.likeness, 3)) for c in self.found
        ]

    def save_picture(self, folder: Path, name: str) -> str | None:
        """Draw the closest copies above their sources. The picture holds training images."""
        shown = self.found[:_MOST_PICTURED]
        rows = []
        for start in range(0, len(shown), GRID_COLUMNS):
            line = shown[start : start + GRID_COLUMNS]
            caption = f"likeness {line[0].likeness:.2f} to {line[-1].likeness:.2f}"
            rows.append((caption, np.array([copy.pixels for copy in line])))
            rows.append(("training image", self.training.pixels()[[copy.source for copy in line]]))
        if not rows:
            return None
        try:
            mark_as_own(folder)
            return str(
                write_beside(
                    folder / f"{file_name(name)}-copies.png", png_bytes(grid(rows, self.training.manifest.extra))
                )
            )
        except OSError as error:  # the scores are what was asked for
            log.warning("The picture of the copies could not be written: %s", error)
            return None
