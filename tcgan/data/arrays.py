"""Images in NumPy's .npy and .npz files, which are mapped and never unpickled."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tcgan.data.dataset import evenly_spaced, read_rows
from tcgan.data.formats import suffix_of
from tcgan.data.label_file import UnclearLabelsError, as_label, tidied
from tcgan.data.layout import Item, Reading
from tcgan.data.sources import ARRAY_SUFFIXES, DAMAGE, Source, local_file, open_source, scratch_copy
from tcgan.data.splits import role_of, words_of
from tcgan.errors import InputError
from tcgan.system.text import listing, printable, suggest

_SMALLEST_SIDE = 8
_MOST_STACKS = 500  # each keeps a file open
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}
_MASK_WORDS = {"mask", "masks"}
_USUAL_RANGES = (0, 1), (-1, 1), (0, 255)
_OVERSHOOT = 0.15  # of a generator's outputs, as a share of their range


def _mapped(path: Path, name: str) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, *DAMAGE) as error:
        raise InputError(
            f"{name} is cut short, or holds Python objects, which could run code ({error}).",
            "Save it again as an array of numbers or of text.",
        ) from None


def _arrays(source: Source) -> Iterator[tuple[str, np.ndarray]]:
    for name in source.names:
        if suffix_of(name) == ".npy":
            yield name, _mapped(local_file(source, name), name)
        elif suffix_of(name) == ".npz":
            with open_source(local_file(source, name), is_archive=True) as archive:
                for member in (member for member in archive.names if suffix_of(member) == ".npy"):
                    try:
                        with archive.stream(member) as packed:
                            copy = scratch_copy(source, packed)
                    except DAMAGE as error:
                        raise InputError(f"{name} cannot be unpacked ({error}).", "Copy it again.") from None
                    yield f"{name}/{member.removesuffix('.npy')}", _mapped(copy, f"{member} in {name}")


def _as_stack(array: np.ndarray) -> np.ndarray | None:
    """View images as (N, H, W, C), or return None for an array of anything else."""
    if array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4):
        array = array[None]
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[3] > 4:
        array = array.transpose(0, 2, 3, 1)
    is_images = array.ndim == 4 and min(array.shape[1:3]) >= _SMALLEST_SIDE and 0 < array.shape[3] <= 4
    return array if is_images and len(array) and array.dtype.kind in "biuf" else None


def _usual_range(stacks: list[np.ndarray]) -> tuple[int, int] | None:
    """The conventional range that the values fill. Any others get a window, like deep images."""
    samples = [np.nan_to_num(evenly_spaced(stack, max(256 // len(stacks), 1))) for stack in stacks]
    low = min(float(sample.min()) for sample in samples)
    high = max(float(sample.max()) for sample in samples)
    for black, white in _USUAL_RANGES:
        slack = _OVERSHOOT * (white - black)
        if black - slack <= low and high <= white + slack and (white < 255 or high > 255 / 8):
            return black, white
    return None


def _key_words(name: str) -> set[str]:
    return set(words_of(name.rpartition("/")[2].removesuffix(".npy")))


def _partner(name: str, candidates: list[str], what: str) -> str | None:
    """The array that goes with a stack: of its split, and beside it."""
    same_split = [other for other in candidates if role_of(other) == role_of(name)]
    shared = {other: len(set(words_of(other)) & set(words_of(name))) for other in same_split}
    best = [other for other in same_split if shared[other] == max(shared.values())]
    if len(best) > 1:
        raise UnclearLabelsError(
            f"Any of {listing(best)} could hold the {what} of {name}.",
            "Name the labels with --label-column, or use --labels none.",
        )
    return best[0] if best else None


def _labels(name: str, count: int, arrays: dict[str, np.ndarray], column: str | None) -> list[str]:
    fitting = [key for key, array in arrays.items() if array.ndim in (1, 2) and len(array) == count]
    if column:
        named = [key for key in fitting if set(words_of(column)) <= _key_words(key)]
        if not named and role_of(name) != "held out":
            raise UnclearLabelsError(f"No array {column!r} has a label for each of {name}.", suggest(column, fitting))
    else:
        named = [key for key in fitting if _key_words(key) & _LABEL_WORDS or re.search(r"arr_1(\.npy)?$", key)]
    if not (key := _partner(name, named, "labels")):
        return [""] * count
    values = np.asarray(arrays[key]).reshape(count, -1)
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1, keepdims=True)
    return [label for _, label in tidied([("", as_label(row)) for row in values.tolist()], key)]


def read_arrays(source: Source, column: str | None, with_labels: bool) -> Reading | None:
    """Read stacks of images, with the arrays of labels and of masks that go with them."""
    if sum(suffix_of(name) in ARRAY_SUFFIXES for name in source.names) > _MOST_STACKS:
        raise InputError(f"{source.path} holds more than {_MOST_STACKS} arrays.", "Stack them, or save them as PNG.")
    arrays = dict(_arrays(source))
    shaped = {
        name: stack
        for name, array in arrays.items()
        if not _key_words(name) & _LABEL_WORDS
        for stack in [_as_stack(array)]
        if stack is not None
    }
    if any(len(stack) > 1 for stack in shaped.values()):  # then a plain matrix holds features or labels
        shaped = {name: stack for name, stack in shaped.items() if arrays[name].ndim > 2}
    stacks = {name: stack for name, stack in shaped.items() if not _key_words(name) & _MASK_WORDS}
    if not stacks:
        return None
    wider = [stack for stack in stacks.values() if stack.dtype != np.uint8]
    usual = _usual_range(wider) if wider else None

    def fetch(name: str) -> np.ndarray:
        key, _, number = name.rpartition("/")
        pixels = read_rows(shaped[key], np.array([int(number)]))[0]
        if usual and key in stacks and pixels.dtype != np.uint8:
            levels = (np.nan_to_num(pixels.astype(np.float32)) - usual[0]) * (255 / (usual[1] - usual[0]))
            pixels = levels.round().clip(0, 255).astype(np.uint8)
        return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels

    items = []
    has_training = any(role_of(name) == "training" for name in stacks)
    folders = {name: printable(re.sub(r"/?[^/]*\.np[yz](/.*)?$", "", name).rpartition("/")[2]) for name in stacks}
    are_classes = with_labels and len({f for f in folders.values() if role_of(f) == "unknown"}) > 1
    for name, stack in stacks.items():
        labels = _labels(name, len(stack), arrays, column) if with_labels else [""] * len(stack)
        fitting = [key for key in shaped.keys() - stacks.keys() if shaped[key].shape[:3] == stack.shape[:3]]
        masks = _partner(name, sorted(fitting), "masks")
        is_held_out = has_training and role_of(name) == "held out"
        for number, label in enumerate(labels):
            label = label or (folders[name] if are_classes else "")
            items.append(Item(f"{name}/{number}", label, is_held_out, mask=f"{masks}/{number}" if masks else ""))
    names = [name for item in items for name in (item.file, item.mask) if name]
    return source._replace(names=names, fetch=fetch), items
