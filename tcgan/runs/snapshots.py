"""A run's record of each snapshot, and of what its check found."""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel, Field, FiniteFloat


class ClassFindings(BaseModel):
    """What a check found of one class."""

    distance: FiniteFloat
    variety: FiniteFloat


class Findings(BaseModel):
    """What the check of a snapshot found."""

    network: str
    samples: int
    distance: FiniteFloat
    accuracy: tuple[float, float] | None  # of the samples, and of the real images
    copy_rate: FiniteFloat
    classes: dict[str, ClassFindings]  # those that were measured; "" where there are no classes
    measures: int = 1  # findings under different measures are never compared
    searched: float = 1.0  # the share of the training images in which copies were looked for
    chance: FiniteFloat | None = None  # the accuracy of samples that ignore their labels
    texture_gap: FiniteFloat | None = None  # this and the next are about 0 for unseen real images
    contour_deficit: FiniteFloat | None = None

    @property
    def protocol(self) -> tuple[str, int, int]:
        return self.network, self.samples, self.measures

    @property
    def variety(self) -> float | None:
        return fmean(found.variety for found in self.classes.values()) if self.classes else None


class Snapshot(BaseModel):
    """One saved model of a run."""

    file: str
    steps: int
    kimg: float
    settled: bool  # past the transition
    status: dict[str, float] = Field(default_factory=dict)
    awaits_check: bool = False
    findings: Findings | None = None


class Pictures(NamedTuple):
    """The files that a check draws."""

    grid: Path
    nearest: Path  # holds training images
    firsts: Path  # each row's first image, as an array, blanked where it is a copy
    without_copies: Path  # the grid with its copies blanked, if it has any

    @property
    def shareable_grid(self) -> Path:
        return self.without_copies if self.without_copies.exists() else self.grid
