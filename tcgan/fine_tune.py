"""Starting a run from a trained model, whose classes and resolution may differ."""

import logging
from pathlib import Path

import torch

from tcgan import recipe as recipes
from tcgan.errors import InputError
from tcgan.model_file import ModelInfo, load_tensors, model_info, model_tensors
from tcgan.recipe import Table
from tcgan.schema import COMMANDS
from tcgan.text import listing
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)


def check_family(init: Path, family: str) -> None:
    if (own := model_info(init).recipe.family) != family:
        raise InputError(f"{init} is a {own} model.", f"Use tcgan {COMMANDS[own]}, or leave out --init.")


def settings_from(init: Path) -> Table:
    """What a run without a recipe takes over: the network, and what its outputs mean."""
    recipe = model_info(init).recipe
    table = recipes.as_table(recipe)
    settings = {"model": table["model"], "optimizer": {"lr": recipe.optimizer.lr}}
    if recipe.family == "diffusion":
        return settings | {"diffusion": {key: table["diffusion"][key] for key in ("process", "schedule")}}
    if recipe.model.kind == "biggan":
        return settings | {key: table[key] for key in ("loss", "optimizer")}
    return settings


def start_from(init: Path, trainer: Trainer, info: ModelInfo) -> None:
    """Copy each tensor of the same name and shape. Class embeddings are reset unless the classes are the same."""
    stored, source = load_tensors(init, ModelInfo, "model")
    own = model_tensors(trainer.objective.model(), trainer.objective.companions())
    is_same = (source.classes, source.label_set) == (info.classes, info.label_set)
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
    trainer.average.update(0)
    reset = dict.fromkeys(name.rpartition(".")[0] or name for name in own if name not in reused)
    log.info(
        "Starting from %s: %d tensors are reused (%.1f%% of the weights). Reset: %s.",
        *(init, len(reused), 100 * share, listing(reset, 20) or "none"),
    )


def _is_by_class(name: str) -> bool:
    return "embedding." in name or name.startswith("labels.")
