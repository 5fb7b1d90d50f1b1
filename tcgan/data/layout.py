"""Which of a source's files are images, and which class each belongs to."""

import logging
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tcgan.data import label_file
from tcgan.data.decode import IMAGE_SUFFIXES, opened, suffix_of
from tcgan.data.label_file import UnclearLabelsError
from tcgan.data.sample_manifest import MANIFEST, manifest_rows
from tcgan.data.sources import Source, UnreadableError, read_bytes
from tcgan.system.grids import is_grid
from tcgan.system.text import listing, printable

log = logging.getLogger(__name__)

# `sample` leaves these among its samples.
_LIKE_OUR_OVERVIEWS = re.compile(r"(grid|-strip)(-\d+)?\.png$|(latents|classes)(-\d+)?\.gif$")
_TRAINING_SPLITS = {"train", "training"}
_SPLITS = _TRAINING_SPLITS | {"val", "valid", "validation", "test", "testing"}


class Item(NamedTuple):
    """One image of a source, before it is decoded."""

    file: str
    label: str = ""  # empty where there are no classes
    held_out: bool = False
    group: str = ""  # images that share one stay on one side of the holdout


Reading = tuple[Source, list[Item]]


def class_folders(source: Source, under: str = "", without: str = "") -> Reading:
    """A named dataset's images in `under`/<class>/, or in any class folders if the copy has been rearranged."""
    official: list[Item] = []
    others: list[Item] = []
    for name in (name for name in source.names if suffix_of(name) in IMAGE_SUFFIXES):
        if len(path := name.split("/")) > 1 and path[-2] != without:
            (official if path[-3:-2] == [under] else others).append(Item(name, sys.intern(printable(path[-2]))))
    return source, official or others


def find_images(source: Source, skipped: dict[str, str]) -> list[str]:
    """List the files that have an image's extension or prove to be images. The rest go into `skipped`."""
    images = []
    for name in source.names:
        try:
            if ".." in name.split("/"):
                raise UnreadableError("its path leaves the archive")
            stem = name.rpartition("/")[2]
            if suffix_of(name) in IMAGE_SUFFIXES and not _LIKE_OUR_OVERVIEWS.search(stem):
                images.append(name)
            elif stem not in ("dataset.json", MANIFEST):
                with opened(name, source.fetch(name)) as image:
                    images += [] if is_grid(image) else [name]
        except UnreadableError as error:
            skipped[name] = str(error)
    return _without_samples(source, images)


def _without_samples(source: Source, images: list[str]) -> list[str]:
    """Leave out the samples that tcgan wrote into a folder of the source, unless the source is nothing else.

    Those that `--top-up` put among real images, under a manifest at the top, were put there to be used.
    """
    top = wrapper_of(images)
    samples: set[str] = set()
    for name in source.names:
        folder = name.removesuffix(MANIFEST)
        if name.rpartition("/")[2] == MANIFEST and not top.startswith(folder):
            with suppress(UnreadableError):
                rows = manifest_rows(read_bytes(source.fetch(name))) or []
                samples.update(folder + row[0].removeprefix("./") for row in rows)
    real = [name for name in images if printable(name) not in samples]
    if 0 < len(real) < len(images):
        log.info("Leaving out %s samples that tcgan drew, such as %s.", f"{len(images) - len(real):,}", min(samples))
    return real or images


def label_images(source: Source, images: list[str], skipped: dict[str, str], file: Path | None = None) -> list[Item]:
    """Classes from a label file, from a StyleGAN `dataset.json` if there is one, or else from the folders."""
    training, others = _splits(images)
    listed = _listed_labels(source, images, skipped, file)
    if listed is None:
        items = _from_folders(training, source)
        classes = {item.label for item in items}
        labels = {name: next((p for p in printable(name).split("/")[-2::-1] if p in classes), "") for name in others}
    else:
        origin, labels = listed
        if labels and (missing := [name for name in training if name not in labels]):
            raise UnclearLabelsError(
                f"{origin} has no label for {len(missing):,} images: {listing(missing)}.",
                "Label them or remove them, or use --labels none.",
            )
        items = [Item(name, labels.get(name, "")) for name in training]
        classes = {item.label for item in items}
    for name in others:
        if classes == {""} or labels.get(name) in classes:
            items.append(Item(name, "" if classes == {""} else labels[name], held_out=True))
        else:
            skipped[name] = "not in one of the training classes"
    return items


def _splits(images: list[str]) -> tuple[list[str], list[str]]:
    """The images under train/, and those under val/ or test/ beside it."""
    wrapper = wrapper_of(images)

    def top(name: str) -> str:
        return name.removeprefix(wrapper).partition("/")[0].lower()

    tops = set(map(top, images))
    if not (tops <= _SPLITS and tops & _TRAINING_SPLITS):
        return images, []
    log.info(
        "Training on %s, and holding out %s.", *map(listing, (tops & _TRAINING_SPLITS, sorted(tops - _TRAINING_SPLITS)))
    )
    return [n for n in images if top(n) in _TRAINING_SPLITS], [n for n in images if top(n) not in _TRAINING_SPLITS]


def _listed_labels(
    source: Source, images: list[str], skipped: dict[str, str], file: Path | None
) -> tuple[str, dict[str, str]] | None:
    """A label file's name and, by image, its labels."""
    wrapper = wrapper_of(images)
    if file:
        origin = str(file)
        pairs = label_file.read(file)
    else:
        found = (name for name in source.names if name.rpartition("/")[2] == "dataset.json")
        if not (origin := next((name for name in found if wrapper.startswith(name.removesuffix("dataset.json"))), "")):
            return None
        try:
            pairs = label_file.parse(read_bytes(source.fetch(origin)), origin)
        except UnreadableError as error:
            raise UnclearLabelsError(
                f"{origin} in {source.path} {error}.", "Copy it again, or use --labels none."
            ) from None
    if pairs is None:
        return origin, {}
    if not (labels := label_file.match(pairs, images, wrapper, origin, skipped)):
        raise UnclearLabelsError(f"{origin} labels none of the images.", "Fill it in, or use --labels none.")
    return origin, labels


def wrapper_of(names: Iterable[str]) -> str:
    """The folders that all the names share, with a closing slash."""
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _from_folders(images: list[str], source: Source) -> list[Item]:
    start = len(wrapper_of(images))
    loose = [name for name in images if "/" not in name[start:]]
    if 0 < len(loose) < len(images):
        raise UnclearLabelsError(
            f"{source.path} has class folders, but also {len(loose):,} images outside them: {listing(loose)}.",
            "Move those into a class folder, or use --labels none to take all images without classes.",
        )
    return [Item(name, "" if loose else sys.intern(printable(name[start:].partition("/")[0]))) for name in images]
