"""Writing a model's images as PNG files, with a grid and a manifest."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, groupby, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tcgan import progress, ranks
from tcgan.cores import in_threads
from tcgan.errors import InputError, suggest
from tcgan.eval_sets import real_images, training_set
from tcgan.families import load_generator
from tcgan.generator import apportion
from tcgan.metrics.copies import CopyFinder
from tcgan.pictures import GRID_COLUMNS, MOST_GRID_ROWS, grid, is_own_picture, png_bytes, to_image, wrapped
from tcgan.runs import find_model
from tcgan.storage import csv_path, file_digest, file_name, file_names, is_vacant, numbered, write_csv
from tcgan.text import printable
from tcgan.top_up import MOST_TRIES, originals, shortfall

SAMPLES_FOLDER = Path("samples")
MOST_IMAGES = 10_000_000
_GRID, _MANIFEST = "grid.png", "manifest.csv"
_COLUMNS = ["file", "class", "seed", "model_sha256", "options"]


@dataclass(frozen=True)
class Samples:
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


class Model:
    """A trained generator."""

    def __init__(self, location: Path | None, sampling: Mapping[str, Any]) -> None:
        self.path, self.run = find_model(location)
        self.generator = load_generator(self.path, sampling)
        self.info = self.generator.info
        self.name = file_name(self.run.name if self.run else self.path.stem)

    @property
    def classes(self) -> list[str]:
        return self.info.classes

    def labels_named(self, classes: Sequence[str]) -> list[int]:
        """The labels of `classes`, or all of them if none is named."""
        numbers = {name: label for label, name in enumerate(self.classes or ["all"])}
        names = [printable(str(name)) for name in ([classes] if isinstance(classes, str) else classes)]
        for name in (name for name in names if name not in numbers):
            raise InputError(f"The model has no class {name!r}.", suggest(name, numbers))
        return list(dict.fromkeys(numbers[name] for name in names) or numbers.values())

    def shares(self, count: int, classes: Sequence[str]) -> dict[int, int]:
        """By label, its part of `count` at the training frequencies."""
        labels = self.labels_named(classes)
        sizes = [(self.info.class_sizes or [1])[label] for label in labels]
        return dict(zip(labels, apportion(min(count, MOST_IMAGES + 1), sizes), strict=True))

    def generate(self, count: int = 1, *, classes: Sequence[str] = (), seed: int = 0) -> list[Image.Image]:
        """The images of `tcgan sample --count`, by class. Each one's `info` holds its class and seed."""
        labels, seeds = _jobs(self.shares(max(count, 0), classes), seed)
        images = list(map(to_image, chain.from_iterable(self.generator.batches(seeds, labels))))
        for image, label, own_seed in zip(images, labels, seeds, strict=True):
            image.info |= {"class": (self.classes or ["all"])[label], "seed": own_seed}
        return images


def _jobs(counts: Mapping[int, int], seed: int) -> tuple[list[int], list[int]]:
    """Each image's label and seed. Seeds count up within a class."""
    if sum(counts.values()) > MOST_IMAGES or not 0 <= seed <= 2**32 - max(counts.values()):
        raise InputError(
            f"One command draws at most {MOST_IMAGES:,} images, with seeds from 0 to below {2**32:,}.",
            "Ask for fewer, or lower --seed.",
        )
    labels = [label for label, number in counts.items() for _ in range(number)]
    return labels, [seed + offset for number in counts.values() for offset in range(number)]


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
    folder, labels, finder = SampleFolder(out, model.name), model.labels_named(classes), None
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
    generator, names = model.generator, file_names(model.classes or ["all"], taken=[_GRID, _MANIFEST])
    labels, seeds = _jobs(counts, seed)
    # Any seed may stand in for a copy.
    claimed = (
        _jobs({label: number * MOST_TRIES for label, number in counts.items()}, seed) if finder else (labels, seeds)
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
            drawn, total = starmap(_Drawn, originals(generator, finder, share, seed)), sum(share.values())
        else:
            images = chain.from_iterable(generator.batches(seeds[own], labels[own]))
            drawn, total = map(_Drawn, labels[own], seeds[own], images), own.stop - own.start
        written, room = [], dict.fromkeys(list(counts)[:MOST_GRID_ROWS], most_shown)
        with progress.task("Sampling", total) as update:
            for image in in_threads(save, drawn, generator.batch_size):
                room[image.label] = room.get(image.label, 0) - 1
                written.append(image._replace(pixels=np.array(image.pixels) if room[image.label] >= 0 else None))
                update(len(written))
        return written

    def describe() -> None:
        captions = model.classes or [""]
        shown = groupby((image for image in written if image.pixels is not None), key=lambda image: image.label)
        stacks = [(captions[label], np.array([image.pixels for image in row][:most_shown])) for label, row in shown]
        folder.save(grid([(caption, row) for caption, stack in stacks for _, row in wrapped(stack)]), grid_path)
        made_with = file_digest(model.path), " ".join(f"{key}={value}" for key, value in generator.sampling)
        folder.list_in_manifest(
            [csv_path(f"{names[label]}/{number}.png"), captions[label], number, *made_with]
            for label, number, _ in written
        )

    written = list(chain.from_iterable(ranks.each(write)))
    ranks.on_main(describe)
    return Samples(folder.path, len(written), grid_path, model.path, manifest)
