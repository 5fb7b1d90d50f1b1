"""Which of a source's files are images, and which class each belongs to."""

import logging
import os
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from tcgan.data.decode import IMAGE_SUFFIXES, opened, suffix_of
from tcgan.data.sources import Source, UnreadableError, read_bytes
from tcgan.errors import InputError
from tcgan.pictures import is_grid
from tcgan.text import listing

log = logging.getLogger(__name__)

_LIKE_OUR_OVERVIEWS = ("grid.png", "-strip.png", "latents.gif", "classes.gif")  # which `sample` leaves among samples
_TRAINING_SPLITS = {"train", "training"}
_SPLITS = _TRAINING_SPLITS | {"val", "valid", "validation", "test", "testing"}


class Item(NamedTuple):
    file: str
    label: str = ""  # empty where there are no classes
    held_out: bool = False


class MixedLayoutError(InputError):
    """Only some of the images lie in class folders."""


class _StyleGanLabels(BaseModel):
    labels: list[tuple[str, int]] | None


def printable(name: str) -> str:
    """One spelling of a name on every system, with bytes that are not UTF-8 shown as escapes."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def find_images(source: Source, skipped: dict[str, str]) -> list[str]:
    """Files with an image's extension, and others that prove to be images. The rest go into `skipped`."""
    images = []
    for name in source.stamps:
        try:
            if ".." in name.split("/"):
                raise UnreadableError("its path leaves the archive")
            stem = name.rpartition("/")[2]
            if suffix_of(name) in IMAGE_SUFFIXES and not stem.endswith(_LIKE_OUR_OVERVIEWS):
                images.append(name)
            elif stem not in ("dataset.json", "manifest.csv"):
                with opened(name, source.fetch(name)) as image:
                    images += [] if is_grid(image) else [name]
        except UnreadableError as error:
            skipped[name] = str(error)
    return images


def label_images(source: Source, images: list[str], skipped: dict[str, str]) -> list[Item]:
    """Classes from a StyleGAN `dataset.json` if there is one, and otherwise from the folders."""
    wrapper = _wrapper(images)
    for name in source.stamps:
        if name.rpartition("/")[2] == "dataset.json" and wrapper.startswith(name.removesuffix("dataset.json")):
            return _from_stylegan_file(source, name, images)
    tops = {name.removeprefix(wrapper).partition("/")[0].lower() for name in images}
    if not (tops <= _SPLITS and tops & _TRAINING_SPLITS):
        return _from_folders(images, source)

    splits: dict[str, list[str]] = {}
    for name in images:
        splits.setdefault(name.removeprefix(wrapper).partition("/")[0], []).append(name)
    training = next(split for split in splits if split.lower() in _TRAINING_SPLITS)
    items = _from_folders(splits.pop(training), source)
    classes = {item.label for item in items}
    log.info("Training on %s/ and holding out %s.", training, listing(f"{split}/" for split in splits))
    for name in (name for names in splits.values() for name in names):
        label = "" if classes == {""} else next((p for p in printable(name).split("/")[-2::-1] if p in classes), None)
        if label is None:
            skipped[name] = f"not in one of the classes of {training}/"
        else:
            items.append(Item(name, label, held_out=True))
    return items


def _wrapper(names: Iterable[str]) -> str:
    """The folders that all the names share, with a closing slash."""
    shared = os.path.commonprefix(list(names))  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _from_folders(images: list[str], source: Source) -> list[Item]:
    wrapper = _wrapper(images)
    paths = [name.removeprefix(wrapper).split("/") for name in images]
    loose = [name for name, path in zip(images, paths, strict=True) if len(path) == 1]
    if 0 < len(loose) < len(images):
        raise MixedLayoutError(
            f"{source.path} has class folders, but also {len(loose):,} images outside them: {listing(loose)}.",
            "Move those into a class folder, or use --labels none to take all images without classes.",
        )
    return [Item(name, "" if loose else printable(path[0])) for name, path in zip(images, paths, strict=True)]


def _from_stylegan_file(source: Source, name: str, images: list[str]) -> list[Item]:
    remedy = 'It must read {"labels": [["path.png", 0], …]}, one integer an image; or use --labels none.'
    try:
        text = read_bytes(source.fetch(name)).decode("utf-8-sig")
        pairs = _StyleGanLabels.model_validate_json(text).labels
    except (ValidationError, UnicodeError, UnreadableError):
        raise MixedLayoutError(f"{name} in {source.path} is not a StyleGAN label file.", remedy) from None
    if pairs is None:
        return [Item(image) for image in images]
    labels: dict[str, int] = {}
    for file, label in pairs:
        path = printable(name.removesuffix("dataset.json") + file.replace("\\", "/").removeprefix("./"))
        if labels.setdefault(path, label) != label:
            raise MixedLayoutError(f"{name} gives {file} two labels.", remedy)
    if missing := [image for image in images if printable(image) not in labels]:
        raise MixedLayoutError(f"{name} has no label for {len(missing):,} images: {listing(missing)}.", remedy)
    return [Item(image, str(labels[printable(image)])) for image in images]
