"""The one training loop: steps, the log, snapshots, checkpoints and stopping."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from tcgan.errors import DivergedError, InputError, LostProcessError, StoppedError
from tcgan.runs.model_file import ModelInfo, save_model
from tcgan.runs.run import SHOWN_AS, Run
from tcgan.runs.snapshots import Findings, Pictures, Snapshot
from tcgan.runs.verdict import new_warnings
from tcgan.system import device, progress, ranks
from tcgan.system.text import number
from tcgan.training import checkpoint, pace
from tcgan.training.objective import Stats
from tcgan.training.signals import stop_requests
from tcgan.training.trackers import Trackers
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)

Check = Callable[[nn.Module, Pictures], Findings | None]

_LOG_LINES_PER_SNAPSHOT = 10
_STEPS_FOR_AN_ESTIMATE = 16


def _logged(findings: Findings) -> dict[str, float]:
    values = {name: getattr(findings, name) for name in ("distance", "texture_gap", "variety", "copy_rate")}
    return {name: value for name, value in values.items() if value is not None}


class Loop:
    """Every process takes the steps and keeps the record; the first one writes."""

    def __init__(self, run: Run, trainer: Trainer, info: ModelInfo, check: Check) -> None:
        self.run = run
        self.trainer = trainer
        self.info = info
        self.check = check
        self.config = trainer.config
        self.total_steps = self.config.steps(self.config.total_kimg)
        self.stopwatch = pace.Stopwatch(trainer)
        self.trackers = Trackers(run)
        self._unlogged: dict[str, tuple[torch.Tensor, int]] = {}  # sums and counts
        self._logged_status: dict[str, float] = {}  # reading it anew would wait for the device
        self._saved_at = time.monotonic()

    @property
    def kimg(self) -> float:
        return self.trainer.images_seen / 1000

    def train(self) -> None:
        with stop_requests() as stops, device.tuned_for_training():
            self._resume()
            with self.trackers:
                self._steps(stops)

    def _resume(self) -> None:
        record = self.run.record
        machine = f"{device.description()}, {ranks.count()} process(es)"

        def restore() -> int:
            if state := checkpoint.load_newest(self.run.checkpoints, expected=record.steps > 0):
                self.trainer.restore(state)
            return self.trainer.steps_done

        steps = set(ranks.each(restore))
        if len(steps) > 1:
            raise InputError(f"The processes see different checkpoints in {self.run.path}.", "Use a shared folder.")
        if self.trainer.steps_done:
            log.info("Resuming %s from %g kimg.", self.run.path, self.kimg)
            if record.machine != machine:
                log.info("It began on %s. The batch stays the same, but the result is not bit-exact.", record.machine)
        record.machine = machine
        self.run.record = ranks.on_main(lambda: self.run.rewind(self.trainer.steps_done))

    def _steps(self, stops: list[int]) -> None:
        every_kimg = self.config.snapshot_every_kimg
        with progress.task("Training", self.total_steps) as update:
            update(self.trainer.steps_done)
            self._check_newest(stops)
            while self.trainer.steps_done < self.total_steps:
                with self.stopwatch:
                    self._note(self.trainer.step())
                is_due = self._passed(every_kimg) or self.trainer.steps_done == self.total_steps
                is_stale = time.monotonic() - self._saved_at > 60 * self.config.checkpoint_every_minutes
                stop, must_save = ranks.all_max(max(stops, default=0), is_due or is_stale)
                is_logged = is_due or stop or self._passed(every_kimg / _LOG_LINES_PER_SNAPSHOT)
                if is_logged or must_save:
                    self.stopwatch.catch_up()
                    self.trainer.check_updates()
                if is_logged:
                    self._log_steps()
                if stop or must_save:
                    self._save(with_snapshot=is_due or bool(stop), awaits_check=is_due)
                    self._check_newest(stops)
                update(self.trainer.steps_done, self._status())
                if self.stopwatch.steps == _STEPS_FOR_AN_ESTIMATE:
                    images_left = (self.total_steps - self.trainer.steps_done) * self.config.batch_size
                    pace.warn_if_long(images_left / self.stopwatch.images_per_second, "about")

    def _passed(self, every_kimg: float) -> bool:
        """Whether the last step reached a multiple of `every_kimg`."""
        seen = self.trainer.images_seen
        period = max(round(1000 * every_kimg), 1)
        return seen // period > (seen - self.config.batch_size) // period

    def _status(self) -> str:
        values = dict(self._logged_status)
        if found := next((s.findings for s in reversed(self.run.record.snapshots) if s.findings), None):
            values[f"distance ({found.network})"] = found.distance
            values |= {} if found.variety is None else {"variety": found.variety}
        shown = [f"{SHOWN_AS.get(name, name)} {number(value)}" for name, value in values.items()]
        speed = f"{self.stopwatch.images_per_second:,.0f} img/s"
        return "  ".join([f"{self.kimg:.1f}/{self.config.total_kimg:g} kimg", speed, *shown])

    def _note(self, stats: Stats) -> None:
        for name, value in stats.items():
            total, count = self._unlogged.get(name, (0, 0))
            self._unlogged[name] = total + value, count + 1

    def _log_steps(self) -> None:
        means = {name: float(total) / count for name, (total, count) in sorted(self._unlogged.items())}
        self._unlogged.clear()
        self._logged_status = self.trainer.objective.status()
        self._log(means | self._logged_status | {"images_per_second": self.stopwatch.images_per_second})

    def _log(self, values: dict[str, float], picture: Path | None = None) -> None:
        if ranks.index() == 0:
            try:
                self.run.append(self.run.log.name, {"step": self.trainer.steps_done, "kimg": self.kimg} | values)
                self.trackers.log(self.trainer.images_seen, values, picture)
            except Exception as error:  # a log is not worth a run
                log.warning("Logging failed, and training goes on: %s", error)

    def _save(self, with_snapshot: bool, awaits_check: bool) -> None:
        trainer = self.trainer
        record = self.run.record
        state = self.trainer.state()
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise DivergedError("some weights are no longer finite, so they were not saved")
        snapshot = Snapshot(
            file=f"{self.kimg:010.3f}-kimg.safetensors",
            steps=trainer.steps_done,
            kimg=self.kimg,
            settled=trainer.objective.is_settled(),
            status=trainer.objective.status(),
            awaits_check=awaits_check,
        )
        record.snapshots += [snapshot] if with_snapshot else []

        def write() -> None:
            # In this order, so that whatever a kill interrupts, the record names every snapshot up to the checkpoint.
            if with_snapshot:
                info = self.info.model_copy(update={"kimg": self.kimg})
                path = self.run.snapshot_path(snapshot)
                save_model(path, trainer.average.network, info, trainer.objective.auxiliary_networks())
                self.run.save()
            checkpoint.save(self.run.checkpoints, trainer.steps_done, state)
            record.steps = trainer.steps_done
            record.trained_at = time.time()
            record.images_per_second = self.stopwatch.images_per_second
            self.run.save()

        ranks.on_main(write)
        self._saved_at = time.monotonic()

    def _check_newest(self, stops: list[int]) -> None:
        """Check the snapshot just saved, and stop if asked to. A check that a stop cuts short waits for the resume."""

        def raise_if_stopped() -> None:
            if stops:
                cause = f"Stopped at {self.kimg:g} kimg, and saved in {self.run.path}."
                raise StoppedError(stops[0], cause, f"To go on: {self.run.resume_command}")

        ranks.each(raise_if_stopped)
        snapshots = self.run.record.snapshots
        if not snapshots or not snapshots[-1].awaits_check or snapshots[-1].steps != self.trainer.steps_done:
            return
        snapshot = snapshots[-1]
        pictures = self.run.pictures(snapshots[-1])
        started = time.perf_counter()
        try:
            with progress.interruptible_by(raise_if_stopped):
                snapshot.findings = self.check(self.trainer.average.network, pictures)
        except StoppedError, LostProcessError:
            raise
        except Exception as error:  # a picture or a score is not worth a run
            log.warning("The check at %g kimg failed, and training goes on: %s", self.kimg, error)
        snapshot.awaits_check = False
        found = _logged(snapshot.findings) if snapshot.findings else {}
        # A tracker may be somebody else's server, so it gets no picture that holds a training image.
        picture = pictures.shareable_grid if self.info.recipe.DRAWS_IMAGES else None
        self._log(found | {"check_seconds": time.perf_counter() - started}, picture)
        ranks.on_main(self.run.save)
        ranks.on_main(self.run.prune)
        if snapshot.findings:
            for concern in new_warnings(self.run):
                log.warning("At %g kimg: %s", self.kimg, concern)
