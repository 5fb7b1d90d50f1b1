"""A prepared dataset: memory-mapped uint8 pixels, their labels, and a record of where they came from."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from tcgan.data.labels import LABEL_RECORD, LABELS_FOLDER, Labels, LabelSet
from tcgan.data.sources import MANIFEST
from tcgan.errors import InputError, suggest
from tcgan.pictures import GRID_COLUMNS, MOST_GRID_ROWS, Row, wrapped
from tcgan.schema.common import Resolution, Selection
from tcgan.storage import Record

DATA_FOLDER = Path("data")
DOWNLOADS = DATA_FOLDER / "downloads"
FILES = "files.jsonl"
SHEET = "sheet.png"
RESERVED_LABEL_NAMES = ("classes", "none", "clusters")
_ROWS_AT_ONCE = 64
Split = Literal["train", "heldout"]


class Remark(BaseModel):
    file: str
    reason: str


class Origin(BaseModel):
    source: str  # a dataset's name, or an absolute path
    selection: Selection
    ignores_classes: bool
    stamp: str  # changes with the source's files


class Manifest(Record):
    name: str
    origin: Origin
    created: float
    resolution: Resolution
    channels: Literal[1, 3]
    images: int
    held_out: int
    classes: dict[str, int]
    held_out_classes: dict[str, int]
    fingerprint: str
    window: tuple[float, float] | None  # the black and white points of images with more than 8 bits
    skipped: list[Remark]
    altered: list[Remark]


def read_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of some rows. A mapped file's pages are let go, or reading all of it would hold all of it."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    places = np.arange(*rows.indices(len(array))) if isinstance(rows, slice) else rows
    copy = np.empty((len(places), *array.shape[1:]), array.dtype)
    for start in range(0, len(places), _ROWS_AT_ONCE):
        copy[start : start + _ROWS_AT_ONCE] = array[places[start : start + _ROWS_AT_ONCE]]
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            owner.madvise(mmap.MADV_DONTNEED)
    return copy


def spread_over(pixels: np.ndarray, most: int) -> np.ndarray:
    """At most `most` evenly spaced images. Datasets are ordered by class, so each keeps its share."""
    return pixels if len(pixels) <= most else read_rows(pixels, np.arange(most) * len(pixels) // most)


def is_dataset(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class Dataset:
    def __init__(self, path: Path) -> None:
        self.path, self.sheet = path, path / SHEET
        self.manifest = Manifest.read(path / MANIFEST)

    def __fspath__(self) -> str:
        return str(self.path)

    def files(self) -> Iterator[str]:
        """Each training image's file, relative to the source, and then each held-out image's."""
        with (self.path / FILES).open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)

    def classes(self, split: Split = "train") -> np.ndarray:
        """Each image's class number. Images are stored by class."""
        manifest = self.manifest
        sizes, count = (
            (manifest.classes, manifest.images) if split == "train" else (manifest.held_out_classes, manifest.held_out)
        )
        return np.repeat(np.arange(len(sizes) or 1), list(sizes.values()) or count)

    def pixels(self, split: Split = "train") -> np.ndarray:
        """uint8 (N, R, R, C), read from the disk as it is used."""
        manifest, path = self.manifest, self.path / f"{split}.npy"
        count = manifest.images if split == "train" else manifest.held_out
        try:
            pixels = np.load(path, mmap_mode="r")
            if pixels.shape != (count, manifest.resolution, manifest.resolution, manifest.channels):
                raise ValueError(f"it has the shape {pixels.shape}")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged: {error}.", "Prepare the dataset again, with --overwrite.") from None
        return pixels

    def labels(self, name: str) -> Labels:
        if name == "none":
            return Labels(name, [], np.zeros(self.manifest.images, dtype=np.int64))
        if name == "classes":
            return Labels(name, list(self.manifest.classes), self.classes())
        return self.label_set(name).labels(name)

    def label_sets(self) -> list[str]:
        return sorted(path.parent.name for path in self.path.glob(f"{LABELS_FOLDER}/[!.]*/{LABEL_RECORD}"))

    def label_set(self, name: str) -> LabelSet:
        stored = self.label_sets()
        if name not in stored:
            raise InputError(
                f"{self.path} has no label set named {name!r}.", suggest(name, [*RESERVED_LABEL_NAMES, *stored])
            )
        label_set = LabelSet.read(self.path / LABELS_FOLDER / name / LABEL_RECORD)
        if (label_set.dataset_fingerprint, len(label_set.clusters)) != (
            self.manifest.fingerprint,
            self.manifest.images,
        ):
            raise InputError(
                f"The label set {name} was made for another dataset than {self.path}.",
                "Remove it, and run tcgan cluster on this dataset.",
            )
        return label_set

    def examples(self, labels: Labels) -> list[Row]:
        """Rows for a contact sheet."""
        pixels = self.pixels()
        if not labels.names:
            return wrapped(spread_over(pixels, GRID_COLUMNS**2))
        return [
            (f"{name} ({len(members)})", read_rows(pixels, spread_over(members, GRID_COLUMNS)))
            for name, members in zip(labels.names[:MOST_GRID_ROWS], labels.members(), strict=False)
        ]


def prepared_datasets() -> list[Dataset]:
    """Those under `data/`, newest first."""
    found = []
    for path in DATA_FOLDER.glob(f"[!.]*/{MANIFEST}"):
        try:
            found.append(Dataset(path.parent))
        except InputError:
            continue  # it is reported when it is asked for by its path
    return sorted(found, key=lambda dataset: -dataset.manifest.created)
