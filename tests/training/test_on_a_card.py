"""What a graphics card would be asked to do, on a stand-in for one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tcgan
from tcgan.config.request import Request
from tcgan.models.gan import projected
from tcgan.models.latents.store import StoredPlane
from tcgan.models.space import LatentSpace
from tcgan.training import graphs
from tcgan.training.batches import FRAMING, IMAGE
from tcgan.training.loop import Loop
from tcgan.workflows.train.assembly import build_trainer, describe_model
from tcgan.workflows.train.defaults import resolve
from tcgan.workflows.train.plan import planned
from tests.helpers import textured, write_classes
from tests.training.pretend_card import pretend_card

MEMORY = 6e9


@pytest.fixture(autouse=True)
def without_encoding(hub, stand_in, monkeypatch):
    def planes(self, pixels, mirror, reframings):
        sizes = {IMAGE: self.shape.channels_first, FRAMING: [5]}
        return {name: StoredPlane(np.zeros((66, len(pixels), *size), np.float16)) for name, size in sizes.items()}

    monkeypatch.setattr(LatentSpace, "planes", planes)
    hub(projected.backbone)


def dataset_of(resolution):
    photos = write_classes(Path("photos"), {"cat": 24, "dog": 24}, size=(32, 32), draw=textured)
    return tcgan.prepare(photos, resolution=resolution)


def trainer_of(dataset, family, **budget):
    recipe = resolve(Request(family, dataset.path, settings={"train.compile": "off"}, **budget), dataset)
    labels = dataset.labels("classes")
    return build_trainer(describe_model(recipe, dataset, labels, ()), dataset, labels)


@pytest.mark.parametrize(
    ("family", "resolution", "minutes"),
    [
        ("gan", 256, 60),
        ("gan", "192x128", None),
        ("diffusion", 32, 60),
        ("diffusion", 64, 60),
        ("diffusion", 256, 60),
        ("encoder", 256, None),
    ],
)
def test_a_default_step_stays_on_a_small_card_and_never_waits_for_it(monkeypatch, family, resolution, minutes):
    dataset = dataset_of(resolution)
    with pretend_card(monkeypatch, MEMORY) as card:
        trainer = trainer_of(dataset, family, minutes=minutes)
        trainer.steps_done = 15  # after which the overfitting is measured
        card.waits = 0
        step = trainer.prepare()
        # Passes after the second hold no more than it does.
        trainer.execute(step._replace(batch=step.batch.part(slice(2 * trainer.pass_size))))
        trainer.conclude()
    assert card.waits == 0
    assert 1e7 < card.peak < MEMORY
    assert all(tensor.is_meta for tensor in trainer.objective.state_dict().values() if tensor.dtype != torch.float64)


def test_the_stand_in_notices_waits_and_misplaced_tensors(monkeypatch):
    with pretend_card(monkeypatch, MEMORY) as card:
        values = torch.ones(250_000).to("meta")
        float(values.sum())
        values.new_tensor([1.0])
        assert (card.waits, round(card.peak, -3)) == (3, 1e6)
        with pytest.raises(AssertionError, match="mixes devices"):
            values * torch.ones(250_000)


def test_the_loop_waits_only_to_log(monkeypatch):
    dataset = dataset_of(16)
    settings = {"train.batch_size": 4, "train.snapshot_every_kimg": 0.24, "train.total_kimg": 1}
    request = Request("gan", dataset.path, settings=settings)
    with planned(request, dataset, dataset.labels("classes")) as plan, pretend_card(monkeypatch, MEMORY) as card:
        trainer = build_trainer(plan.info, dataset, plan.labels)
        step = trainer.step
        waits = []

        def counted():
            waits.append(card.waits)
            if len(waits) == 7:
                raise InterruptedError
            return step()

        trainer.step = counted
        with pytest.raises(InterruptedError):
            Loop(plan.run, trainer, plan.info, lambda *arguments: None)._steps([])
    # The stopwatch starts after two steps, and the sixth is logged.
    assert (np.diff(waits[2:]) > 0).tolist() == [False, False, False, True]


@pytest.mark.parametrize(("family", "resolution"), [("gan", 32), ("diffusion", 128)])
def test_steps_launch_the_same_operations_and_numbers_so_one_graph_can_replay_them(monkeypatch, family, resolution):
    dataset = dataset_of(resolution)
    with pretend_card(monkeypatch, MEMORY) as card:
        trainer = trainer_of(dataset, family)
        assert trainer.can_be_captured()
        graphs.make_capturable([phase.optimizer for phase in trainer.phases])
        traces = []
        for trainer.steps_done in (0, 9, 9_000):
            step = trainer.prepare()
            card.launched = []
            trainer.updates(step.phases, step.batch)
            traces.append(list(card.launched))
    assert len(traces[1]) > 100
    assert traces[1] == traces[2]


def test_a_default_gan_step_launches_few_operations_in_mixed_precision():
    class Counter(TorchDispatchMode):
        launched = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.launched += not function.is_view and function is not torch.ops.aten._unsafe_view.default
            return function(*args, **(kwargs or {}))

    trainer = trainer_of(dataset_of(128), "gan")
    trainer.precision = "bf16"
    trainer.step()
    with Counter() as counter:
        trainer.step()
    assert 1000 < counter.launched < 1300
