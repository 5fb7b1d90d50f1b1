"""Which class each image belongs to: by a label file, by tables among the images, or by its folder."""

import sys
from collections.abc import Collection
from pathlib import Path

from tcgan.data import label_file
from tcgan.data.label_file import Pairs, UnclearLabelsError
from tcgan.data.layout import METADATA_TABLES, STYLEGAN_LABELS
from tcgan.data.sources import Source, UnreadableError, read_bytes
from tcgan.data.splits import Place, wrapper_of
from tcgan.system.text import listing, printable


def find_labels(
    source: Source,
    all_files: Collection[str],
    file: Path | None,
    column: str | None,
    places: dict[str, Place],
    training: dict[str, str],
) -> dict[str, str]:
    """Label images. Tables may also name any other of `all_files`, such as those that were excluded."""
    wrapper = wrapper_of(places)
    start = len(wrapper_of(training.values()))
    in_folders = ["/" in path[start:] for path in training.values()]
    stylegan = (name for name in source.names if name.rpartition("/")[2] == STYLEGAN_LABELS)
    pairs: Pairs | None
    if file:
        origin = str(file)
        pairs = label_file.read(file, column)
    elif origin := next((name for name in stylegan if wrapper.startswith(name.removesuffix(STYLEGAN_LABELS))), ""):
        pairs = label_file.parse(_contents(source, origin), origin)
    else:
        origin = f"The metadata in {source.path}"
        pairs = _metadata(source, column) if column or not all(in_folders) else []
        if not pairs and column:
            raise UnclearLabelsError(f"{source.path} has no table for --label-column.", "Name one with --labels.")
        if not pairs:
            return _from_folders(source, places, training, start)
    if pairs is None:
        return {}
    others = [name for name in all_files if name not in places]
    labels = label_file.match(pairs, list(places), wrapper, origin, others, list(training))
    if not labels:
        raise UnclearLabelsError(f"{origin} labels none of the images.", "Fill it in, or use --labels none.")
    if missing := [name for name in training if name not in labels]:
        raise UnclearLabelsError(
            f"{origin} has no label for {len(missing):,} images: {listing(missing)}.",
            "Label them, leave them out with --exclude, or use --labels none.",
        )
    return labels


def _contents(source: Source, name: str) -> bytes:
    try:
        return read_bytes(source.fetch(name))
    except UnreadableError as error:
        raise UnclearLabelsError(f"{name} in {source.path} {error}.", "Copy it again, or use --labels none.") from None


def _metadata(source: Source, column: str | None) -> Pairs:
    pairs = []
    for name in source.names:
        folder, slash, table = name.rpartition("/")
        if table in METADATA_TABLES:
            rows = label_file.parse_metadata(_contents(source, name), name, column)
            pairs += [(printable(folder) + slash + file, label) for file, label in rows]
    return pairs


def _from_folders(source: Source, places: dict[str, Place], training: dict[str, str], start: int) -> dict[str, str]:
    loose = [name for name, path in training.items() if "/" not in path[start:]]
    if len(loose) == len(training):
        return {}
    if loose:
        raise UnclearLabelsError(
            f"{source.path} has class folders, but also {len(loose):,} images outside them: {listing(loose)}.",
            "Move those into a class folder, leave them out with --exclude, or use --labels none for no classes.",
        )
    labels = {name: sys.intern(printable(path[start:].partition("/")[0])) for name, path in training.items()}
    classes = set(labels.values())
    for name in places.keys() - training.keys():
        labels[name] = next((part for part in printable(places[name].path).split("/")[-2::-1] if part in classes), "")
    return labels
