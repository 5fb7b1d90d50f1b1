"""Labels, and the named sets of them that clustering adds to a dataset."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, model_validator

from tcgan.system.storage import Record, csv_path, write_csv

LABELS_FOLDER = "labels"
LABEL_RECORD = "labels.json"
ASSIGNMENTS = "assignments.csv"


class Category(NamedTuple):
    """A class, or all the images of a set that has no classes."""

    name: str  # for a folder or an option
    caption: str
    size: int


def categories_of(names: Sequence[str], sizes: Sequence[int] = ()) -> list[Category]:
    """The classes, by label, or else one unnamed class with label 0."""
    if not names:
        return [Category("all", "", 1)]
    return [Category(name, name, size) for name, size in zip(names, sizes or [1] * len(names), strict=True)]


class Labels(NamedTuple):
    """An integer for each training image. Without names there are no classes, and all are 0."""

    label_set: str
    names: list[str]
    indices: np.ndarray

    @property
    def sizes(self) -> list[int]:
        return np.bincount(self.indices, minlength=len(self.names))[: len(self.names)].tolist()

    def members(self) -> list[np.ndarray]:
        """The positions of each label's images."""
        return np.split(np.argsort(self.indices, kind="stable"), np.cumsum(self.sizes)[:-1])


class Trial(BaseModel):
    """One K that `--k auto` tried."""

    k: int
    smallest: int
    agreement: float
    passes: bool


class LabelSet(Record):
    """The stored clusters of a dataset's training images."""

    dataset_fingerprint: str
    made_by: dict[str, Any]  # the same settings reuse this set
    clusters: list[NonNegativeInt]
    scores: dict[str, float]  # against the true classes, where there are any
    trials: list[Trial]
    credit: str = ""  # the pretrained encoder, if one took part, and its licence

    @model_validator(mode="after")
    def _no_cluster_is_empty(self) -> Self:
        if not self.clusters or len(set(self.clusters)) != max(self.clusters) + 1:
            raise ValueError("its clusters are not numbered from 0 without gaps")
        return self

    def labels(self, name: str) -> Labels:
        names = [str(number) for number in range(max(self.clusters) + 1)]
        return Labels(name, names, np.array(self.clusters, dtype=np.int64))

    def write_assignments(self, files: Iterable[str], path: Path) -> None:
        write_csv(path, [("file", "cluster"), *sorted(zip(map(csv_path, files), self.clusters, strict=False))])
