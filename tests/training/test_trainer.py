import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tcgan.config.schema.common import Train
from tcgan.errors import TcganError
from tcgan.training import ema
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tcgan.training.objective import Objective, Phase
from tcgan.training.trainer import MOST_SKIPS_IN_A_ROW, Trainer

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 2, 2, 1), dtype=np.uint8)


class Regression(Objective):
    scale = 1.0

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.network = torch.nn.Linear(4, 1)

    def model(self):
        return self.network

    def phases(self):
        return [Phase(torch.optim.SGD(self.parameters(), 0.1, fused=True), self.loss)]

    def loss(self, batch):
        loss = (self.network(batch.images.flatten(1))[:, 0] - batch.labels).square().mean() * self.scale
        return loss, {"loss": loss}


def trainer_for(**config):
    config = Train(batch_size=10, precision="fp32", **config)
    return Trainer(Regression(), Batches({IMAGE: PixelPlane(PIXELS)}, np.arange(10), 10, False, 0), config, 0)


def test_uneven_micro_batches_add_up_to_the_whole_batch():
    whole, parts = trainer_for(), trainer_for(micro_batch_size=3)
    torch.testing.assert_close(whole.step(), parts.step())
    torch.testing.assert_close(whole.state(), parts.state())


def test_non_finite_gradients_are_skipped_and_a_streak_ends_the_run():
    trainer = trainer_for()
    before, trainer.objective.scale = trainer.objective.network.weight.clone(), float("nan")
    for _ in range(MOST_SKIPS_IN_A_ROW - 1):
        trainer.step()
    with pytest.raises(TcganError, match="diverged"):
        trainer.step()
    assert torch.equal(trainer.objective.network.weight, before)


def test_a_step_leaves_the_callers_random_state_alone():
    trainer = trainer_for()
    before = torch.get_rng_state()
    trainer.step()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_average_halves_in_its_half_life_and_ramps_up():
    config = Train(batch_size=64, ema_half_life=20, ema_ramp=0.05)
    assert ema.decay(config, 0) == 0
    assert ema.decay(config, 1280) == pytest.approx(0.5)
    assert ema.decay(config, 10**7) ** (20_000 / 64) == pytest.approx(0.5)
    trainer = trainer_for(ema_half_life=0.01, ema_ramp=0)
    start = trainer.objective.network.weight.clone()
    trainer.step()
    torch.testing.assert_close(trainer.average.network.weight, (start + trainer.objective.network.weight) / 2)


@given(count=st.integers(1, 10), size=st.integers(1, 25), mirror=st.booleans(), seed=st.integers(0, 99))
def test_every_epoch_shows_every_image_once_wherever_it_is_resumed(count, size, mirror, seed):
    def batches():
        return Batches(PIXELS[:count], np.arange(count), size, mirror, seed)

    unbroken, epoch = batches(), count * (1 + mirror)
    steps = [unbroken.indices(step) for step in range(2 * epoch)]
    assert (np.sort(np.concatenate(steps).reshape(-1, epoch), axis=1) == np.arange(epoch)).all()
    assert (batches().indices(epoch) == steps[epoch]).all()


def test_mirroring_adds_left_right_flips_with_the_same_label():
    batch = Batches({IMAGE: PixelPlane(PIXELS[:1])}, np.array([7]), 2, True, 0).at(0)
    assert torch.equal(batch.images[0], batch.images[1].flip(-1))
    assert batch.labels.tolist() == [7, 7]
    assert sorted(((batch.images[0] + 1) * 127.5).round().flatten().tolist()) == sorted(PIXELS[0].flatten())
