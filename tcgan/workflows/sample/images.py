"""Writing a model's images as PNG files, with a grid and a manifest."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcgan.data.sample_manifest import MANIFEST
from tcgan.system import progress, ranks
from tcgan.system.grids import GRID_COLUMNS, MOST_GRID_ROWS, grid, png_bytes
from tcgan.system.pixels import to_image
from tcgan.system.storage import csv_path, file_names
from tcgan.system.threads import in_threads
from tcgan.workflows.orders import Drawn, Order, fulfil
from tcgan.workflows.sample import boxes
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.model import Model
from tcgan.workflows.sample.pictures import Canvas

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
    copies_passed_over: int | None = None  # None unless all were searched
    variations_of_training_images: int = 0


class _Written(NamedTuple):
    place: int
    seed: int


def write_samples(
    model: Model,
    order: Order,
    out: Path | None,
    overwrite: bool,
    form: boxes.Form | None = None,
    canvas: Canvas | None = None,
) -> Samples:
    """Write `out`/<class>/<seed>.png, any mask beside it, and boxes in the `form` that is asked for."""
    categories = model.info.categories
    names = [category.name for category in categories]
    folders = file_names(names, taken=[_GRID, MANIFEST, boxes.COCO, boxes.YOLO_CLASSES])
    provenance = model.provenance(order.options)
    rows = _grid_rows(order, [category.caption for category in categories])
    shown_places = {place for _, places in rows for place in places}

    def file_of(place: int, seed: int) -> str:
        return f"{folders[order.labels[place]]}/{order.prefixes[place] if order.prefixes else ''}{seed}.png"

    def save(image: Drawn) -> Drawn:
        name = file_of(image.place, image.seed)
        if image.seed != order.seeds[image.place]:  # a spare seed was not known beforehand
            folder.check_file(name)
        picture = canvas.edited(image.pixels) if canvas else to_image(image.pixels, model.info.extra)
        folder.save_sample(image.pixels, picture, name)
        return image

    def write_share() -> tuple[list[Drawn], int]:
        """Write this process's images. Return those for the grid, and the number of copies that were passed over."""
        copies = 0
        shown = []
        with progress.task("Sampling", own.stop - own.start) as update:
            for image in in_threads(save, fulfil(model.sampler, order, own), model.sampler.batch_size):
                written.append(_Written(image.place, image.seed))
                copies += image.copies_passed_over
                if image.place in shown_places:
                    shown.append(image._replace(pixels=image.pixels.copy()))
                update(len(written))
        return shown, copies

    def manifest_row(place: int, seed: int) -> list[Any]:
        row = [csv_path(file_of(place, seed)), categories[order.labels[place]].caption, seed, *provenance]
        if not order.sources:
            return [*row, order.audit(place), "", "", ""]
        source = order.sources[place]
        return [*row, order.audit(place), source.name, categories[source.label].caption, round(source.share, 3)]

    def list_files(files: Iterable[_Written]) -> None:
        folder.add_to_manifest(starmap(manifest_row, files))

    def save_grid_of(images: Iterable[Drawn]) -> Path:
        by_place = {image.place: image for image in images}
        lines = [[by_place[place] for place in places] for _, places in rows]
        stacks = [(caption, np.stack([i.pixels for i in line])) for (caption, _), line in zip(rows, lines, strict=True)]
        sheet = grid(stacks, model.info.extra, [[str(image.seed) for image in line] for line in lines])
        return folder.save_overview(png_bytes(sheet), _GRID)

    def planned_files() -> Iterable[str]:
        return starmap(file_of, enumerate(order.seeds))

    own = ranks.share(len(order.seeds))
    written: list[_Written] = []
    with sample_folder(model, out, overwrite, order.options) as folder:
        ranks.on_main(lambda: folder.check_free(planned_files()))
        if form:
            ranks.on_main(lambda: boxes.check_free(form, folder, names, folders, planned_files()))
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
    variations = sum(source.is_training_image for source in order.sources)
    return Samples(
        path=folder.path,
        images=len(order.seeds),
        grid=grid_path,
        model=model.path,
        manifest=folder.manifest,
        copies_passed_over=sum(copies) if order.finder and not variations else None,
        variations_of_training_images=variations,
    )


def _grid_rows(order: Order, captions: Sequence[str]) -> list[tuple[str, list[int]]]:
    """Each row's caption and places: a row for each class, or each picture in a class, or ten for the only one."""

    def kind_of(place: int) -> tuple[str, int]:
        return order.prefixes[place] if order.prefixes else "", order.labels[place]

    kinds = groupby(range(len(order.labels)), kind_of)
    runs = [(kind, list(islice(places, GRID_COLUMNS**2))) for kind, places in islice(kinds, MOST_GRID_ROWS)]
    return [
        (f"{prefix.removesuffix('-')} {captions[label]}".strip(), places[start : start + GRID_COLUMNS])
        for (prefix, label), places in runs
        for start in range(0, len(places) if len(runs) == 1 else 1, GRID_COLUMNS)
    ]
