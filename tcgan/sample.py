"""Writing a model's images as PNG files, with a grid and a manifest."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tcgan import progress, ranks
from tcgan.cores import in_threads
from tcgan.errors import InputError, suggest
from tcgan.families import load_generator
from tcgan.generator import ImageGenerator, apportion
from tcgan.model_file import ModelInfo
from tcgan.pictures import GRID_COLUMNS, MOST_GRID_ROWS, grid, is_own_picture, png_bytes, to_image, wrapped
from tcgan.runs import find_model
from tcgan.storage import csv_path, file_digest, file_name, file_names, is_vacant, numbered, write_csv
from tcgan.text import printable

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


def open_model(model: Path | None, sampling: Mapping[str, Any] | None) -> tuple[ImageGenerator, Path, str]:
    """The generator, its file, and a name for its output."""
    path, run = find_model(model)
    return load_generator(path, sampling), path, file_name(run.name if run else path.stem)


def labels_named(info: ModelInfo, classes: Sequence[str]) -> list[int]:
    """The labels of `classes`, or all of them if none is named."""
    numbers = {name: label for label, name in enumerate(info.classes or ["all"])}
    for name in classes:
        if printable(name) not in numbers:
            raise InputError(f"The model has no class {name!r}.", suggest(name, numbers))
    return list(dict.fromkeys(numbers[printable(name)] for name in classes) or numbers.values())


def sample(
    model: Path | None = None,
    out: Path | None = None,
    *,
    count: int | None = None,
    per_class: int | None = None,
    classes: Sequence[str] = (),
    seed: int = 0,
    sampling: Mapping[str, Any] | None = None,
) -> Samples:
    """Write `out`/<class>/<seed>.png. `count` is shared among the classes at their training frequencies."""
    if count and per_class:
        raise InputError("--count and --per-class both set the number of images.", "Give one of them.")
    generator, path, name = open_model(model, sampling)
    info, folder = generator.info, SampleFolder(out, name)
    counts = _counts(info, labels_named(info, classes), count, per_class)
    if sum(counts.values()) > MOST_IMAGES or seed + max(counts.values()) > 2**32:
        raise InputError(
            f"One command draws at most {MOST_IMAGES:,} images, with seeds below {2**32:,}.",
            "Ask for fewer, or lower --seed.",
        )
    labels = [label for label, number in counts.items() for _ in range(number)]
    seeds = [seed + offset for number in counts.values() for offset in range(number)]
    folders = file_names(info.classes or ["all"], taken=[_GRID, _MANIFEST])
    files = [f"{folders[label]}/{own_seed}.png" for label, own_seed in zip(labels, seeds, strict=True)]
    grid_path, manifest, *paths = ranks.on_main(partial(folder.claim, [_GRID, _MANIFEST, *files]))

    in_grid, most_shown = set(list(counts)[:MOST_GRID_ROWS]), GRID_COLUMNS if len(counts) > 1 else GRID_COLUMNS**2
    own = ranks.share(len(seeds))

    def write() -> list[tuple[int, np.ndarray]]:
        def save(job: tuple[int, np.ndarray]) -> tuple[int, np.ndarray]:
            folder.save(to_image(job[1]), paths[job[0]])
            return job

        shown, drawn = [], chain.from_iterable(generator.batches(seeds[own], labels[own]))
        with progress.task("Sampling", own.stop - own.start) as update:
            for index, pixels in in_threads(save, enumerate(drawn, start=own.start), generator.batch_size):
                if labels[index] in in_grid and seeds[index] - seed < most_shown:
                    shown.append((labels[index], pixels.copy()))
                update(index + 1 - own.start)
        return shown

    def describe(shown: Iterable[tuple[int, np.ndarray]]) -> None:
        captions, by_label = info.classes or [""], groupby(shown, key=lambda pair: pair[0])
        stacks = [(captions[label], np.stack([pixels for _, pixels in pairs])) for label, pairs in by_label]
        folder.save(grid([(caption, row) for caption, stack in stacks for _, row in wrapped(stack)]), grid_path)
        made_with = file_digest(path), " ".join(f"{key}={v}" for key, v in generator.sampling.model_dump().items())
        rows = zip(files, labels, seeds, strict=True)
        folder.list_in_manifest([csv_path(file), captions[label], number, *made_with] for file, label, number in rows)

    ranks.on_main(partial(describe, chain.from_iterable(ranks.each(write))))
    return Samples(folder.path, len(seeds), grid_path, path, manifest)


def _counts(info: ModelInfo, labels: list[int], count: int | None, per_class: int | None) -> dict[int, int]:
    """How many images to draw of each label."""
    if not count:
        return dict.fromkeys(labels, per_class or (GRID_COLUMNS if len(labels) > 1 else 5 * GRID_COLUMNS))
    shares = apportion(min(count, MOST_IMAGES + 1), [(info.class_sizes or [1])[label] for label in labels])
    return {label: share for label, share in zip(labels, shares, strict=True) if share}
