import json
import signal
from pathlib import Path

import pytest

from tcgan.runs.run import Run, locked
from tcgan.workflows.train.snapshot_check import SampleCheck
from tests.helpers import TINY_GAN, assert_same_state, contents, during_step, settings, write_classes

SCHEDULE = settings(
    "transition.start_kimg=0.008",
    "transition.end_kimg=0.04",
    "train.snapshot_every_kimg=0.016",
    "loss.path_length_weight=2",
    "loss.style_mixing=0.9",
    "ada.target=0",
    "ada.horizon_kimg=0.05",
)


@pytest.fixture
def command(photos):
    return ["train-gan", photos, "--kimg", 0.072, "--mirror", *TINY_GAN, *SCHEDULE]


def logged_steps(run):
    return [json.loads(line)["step"] for line in Path(run, "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_run_stopped_mid_transition_resumes_exactly(cli, command, monkeypatch, number, status):
    cli.json(*command, "--out", "unbroken")
    during_step(monkeypatch, 5, lambda: signal.raise_signal(number))
    assert "Stopped at 0.024 kimg" in cli.refusal(*command, status=status)
    assert cli.json("sample")["images"] == 30
    resumed = cli.json(*command)
    assert len(list(Path("runs").iterdir())) == 1
    assert_same_state("unbroken", resumed["run"])
    assert Path(resumed["best"]).name == Run(Path("unbroken")).best().file


def test_a_crash_and_a_damaged_checkpoint_fall_back_and_end_the_same(cli, command, monkeypatch):
    cli.json(*command, "--out", "unbroken")
    during_step(monkeypatch, 14, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(*command, "--out", "run")
    newest = max(Path("run/checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    with Path("run/log.jsonl").open("a") as log:
        log.write('{"step": 1')
    assert "fails its checksum" in cli(*command, "--out", "run").stderr
    assert_same_state("unbroken", "run")
    assert logged_steps("run") == logged_steps("unbroken")
    assert Run(Path("run")).record.snapshots == Run(Path("unbroken")).record.snapshots


def test_a_run_without_a_sound_checkpoint_never_restarts(cli, command):
    cli.json(*command, "--out", "run")
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"")
    before = contents("run")
    assert "no sound checkpoint" in cli.refusal(*command, "--out", "run", "--set", "train.total_kimg=1")
    assert contents("run") == before


def test_a_finished_run_is_left_alone_and_extending_keeps_its_schedule(cli, command):
    first = cli.json(*command)
    before = contents("runs")
    assert cli.json(*command) == first
    assert contents("runs") == before
    extended = cli.json(*command, "--set", "train.total_kimg=0.1")
    assert (extended["run"], extended["kimg"]) == (first["run"], 0.1)
    cli.json(*command, "--set", "train.total_kimg=0.1", "--out", "direct")
    assert_same_state("direct", first["run"])


def test_other_settings_get_a_new_folder_or_are_refused(cli, command, photos):
    first = cli.json(*command)["run"]
    before = contents(first)
    assert cli.json(*command, "--seed", 1)["run"] != first
    assert "seed was 0, and is now 1" in cli.refusal(*command, "--seed", 1, "--out", first)
    write_classes(photos, {"cat": 7})
    assert "the images have changed" in cli.refusal(*command, "--out", first)
    assert contents(first) == before


def test_moved_data_and_a_smaller_micro_batch_may_resume(cli, command, photos):
    first = cli.json(*command)["run"]
    command[1] = photos.rename("moved")
    resumed = cli.json(*command, *settings("train.total_kimg=0.08", "train.micro_batch_size=2"))
    assert (resumed["run"], resumed["kimg"]) == (first, 0.08)


def test_minutes_become_a_recorded_length_that_a_rerun_keeps(cli, photos):
    command = ["train-gan", photos, "--minutes", 0.01, *TINY_GAN]
    first = cli.json(*command)
    recipe = Run(Path(first["run"])).record.recipe
    assert recipe.train.minutes == 0.01
    assert "\nminutes" not in Path(first["run"], "recipe.toml").read_text(encoding="utf-8")
    assert recipe.transition.end_kimg < recipe.train.total_kimg <= first["kimg"]
    assert cli.json(*command) == first


def test_checks_change_nothing_and_a_failing_one_does_not_end_the_run(cli, command, monkeypatch):
    cli.json(*command, "--out", "checked")
    monkeypatch.setattr(SampleCheck, "__call__", lambda *arguments: 1 / 0)
    assert "training goes on" in cli(*command, "--out", "unchecked").stderr
    assert_same_state("checked", "unchecked")


def test_two_jobs_cannot_share_a_folder(cli, command):
    with locked(Path("run")):
        assert "Another process" in cli.refusal(*command, "--out", "run")
