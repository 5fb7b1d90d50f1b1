"""Style mixing, as a grid: each row's layout in each column's colours and textures."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from tcgan.errors import InputError
from tcgan.models.sampling import Inputs
from tcgan.system import progress
from tcgan.system.grids import grid, png_bytes
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.images import Samples
from tcgan.workflows.sample.model import Model

MOST_MIXED = 32


def mix(
    model: Model, classes: Sequence[str], seeds: Sequence[int], crossover: float, out: Path | None, overwrite: bool
) -> Samples:
    """Mix every seed with every other. The seeds take the classes in turn, and the diagonal is their own samples."""
    if not 2 <= len(seeds) <= MOST_MIXED or seeds[-1] >= 2**32:
        raise InputError(f"Mixing needs from 2 to {MOST_MIXED} seeds, below {2**32:,}.", "Change --seeds or --count.")
    labels = np.resize(model.labels_named(classes), len(seeds))

    def draw(places: np.ndarray) -> Tensor:
        coarse, fine = (Inputs(np.take(seeds, p).tolist(), labels[p].tolist()) for p in np.divmod(places, len(seeds)))
        return model.sampler.mix_styles(coarse, fine, crossover)

    images: list[np.ndarray] = []
    with progress.task("Mixing", len(seeds) ** 2) as update:
        for batch in model.sampler.batches_of(len(seeds) ** 2, draw):
            images.extend(batch)
            update(len(images))
    captions = [f"{model.info.categories[label].caption} {seed}" for label, seed in zip(labels, seeds, strict=True)]
    rows = list(zip(captions, np.split(np.stack(images), len(seeds)), strict=True))
    sheet = grid(rows, model.info.extra, [[f"{row} + {column}" for column in seeds] for row in seeds])
    with sample_folder(model, out, overwrite) as folder:
        return Samples(folder.path, len(images), folder.save_overview(png_bytes(sheet), "styles.png"), model.path)
