"""The record of one `eval`: its scores, and the protocol without which they mean nothing."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tcgan.system.storage import Record


class Evaluation(Record):
    """The scores of one model, or of one set of images."""

    model: str | None = None
    kimg: float | None = None
    scores: dict[str, float | None] = Field(default_factory=dict)
    networks: dict[str, str] = Field(default_factory=dict)  # by score
    per_class: dict[str, Mapping[str, float | None]] = Field(default_factory=dict)
    protocol: dict[str, Any]

    def protocol_sentence(self, across_datasets: bool = False) -> str:
        """Say how the scores were measured. Only scores with the same sentence can be compared.

        A table `across_datasets` leaves out the number of real images, which is each dataset's own.
        """
        protocol = self.protocol
        options = ", ".join(f"{key} {value}" for key, value in protocol.get("sampling", {}).items())
        drawn = "; ".join(filter(None, [options, f"seed {protocol['seed']}"]))
        real = {"train": "training images", "heldout": "held-out images"}[protocol["split"]]
        if not protocol.get("real_is_own_dataset"):
            real = f"other real images ({protocol['real_fingerprint'][:8]})"
        count = "the" if across_datasets else f"{protocol['counts']['real']:,}"
        return (
            f"{protocol['counts']['fake']:,} samples ({drawn}) against {count} {real}; "
            f"{protocol['network']}, {protocol.get('resizing', 'no resizing')}."
        )

    @property
    def caption(self) -> str:
        """The snapshot and the protocol, to stand above a model's scores."""
        return f"At {self.kimg:g} kimg: {self.protocol_sentence()}"
