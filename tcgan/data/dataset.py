"""A prepared dataset: memory-mapped uint8 pixels, their labels, and a record of where they came from."""

import json
import mmap
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, model_validator

from tcgan.config.schema.common import Selection
from tcgan.config.shape import Channels, ImageShape, Resolution
from tcgan.data.labels import LABEL_RECORD, LABELS_FOLDER, Labels, LabelSet
from tcgan.errors import InputError
from tcgan.system.grids import GRID_COLUMNS, MOST_GRID_ROWS, Row, wrapped
from tcgan.system.pixels import Extra
from tcgan.system.storage import DATASET_RECORD, Record
from tcgan.system.text import suggest

DATA_FOLDER = Path("data")
DOWNLOADS = DATA_FOLDER / "downloads"
RULES = 2
FILES = "files.jsonl"
SHEET = "sheet.png"
RESERVED_LABEL_NAMES = ("classes", "none", "clusters")
_ROWS_AT_ONCE = 64
_PREPARE_AGAIN = "Prepare the dataset again, with --overwrite."
Split = Literal["train", "heldout"]


class Remark(BaseModel):
    """Why a file was skipped, or how it was altered."""

    file: str
    reason: str


class Origin(BaseModel):
    """What a dataset was prepared from. A request with the same origin reuses it."""

    source: str  # a dataset's name, or an absolute path
    selection: Selection
    ignores_classes: bool
    stamp: str  # changes with the source's files
    rules: int = 1  # of reading a source; those of 1 knew no transparency, masks, robust windows or rectangles


class Manifest(Record):
    """The contents of a dataset's tcgan-dataset.json."""

    VERSION = 2

    name: str
    origin: Origin
    created: float
    resolution: Resolution
    channels: Channels
    extra: Extra | None = None
    images: PositiveInt
    held_out: NonNegativeInt
    classes: dict[str, PositiveInt]
    held_out_classes: dict[str, NonNegativeInt]
    held_out_overlap: list[NonNegativeInt] = Field(default_factory=list)  # the rows that have a twin in training
    twins_left_out: int | None = None  # unknown for version 1, which did not look for twins
    fingerprint: str
    window: tuple[float, float] | None  # the black and white points of images with more than 8 bits
    skipped: list[Remark]
    altered: list[Remark]

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        totals = sum(self.classes.values()), sum(self.held_out_classes.values())
        if len(self.classes) != len(self.held_out_classes) or (self.classes and totals != (self.images, self.held_out)):
            raise ValueError("its classes do not add up to its images")
        if max(self.held_out_overlap, default=-1) >= self.held_out:
            raise ValueError("it names held-out images that it does not have")
        return self

    @property
    def shape(self) -> ImageShape:
        return ImageShape.of(self.resolution, self.channels)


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


def evenly_spaced(pixels: np.ndarray, most: int) -> np.ndarray:
    """Take at most `most` evenly spaced rows. Datasets are ordered by class, so each keeps its share."""
    return pixels if len(pixels) <= most else read_rows(pixels, np.arange(most) * len(pixels) // most)


def is_dataset(path: Path) -> bool:
    return (path / DATASET_RECORD).is_file()


class Dataset:
    """A prepared dataset's folder, and its record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sheet = path / SHEET
        self.manifest = Manifest.read(path / DATASET_RECORD)

    def __fspath__(self) -> str:
        return str(self.path)

    def files(self) -> Iterator[str]:
        """Each training image's file, relative to the source, and then each held-out image's."""
        try:
            with (self.path / FILES).open(encoding="utf-8") as lines:
                for _, line in zip(range(self.manifest.images + self.manifest.held_out), lines, strict=True):
                    yield str(json.loads(line))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path / FILES} is damaged: {error}.", _PREPARE_AGAIN) from None

    def names_of(self, rows: Collection[int]) -> dict[int, str]:
        """The files of some training images, by their rows."""
        wanted = set(rows)
        return {
            row: name for row, name in enumerate(islice(self.files(), max(wanted, default=-1) + 1)) if row in wanted
        }

    def classes(self, split: Split = "train") -> np.ndarray:
        """Each image's class number. Images are stored by class."""
        manifest = self.manifest
        sizes, count = (
            (manifest.classes, manifest.images) if split == "train" else (manifest.held_out_classes, manifest.held_out)
        )
        return np.repeat(np.arange(len(sizes) or 1), list(sizes.values()) or count)

    def pixels(self, split: Split = "train") -> np.ndarray:
        """A split's uint8 images (N, H, W, C), which are read from the disk as they are used."""
        manifest = self.manifest
        path = self.path / f"{split}.npy"
        count = manifest.images if split == "train" else manifest.held_out
        try:
            pixels = np.load(path, mmap_mode="r")
            if pixels.shape != (count, *manifest.shape):
                raise ValueError(f"it has the shape {pixels.shape}")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged: {error}.", _PREPARE_AGAIN) from None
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
        """Choose the rows of a contact sheet."""
        pixels = self.pixels()
        if not labels.names:
            return wrapped(evenly_spaced(pixels, GRID_COLUMNS**2))
        return [
            (f"{name} ({len(members)})", read_rows(pixels, evenly_spaced(members, GRID_COLUMNS)))
            for name, members in zip(labels.names[:MOST_GRID_ROWS], labels.members(), strict=False)
        ]


def prepared_datasets() -> list[Dataset]:
    """List the datasets under `data/`, newest first."""
    found = []
    for path in DATA_FOLDER.glob(f"[!.]*/{DATASET_RECORD}"):
        try:
            found.append(Dataset(path.parent))
        except InputError:
            continue  # it is reported when it is asked for by its path
    return sorted(found, key=lambda dataset: -dataset.manifest.created)
