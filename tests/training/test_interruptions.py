"""Real signals at random moments. TCGAN_TRIALS=50 runs the long version."""

import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

from tcgan.cli.app import app
from tests.helpers import TINY_GAN, TINY_RESNET, TINY_UNET, assert_same_state, settings

OFTEN = settings("train.snapshot_every_kimg=0.04", "train.checkpoint_every_minutes=0.001")
COMMANDS = {
    "gan": ["train-gan", "--kimg", 0.16, "--mirror", *TINY_GAN, *settings("loss.path_length_weight=2", "ada.target=0")],
    "diffusion": ["train-dm", "--kimg", 0.16, *TINY_UNET],
    "encoder": ["cluster", "--kimg", 0.16, "--encoder", "moco", "--k", 2, *TINY_RESNET],
}


def work(folder, words):
    os.chdir(folder)
    os.environ["TCGAN_CACHE"] = "cache"
    sys.stdout = sys.stderr = Path("output.txt").open("a")  # noqa: SIM115
    app(list(map(str, words)))


@pytest.mark.parametrize("trainer", COMMANDS)
def test_runs_stopped_and_killed_at_random_end_like_an_unbroken_one(photos, trainer):
    context, draws = multiprocessing.get_context("forkserver"), random.Random(trainer)
    context.set_forkserver_preload(["tcgan.pipeline", "tcgan.report.page", "tcgan.encoder.objective", "torch._dynamo"])

    def sitting(name, number=None, seconds=0.0):
        """Its status, and how long it trained. The signal comes that long after it has begun to."""
        Path(name).mkdir(exist_ok=True)
        Path(name, "output.txt").write_text("")
        process = context.Process(target=work, args=(Path(name).absolute(), [*COMMANDS[trainer], photos, *OFTEN]))
        process.start()
        while process.is_alive() and not list(Path(name).glob("runs/*/.lock")):
            time.sleep(0.005)
        started = time.time()
        process.join(seconds if number else None)
        if process.is_alive():
            os.kill(process.pid, number)
            process.join()
        saves = [path.stat().st_mtime for path in Path(name).glob("runs/*/checkpoints")]
        return process.exitcode, max(saves, default=started) - started

    status, seconds = sitting("unbroken")
    assert status == 0
    for trial in range(int(os.environ.get("TCGAN_TRIALS", 1))):
        for number in draws.sample([signal.SIGTERM, signal.SIGKILL], 2):
            assert sitting(str(trial), number, draws.uniform(0, 0.6 * seconds))[0] in (0, -number, 143)
        assert sitting(str(trial))[0] == 0, Path(str(trial), "output.txt").read_text()
        (run,) = Path(str(trial), "runs").iterdir()
        assert_same_state(next(Path("unbroken/runs").iterdir()), run)
