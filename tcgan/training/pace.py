"""How long a run takes: estimated from arithmetic, timed on trial steps, and measured as it goes."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from tcgan.config.schema.common import Train
from tcgan.system import device, progress, ranks
from tcgan.system.text import duration
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)

LONG_SECONDS = 24 * 3600
_CYCLE_STEPS = 16  # of the lazy regularisers
_TRIAL_SECONDS = 15
_SHARE_FOR_STEPS = 0.97  # the rest goes to saving


def warn_if_long(seconds: float, qualifier: str) -> None:
    if seconds >= LONG_SECONDS:
        log.warning(
            "This run will take %s %s on this %s. Shorten it with --minutes N or --kimg N, which scale every schedule.",
            *(qualifier, duration(seconds), device.device().type.upper()),
        )


def warn_from_arithmetic(config: Train, operations_per_image: float) -> None:
    """Warn before the first step, which for a large model on a CPU can itself take minutes."""
    speed = device.peak_operations_per_second(device.resolve_precision(config.precision))
    warn_if_long(1000 * config.total_kimg * operations_per_image / speed / ranks.count(), "at least")


class Stopwatch:
    """The steady speed of steps, leaving out the first few where there are later ones."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.steps = 0
        self.seconds = 0.0
        self._steps_ever = 0

    def __enter__(self) -> None:
        if self._steps_ever == self.trainer.untypical_steps:
            self.catch_up()
            self.steps = 0
            self.seconds = 0.0
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._steps_ever += 1
        self.steps += 1
        self.seconds += time.perf_counter() - self._started

    def catch_up(self) -> None:
        """Wait for the steps that the device has still to do, and count that time."""
        started = time.perf_counter()
        device.synchronize()
        self.seconds += time.perf_counter() - started

    @property
    def images_per_second(self) -> float:
        return self.steps * self.trainer.config.batch_size / self.seconds


class Overhead(NamedTuple):
    """Work before the first step that grows with a run's length, up to a limit."""

    seconds_a_kimg: float
    most_seconds: float


def kimg_within(
    minutes: float,
    trainer: Trainer,
    seconds_a_check: Callable[[nn.Module], float],
    is_extension: bool,
    overhead: Overhead,
) -> float:
    """Time some steps of a trainer that is then thrown away, and return the length that fits.

    A new run has its number of checks at any length. An extension keeps the distance between them instead.
    """
    started = time.perf_counter()
    stopwatch = Stopwatch(trainer)
    trainer.objective.simulate_mid_run()
    with progress.task("Timing the first steps", None), device.tuned_for_training():
        for step in itertools.count():
            with stopwatch:
                trainer.step()
            spent = time.perf_counter() - started
            is_enough = stopwatch.steps % _CYCLE_STEPS == 0 and spent > min(0.02 * 60 * minutes, _TRIAL_SECONDS)
            if ranks.all_max(step >= trainer.untypical_steps and (is_enough or spent > 0.05 * 60 * minutes))[0]:
                break
    stopwatch.catch_up()
    config = trainer.config
    one_check = seconds_a_check(trainer.average.network)
    seconds = _SHARE_FOR_STEPS * (60 * minutes - (time.perf_counter() - started))
    seconds_a_kimg = 1000 / stopwatch.images_per_second
    if is_extension:
        kimg = (seconds - one_check) / (seconds_a_kimg + one_check / config.snapshot_every_kimg)
    else:
        checks = math.ceil(config.total_kimg / config.snapshot_every_kimg)
        seconds -= min(checks * one_check, 30 * minutes)
        kimg = max(
            seconds / (seconds_a_kimg + overhead.seconds_a_kimg), (seconds - overhead.most_seconds) / seconds_a_kimg
        )
    kimg = max(kimg, config.batch_size / 1000)
    log.info("%.3g minutes at %.3g images/s allow %.3g kimg.", minutes, stopwatch.images_per_second, kimg)
    return ranks.on_main(lambda: float(f"{kimg:.3g}"))
