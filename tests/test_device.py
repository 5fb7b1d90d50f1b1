"""What must hold on any device. `make gpu` runs these on the GPU, with the real compiler."""

import copy
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import tcgan
from tcgan.config.schema.gan import StyleGan2
from tcgan.config.shape import ImageShape
from tcgan.models.gan import projected
from tcgan.models.gan.augment import augment
from tcgan.models.gan.losses import r1_penalty
from tcgan.models.gan.stylegan2 import Discriminator, Generator
from tcgan.system import device
from tcgan.training import graphs
from tests.helpers import TINY_GAN, TINY_RESNET, TINY_UNET, final_state, settings, write_classes

BUSY = settings("loss.path_length_weight=2", "loss.style_mixing=0.9", "ada.target=0", "ada.horizon_kimg=0.02")
COMMANDS = {
    "gan": ["train-gan", *TINY_GAN, *BUSY],
    "diffusion": ["train-dm", *TINY_UNET],
    "encoder": ["cluster", "--encoder", "moco", "--k", 2, *TINY_RESNET],
}


@pytest.fixture
def gpu():
    if device.device().type == "cpu":
        pytest.skip("needs a GPU: run `make gpu`")


def test_second_derivatives_on_the_gpu_equal_the_cpus(gpu):
    config = StyleGan2(channel_base=256, channel_max=16, latent_dim=16)
    both = torch.nn.ModuleList(
        [Generator(config, ImageShape.of(32, 3), 2), Discriminator(config, ImageShape.of(32, 3), 2)]
    )
    z, labels, gradients = torch.randn(8, 16), torch.arange(8) % 2, []
    for place in ("cpu", device.device()):
        generator, critic = networks = copy.deepcopy(both).to(place)
        torch.manual_seed(0)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            styles = [generator.mapping(z.to(place), labels.to(place))] * generator.synthesis.style_count
            images = generator.synthesis(styles, generator.synthesis.constant_noise())
            logits = critic.heads(critic.trunk(augment(images, 0.8, ["blit", "geometry", "color"])), labels.to(place))
            (logits.mean() + r1_penalty(logits[:, 0], images).mean()).backward()
        gradients.append(torch.cat([w.grad.flatten().cpu() for w in networks.parameters() if w.grad is not None]))
    assert (gradients[0] - gradients[1]).norm() < 1e-2 * gradients[0].norm()


@pytest.mark.parametrize("mode", ["off", "on", "graphs"])
@pytest.mark.parametrize("trainer", COMMANDS)
def test_each_trainer_runs_and_resumes_on_the_gpu(gpu, cli, photos, trainer, mode):
    for length in (0.08, 0.16):
        words = settings(f"train.compile={mode}", f"train.total_kimg={length}")
        result = cli(*COMMANDS[trainer], photos, *words)
        assert (result.exit_code, "Warning: T" in result.stderr) == (0, False), result.stderr
    assert "Resuming" in result.stderr
    if trainer != "encoder":
        assert tcgan.evaluate(metrics=["fid", "pr", "copies"], features="pixels", samples=20).scores["fd"] > 0


@pytest.fixture(params=["anchored", "latents", "pixels"])
def capturable(request, gpu, hub, stand_in, tmp_path, monkeypatch):
    """A command whose whole step is one graph of uncompiled operations."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    folder = write_classes(tmp_path / "large", {"a": 8, "b": 8}, size=(128, 128))
    if request.param == "anchored":
        hub(projected.backbone)
    command = "train-gan" if request.param == "anchored" else "train-dm"
    return [command, folder, "--resolution", 32 if request.param == "pixels" else 128, "--set", "train.compile=graphs"]


def test_replayed_steps_train_what_launched_ones_do(cli, capturable, monkeypatch):
    monkeypatch.setattr(device, "tuned_for_training", partial(torch.backends.cudnn.flags, True, deterministic=True))
    command = [*capturable, "--kimg", 0.032, *settings("train.batch_size=4", "train.precision=fp32")]
    if "train-gan" in command:  # at its own rates, rounding alone sets two launched runs far apart within five steps
        command += settings("optimizer.lr=0.0001", "optimizer.discriminator_lr=0.00001")
    replays = Mock(side_effect=torch.cuda.CUDAGraph.replay)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays(graph))
    cli.json(*command, "--out", "replayed")
    monkeypatch.setattr(graphs, "CAPTURED_STEP", 100)
    cli.json(*command, "--out", "launched")
    assert replays.call_count == 5
    monkeypatch.setattr(graphs, "CAPTURED_STEP", 4)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    cli(*command, "--out", "skipped")

    def distance(run):
        ours, theirs = final_state(run), final_state("launched")
        return sum((ours[key] - theirs[key]).norm() for key in ours if key.startswith("average."))

    # Some gradients are summed in any order, so the same steps do not give the same bits.
    assert distance("replayed") < 0.2 * distance("skipped")


def test_training_goes_on_where_a_step_cannot_be_captured(cli, capturable, monkeypatch):
    norm = torch.nn.utils.get_total_norm
    monkeypatch.setattr(torch.nn.utils, "get_total_norm", lambda *a, **k: norm(*a, **k) + 0 * norm(*a, **k).item())
    result = cli(*capturable, "--kimg", 0.032, "--set", "train.batch_size=4")
    assert (result.exit_code, "without CUDA graphs" in result.stderr) == (0, True), result.stderr


@pytest.mark.parametrize("trainer", ["gan", "diffusion"])
def test_traced_steps_train_what_plain_ones_do(cli, photos, monkeypatch, trainer):
    exact = partial(torch.backends.cudnn.flags, True, deterministic=True, allow_tf32=False)
    monkeypatch.setattr(device, "tuned_for_training", exact)
    # Without the code generator, which takes minutes on a CPU.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    command = [*COMMANDS[trainer], photos, "--kimg", 0.008, "--set", "train.precision=fp32"]
    cli.json(*command, "--out", "plain")
    assert "uncompiled" not in cli(*command, "--set", "train.compile=on", "--out", "traced").stderr
    torch.testing.assert_close(final_state("traced"), final_state("plain"), rtol=1e-3, atol=1e-3)


def test_training_goes_on_where_the_compiler_fails(cli, photos, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: lambda *arguments: 1 / 0)
    result = cli("train-gan", photos, "--kimg", 0.004, *TINY_GAN, "--set", "train.compile=on")
    assert (result.exit_code, "goes on uncompiled" in result.stderr) == (0, True)
