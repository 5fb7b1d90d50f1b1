"""Telling masks from photographs, pairing the two, and reading what a mask marks."""

import logging
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image

from tcgan.data.deep import BOUNDS
from tcgan.data.formats import alpha_of, opened, suffix_of, upright
from tcgan.data.sources import Content, Source, UnreadableError
from tcgan.data.splits import SPLIT_WORDS, words_of, wrapper_of
from tcgan.errors import InputError
from tcgan.system.text import listing

log = logging.getLogger(__name__)

_MASK_WORDS = {
    *("mask", "masks", "gt", "truth", "groundtruth", "label", "labels", "annotation", "annotations", "ann"),
    *("seg", "segmentation", "segmentations"),
}
_FILLERS = {"image", "images", "img", "imgs", "jpeg", "photo", "photos", "rgb", "ground", "class", "dir"}
_AFFIX = re.compile(rf"[-_. ]({'|'.join(_MASK_WORDS)})$|^({'|'.join(_MASK_WORDS)})[-_ ]", re.IGNORECASE)
_PHOTO_AFFIX = re.compile(r"[-_. ](image|img|sat|rgb)$|^(image|img)[-_ ]", re.IGNORECASE)
_LOOKED_AT = 24
_FAINTEST_MARK = 32  # below this, a level in a mask that also has bright ones is smoothing or compression
_SEE_NONE = "--masks none takes every image for a photograph."


def marked(content: Content) -> np.ndarray:
    """Whether a mask marks each pixel. All of its classes count alike."""
    try:
        with opened("", content) as file:
            is_exact = file.format != "JPEG" and (file.mode == "P" or BOUNDS in file.info)
            is_lossy = file.format == "JPEG"
            image = upright(file)
            levels = _levels(image)
    except UnreadableError as error:
        raise UnreadableError(f"its mask is unreadable: {error}") from None
    if is_lossy or (not is_exact and levels.max() > 127):
        return levels >= _FAINTEST_MARK
    if levels.min() > 0 and levels.min() != levels.max():
        raise UnreadableError("its mask has no background of 0")
    return levels > 0


def _levels(image: Image.Image) -> np.ndarray:
    if image.mode == "P":
        # The numbers are classes, and 0 is the background, unless the palette gives black another one.
        is_black = np.reshape(image.getpalette() or [], (-1, 3)).max(axis=1, initial=0) == 0
        numbers = np.asarray(image)
        return numbers if not is_black.any() or is_black[0] else np.asarray(image.convert("RGB")).max(axis=2)
    if alpha := alpha_of(image):
        return np.asarray(alpha)
    return np.asarray(image.convert("RGB")).max(axis=2)


def looks_like_mask(image: Image.Image) -> bool:
    """Whether a few flat levels cover nearly everything."""
    levels = np.asarray(image.resize((128, 128), Image.Resampling.NEAREST).convert("L"))
    if image.format == "JPEG":
        return bool(((levels < _FAINTEST_MARK) | (levels > 255 - _FAINTEST_MARK)).mean() > 0.97)
    return bool(np.sort(np.bincount(levels.ravel()))[-8:].sum() > 0.9 * levels.size)


def _look_like_masks(source: Source, names: Collection[str]) -> bool:
    """Whether most of a sample of these images do."""
    chosen = set(sorted(names)[:: len(names) // _LOOKED_AT + 1])
    verdicts = []
    for name in (name for name in source.names if name in chosen):
        with suppress(UnreadableError), opened(name, source.fetch(name)) as image:
            verdicts.append(looks_like_mask(image))
    return bool(np.mean(verdicts or [False]) >= 0.8)


@lru_cache(maxsize=4096)
def _folder_words(folder: str) -> frozenset[str]:
    return frozenset(words_of(folder))


def _parts(name: str) -> tuple[frozenset[str], str]:
    folder, _, file = name.rpartition("/")
    return _folder_words(folder), file[: len(file) - len(suffix_of(file))]


def _named_as_masks(images: list[str], folder: str) -> Iterable[tuple[set[str], bool]]:
    """Each way in which some of the images' names say that they are masks, and whether they say so in words."""
    if folder:
        yield {name for name in images if f"/{folder.strip('/')}/" in f"/{name}"}, True
        return
    yield {name for name in images if _AFFIX.search(name.rpartition("/")[2].rpartition(".")[0])}, True
    start = len(wrapper_of(images))
    folders = {name[start:].rpartition("/")[0] for name in images}
    for word in sorted(_MASK_WORDS & frozenset().union(*map(_folder_words, folders))):
        yield {name for name in images if word in _parts(name[start:])[0]}, True
    namesakes: dict[str, str] = {}
    endings = set()
    for name in images:
        if (other := namesakes.setdefault(name.rpartition(".")[0], name)) != name:
            endings |= {suffix_of(name), suffix_of(other)}
    for ending in sorted(endings):
        yield {name for name in images if suffix_of(name) == ending}, False


def _paired(photographs: Iterable[str], masks: Iterable[str], folder: str) -> dict[str, list[str]]:
    """Each mask's possible photographs: those of its name, in the folder whose name is most like its own."""
    ignored = _MASK_WORDS | _FILLERS | set(words_of(folder))

    def stem(name: str) -> str:
        return _PHOTO_AFFIX.sub("", _AFFIX.sub("", _parts(name)[1]))

    keys: list[Callable[[str], object]] = [
        lambda name: (name.rpartition("/")[0], stem(name)),
        lambda name: (_parts(name)[0] - ignored, stem(name)),
        lambda name: (_parts(name)[0] - ignored - SPLIT_WORDS, stem(name)),
        stem,
    ]
    found: dict[str, list[str]] = {mask: [] for mask in masks}
    free = list(photographs)
    for key in keys:
        index: dict[object, list[str]] = {}
        for name in free:
            index.setdefault(key(name), []).append(name)
        found = {mask: candidates or index.get(key(mask), []) for mask, candidates in found.items()}
        taken = {candidates[0] for candidates in found.values() if len(candidates) == 1}
        free = [name for name in free if name not in taken]
    return found


def pair_masks(source: Source, images: list[str], choice: str, skipped: dict[str, str]) -> dict[str, str]:
    """Give each photograph its mask's file, or "". Both the names and the contents must say that they are masks."""
    folder = "" if choice in ("auto", "drop", "none") else choice.replace("\\", "/")
    for masks, is_in_words in _named_as_masks(images, folder) if choice != "none" else ():
        if not masks:
            continue
        photographs = [name for name in images if name not in masks]
        found = _paired(photographs, masks, folder)
        partners = {candidates[0] for candidates in found.values() if candidates}
        if 2 * sum(map(bool, found.values())) <= len(masks):
            continue
        if folder or (_look_like_masks(source, masks) and (is_in_words or not _look_like_masks(source, partners))):
            return _one_each(photographs, found, skipped)
        if is_in_words:
            log.info("%s and others do not look like masks. If they are, name their folder with --masks.", min(masks))
    if folder:
        raise InputError(
            f"No folder named {folder} in {source.path} holds masks that are named like the photographs.",
            "Give --masks a folder inside the source, or auto, drop or none.",
        )
    return dict.fromkeys(images, "")


def _one_each(photographs: list[str], found: dict[str, list[str]], skipped: dict[str, str]) -> dict[str, str]:
    pairs = dict.fromkeys(photographs, "")
    for mask, candidates in sorted(found.items()):
        if not candidates:
            skipped[mask] = "a mask without a photograph"
        elif len(candidates) > 1:
            raise InputError(
                f"The mask {mask} could belong to any of {listing(candidates)}.",
                f"Leave some out with --exclude. {_SEE_NONE}",
            )
        elif pairs[candidates[0]]:
            raise InputError(
                f"{candidates[0]} has two masks: {pairs[candidates[0]]} and {mask}.",
                f"Leave one kind out with --exclude. {_SEE_NONE}",
            )
        else:
            pairs[candidates[0]] = mask
    return pairs
