"""Writing a model's images as PNG files, with a grid and a manifest."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.data.sample_manifest import MANIFEST
from tcgan.errors import InputError
from tcgan.metrics.copies import CopyFinder
from tcgan.system import progress, ranks
from tcgan.system.grids import GRID_COLUMNS, MOST_GRID_ROWS, grid, png_bytes, wrapped
from tcgan.system.storage import csv_path, file_names
from tcgan.system.threads import in_threads
from tcgan.workflows.image_sets import real_images
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.model import Model, labels_and_seeds
from tcgan.workflows.top_up import MOST_TRIES, Drawn, originals, seed_ranges, shortfall

_GRID = "grid.png"


@dataclass(frozen=True)
class Samples:
    """Where `sample` has written."""

    path: Path
    images: int
    grid: Path
    model: Path
    manifest: Path | None = None
    animation: Path | None = None


class Order(NamedTuple):
    """The images that a command is to write."""

    counts: dict[int, int]  # by label
    labels: list[int]  # with `seeds`, every image that might be written
    seeds: list[int]
    draw: Callable[[], tuple[Iterable[Drawn], int]]  # this process's share of the images, and their number


def plain_order(model: Model, classes: Sequence[str], seed: int, count: int | None, per_class: int | None) -> Order:
    """Order `count` images in all, or else `per_class` of each class, which share their seeds."""
    chosen = model.labels_named(classes)
    usual = GRID_COLUMNS if len(chosen) > 1 else 5 * GRID_COLUMNS
    counts = model.shares(count, classes) if count else dict.fromkeys(chosen, per_class or usual)
    labels, seeds = labels_and_seeds(counts, seed, shared=not count)
    own = ranks.share(len(seeds))

    def draw() -> tuple[Iterable[Drawn], int]:
        images = chain.from_iterable(model.sampler.batches(seeds[own], labels[own]))
        return map(Drawn, labels[own], seeds[own], images), own.stop - own.start

    return Order({label: number for label, number in counts.items() if number}, labels, seeds, draw)


def top_up_order(
    model: Model, classes: Sequence[str], seed: int, size: int, real: Path | None, training: Path | None
) -> Order:
    """Order the images that fill each class up to `size`, none of them a copy."""
    chosen = set(model.labels_named(classes))
    with ExitStack() as cleanup:
        images = real_images(model.info, model.run, real, training, cleanup)
        lacking = shortfall(model.info, images.reference, size)
        finder = CopyFinder(images.needed_training("Passing over copies").pixels())
    if not (counts := {label: number for label, number in lacking.items() if number and label in chosen}):
        raise InputError(f"Those classes already have {size:,} images.", "Raise --top-up.")
    # Any of a class's seeds may have to stand in for a copy.
    labels, seeds = labels_and_seeds({label: number * MOST_TRIES for label, number in counts.items()}, seed)
    own = list(seed_ranges(counts, seed).items())[ranks.share(len(counts))]

    def draw() -> tuple[Iterable[Drawn], int]:
        return originals(model.sampler, finder, dict(own)), sum(counts[label] for label, _ in own)

    return Order(counts, labels, seeds, draw)


def write_samples(model: Model, order: Order, out: Path | None, overwrite: bool) -> Samples:
    """Write `out`/<class>/<seed>.png."""
    categories = model.info.categories
    folders = file_names((category.name for category in categories), taken=[_GRID, MANIFEST])
    per_row = GRID_COLUMNS if len(order.counts) > 1 else GRID_COLUMNS**2

    def file_of(label: int, seed: int) -> str:
        return f"{folders[label]}/{seed}.png"

    def save(image: Drawn) -> Drawn:
        folder.save_sample(image.pixels, file_of(image.label, image.seed))
        return image

    def write_share() -> list[Drawn]:
        """Write this process's images, and return those for the grid."""
        drawn, total = order.draw()
        shown: dict[int, list[Drawn]] = {label: [] for label in list(order.counts)[:MOST_GRID_ROWS]}
        with progress.task("Sampling", total) as update:
            for image in in_threads(save, drawn, model.sampler.batch_size):
                written.append((image.label, image.seed))
                if image.label in shown and len(shown[image.label]) < per_row:
                    shown[image.label].append(image._replace(pixels=image.pixels.copy()))
                update(len(written))
        return list(chain.from_iterable(shown.values()))

    def list_files(files: Iterable[tuple[int, int]]) -> None:
        folder.add_to_manifest(
            [csv_path(file_of(label, seed)), categories[label].caption, seed, *model.provenance]
            for label, seed in files
        )

    def save_grid_of(images: Iterable[Drawn]) -> Path:
        rows = []
        for label, row in groupby(images, key=lambda image: image.label):
            stack = np.array([image.pixels for image in row][:per_row])
            rows += [(categories[label].caption, line) for _, line in wrapped(stack)]
        return folder.save_overview(png_bytes(grid(rows)), _GRID)

    written: list[tuple[int, int]] = []
    with sample_folder(model, out, overwrite) as folder:
        ranks.on_main(lambda: folder.check_free(map(file_of, order.labels, order.seeds)))
        try:
            shares = ranks.each(lambda: (write_share(), written))
        except BaseException:
            # The files that were written before a stop are whole, and can still be told from real images.
            if written and ranks.index() == 0:
                with suppress(OSError):
                    list_files(written)
            raise
        ranks.on_main(lambda: list_files(chain.from_iterable(files for _, files in shares)))
        grid_path = ranks.on_main(lambda: save_grid_of(chain.from_iterable(images for images, _ in shares)))
    return Samples(folder.path, sum(len(files) for _, files in shares), grid_path, model.path, folder.manifest)
