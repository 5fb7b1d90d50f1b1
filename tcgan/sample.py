"""Writing a model's images as PNG files and a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tcgan import progress
from tcgan.data.layout import printable
from tcgan.errors import InputError, suggest
from tcgan.families import load_generator
from tcgan.generator import apportion
from tcgan.model_file import ModelInfo
from tcgan.pictures import GRID_COLUMNS, MOST_GRID_ROWS, is_own_png, save_grid, save_png, to_image, wrapped
from tcgan.runs import find_model
from tcgan.storage import file_name, file_names, is_vacant, numbered

SAMPLES_FOLDER = Path("samples")
MOST_IMAGES = 10_000_000
_GRID = "grid.png"


@dataclass(frozen=True)
class Samples:
    path: Path
    images: int
    grid: Path
    model: Path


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
    path, run = find_model(model)
    generator = load_generator(path, sampling)
    info = generator.info
    counts = _counts(info, classes, count, per_class)
    if sum(counts.values()) > MOST_IMAGES or seed + max(counts.values()) > 2**32:
        raise InputError(
            f"One command draws at most {MOST_IMAGES:,} images, with seeds below {2**32:,}.",
            "Ask for fewer, or lower --seed.",
        )
    name = file_name(run.path.resolve().name if run else path.stem)
    out = out or next(filter(is_vacant, numbered(SAMPLES_FOLDER / name)))
    folders = [out / folder for folder in file_names(info.classes or ["all"], taken=[_GRID])]
    labels = [label for label, number in counts.items() for _ in range(number)]
    seeds = [seed + offset for number in counts.values() for offset in range(number)]
    for file in chain([out / _GRID], (folders[label] / f"{s}.png" for label, s in zip(labels, seeds, strict=True))):
        if file.exists() and not is_own_png(file):
            raise InputError(f"{file} exists, and tcgan did not write it.", "Choose another --out.")

    for label in counts:
        folders[label].mkdir(parents=True, exist_ok=True)
    shown: dict[int, list[np.ndarray]] = {label: [] for label in list(counts)[:MOST_GRID_ROWS]}
    most_shown = GRID_COLUMNS if len(counts) > 1 else GRID_COLUMNS**2
    with progress.task("Sampling", len(seeds)) as update:
        for index, pixels in enumerate(chain.from_iterable(generator.batches(seeds, labels))):
            label = labels[index]
            save_png(to_image(pixels), folders[label] / f"{seeds[index]}.png")
            if label in shown and len(shown[label]) < most_shown:
                shown[label].append(pixels.copy())
            update(index + 1)
    captions = info.classes or [""]
    rows = [(captions[label], row) for label, images in shown.items() for _, row in wrapped(np.stack(images))]
    save_grid(rows, out / _GRID)
    return Samples(out, len(seeds), out / _GRID, path)


def _counts(info: ModelInfo, classes: Sequence[str], count: int | None, per_class: int | None) -> dict[int, int]:
    """How many images to draw of each label."""
    names = info.classes or ["all"]
    numbers = {name: label for label, name in enumerate(names)}
    for name in classes:
        if printable(name) not in numbers:
            raise InputError(f"The model has no class {name!r}.", suggest(name, names))
    labels = list(dict.fromkeys(numbers[printable(name)] for name in classes) or numbers.values())
    if not count:
        return dict.fromkeys(labels, per_class or (GRID_COLUMNS if len(labels) > 1 else 5 * GRID_COLUMNS))
    shares = apportion(min(count, MOST_IMAGES + 1), [(info.class_sizes or [1])[label] for label in labels])
    return {label: share for label, share in zip(labels, shares, strict=True) if share}
