"""`tcgan resume`, and what a command says when it starts afresh beside an earlier run."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest

from tests.helpers import TINY_GAN, TINY_UNET, assert_same_state, during_step, picture


def advice_in(text, start="tcgan resume"):
    line = next(line for line in text.splitlines() if start in line)
    return shlex.split(
        line[line.index(start) :].replace("--minutes N", "--kimg 0.004").replace("--kimg N", "--kimg 0.004")
    )


@pytest.mark.parametrize("command", [["train-gan", *TINY_GAN], ["train-dm", *TINY_UNET]], ids=["gan", "diffusion"])
def test_it_finishes_a_stopped_run_and_adds_a_budget_exactly(cli, photos, monkeypatch, command):
    command = [*command, photos, "--kimg", 0.016]
    cli.json(*command, "--out", "unbroken", "--set", "train.total_kimg=0.024")
    during_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    stopped = cli.refusal(*command, "--out", "runs/my run", status=130)
    shutil.rmtree(photos)
    assert cli.json(*advice_in(stopped)[1:])["kimg"] == 0.016
    assert "is finished" in cli("resume").stderr
    assert cli.json("resume", "--kimg", 0.008, "--set", "train.keep_snapshots=3")["kimg"] == 0.024
    assert_same_state("unbroken", "runs/my run")


def test_minutes_are_added_too_and_the_first_command_leaves_the_longer_run_alone(cli, trained, photos):
    longer = cli.json("resume", "--minutes", 0.01)["kimg"]
    assert longer > 0.016
    assert cli.json("train-gan", photos, "--kimg", 0.016, *TINY_GAN)["kimg"] == longer


def test_a_new_run_says_how_the_earlier_one_differs_and_its_advice_works(cli, trained, photos):
    notes = cli("train-gan", photos, "--kimg", 0.02, *TINY_GAN).stderr
    assert f"differs from {trained['run']}: --kimg was 0.016, and is now 0.02" in notes
    assert cli.json(*advice_in(notes)[1:])["run"] == trained["run"]
    refusal = cli.refusal("train-gan", photos, "--kimg", 0.03, "--out", trained["run"], *TINY_GAN)
    assert cli.json(*advice_in(refusal)[1:])["kimg"] == 0.024

    picture("new").save(photos / "cat/new.png")
    command = ["train-gan", photos, "--kimg", 0.016, *TINY_GAN]
    notes = cli(*command).stderr
    assert f"{trained['run']}: the images have changed." in notes
    assert "Reset: none" in cli(*command, *advice_in(notes, "--init")).stderr


def test_what_cannot_be_resumed_is_refused(cli, trained, photos):
    assert "both set the budget" in cli.refusal("resume", "--kimg", 1, "--minutes", 1)
    assert "--kimg cannot be -1" in cli.refusal("resume", "--kimg", -1)
    assert "not a run's folder" in cli.refusal("resume", photos)
    assert "optimizer.lr cannot change" in cli.refusal("resume", "--set", "optimizer.lr=1")
    shutil.move("data", "elsewhere")
    assert "no longer at" in cli.refusal("resume", "--kimg", 0.004)
    cli.json("prepare", photos, "--out", "data/again")
    assert cli.json("resume", "--kimg", 0.004)["run"] == str(Path(trained["run"]))
