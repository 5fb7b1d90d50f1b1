"""Run folders: what they hold, which one a command means, and which snapshot is best."""

import codecs
import json
import logging
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from tcgan.config.recipe import as_toml
from tcgan.config.schema import Recipe
from tcgan.errors import InputError, NewerFormatError
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.snapshots import Pictures, Snapshot
from tcgan.system.pixels import Extra
from tcgan.system.storage import RUN_RECORD, Record, finite_json, holding, replacing

log = logging.getLogger(__name__)

RUNS_FOLDER = Path("runs")
REPORT = "report.html"
SCORES = "scores.jsonl"
SHOWN_AS = {"transition": "λ", "generator_transition": "generator's λ", "ada_p": "ADA p"}
COPYING = 0.1  # the share of copies above which a model counts as copying


class RunRecord(Record):
    """The contents of a run's tcgan-run.json."""

    VERSION = 2

    request: dict[str, Any]  # what was asked for; the same request resumes this run
    recipe: Recipe
    dataset: str
    extra: Extra | None = None
    label_set: str = "classes"
    classes: list[str] = Field(default_factory=list)
    changed: list[str] = Field(default_factory=list)  # how the command departs from its recipe file
    plugins: dict[str, str] = Field(default_factory=dict)  # by file name, each one's SHA-256 when the run began
    machine: str = ""  # the device, processes and threads that it last trained on
    trained_at: float = 0.0
    steps: int = 0  # in the newest checkpoint
    images_per_second: float | None = None
    snapshots: list[Snapshot] = Field(default_factory=list)


def is_run(path: Path) -> bool:
    return (path / RUN_RECORD).is_file()


class Run:
    """A run's folder, and its record."""

    def __init__(self, path: Path, record: RunRecord | None = None) -> None:
        self.path = path
        self.record = record or RunRecord.read(path / RUN_RECORD)
        self.log = path / "log.jsonl"
        self.checkpoints = path / "checkpoints"

    @property
    def name(self) -> str:
        """The folder's name, after its variant's where that alone is only a seed."""
        path = self.path.resolve()
        return f"{path.parent.name}-{path.name}" if path.name == f"seed-{self.record.recipe.seed}" else path.name

    @property
    def quoted(self) -> str:
        """The folder's path, as a word of a command."""
        return shlex.quote(str(self.path))

    @property
    def resume_command(self) -> str:
        return " ".join(
            ["tcgan resume", self.quoted, *(f"--plugin {shlex.quote(name)}" for name in self.record.plugins)]
        )

    @property
    def kimg(self) -> float:
        return self.record.steps * self.record.recipe.train.batch_size / 1000

    @property
    def is_finished(self) -> bool:
        train = self.record.recipe.train
        snapshots = self.record.snapshots
        reached = self.record.steps >= train.steps(train.total_kimg)
        return (
            reached and bool(snapshots) and snapshots[-1].steps == self.record.steps and not snapshots[-1].awaits_check
        )

    def save(self) -> None:
        self.record.write(self.path / RUN_RECORD)
        # Without the minutes, so that this file repeats the run at the length that they came to.
        recipe = self.record.recipe
        pinned = recipe.model_copy(update={"train": recipe.train.model_copy(update={"minutes": None})})
        with replacing(self.path / "recipe.toml") as draft:
            draft.write_text(as_toml(pinned), encoding="utf-8")

    def snapshot_path(self, snapshot: Snapshot) -> Path:
        return self.path / "snapshots" / snapshot.file

    def last(self) -> Snapshot:
        if not self.record.snapshots:
            raise InputError(f"{self.path} has no snapshot yet.", "Let it train for longer.")
        return self.record.snapshots[-1]

    def pictures(self, snapshot: Snapshot) -> Pictures:
        stem = snapshot.file.removesuffix(".safetensors")
        checks = self.path / "checks"
        return Pictures(
            self.path / "previews" / f"{stem}.png",
            checks / f"{stem}-nearest.png",
            checks / f"{stem}.npy",
            checks / f"{stem}-without-copies.png",
        )

    def best(self) -> Snapshot:
        """The newest snapshot with about the lowest distance, of those past the transition that are not copying.

        If all of those copy or memorise, the one that copies least. Before the transition's end, the last.
        """
        checked = [(s, s.findings) for s in self.record.snapshots if s.findings and s.settled]
        checked = [(snapshot, found) for snapshot, found in checked if found.measures == checked[-1][1].measures]
        is_memorising = self.record.recipe.is_memorising
        original = [(s, found) for s, found in checked if found.copy_rate <= COPYING and not is_memorising(s.status)]
        ranking = [snapshot for snapshot, _ in sorted(checked, key=lambda pair: pair[1].copy_rate)]
        if original:
            distances = [(s, found.distance) for s, found in original if found.protocol == original[-1][1].protocol]
            bound = min(distance for _, distance in distances) * (1 + self.record.recipe.train.best_within)
            ranking = [s for s, _ in sorted(distances, key=lambda d: (max(d[1], bound), -d[0].steps))] + ranking
        return next((snapshot for snapshot in ranking if self.snapshot_path(snapshot).exists()), self.last())

    def chosen(self) -> Snapshot:
        """The snapshot that stands for the run."""
        return self.last() if self.record.recipe.eval_settings().snapshot == "last" else self.best()

    def prune(self) -> None:
        """Keep the best snapshot, the two newest, and every second, fourth or eighth of the others."""
        snapshots = self.record.snapshots
        interval = 1
        while len(snapshots) // interval > self.record.recipe.train.keep_snapshots:
            interval *= 2
        kept = {snapshot.file for snapshot in [*snapshots[interval - 1 :: interval], *snapshots[-2:], self.best()]}
        self._remove(snapshot for snapshot in snapshots if snapshot.file not in kept)

    def _remove(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            for path in (self.snapshot_path(snapshot), *self.pictures(snapshot)):
                path.unlink(missing_ok=True)

    def _lines(self, name: str) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Yield the lines of a JSON-lines file with their objects, less any that a kill or an edit broke."""
        path = self.path / name
        for line in path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines() if path.exists() else ():
            with suppress(ValueError):
                if isinstance(entry := json.loads(line), dict):
                    yield line, entry

    def log_entries(self) -> list[dict[str, float]]:
        """The finite numbers of each line of the log that has its step and its kimg."""
        entries = (
            {name: value for name, value in entry.items() if isinstance(value, int | float) and abs(value) < 1e300}
            for _, entry in self._lines(self.log.name)
        )
        return [entry for entry in entries if {"step", "kimg"} <= entry.keys()]

    def evaluations(self) -> list[Evaluation]:
        evaluations = []
        for line, _ in self._lines(SCORES):
            try:
                evaluation = Evaluation.parse(line, self.path / SCORES)
            except NewerFormatError:
                raise
            except InputError as error:
                log.warning("Ignoring a line: %s", error.cause)
            else:
                evaluations += [evaluation] if evaluation.kimg is not None else []
        return evaluations

    def append(self, name: str, entry: dict[str, Any]) -> None:
        with (self.path / name).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            after_a_torn_line = b"" if file.read() in (b"", b"\n") else b"\n"
            file.write(after_a_torn_line + finite_json(entry).encode() + b"\n")

    def rewind(self, steps: int) -> RunRecord:
        """Forget what was logged and saved after the checkpoint that the run continues from."""
        self.record.steps = steps
        forgotten = [snapshot for snapshot in self.record.snapshots if snapshot.steps > steps]
        self.record.snapshots = [snapshot for snapshot in self.record.snapshots if snapshot.steps <= steps]
        for draft in [*self.path.glob(".draft-*"), *self.path.glob("*/.draft-*")]:
            draft.unlink()
        kept = [entry for entry in self.log_entries() if entry["step"] <= steps]
        with replacing(self.log) as draft:
            draft.write_text("".join(finite_json(entry) + "\n" for entry in kept), encoding="utf-8")
        self.save()
        self._remove(forgotten)
        return self.record


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a run's folder. The system releases it if this process dies."""
    with holding(path) as is_held:
        if not is_held:
            raise InputError(f"Another process is training in {path}.", "Wait for it, or choose another --out.")
        yield


def all_runs(folder: Path = RUNS_FOLDER) -> list[Run]:
    """List the runs under `folder`, the most recently trained first."""
    found = []
    for path in folder.glob(f"**/{RUN_RECORD}"):
        try:
            found.append(Run(path.parent))
        except InputError as error:
            log.warning("Ignoring a run: %s", error.cause)
    return sorted(found, key=lambda run: -run.record.trained_at)


def newest_run(with_snapshot: bool = True) -> Run:
    """The generator under `runs/` that was trained last."""
    for run in all_runs():
        if (run.record.snapshots or not with_snapshot) and run.record.recipe.DRAWS_IMAGES:
            return run
    raise InputError(
        f"There is no trained run under {RUNS_FOLDER.absolute()}.",
        "Name one, or train one: tcgan train-gan --recipe demo",
    )


def find_model(path: Path | None, is_last: bool = False) -> tuple[Path, Run | None]:
    """The model file that `path` means, and its run if it lies in one. Of a run, that is its best or its last."""
    if path is None:
        run = newest_run()
    elif is_run(path):
        run = Run(path)
    elif path.is_file():
        home = path.absolute().parent.parent
        return path, Run(home) if is_run(home) else None
    else:
        problem = "is not a run's folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}.", "Name a run folder or a .safetensors file.")
    best = run.chosen()
    best = run.last() if is_last else best
    which = "the newest" if best == run.last() else f"not the newest, at {run.last().kimg:g} kimg"
    kind = "best" if best == run.best() else "last"
    log.info("Using the %s snapshot of %s, at %g kimg (%s).", kind, run.path, best.kimg, which)
    if best.findings and best.findings.copy_rate > COPYING:
        log.warning("%.0f%% of this snapshot's samples are copies of training images.", 100 * best.findings.copy_rate)
    return run.snapshot_path(best), run


def early_snapshot(model: Path, kimg: float) -> Path:
    """Find the snapshot nearest to a quarter of `kimg`, in the run that `model` lies in."""
    run = find_model(model)[1]
    earlier = [s for s in run.record.snapshots if s.kimg < kimg and run.snapshot_path(s).exists()] if run else []
    if not run or not earlier:
        raise InputError("--autoguidance needs an earlier snapshot of the same run.", "Name the run, or leave it out.")
    chosen = min(earlier, key=lambda snapshot: abs(snapshot.kimg - kimg / 4))
    log.info("Guiding by the snapshot at %g kimg.", chosen.kimg)
    return run.snapshot_path(chosen)
