"""Starting a run from a trained model, whose classes and resolution may differ."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from tcgan.config import recipe as recipes
from tcgan.config.recipe import Table
from tcgan.config.request import Request
from tcgan.config.schema import Recipe
from tcgan.data.dataset import Dataset
from tcgan.data.labels import Labels
from tcgan.errors import InputError
from tcgan.runs.model_file import ModelInfo, load_tensors, model_info, model_tensors
from tcgan.runs.run import find_model
from tcgan.system.text import listing
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)

_NAMES_SHOWN = {"mapping.transition": "λ"}


def with_init_file(request: Request) -> Request:
    """Replace a run that --init names by its snapshot's file, which must be of the request's family."""
    if not request.init:
        return request
    path = find_model(request.init)[0]
    recipe = model_info(path).recipe
    if recipe.family != request.family:
        raise InputError(f"{path} is a {recipe.family} model.", f"Use tcgan {recipe.COMMAND}, or leave out --init.")
    return replace(request, init=path)


def settings_from(init: Path) -> Table:
    """The settings that a run without a recipe takes over: the network, and what its outputs mean."""
    recipe = model_info(init).recipe
    wanted = tuple(f"{key}." for key in recipe.keys_to_inherit())
    return recipes.nested({k: v for k, v in recipes.flattened(recipes.as_table(recipe)) if f"{k}.".startswith(wanted)})


def _has_same_labels(source: ModelInfo, label_set: str, classes: list[str], fingerprint: str) -> bool:
    """Whether a label means to `source` what it does here. A cluster's number means nothing on other images."""
    is_same_meaning = label_set == "classes" or source.dataset_fingerprint == fingerprint
    return (source.classes, source.label_set) == (classes, label_set) and is_same_meaning


def with_labels_carried_over(recipe: Recipe, request: Request, dataset: Dataset, labels: Labels) -> Recipe:
    """Where the model of --init has learnt these same labels, do not fade them in again, unless that is asked for."""
    assert request.init is not None
    source = model_info(request.init)
    if not labels.names or not _has_same_labels(source, labels.label_set, labels.names, dataset.manifest.fingerprint):
        return recipe
    strength, bounds = source.recipe.label_settings_after(source.kimg)
    stated = dict(recipes.flattened(request.table)) if request.recipe else {}
    carried = strength if request.recipe else strength | bounds
    changes = {key: value for key, value in carried.items() if key not in stated | request.asked}
    return recipes.build(recipes.merge(recipes.as_table(recipe), recipes.nested(changes)), request.origin)


def start_from(init: Path, trainer: Trainer, info: ModelInfo) -> None:
    """Copy each tensor of the same name and shape. Class embeddings are reset unless the classes are the same."""
    stored, source = load_tensors(init, ModelInfo, "model")
    own = model_tensors(trainer.objective.model(), trainer.objective.auxiliary_networks())
    is_same = _has_same_labels(source, info.label_set, info.classes, info.dataset_fingerprint)
    reused = {
        name
        for name, tensor in own.items()
        if name in stored and stored[name].shape == tensor.shape and (is_same or not _is_by_class(name))
    }
    share = sum(own[name].numel() for name in reused) / sum(tensor.numel() for tensor in own.values())
    if share < 0.25:
        raise InputError(
            f"Only {share:.0%} of this network's weights fit those of {init}.",
            "Leave out --recipe and the model's settings, so that the run takes that model's network.",
        )
    if not all(stored[name].isfinite().all() for name in reused):
        raise InputError(f"{init} holds NaN or infinite weights.", "Use an earlier snapshot.")
    with torch.no_grad():
        for name in reused:
            own[name].copy_(stored[name])
    trainer.objective.adopt_weights(trainer.batches)
    # The first step's schedules may overwrite what was copied, and that is a reset too.
    trainer.prepare()
    reused = {name for name in reused if torch.allclose(own[name].cpu(), stored[name])}
    trainer.average.update(0)
    reset = dict.fromkeys(_NAMES_SHOWN.get(name, name.rpartition(".")[0] or name) for name in own if name not in reused)
    log.info(
        "Starting from %s: %d tensors are reused (%.1f%% of the weights). Reset: %s.",
        *(init, len(reused), 100 * share, listing(reset, 20) or "none"),
    )


def _is_by_class(name: str) -> bool:
    return "embedding." in name or name.startswith("labels.") or name in _NAMES_SHOWN
