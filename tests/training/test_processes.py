"""Real processes over gloo, on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import tcgan
from tcgan.runs.run import Run
from tests.helpers import ON_LATENTS, TINY_GAN, contents, final_state, settings

TCGAN = [sys.executable, "-m", "tcgan"]
ROOT = Path(__file__).parents[2]
SMALL = [*TINY_GAN, *settings("train.snapshot_every_kimg=0.016", "train.precision=fp32")]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def by_two(*words):
    command = [*TCGAN, *map(str, words), "--processes", "2", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_two_processes_share_the_encoding_and_train_on_latents(cli, stand_in, large_photos, monkeypatch):
    command = ["train-dm", large_photos, "--kimg", 0.04, "--mirror", *ON_LATENTS]
    command += settings("train.precision=fp32", "train.micro_batch_size=2")
    shared = final_state(by_two(*command, "--out", "two")["run"])
    monkeypatch.setenv("TCGAN_CACHE", "another-cache")
    alone = final_state(cli.json(*command, "--out", "one")["run"])
    for name in ("average.last_conv.weight", "objective.guide.last_conv.weight"):
        assert (shared[name] - alone[name]).norm() < 0.02 * alone[name].norm()


def on_two_nodes(*words, launcher="torchrun"):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {
        "torchrun": f"torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank",
        "accelerate": "accelerate.commands.launch --multi_gpu --num_machines 2 --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port} --machine_rank",
    }[launcher].split()
    nodes = [
        subprocess.Popen([sys.executable, "-m", *flags, str(rank), "-m", *map(str, words)], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    outputs = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    return outputs


def test_two_nodes_keep_identical_weights_and_match_one_process():
    from tests.training.rank_worker import CASES, outcome

    on_two_nodes("tests.training.rank_worker")
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    for case in CASES:
        state, gradients = first[case]
        assert [name for name in state if not torch.equal(state[name], second[case][0][name])] == [], case
        if case.startswith("poisoned"):
            assert all(tensor.isfinite().all() for tensor in state.values())
            assert state["optimizer0.0.step"] == state["steps_done"] - 1
            continue
        alone_state, alone_gradients = outcome(case)
        assert len(gradients) == len(alone_gradients) == CASES[case].phases
        for ours, alone in zip(gradients, alone_gradients, strict=True):
            assert (ours - alone).norm() <= 1e-3 * alone.norm(), case
        for name in CASES[case].shared:
            assert state[name].abs().sum() > 0
            torch.testing.assert_close(state[name], alone_state[name], rtol=0.02, atol=1e-3, msg=f"{case}: {name}")


def test_a_run_moves_between_one_process_and_two_and_the_other_commands_are_sharded(cli, photos):
    command = ["train-gan", photos, "--kimg", 0.016, "--out", "run", *SMALL]
    cli.json(*command)
    first, second = on_two_nodes("tcgan", *command, "--set", "train.total_kimg=0.032", "--json", launcher="accelerate")
    assert (json.loads(first)["kimg"], second) == (0.032, b"")
    assert "2 process(es)" in Run(Path("run")).record.machine
    assert "not bit-exact" in cli(*command, "--set", "train.total_kimg=0.048").stderr
    assert final_state("run")["steps_done"] == 12
    assert [snapshot.findings.samples for snapshot in Run(Path("run")).record.snapshots] == [8] * 3
    by_two("sample", "run", "--count", 7, "--out", "two")
    cli.json("sample", "run", "--count", 7, "--out", "one")
    assert {p.relative_to("two"): data for p, data in contents("two").items()} == {
        p.relative_to("one"): data for p, data in contents("one").items()
    }
    scoring = ["eval", "run", "--features", "pixels", "--samples", 21]
    assert by_two(*scoring)["scores"] == pytest.approx(cli.json(*scoring)["scores"], rel=1e-4)


def test_features_are_shared_out_for_clustering(photos):
    by_two("cluster", photos, "--encoder", "pixels", "--k", 3, "--name", "two")
    os.environ["TCGAN_CACHE"] = "another-cache"
    alone = tcgan.cluster(photos, encoder="pixels", k=3, name="one")
    assert alone.assignments.read_bytes() == (alone.dataset / "labels/two/assignments.csv").read_bytes()


@pytest.mark.parametrize(
    ("victim", "number", "status"), [(1, signal.SIGUSR1, 128 + signal.SIGUSR1), (1, 9, 1), (0, 9, -9)]
)
def test_the_processes_stop_together(photos, victim, number, status):
    endless = [*SMALL, "--set", "train.snapshot_every_kimg=0.1", "--kimg", "1000", "--out", "run", "--processes", "2"]
    with subprocess.Popen([*TCGAN, "train-gan", photos, *endless], stderr=subprocess.PIPE, text=True) as first:
        try:
            while first.poll() is None and not list(Path("run").glob("checkpoints/step-*")):
                time.sleep(0.05)
            both = [psutil.Process(first.pid), *psutil.Process(first.pid).children()]
            both[victim].send_signal(number)
            notes = first.communicate(timeout=120)[1]  # which also waits for the second, since it shares the pipe
        finally:
            first.kill()
    assert (first.returncode, "Traceback" in notes) == (status, False), notes
    assert {1: "has died", -9: "Training run"}.get(status, "Stopped at") in notes
    assert final_state("run")["steps_done"] >= 25
