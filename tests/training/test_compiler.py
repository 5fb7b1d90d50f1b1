from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tcgan.config.schema.common import Train
from tcgan.system import device
from tcgan.training import compiler, graphs, pace
from tests.training.test_trainer import trainer_for


@pytest.mark.parametrize(
    ("kind", "settings", "state", "is_replayed", "is_compiled"),
    [
        ("cuda", {}, {}, True, False),
        ("cuda", {"minutes": 20}, {}, True, True),
        ("cuda", {"compile": "on"}, {}, False, True),
        ("cuda", {"compile": "off"}, {}, False, False),
        ("cuda", {}, {"precision": "fp16"}, False, False),
        ("cuda", {"compile": "graphs"}, {"precision": "fp16"}, True, True),
        ("cuda", {}, {"pass_size": 8}, False, False),
        ("cuda", {}, {"can_be_captured": lambda: False}, False, False),
        ("cpu", {"minutes": 20}, {}, False, False),
    ],
)
def test_which_runs_are_replayed_and_compiled(monkeypatch, kind, settings, state, is_replayed, is_compiled):
    monkeypatch.setattr(device, "device", lambda: torch.device(kind))
    monkeypatch.setattr(compiler, "_survives_compiling", lambda *arguments: True)
    config = Train(batch_size=16, total_kimg=10, **settings)
    trainer = Mock(**{"config": config, "precision": "bf16", "pass_size": 16, "can_be_captured": lambda: True} | state)
    compiler.fastest_trainer(SimpleNamespace(train=config), lambda recipe: trainer)
    assert (trainer.use_graphs.called, trainer.objective.use_compiler.called) == (is_replayed, is_compiled)


def test_the_capture_of_a_graph_is_left_out_of_the_speed(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", Mock())
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)
    trainer = trainer_for()
    trainer.use_graphs()
    stopwatch = pace.Stopwatch(trainer)
    for seconds in [100] * graphs.CAPTURED_STEP + [1] * 3:
        with stopwatch:
            clock.now += seconds
    assert stopwatch.images_per_second == trainer.config.batch_size
