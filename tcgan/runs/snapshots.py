"""A run's record of each snapshot, and of what its check found."""

from pathlib import Path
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
    classes: dict[str, ClassFindings]  # those with enough images; "" where there are no classes

    @property
    def protocol(self) -> tuple[str, int]:
        return self.network, self.samples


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
    nearest: Path
    firsts: Path  # each row's first image, as an array
