"""CUDA graphs where a step allows them, and torch.compile where a run is long enough to repay it and it works."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from tcgan.config.schema import Recipe
from tcgan.errors import LostProcessError
from tcgan.system import device, memory, progress, ranks
from tcgan.system.text import first_line
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)

_FEWEST_STEPS = 20_000
_FEWEST_MINUTES = 20


def _wants_compiling(recipe: Recipe) -> bool:
    """Whether to compile a recipe's steps. On a CPU, compiled steps were measured to be no faster."""
    train = recipe.train
    if train.compile != "auto":
        return train.compile != "off"
    is_long = train.minutes >= _FEWEST_MINUTES if train.minutes else train.steps(train.total_kimg) >= _FEWEST_STEPS
    return is_long and device.device().type == "cuda"


def _replays_whole_steps(trainer: Trainer) -> bool:
    config = trainer.config
    # A graph keeps its memory to itself, which a card that splits its batches cannot spare.
    suits = trainer.precision == "bf16" and trainer.pass_size == config.batch_size
    is_wanted = config.compile == "graphs" or (config.compile == "auto" and suits)
    return is_wanted and device.device().type == "cuda" and trainer.can_be_captured()


def _with_graphs(trainer: Trainer) -> Trainer:
    if _replays_whole_steps(trainer):
        trainer.use_graphs()
    return trainer


def _compiled(trainer: Trainer) -> Trainer:
    replays_parts = trainer.config.compile == "graphs" and not _replays_whole_steps(trainer)
    mode = "reduce-overhead" if replays_parts else None
    trainer.objective.use_compiler(partial(torch.compile, dynamic=False, mode=mode))
    return _with_graphs(trainer)


def fastest_trainer(recipe: Recipe, make: Callable[[Recipe], Trainer]) -> Trainer:
    """A trainer from `make`, which is compiled only if a spare one survives a compiled step in every process."""
    if _wants_compiling(recipe) and _survives_compiling(recipe, make):
        return _compiled(make(recipe))
    return _with_graphs(make(recipe))


def _survives_compiling(recipe: Recipe, make: Callable[[Recipe], Trainer]) -> bool:
    own_share = recipe.train.model_copy(update={"batch_size": recipe.train.batch_size // ranks.count()})
    try:
        with progress.task("Compiling", None), device.tuned_for_training():
            ranks.each(lambda: bool(_compiled(make(recipe.model_copy(update={"train": own_share}))).step()))
    except Exception as error:  # no compiler, or one that fails in any of its many ways
        if isinstance(error, LostProcessError) or memory.is_out_of_memory(error):
            raise
        log.warning("Training goes on uncompiled: %s", first_line(error))
        return False
    return True
