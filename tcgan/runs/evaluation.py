"""The record of one `eval`: its scores, and the protocol without which they mean nothing."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from tcgan.system.storage import Record

MEASURES = 2  # raised whenever the same protocol would give another score
_CHANGED_SINCE_THE_FIRST = ("copy_rate", "variety", "classifier_real")


class Copy(BaseModel):
    """A sample that repeats a training image."""

    sample: str  # its file, or the <class>/<seed>.png that `sample` would write
    source: str  # the training image's file
    likeness: float


class Evaluation(Record):
    """The scores of one model, or of one set of images."""

    VERSION = 2

    model: str | None = None
    kimg: float | None = None
    scores: dict[str, float | None] = Field(default_factory=dict)
    networks: dict[str, str] = Field(default_factory=dict)  # by score
    per_class: dict[str, Mapping[str, float | None]] = Field(default_factory=dict)
    protocol: dict[str, Any]
    warnings: list[str] = Field(default_factory=list)  # what is wrong with the images
    remarks: list[str] = Field(default_factory=list)  # conclusions, and how far the scores can be trusted
    copies: list[Copy] = Field(default_factory=list)  # the closest first; a run does not store them
    copies_picture: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.scores.keys() <= self.networks.keys():
            raise ValueError("a score has no network")
        try:
            self.protocol_sentence()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"its protocol is not whole: {error!r}") from None
        return self

    @property
    def is_against_training_images(self) -> bool:
        return self.protocol["split"] == "train" and bool(self.protocol.get("real_is_own_dataset"))

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release measured it, in a way that has since changed."""
        has_changed = not self.is_against_training_images or any(s in self.scores for s in _CHANGED_SINCE_THE_FIRST)
        return has_changed and self.protocol.get("measures") != MEASURES

    def protocol_sentence(self, across_datasets: bool = False) -> str:
        """Say how the scores were measured. Only scores with the same sentence can be compared.

        A table `across_datasets` leaves out the number of real images, which is each dataset's own.
        """
        protocol = self.protocol
        options = ", ".join(f"{key} {value}" for key, value in protocol.get("sampling", {}).items())
        drawn = "; ".join(filter(None, [options, f"seed {protocol['seed']}"]))
        if protocol.get("real_is_own_dataset"):
            real = {"train": "training images", "heldout": "held-out images"}[protocol["split"]]
        else:
            real = f"{'other ' if 'sampling' in protocol else ''}real images ({protocol['real_fingerprint'][:8]})"
        count = "the" if across_datasets else f"{protocol['counts']['real']:,}"
        weights = f" ({weights})" if (weights := protocol.get("weights", "")).startswith("plug-in") else ""
        features = f"; {protocol['network']}{weights}, {protocol['resizing']}" if "resizing" in protocol else ""
        release = "; as measured by tcgan 0.1" if self.is_outdated else ""
        return f"{protocol['counts']['fake']:,} samples ({drawn}) against {count} {real}{features}{release}."

    @property
    def caption(self) -> str:
        """The snapshot and the protocol, to stand above a model's scores."""
        return f"At {self.kimg:g} kimg: {self.protocol_sentence()}"
