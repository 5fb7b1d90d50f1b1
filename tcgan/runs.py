"""Run folders: what they hold, which one a command means, and which snapshot is best."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, Field

from tcgan.data.sources import RUN_RECORD
from tcgan.errors import InputError
from tcgan.recipe import as_toml
from tcgan.schema import Recipe
from tcgan.storage import Record, finite_json, replacing

log = logging.getLogger(__name__)

RUNS_FOLDER = Path("runs")
AS_GOOD_AS_BEST = 1.1


class Snapshot(BaseModel):
    file: str
    steps: int
    kimg: float
    score: float | None  # the quick check's distance; lower is better
    settled: bool  # past the transition


class RunRecord(Record):
    request: dict[str, Any]  # what was asked for; the same request resumes this run
    recipe: Recipe
    dataset: str
    trained_at: float = 0.0
    steps: int = 0  # in the newest checkpoint
    images_per_second: float | None = None
    snapshots: list[Snapshot] = Field(default_factory=list)


def is_run(path: Path) -> bool:
    return (path / RUN_RECORD).is_file()


class Run:
    def __init__(self, path: Path, record: RunRecord | None = None) -> None:
        self.path = path
        self.record = record or RunRecord.read(path / RUN_RECORD)
        self.log = path / "log.jsonl"
        self.checkpoints = path / "checkpoints"

    @property
    def kimg(self) -> float:
        return self.record.steps * self.record.recipe.train.batch_size / 1000

    @property
    def is_finished(self) -> bool:
        train, snapshots = self.record.recipe.train, self.record.snapshots
        reached = self.record.steps >= train.steps(train.total_kimg)
        return reached and bool(snapshots) and snapshots[-1].steps == self.record.steps

    def save(self) -> None:
        self.record.write(self.path / RUN_RECORD)
        with replacing(self.path / "recipe.toml") as draft:
            draft.write_text(as_toml(self.record.recipe), encoding="utf-8")

    def snapshot_path(self, snapshot: Snapshot) -> Path:
        return self.path / "snapshots" / snapshot.file

    def last(self) -> Snapshot:
        if not self.record.snapshots:
            raise InputError(f"{self.path} has no snapshot yet.", "Let it train for longer.")
        return self.record.snapshots[-1]

    def best(self) -> Snapshot:
        """The newest snapshot past the transition whose score is near the lowest; or else the last.

        The quick score is noisy and blind to detail, so a small lead does not outweigh more training.
        """
        present = (s for s in self.record.snapshots if s.settled and self.snapshot_path(s).exists())
        scored = [(s.score, s) for s in present if s.score is not None and math.isfinite(s.score)]
        if not scored:
            return self.last()
        lowest = min(score for score, _ in scored)
        return [snapshot for score, snapshot in scored if score <= AS_GOOD_AS_BEST * lowest][-1]

    def append(self, name: str, entry: dict[str, Any]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(finite_json(entry) + "\n")

    def rewind(self, steps: int) -> None:
        """Forget what was logged and saved after the checkpoint that the run continues from."""
        self.record.steps = steps
        self.record.snapshots = [snapshot for snapshot in self.record.snapshots if snapshot.steps <= steps]
        for draft in self.path.glob("*/.draft-*"):
            draft.unlink()
        if self.log.exists():
            lines = self.log.read_bytes().splitlines(keepends=True)
            with replacing(self.log) as draft:
                draft.write_bytes(b"".join(line for line in lines if _logged_step(line) <= steps))


def _logged_step(line: bytes) -> float:
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except ValueError:
        return math.inf  # torn by a kill


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a run's folder. The system releases it if this process dies."""
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is training in {path}.", "Wait for it, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def all_runs() -> list[Run]:
    """Those under `runs/`, the most recently trained first."""
    found = []
    for path in RUNS_FOLDER.glob(f"**/{RUN_RECORD}"):
        try:
            found.append(Run(path.parent))
        except InputError as error:
            log.warning("Ignoring a run: %s", error.cause)
    return sorted(found, key=lambda run: -run.record.trained_at)


def find_model(path: Path | None) -> tuple[Path, Run | None]:
    """The model file that `path` means, and its run if it lies in one."""
    if path is None:
        run = next((run for run in all_runs() if run.record.snapshots and run.record.recipe.family != "encoder"), None)
        if run is None:
            raise InputError(
                f"There is no trained run under {RUNS_FOLDER.absolute()}.",
                "Name a run folder or a .safetensors file, or train one: tcgan train-gan --recipe demo",
            )
    elif is_run(path):
        run = Run(path)
    elif path.is_file():
        home = path.absolute().parent.parent
        return path, Run(home) if is_run(home) else None
    else:
        problem = "is not a run's folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.", "Name a run folder or a .safetensors file.")
    best = run.best()
    which = "its newest" if best == run.last() else f"which scored better than the newest ({run.last().kimg:g} kimg)"
    log.info("Using %s at %g kimg, %s.", run.path, best.kimg, which)
    return run.snapshot_path(best), run
