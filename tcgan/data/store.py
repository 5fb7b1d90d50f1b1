"""Writing a prepared dataset, and publishing it in one step."""

import hashlib
import re
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tcgan.data import subset
from tcgan.data.dataset import INDEX, SHEET, Dataset, Entries, Index, Manifest, Origin, Remark, is_dataset
from tcgan.data.layout import Item, printable
from tcgan.data.sources import MANIFEST, Source
from tcgan.data.spool import Spool
from tcgan.errors import InputError
from tcgan.pictures import save_grid
from tcgan.storage import is_litter, is_vacant, publishing
from tcgan.text import listing

_OWN_FILES = {MANIFEST, INDEX, SHEET, "train.npy", "heldout.npy"}


def check_replaceable(out: Path, overwrite: bool) -> None:
    if is_vacant(out):
        return
    if not is_dataset(out):
        raise InputError(f"{out} exists and is not a prepared dataset.", "Choose another --out.")
    if not overwrite:
        raise InputError(f"{out} holds a different dataset.", "Choose another --out, or add --overwrite.")
    if foreign := [p.name for p in out.iterdir() if p.name not in _OWN_FILES and not is_litter(p.name)]:
        raise InputError(f"{out} also holds {listing(foreign)}.", "Move that away, or choose another --out.")


def _natural(name: str) -> list[str | int]:
    """A sort key that puts 2 before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def write_dataset(
    source: Source, items: list[Item], skipped: dict[str, str], name: str, origin: Origin, out: Path
) -> Dataset:
    selection = origin.selection
    assert selection.resolution is not None
    by_class = subset.candidates(items, selection)
    with publishing(out, MANIFEST) as draft, tempfile.TemporaryFile(dir=draft) as scratch:
        spool = Spool(scratch, selection.resolution)
        spool.fill(source, {item.file for members in by_class.values() for item in members}, skipped)
        train: list[Item] = []
        heldout: list[Item] = []
        for label in sorted(by_class, key=lambda label: (_natural(label), label)):
            if readable := [item for item in by_class[label] if item.file in spool.slots]:
                # Ordering by content makes the result independent of the files' names.
                for split, members in zip((train, heldout), subset.split(readable, selection), strict=True):
                    split += sorted(members, key=lambda item: (spool.slots[item.file].digest, item.file))
        if not train:
            raise no_images(source, skipped)

        sizes = Counter(item.label for item in train)
        numbers = {label: number for number, label in enumerate(sizes)}
        channels: Literal[1, 3] = 3 if any(spool.slots[item.file].channels == 3 for item in train + heldout) else 1
        entries = {}
        for part, members in (("train", train), ("heldout", heldout)):
            spool.export([item.file for item in members], channels, draft / f"{part}.npy")
            files, classes = [printable(i.file) for i in members], [numbers[i.label] for i in members]
            entries[part] = Entries(files=files, classes=classes)
        Index(train=entries["train"], heldout=entries["heldout"]).write(draft / INDEX)

        fingerprint = hashlib.sha256(f"{selection.resolution}/{channels}".encode())
        for item in train:
            fingerprint.update(spool.slots[item.file].digest + numbers[item.label].to_bytes(4))
        Manifest(
            name=name,
            origin=origin,
            created=time.time(),
            resolution=selection.resolution,
            channels=channels,
            images=len(train),
            held_out=len(heldout),
            classes={label: size for label, size in sizes.items() if label},
            fingerprint=fingerprint.hexdigest(),
            window=spool.window,
            skipped=[Remark(file=printable(file), reason=printable(why)) for file, why in sorted(skipped.items())],
            altered=list(_remarks(train + heldout, spool)),
        ).write(draft / MANIFEST)
        dataset = Dataset(draft)
        save_grid(dataset.examples(dataset.labels("classes")), draft / SHEET)
    return Dataset(out)


def no_images(source: Source, skipped: dict[str, str]) -> InputError:
    reasons = listing(f"{printable(file)}: {reason}" for file, reason in skipped.items())
    return InputError(
        f"{source.path} holds no readable images{f' ({reasons})' if reasons else ''}.",
        "Give a folder or archive of JPEG, PNG, WebP, TIFF, BMP or GIF files, loose or in a folder per class.",
    )


def _remarks(items: list[Item], spool: Spool) -> Iterator[Remark]:
    first_with: dict[bytes, str] = {}
    for item in items:
        slot, file = spool.slots[item.file], printable(item.file)
        yield from (Remark(file=file, reason=note) for note in slot.notes)
        if (twin := first_with.setdefault(slot.digest, file)) != file:
            yield Remark(file=file, reason=f"duplicated: same pixels as {twin}")
