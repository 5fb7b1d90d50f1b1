"""Writing a model's images as PNG files, with a grid and a manifest."""

import logging
from collections.abc import Iterable, Sequence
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
from tcgan.workflows.originals import Drawn, originals
from tcgan.workflows.sample import boxes
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.model import Model, labels_and_seeds
from tcgan.workflows.top_up import shortfall

log = logging.getLogger(__name__)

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
    copies_passed_over: int | None = None  # None where none were looked for


class Order(NamedTuple):
    """The images that a command is to write."""

    labels: list[int]
    seeds: list[int]
    finder: CopyFinder | None  # of the copies that are passed over


def plain_order(
    model: Model, classes: Sequence[str], seed: int, count: int | None, per_class: int | None, finder: CopyFinder | None
) -> Order:
    """Order `count` images in all, or else `per_class` of each class, which share their seeds."""
    chosen = model.labels_named(classes)
    usual = GRID_COLUMNS if len(chosen) > 1 else 5 * GRID_COLUMNS
    counts = model.shares(count, classes) if count else dict.fromkeys(chosen, per_class or usual)
    return Order(*labels_and_seeds(counts, seed, shared=not count), finder)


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
    return Order(*labels_and_seeds(counts, seed), finder)


def write_samples(
    model: Model, order: Order, out: Path | None, overwrite: bool, form: boxes.Form | None = None
) -> Samples:
    """Write `out`/<class>/<seed>.png, any mask beside it, and boxes in the `form` that is asked for."""
    categories = model.info.categories
    names = [category.name for category in categories]
    folders = file_names(names, taken=[_GRID, MANIFEST, boxes.COCO, boxes.YOLO_CLASSES])
    classes = list(dict.fromkeys(order.labels))
    per_row = GRID_COLUMNS if len(classes) > 1 else GRID_COLUMNS**2

    def file_of(label: int, seed: int) -> str:
        return f"{folders[label]}/{seed}.png"

    def save(image: Drawn) -> Drawn:
        name = file_of(image.label, image.seed)
        if image.copies_passed_over:  # a spare seed was not known beforehand
            folder.check_file(name)
        folder.save_sample(image.pixels, name)
        return image

    def write_share() -> tuple[list[Drawn], int]:
        """Write this process's images. Return those for the grid, and the number of copies that were passed over."""
        drawn = originals(model.sampler, order.finder, order.labels[own], order.seeds[own])
        copies = 0
        shown: dict[int, list[Drawn]] = {label: [] for label in classes[:MOST_GRID_ROWS]}
        with progress.task("Sampling", own.stop - own.start) as update:
            for image in in_threads(save, drawn, model.sampler.batch_size):
                written.append((image.label, image.seed))
                copies += image.copies_passed_over
                if image.label in shown and len(shown[image.label]) < per_row:
                    shown[image.label].append(image._replace(pixels=image.pixels.copy()))
                update(len(written))
        return sorted(chain.from_iterable(shown.values()), key=lambda image: image.place), copies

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
        return folder.save_overview(png_bytes(grid(rows, model.info.extra)), _GRID)

    own = ranks.share(len(order.seeds))
    written: list[tuple[int, int]] = []
    with sample_folder(model, out, overwrite) as folder:
        ranks.on_main(lambda: folder.check_free(map(file_of, order.labels, order.seeds)))
        if form:
            ranks.on_main(
                lambda: boxes.check_free(form, folder, names, folders, map(file_of, order.labels, order.seeds))
            )
        try:
            shown, copies, files = zip(*ranks.each(lambda: (*write_share(), written)), strict=True)
        except BaseException:
            # The files that were written before a stop are whole, and can still be told from real images.
            if written and ranks.index() == 0:
                with suppress(OSError):
                    list_files(written)
            raise
        ranks.on_main(lambda: list_files(chain.from_iterable(files)))
        if form:
            ranks.on_main(lambda: boxes.write_boxes(form, folder, names, folders))
        grid_path = ranks.on_main(lambda: save_grid_of(chain.from_iterable(shown)))
    if sum(copies):
        log.info("%s seeds gave copies of training images, and were passed over.", f"{sum(copies):,}")
    passed_over = sum(copies) if order.finder else None
    return Samples(
        folder.path, len(order.seeds), grid_path, model.path, folder.manifest, copies_passed_over=passed_over
    )
