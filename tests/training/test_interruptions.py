"""Real signals at random moments. TCGAN_TRIALS=50 runs the long version."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest

from tcgan.cli.app import app
from tcgan.training.trainer import Trainer
from tests.helpers import TINY_GAN, TINY_RESNET, TINY_UNET, assert_same_state, settings

OFTEN = settings("train.snapshot_every_kimg=0.04", "train.checkpoint_every_minutes=0.001")
COMMANDS = {
    "gan": ["train-gan", "--kimg", 0.16, "--mirror", *TINY_GAN, *settings("loss.path_length_weight=2", "ada.target=0")],
    "diffusion": ["train-dm", "--kimg", 0.16, *TINY_UNET],
    "encoder": ["cluster", "--kimg", 0.16, "--encoder", "moco", "--k", 2, *TINY_RESNET],
}


def work(folder, words, number, step, seconds):
    timer = threading.Timer(seconds, os.kill, (os.getpid(), number))
    take_step = Trainer.step

    def step_and_start_the_timer(trainer):
        if number and trainer.steps_done == step:
            timer.start()
        if number and trainer.steps_done == step + 2:  # however fast the machine, the run cannot get away
            timer.join()
        return take_step(trainer)

    Trainer.step = step_and_start_the_timer
    os.chdir(folder)
    os.environ["TCGAN_CACHE"] = "cache"
    sys.stdout = sys.stderr = Path("output.txt").open("a", buffering=1)  # noqa: SIM115
    app(list(map(str, words)))


@pytest.mark.parametrize("trainer", COMMANDS)
def test_runs_stopped_and_killed_at_random_end_like_an_unbroken_one(photos, trainer):
    context, draws = multiprocessing.get_context("forkserver"), random.Random(trainer)
    context.set_forkserver_preload(
        ["tcgan.workflows.pipeline", "tcgan.report.page", "tcgan.models.encoder.objective", "torch._dynamo"]
    )

    def launch(name, number=None, step=0, seconds=0.0):
        """Run the command and give its status. The signal comes `seconds` after training has reached `step`."""
        Path(name).mkdir(exist_ok=True)
        words = [*COMMANDS[trainer], photos, *OFTEN]
        process = context.Process(target=work, args=(Path(name).absolute(), words, number, step, seconds))
        process.start()
        process.join()
        return process.exitcode

    def steps_saved(name):
        return max((int(path.stem[5:]) for path in Path(name).glob("runs/*/checkpoints/step-*")), default=0)

    assert launch("unbroken") == 0
    total = steps_saved("unbroken")
    for trial in map(str, range(int(os.environ.get("TCGAN_TRIALS", 1)))):
        for number in draws.sample([signal.SIGTERM, signal.SIGKILL], 2):
            step = draws.randrange(steps_saved(trial), steps_saved(trial) + total // 3)
            assert launch(trial, number, step, draws.uniform(0, 0.03)) == (143 if number == signal.SIGTERM else -9)
            assert steps_saved(trial) < total
        assert steps_saved(trial) > 0
        assert launch(trial) == 0, Path(trial, "output.txt").read_text()
        assert "Resuming" in Path(trial, "output.txt").read_text()
        (run,) = Path(trial, "runs").iterdir()
        assert_same_state(next(Path("unbroken/runs").iterdir()), run)
