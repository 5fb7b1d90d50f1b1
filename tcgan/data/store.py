"""Writing a prepared dataset, and publishing it in one step."""

import hashlib
import json
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from tcgan.config.schema.common import Selection
from tcgan.config.shape import Channels, ImageShape, resolution_of
from tcgan.data import subset
from tcgan.data.dataset import FILES, SHEET, Dataset, Manifest, Origin, Remark, is_dataset
from tcgan.data.decode import Treatment
from tcgan.data.groups import join_groups
from tcgan.data.layout import Item
from tcgan.data.sources import Source
from tcgan.data.spool import Spool
from tcgan.data.twins import group_twins
from tcgan.errors import InputError
from tcgan.system import progress
from tcgan.system.grids import save_grid
from tcgan.system.storage import DATASET_RECORD, is_junk, is_vacant, publishing
from tcgan.system.text import listing, printable

_OWN_FILES = {DATASET_RECORD, FILES, SHEET, "train.npy", "heldout.npy"}


def check_replaceable(out: Path, overwrite: bool) -> None:
    if is_vacant(out):
        return
    if not is_dataset(out):
        raise InputError(f"{out} exists and is not a prepared dataset.", "Choose another --out.")
    if not overwrite:
        raise InputError(f"{out} holds a different dataset.", "Choose another --out, or add --overwrite.")
    if foreign := [p.name for p in out.iterdir() if p.name not in _OWN_FILES and not is_junk(p.name)]:
        raise InputError(f"{out} also holds {listing(foreign)}.", "Move that away, or choose another --out.")


def _natural(name: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def write_dataset(
    source: Source,
    items: list[Item],
    skipped: dict[str, str],
    name: str,
    origin: Origin,
    out: Path,
    strict: bool,
    overwrite: bool,
) -> Dataset:
    selection = origin.selection
    treatment = _treatment(selection, source, any(item.mask for item in items))
    by_class = subset.candidates(items, selection)
    items = [
        item for label in sorted(by_class, key=lambda label: (_natural(label), label)) for item in by_class.pop(label)
    ]
    with publishing(out, DATASET_RECORD, overwrite) as draft, tempfile.TemporaryFile(dir=draft) as scratch:
        spool = Spool(scratch, items, treatment)
        spool.fill(source, skipped)
        train, heldout, overlap, twins_left_out = _splits(items, spool, selection)
        if not len(train):
            raise no_images(source, skipped)
        sizes = Counter(items[place].label for place in spool.rows(train))
        held_out_sizes = Counter(items[place].label for place in spool.rows(heldout))
        both = np.concatenate([train, heldout])
        channels = spool.channels(both)
        extra = spool.treatment.extra
        spool.export(train, channels, draft / "train.npy")
        spool.export(heldout, channels, draft / "heldout.npy")
        with (draft / FILES).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(printable(items[place].file)) + "\n" for place in spool.rows(both))

        fingerprint = hashlib.sha256(f"{selection.resolution}/{channels}{extra or ''}".encode())
        numbers = {label: number for number, label in enumerate(sizes)}
        for place in train:
            fingerprint.update(spool.slots["digest"][place].tobytes() + numbers[items[place].label].to_bytes(4))
        manifest = Manifest(
            name=name,
            origin=origin,
            created=time.time(),
            resolution=resolution_of(*treatment.size),
            channels=cast(Channels, channels),
            extra=extra,
            images=sizes.total(),
            held_out=held_out_sizes.total(),
            classes={label: size for label, size in sizes.items() if label},
            held_out_classes={label: held_out_sizes[label] for label in sizes if label},
            held_out_overlap=overlap,
            twins_left_out=twins_left_out,
            fingerprint=fingerprint.hexdigest(),
            window=spool.treatment.window,
            skipped=[Remark(file=printable(file), reason=printable(why)) for file, why in sorted(skipped.items())],
            altered=list(_remarks(both, items, len(train), spool)),
        )
        if strict:
            check_untouched(manifest)
        manifest.write(draft / DATASET_RECORD)
        dataset = Dataset(draft)
        save_grid(dataset.examples(dataset.labels("classes")), draft / SHEET, extra)
    return Dataset(out)


def patches_of(selection: Selection, has_masks: bool) -> int:
    return int(has_masks) if selection.patches is None else selection.patches


def _treatment(selection: Selection, source: Source, has_masks: bool) -> Treatment:
    assert selection.resolution is not None
    shape = ImageShape.of(selection.resolution)
    return Treatment(
        size=(shape.width, shape.height),
        pads=selection.fit == "pad",
        resampling=Image.Resampling[selection.resample.upper()],
        background=selection.background,
        window=(selection.window[0], selection.window[1]) if selection.window else None,
        patches=patches_of(selection, has_masks),
        seed=selection.seed,
        extra="mask" if has_masks else None,
        framing=source.framing,
    )


def _splits(items: list[Item], spool: Spool, selection: Selection) -> tuple[np.ndarray, np.ndarray, list[int], int]:
    """Give the training and the held-out places, the held-out rows that overlap, and the number of twins dropped."""
    places = np.flatnonzero(spool.slots["channels"])
    if not len(places):
        return places, places, [], 0
    readable = [items[place] for place in places]
    groups = np.arange(len(places))
    if selection.groups != "none" and subset.sets_some_aside(readable, selection):
        with progress.task("Finding twins", None):
            groups = join_groups(group_twins(spool.signatures(places)), (item.group for item in readable))
    splits = subset.split(readable, groups, selection)
    # Ordering each class by content makes the result independent of the files' names.
    digests = spool.slots["digest"].view("S32")[places]
    classes = np.cumsum([False, *(a.label != b.label for a, b in pairwise(readable))])
    train, heldout = (side[np.lexsort((digests[side], classes[side]))] for side in splits[:2])
    is_overlap = np.isin(groups[heldout], groups[train])
    overlap = np.flatnonzero(is_overlap.repeat(spool.slots["patches"][places[heldout]])).tolist()
    return places[train], places[heldout], overlap, splits.twins_left_out


def check_untouched(manifest: Manifest) -> None:
    if remarks := [f"{remark.file} ({remark.reason})" for remark in manifest.skipped + manifest.altered]:
        raise InputError(
            f"{len(remarks):,} files were skipped or altered: {listing(remarks, 10)}.",
            "Fix or remove them, or leave out --strict.",
        )


def no_images(source: Source, skipped: dict[str, str]) -> InputError:
    reasons = listing(f"{printable(file)}: {reason}" for file, reason in skipped.items())
    return InputError(
        f"{source.path} holds no readable images{f' ({reasons})' if reasons else ''}.",
        "Give a folder or archive of JPEG, PNG, WebP, TIFF, BMP or GIF files, loose or in a folder per class.",
    )


def _remarks(places: np.ndarray, items: list[Item], training: int, spool: Spool) -> Iterator[Remark]:
    _, firsts, groups = np.unique(spool.slots["digest"].view("S32")[places], return_index=True, return_inverse=True)
    for position, (place, first) in enumerate(zip(places, firsts[groups], strict=True)):
        item = items[place]
        twin = items[places[first]]
        yield from (Remark(file=printable(item.file), reason=note) for note in spool.notes(place))
        if first != position:
            where = (
                " in another class"
                if twin.label != item.label
                else " in both splits" * bool(first < training <= position)
            )
            yield Remark(file=printable(item.file), reason=f"duplicated{where}: same pixels as {printable(twin.file)}")
