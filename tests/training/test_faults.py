import errno
import signal
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from tcgan.runs import model_file
from tcgan.runs.run import Run
from tcgan.training import checkpoint
from tcgan.training.trainer import Trainer
from tcgan.workflows.train.snapshot_check import NeighbourCheck, SampleCheck
from tests.helpers import TINY_GAN, TINY_RESNET, TINY_UNET, assert_same_state, during_step, final_state, settings


@pytest.fixture(params=["gan", "diffusion", "encoder"])
def command(request, photos):
    words = {
        "gan": ["train-gan", *TINY_GAN],
        "diffusion": ["train-dm", *TINY_UNET],
        "encoder": ["cluster", "--encoder", "simclr", "--k", 2, *TINY_RESNET, "--set", "train.batch_size=4"],
    }[request.param]
    return [*words, photos, "--kimg", 0.032, "--set", "train.snapshot_every_kimg=0.016"]


def the_run():
    (run,) = Path("runs").iterdir()
    return run


@pytest.fixture
def unbroken(cli, command):
    cli.json(*command)
    return the_run().rename("unbroken")


def test_a_full_disk_stops_clearly_and_keeps_the_last_checkpoint(cli, command, unbroken, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    with monkeypatch.context() as patched:
        during_step(patched, 5, lambda: patched.setattr(model_file, "save_file", full))
        assert "Free some disk space" in cli.refusal(*command, status=1)
    assert final_state(the_run())["steps_done"] == 4
    assert not list(the_run().rglob(".draft*"))
    cli.json(*command)
    assert_same_state(unbroken, the_run())


def test_a_kill_between_the_snapshot_and_its_checkpoint_loses_nothing(cli, command, unbroken, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        during_step(patched, 5, lambda: patched.setattr(checkpoint, "save", lambda *arguments: 1 / 0))
        cli(*command)
    (the_run() / "checkpoints/.draft-left.safetensors").write_bytes(b"half")
    cli.json(*command)
    assert_same_state(unbroken, the_run())
    assert Run(the_run()).record.snapshots == Run(unbroken).record.snapshots
    assert not list(the_run().rglob(".draft*"))


def test_a_signal_during_a_check_stops_it_and_the_check_is_made_up(cli, command, unbroken, monkeypatch):
    kind = NeighbourCheck if command[0] == "cluster" else SampleCheck
    check = kind.__call__
    with monkeypatch.context() as patched:
        patched.setattr(kind, "__call__", lambda *given: (signal.raise_signal(signal.SIGUSR1), check(*given))[1])
        assert "Stopped at 0.016" in cli.refusal(*command, status=128 + signal.SIGUSR1)
    cli.json(*command)
    assert Run(the_run()).record.snapshots == Run(unbroken).record.snapshots


def test_poisoned_weights_are_never_saved(cli, command, monkeypatch):
    step = Trainer.step

    def poisoning(self):
        stats = step(self)
        if self.steps_done == 6:
            next(self.average.network.parameters()).fill_(torch.inf)
        return stats

    monkeypatch.setattr(Trainer, "step", poisoning)
    assert "diverged" in cli.refusal(*command, status=1)
    assert final_state(the_run())["steps_done"] == 4
    assert len(list(the_run().glob("snapshots/*"))) == 1


def test_a_failing_log_only_warns(cli, command, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, "gone")

    monkeypatch.setattr(Run, "append", fail)
    result = cli(*command)
    assert (result.exit_code, "Logging failed" in result.stderr) == (0, True)


def test_running_out_of_memory_names_a_setting_that_the_trainer_accepts(cli, command, monkeypatch):
    def exhausted():
        raise torch.OutOfMemoryError

    during_step(monkeypatch, 5, exhausted)
    advice = cli.refusal(*command, status=1).partition("with ")[2].splitlines()[0].rstrip(".").split()
    assert advice[0] == "--set"
    cli.json(*command, *advice)


def test_disk_use_is_bounded_and_the_best_snapshot_stays(cli, photos):
    often = settings("train.snapshot_every_kimg=0.004", "train.keep_snapshots=2")
    result = cli.json("train-gan", photos, "--kimg", 0.08, *TINY_GAN, *often)
    assert len(Run(the_run()).record.snapshots) == 20
    for folder, most in (("snapshots", 5), ("previews", 5), ("checks", 10), ("checkpoints", 2)):
        assert 2 <= len(list((the_run() / folder).iterdir())) <= most
    assert Path(result["best"]).exists() and Path(result["model"]).exists()
