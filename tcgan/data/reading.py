"""From a user's own source to its list of images, whatever its layout."""

from functools import partial
from pathlib import Path

from tcgan.config.schema.common import Selection
from tcgan.data.arrays import read_arrays
from tcgan.data.classes import find_labels
from tcgan.data.label_file import UnclearLabelsError
from tcgan.data.layout import Item, Reading, find_images, included, read_layout, without_excluded
from tcgan.data.sources import Source
from tcgan.data.tables import read_tables
from tcgan.errors import InputError
from tcgan.system.text import listing, printable, suggest

_MOST_STRAY_IMAGES = 9  # beside arrays or tables, such as the pictures of a dataset's page


def read_source(
    whole: Source, selection: Selection, with_labels: bool, label_file: Path | None, skipped: dict[str, str]
) -> Reading:
    source = without_excluded(whole, selection)
    images = find_images(source, skipped)
    if len(images) <= _MOST_STRAY_IMAGES and not label_file:
        for read in (read_tables, read_arrays):
            packed = read(source, selection.label_column, with_labels)
            if packed and len(packed[1]) > len(images):
                skipped.clear()
                return packed[0], _usable(packed[1], selection, skipped)
    finder = partial(find_labels, source, whole.names, label_file, selection.label_column) if with_labels else None
    return source, read_layout(source, images, selection, skipped, finder)


def _usable(items: list[Item], selection: Selection, skipped: dict[str, str]) -> list[Item]:
    """Apply to the rows of arrays and tables what `read_layout` applies to files."""
    kept = set(included([item.file for item in items], selection))
    items = [item for item in items if item.file in kept]
    if selection.masks in ("drop", "none"):
        items = [item._replace(mask="") for item in items]
    if selection.splits == "none" or all(item.held_out for item in items):
        items = [item._replace(held_out=False) for item in items]
    classes = {item.label for item in items if not item.held_out}
    if classes == {""}:
        return [item._replace(label="") for item in items]
    if missing := [item.file for item in items if not item.label and not item.held_out]:
        raise UnclearLabelsError(f"{len(missing):,} images have no label: {listing(missing)}.", "Use --labels none.")
    skipped |= {item.file: "not in one of the training classes" for item in items if item.label not in classes}
    return [item for item in items if item.label in classes]


def of_classes(items: list[Item], names: list[str]) -> list[Item]:
    """Keep the named classes, or all of them if none is named."""
    classes = {item.label for item in items} - {""}
    wanted = set(map(printable, names))
    for name in sorted(wanted - classes):
        raise InputError(
            f"The source has no class {name!r}.", suggest(name, sorted(classes)) if classes else "Use --include."
        )
    return [item for item in items if item.label in wanted] if wanted else items
