"""Writing a model's images as PNG files, with a grid and a manifest."""

import csv
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tcgan.errors import InputError
from tcgan.metrics.copies import CopyFinder
from tcgan.system import progress, ranks
from tcgan.system.grids import GRID_COLUMNS, MOST_GRID_ROWS, grid, is_own_picture, png_bytes, to_image, wrapped
from tcgan.system.storage import csv_path, file_digest, file_names, is_vacant, numbered, write_csv
from tcgan.system.threads import in_threads
from tcgan.workflows.image_sets import real_images, training_set
from tcgan.workflows.sample.model import Model, labels_and_seeds
from tcgan.workflows.top_up import MOST_TRIES, originals, shortfall

SAMPLES_FOLDER = Path("samples")
_GRID = "grid.png"
_MANIFEST = "manifest.csv"
_COLUMNS = ["file", "class", "seed", "model_sha256", "options"]


@dataclass(frozen=True)
class Samples:
    """Where `sample` has written."""

    path: Path
    images: int
    grid: Path
    model: Path
    manifest: Path | None = None
    animation: Path | None = None


class SampleFolder:
    """A folder in which tcgan replaces only what it wrote itself."""

    def __init__(self, out: Path | None, name: str) -> None:
        self.path = out or ranks.on_main(lambda: next(filter(is_vacant, numbered(SAMPLES_FOLDER / name))))

    def claim(self, names: Iterable[str]) -> list[Path]:
        paths = [self.path / name for name in names]
        for path in paths:
            if path.exists() and not (
                self._earlier_rows() is not None if path.suffix == ".csv" else is_own_picture(path)
            ):
                raise InputError(f"{path} exists, and tcgan did not write it.", "Choose another --out.")
        return paths

    def save(self, image: Image.Image, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png_bytes(image))

    def _earlier_rows(self) -> list[list[str]] | None:
        with (self.path / _MANIFEST).open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = csv.reader(file)
            return list(filter(None, rows)) if next(rows, None) == _COLUMNS else None

    def list_in_manifest(self, rows: Iterable[list[Any]]) -> None:
        """Files from earlier commands are still in the folder, so their rows stay."""
        earlier = self._earlier_rows() if (self.path / _MANIFEST).exists() else None
        write_csv(self.path / _MANIFEST, [_COLUMNS, *{row[0]: row for row in chain(earlier or [], rows)}.values()])


class _Drawn(NamedTuple):
    label: int
    seed: int
    pixels: np.ndarray | None  # of those in the grid


def sample(
    model: Model,
    out: Path | None,
    classes: Sequence[str],
    seed: int,
    count: int | None = None,
    per_class: int | None = None,
    top_up: int | None = None,
    real: Path | None = None,
) -> Samples:
    """Write `out`/<class>/<seed>.png."""
    folder = SampleFolder(out, model.name)
    labels = model.labels_named(classes)
    finder = None
    with ExitStack() as cleanup:
        if top_up:
            dataset = real_images(model.info, model.run, real, cleanup)
            counts = {
                label: number for label, number in shortfall(model.info, dataset, top_up).items() if label in labels
            }
            finder = CopyFinder((training_set(model.info, model.run) or dataset).pixels())
        elif count:
            counts = model.shares(count, classes)
        else:
            counts = dict.fromkeys(labels, per_class or (GRID_COLUMNS if len(labels) > 1 else 5 * GRID_COLUMNS))
        if not (counts := {label: number for label, number in counts.items() if number}):
            raise InputError(f"Those classes already have {top_up:,} images.", "Raise --top-up.")
        return _write(model, folder, counts, seed, finder)


def _write(model: Model, folder: SampleFolder, counts: dict[int, int], seed: int, finder: CopyFinder | None) -> Samples:
    sampler = model.sampler
    names = file_names((category.name for category in model.info.categories), taken=[_GRID, _MANIFEST])
    labels, seeds = labels_and_seeds(counts, seed)
    # Any seed may stand in for a copy.
    claimed = (
        labels_and_seeds({label: number * MOST_TRIES for label, number in counts.items()}, seed)
        if finder
        else (labels, seeds)
    )
    files = (f"{names[label]}/{number}.png" for label, number in zip(*claimed, strict=True))
    grid_path, manifest = ranks.on_main(lambda: folder.claim([_GRID, _MANIFEST, *files])[:2])
    most_shown = GRID_COLUMNS if len(counts) > 1 else GRID_COLUMNS**2
    own = ranks.share(len(counts) if finder else len(seeds))

    def write() -> list[_Drawn]:
        def save(image: _Drawn) -> _Drawn:
            assert image.pixels is not None
            folder.save(to_image(image.pixels), folder.path / names[image.label] / f"{image.seed}.png")
            return image

        drawn: Iterable[_Drawn]
        if finder:
            share = dict(list(counts.items())[own])
            drawn = starmap(_Drawn, originals(sampler, finder, share, seed))
            total = sum(share.values())
        else:
            images = chain.from_iterable(sampler.batches(seeds[own], labels[own]))
            drawn = map(_Drawn, labels[own], seeds[own], images)
            total = own.stop - own.start
        written = []
        room = dict.fromkeys(list(counts)[:MOST_GRID_ROWS], most_shown)
        with progress.task("Sampling", total) as update:
            for image in in_threads(save, drawn, sampler.batch_size):
                room[image.label] = room.get(image.label, 0) - 1
                written.append(image._replace(pixels=np.array(image.pixels) if room[image.label] >= 0 else None))
                update(len(written))
        return written

    def describe() -> None:
        captions = [category.caption for category in model.info.categories]
        shown = groupby((image for image in written if image.pixels is not None), key=lambda image: image.label)
        stacks = [(captions[label], np.array([image.pixels for image in row][:most_shown])) for label, row in shown]
        folder.save(grid([(caption, row) for caption, stack in stacks for _, row in wrapped(stack)]), grid_path)
        made_with = file_digest(model.path), " ".join(f"{key}={value}" for key, value in sampler.sampling)
        folder.list_in_manifest(
            [csv_path(f"{names[label]}/{number}.png"), captions[label], number, *made_with]
            for label, number, _ in written
        )

    written = list(chain.from_iterable(ranks.each(write)))
    ranks.on_main(describe)
    return Samples(folder.path, len(written), grid_path, model.path, manifest)
