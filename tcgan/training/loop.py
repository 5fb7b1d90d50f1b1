"""The one training loop: steps, the log, snapshots, checkpoints and stopping."""

import logging
import time
from collections.abc import Callable

import torch
from torch import nn

from tcgan import device, progress
from tcgan.errors import StoppedError, TcganError
from tcgan.model_file import ModelInfo, save_tensors
from tcgan.runs import Findings, Pictures, Run, Snapshot
from tcgan.text import number
from tcgan.training import checkpoint, pace
from tcgan.training.objective import Stats
from tcgan.training.signals import stop_requests
from tcgan.training.trainer import Trainer
from tcgan.verdict import new_concerns

log = logging.getLogger(__name__)

Check = Callable[[nn.Module, Pictures], Findings | None]

_LOG_LINES_PER_SNAPSHOT = 10
_STEPS_FOR_AN_ESTIMATE = 16
_SHOWN_AS = {"transition": "λ", "ada_p": "ADA p"}


class Loop:
    def __init__(self, run: Run, trainer: Trainer, info: ModelInfo, check: Check) -> None:
        self.run, self.trainer, self.info, self.check = run, trainer, info, check
        self.config = trainer.config
        self.total_steps = self.config.steps(self.config.total_kimg)
        self.stopwatch = pace.Stopwatch(trainer)
        self._unlogged: list[Stats] = []
        self._saved_at = time.monotonic()

    @property
    def kimg(self) -> float:
        return self.trainer.images_seen / 1000

    def train(self) -> None:
        self._resume()
        try:
            with stop_requests() as stops, device.tuned_for_training():
                self._steps(stops)
        except torch.OutOfMemoryError:
            half = max((self.config.micro_batch_size or self.config.batch_size) // 2, 1)
            raise TcganError(
                "The device ran out of memory.", f"Run the command again with --set train.micro_batch_size={half}."
            ) from None

    def _resume(self) -> None:
        if state := checkpoint.load_newest(self.run.checkpoints, expected=self.run.record.steps > 0):
            self.trainer.restore(state)
            log.info("Resuming %s from %g kimg.", self.run.path, self.kimg)
        self.run.rewind(self.trainer.steps_done)
        self.run.save()

    def _steps(self, stops: list[int]) -> None:
        every_kimg = self.config.snapshot_every_kimg
        with progress.task("Training", self.total_steps) as update:
            update(self.trainer.steps_done)
            while self.trainer.steps_done < self.total_steps:
                with self.stopwatch:
                    self._unlogged.append(self.trainer.step())
                is_due = self._passed(every_kimg) or self.trainer.steps_done == self.total_steps
                is_stopping = bool(stops) and self.trainer.steps_done < self.total_steps
                found = self._snapshot(checked=is_due) if is_due or is_stopping else {}
                is_stale = time.monotonic() - self._saved_at > 60 * self.config.checkpoint_every_minutes
                if is_due or is_stopping or self._passed(every_kimg / _LOG_LINES_PER_SNAPSHOT):
                    self._log(found)
                if is_due or is_stopping or is_stale:
                    self._checkpoint()
                update(self.trainer.steps_done, self._status())
                if is_stopping:
                    cause = f"Stopped at {self.kimg:g} kimg, and saved in {self.run.path}."
                    raise StoppedError(stops[0], cause, "Run the same command to go on.")
                if self.stopwatch.steps == _STEPS_FOR_AN_ESTIMATE:
                    images_left = (self.total_steps - self.trainer.steps_done) * self.config.batch_size
                    pace.warn_if_long(images_left / self.stopwatch.images_per_second, "about")

    def _passed(self, every_kimg: float) -> bool:
        """Whether the last step reached a multiple of `every_kimg`."""
        seen, period = self.trainer.images_seen, max(round(1000 * every_kimg), 1)
        return seen // period > (seen - self.config.batch_size) // period

    def _status(self) -> str:
        values = self.trainer.objective.status()
        if checks := [snapshot.findings for snapshot in self.run.record.snapshots if snapshot.findings]:
            values[f"distance ({checks[-1].network})"] = checks[-1].distance
        shown = [f"{_SHOWN_AS.get(name, name)} {number(value)}" for name, value in values.items()]
        speed = f"{self.stopwatch.images_per_second:,.0f} img/s"
        return "  ".join([f"{self.kimg:.1f}/{self.config.total_kimg:g} kimg", speed, *shown])

    def _log(self, found: dict[str, float]) -> None:
        names = sorted({name for stats in self._unlogged for name in stats})
        means = {n: float(torch.stack([s[n] for s in self._unlogged if n in s]).mean()) for n in names}
        entry = {"step": self.trainer.steps_done, "kimg": self.kimg, **means, **self.trainer.objective.status()}
        entry["images_per_second"] = self.stopwatch.images_per_second
        self.run.append(self.run.log.name, entry | found)
        self._unlogged.clear()

    def _snapshot(self, checked: bool) -> dict[str, float]:
        """Save the averaged network, and return what its check adds to the log."""
        network, objective = self.trainer.average.network, self.trainer.objective
        snapshot = Snapshot(
            file=f"{self.kimg:010.3f}-kimg.safetensors",
            steps=self.trainer.steps_done,
            kimg=self.kimg,
            settled=objective.is_settled(),
            status=objective.status(),
        )
        info = self.info.model_copy(update={"kimg": self.kimg})
        save_tensors(self.run.snapshot_path(snapshot), network.state_dict(), info, "model")
        started = time.perf_counter()
        if checked:
            try:
                snapshot.findings = self.check(network, self.run.pictures(snapshot))
            except Exception as error:  # a picture or a score is not worth a run
                log.warning("The check at %g kimg failed, and training goes on: %s", self.kimg, error)
        self.run.record.snapshots.append(snapshot)
        self.run.save()
        if not snapshot.findings:
            return {}
        for concern in new_concerns(self.info.recipe, [s for s in self.run.record.snapshots if s.findings]):
            log.warning("At %g kimg: %s", self.kimg, concern)
        return snapshot.findings.model_dump(include={"distance", "copy_rate"}) | {
            "check_seconds": time.perf_counter() - started
        }

    def _checkpoint(self) -> None:
        checkpoint.save(self.run.checkpoints, self.trainer.steps_done, self.trainer.state())
        record = self.run.record
        record.steps, record.trained_at = self.trainer.steps_done, time.time()
        record.images_per_second = self.stopwatch.images_per_second
        self.run.save()
        self._saved_at = time.monotonic()
