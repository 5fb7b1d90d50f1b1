"""Which of a source's files are photographs to use, with which masks, and in which split."""

import fnmatch
import glob
import logging
import re
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from tcgan.config.schema.common import Selection
from tcgan.data.formats import IMAGE_SUFFIXES, opened, suffix_of
from tcgan.data.masks import pair_masks
from tcgan.data.sample_manifest import MANIFEST, manifest_rows, mask_file
from tcgan.data.sources import NAME_ENCODING, Source, UnreadableError, read_bytes
from tcgan.data.splits import Place, places_of, wrapper_of
from tcgan.errors import InputError
from tcgan.system.grids import is_grid
from tcgan.system.text import listing, printable

log = logging.getLogger(__name__)

STYLEGAN_LABELS = "dataset.json"
METADATA_TABLES = "metadata.csv", "metadata.jsonl", "_classes.csv"  # Hugging Face's and Roboflow's
# `sample` leaves these among its samples.
_LIKE_OUR_OVERVIEWS = re.compile(r"(grid|-strip|styles)(-\d+)?\.png$|(latents|classes)(-\d+)?\.(gif|webp)$")
_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.")  # augmented copies share what comes before this


class Item(NamedTuple):
    """One image of a source, before it is decoded."""

    file: str
    label: str = ""  # empty where there are no classes
    held_out: bool = False
    group: str = ""  # images that share one stay on one side of the holdout
    mask: str = ""  # its mask's file


Reading = tuple[Source, list[Item]]
# From all images' places, and the training images' paths within their splits, to the images' labels.
LabelFinder = Callable[[dict[str, Place], dict[str, str]], dict[str, str]]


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
            elif stem not in (STYLEGAN_LABELS, MANIFEST, *METADATA_TABLES):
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
                files = [folder + row[0].removeprefix("./") for row in rows]
                samples.update(files, map(mask_file, files))
    real = [name for name in images if printable(name) not in samples]
    if 0 < len(real) < len(images):
        log.info("Leaving out %s samples that tcgan drew, such as %s.", f"{len(images) - len(real):,}", min(samples))
    return real or images


def _matcher(patterns: Sequence[str], flag: str, names: Collection[str]) -> Callable[[str], bool]:
    """Whether a path, or any run of its parts, matches a pattern such as `cats`, `*.png` or `train/cat*`."""
    expressions = []
    for pattern in patterns:
        plain = printable(pattern).replace("\\", "/").removeprefix("./").strip("/")
        # As typed too, since a name may hold brackets.
        forms = (fnmatch.translate(f"*/{form}/*") for form in (plain, glob.escape(plain)))
        expressions.append(re.compile("|".join(forms), re.IGNORECASE))
        if not any(expressions[-1].match(f"/{printable(name)}/") for name in names):
            raise InputError(
                f"{flag} {pattern} matches none of the files, such as {listing(map(printable, names), 1)}.",
                "Give a name or a pattern of a path within the source.",
            )
    return lambda name: any(expression.match(f"/{printable(name)}/") for expression in expressions)


def without_excluded(source: Source, selection: Selection) -> Source:
    if not selection.exclude:
        return source
    is_excluded = _matcher(selection.exclude, "--exclude", source.names)
    return source._replace(names=[name for name in source.names if not is_excluded(name)])


def included(names: Collection[str], selection: Selection) -> list[str]:
    return list(filter(_matcher(selection.include, "--include", names), names) if selection.include else names)


def read_layout(
    source: Source,
    images: list[str],
    selection: Selection,
    skipped: dict[str, str],
    find_labels: LabelFinder | None,
) -> list[Item]:
    """Give each photograph its mask, its split and its class. Without `find_labels` there are no classes."""
    masks = pair_masks(source, images, selection.masks, skipped)
    photographs = included(masks, selection)
    places = places_of(photographs) if selection.splits == "auto" and photographs else None
    places = places or {name: Place("training", name) for name in photographs}
    has_masks = selection.masks != "drop" and any(masks[name] for name in photographs)
    if has_masks:
        _train_on_what_is_marked(places, masks)
    training = {name: place.path for name, place in places.items() if place.role == "training"}
    labels = find_labels(places, training) if find_labels and training else {}
    classes = {labels.get(name, "") for name in training}
    if guessed := sorted(classes & set(map(printable, source.guessed_names))):
        raise InputError(f"The names in {source.path} are not UTF-8, so a class would be {guessed[0]}.", NAME_ENCODING)

    items = []
    for name, place in places.items():
        label = labels.get(name, "") if classes != {""} else ""
        if place.role == "unknown" and not (label and label in classes):
            skipped[name] = "in no split that is known"
        elif label not in classes:
            skipped[name] = "not in one of the training classes"
        else:
            original = _ROBOFLOW_COPY.search(name)
            group = original[1] if original else ""
            items.append(Item(name, label, place.role != "training", group, masks[name] if has_masks else ""))
    return _without_forgotten_masks(items, skipped) if has_masks else items


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def _train_on_what_is_marked(places: dict[str, Place], masks: dict[str, str]) -> None:
    """MVTec keeps all of its defects, and so all of its masks, under test/."""
    if any(masks[name] for name, place in places.items() if place.role == "training"):
        return
    folders = {_folder_of(name) for name in places if masks[name]}
    log.warning(
        "Only test images have masks, as in MVTec, so these are trained on too: %s. Do not test a detector on them "
        "afterwards. --holdout sets some aside, and --masks drop holds all of them out.",
        listing(map(printable, sorted(folders))),
    )
    places |= {name: place._replace(role="training") for name, place in places.items() if _folder_of(name) in folders}


def _without_forgotten_masks(items: list[Item], skipped: dict[str, str]) -> list[Item]:
    """A folder without any masks shows nothing to mark. Elsewhere, a photograph without one is unusable."""
    marked = {_folder_of(item.file) for item in items if item.mask}
    plain = {item.label for item in items if not item.held_out and _folder_of(item.file) not in marked}
    for item in items:
        if not item.mask and (_folder_of(item.file) in marked or item.label not in plain):
            skipped[item.file] = "has no mask"
    return [item for item in items if item.file not in skipped]
