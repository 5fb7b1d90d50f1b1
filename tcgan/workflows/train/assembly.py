"""Putting together the trainer of a recipe and its data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from tcgan.config.recipe import plugin_files
from tcgan.config.schema import Recipe
from tcgan.data.dataset import Dataset, evenly_spaced
from tcgan.data.labels import Labels
from tcgan.errors import TcganError
from tcgan.models.families import family_of, make_objective
from tcgan.models.latents.views import MOST_VIEWS
from tcgan.models.planes import is_translucent
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system import device, memory, ranks
from tcgan.training import compiler
from tcgan.training.batches import Batches
from tcgan.training.trainer import Trainer
from tcgan.workflows.train.held_back import hold_back

_PIXELS_THAT_ALWAYS_FIT = 2**14  # in one pass


def describe_model(recipe: Recipe, dataset: Dataset, labels: Labels, inherited_credits: Sequence[str]) -> ModelInfo:
    """The record that the run's snapshots will carry."""
    manifest = dataset.manifest
    info = ModelInfo(
        recipe=recipe,
        resolution=manifest.resolution,
        channels=manifest.channels,
        extra=manifest.extra,
        window=manifest.window,
        label_set=labels.label_set,
        classes=labels.names,
        class_sizes=labels.sizes,
        kimg=0,
        dataset_fingerprint=manifest.fingerprint,
        plugins=list(plugin_files(recipe)),
    )
    if manifest.extra == "alpha":
        some = torch.tensor(evenly_spaced(dataset.pixels(), max(2**22 // info.shape.area, 16)))
        info.is_translucent = is_translucent(some.permute(0, 3, 1, 2) / 127.5 - 1)
    credits = [*inherited_credits, *space_of(info).credits, *family_of(info).pretrained_credits(info)]
    if labels.label_set in dataset.label_sets():
        credits.append(dataset.label_set(labels.label_set).credit)
    info.pretrained = list(dict.fromkeys(filter(None, credits)))
    return info


def build_trainer(info: ModelInfo, dataset: Dataset, labels: Labels, is_trial: bool = False) -> Trainer:
    """Put a trainer together. One that is only timed has no reframed views, since their number depends on its speed."""
    reframings = 0 if is_trial else min(round(info.recipe.reframed_images / dataset.manifest.images), MOST_VIEWS)
    planes = space_of(info).planes(dataset.pixels(), info.recipe.data.mirror, reframings)
    split = hold_back(dataset.pixels(), labels.indices, dataset.files()) if info.recipe.holds_images_back else None

    def make(recipe: Recipe) -> Trainer:
        with device.seeded(recipe.seed, "weights"):
            objective = make_objective(info.model_copy(update={"recipe": recipe}))
        data = recipe.data
        rows = split.trained if split else None
        batches = Batches(
            planes, labels.indices, recipe.train.batch_size, data.mirror, recipe.seed, data.balance, rows, reframings
        )
        if split:
            objective.watch(*(batches.gather(part, np.zeros_like(part)) for part in (split.compared, split.held_back)))
        device.settled(objective).fit(batches)
        trainer = Trainer(objective, batches, recipe.train, recipe.seed)
        if trainer.pass_size * space_of(info).shape.area > _PIXELS_THAT_ALWAYS_FIT:
            trainer.fit_into(memory.free_bytes())
        return trainer

    return compiler.fastest_trainer(info.recipe, make)


@contextmanager
def advice_on_memory(recipe: Recipe) -> Iterator[None]:
    """Turn running out of memory into an error that names the setting to lower."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not memory.is_out_of_memory(error):
            raise
        config = recipe.train
        if recipe.NEEDS_WHOLE_BATCH:
            setting = f"batch_size={max(config.batch_size // 2, 2)}"
        else:
            setting = f"micro_batch_size={max((config.micro_batch_size or config.batch_size // ranks.count()) // 2, 1)}"
        raise TcganError(
            "The device ran out of memory.", f"Run the command again with --set train.{setting}."
        ) from None
