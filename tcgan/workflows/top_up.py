"""How many samples a dataset's rare classes lack."""

import logging

import numpy as np

from tcgan.data.dataset import Dataset
from tcgan.errors import InputError
from tcgan.runs.model_file import ModelInfo
from tcgan.system.text import listing
from tcgan.workflows.image_sets import stored

log = logging.getLogger(__name__)


def shortfall(info: ModelInfo, dataset: Dataset, count: int) -> dict[int, int]:
    """Count the images that each of the dataset's classes lacks, by the model's label of the same name."""
    if not info.classes:
        if dataset.manifest.classes:
            raise InputError("This model has no classes to top up.", "Train it with the dataset's labels.")
        return {0: max(count - dataset.manifest.images, 0)}
    labels = stored(dataset, "train", info.classes, info.label_set).labels
    if (labels < 0).all():
        raise InputError("The model and the real images have no class in common.", "Name the folders alike.")
    if info.label_set == "classes" and (unknown := dataset.manifest.classes.keys() - set(info.classes)):
        log.warning("The model cannot draw %s.", listing(sorted(unknown)))
    return {
        int(label): max(count - int(size), 0) for label, size in np.column_stack(np.unique_counts(labels)) if label >= 0
    }
