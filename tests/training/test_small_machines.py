import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tcgan
from tcgan.metrics.networks import Extractor
from tcgan.models.diffusion.objective import DiffusionObjective
from tcgan.models.gan.objective import GanObjective
from tcgan.models.gan.sampler import GanSampler
from tcgan.models.gan.spectral import SpectralConvolution, normalised_filters
from tcgan.system import cards, device, memory
from tcgan.system.memory_format import memory_format
from tcgan.training import pace
from tcgan.training.loss_scale import LossScales
from tcgan.workflows.doctor import examination
from tcgan.workflows.train import assembly
from tests.helpers import TINY_GAN, TINY_UNET, as_dict, assert_same_state, final_state, settings

IN_FP32 = settings("train.precision=fp32")


def limited(monkeypatch, owner, name, most, size=lambda batch: len(batch.labels)):
    """Make a method run out of memory when it is given more than `most` images."""
    method = getattr(owner, name)
    sizes = []

    def within_memory(self, images):
        result = method(self, images)
        sizes.append(size(images))
        if sizes[-1] > most:
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(owner, name, within_memory)
    return sizes


def test_diffusion_halves_its_passes_and_ends_with_the_same_weights(cli, photos, monkeypatch):
    command = ["train-dm", photos, "--kimg", 0.012, *TINY_UNET, *IN_FP32]
    # With one channel a group, some biases would have only rounding for a gradient, which Adam blows up.
    command += settings("diffusion.augment=0.5", "model.norm_groups=2")
    cli.json(*command, "--out", "roomy")
    sizes = limited(monkeypatch, DiffusionObjective, "loss", 1)
    assert "each pass now takes 1 images" in cli(*command, "--out", "tight").stderr
    assert sizes == [4, 2] + [1] * 12
    torch.testing.assert_close(final_state("tight"), final_state("roomy"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("phase", ["discriminator_loss", "generator_loss"])
def test_a_gan_goes_on_whichever_phase_runs_out(cli, photos, monkeypatch, phase):
    sizes = limited(monkeypatch, GanObjective, phase, 2)
    assert cli.json("train-gan", photos, "--kimg", 0.008, *TINY_GAN, "--set", "loss.shared_pass=true")["kimg"] == 0.008
    assert sizes == [4, 2, 2, 2, 2]


def test_measuring_the_memory_changes_nothing(cli, photos, monkeypatch):
    command = ["train-gan", photos, "--kimg", 0.008, *TINY_GAN, "--set", "model.kind=stylegan2"]
    cli.json(*command, "--out", "plain")
    monkeypatch.setattr(assembly, "_PIXELS_THAT_ALWAYS_FIT", 0)
    cli.json(*command, "--out", "measured")
    assert_same_state("plain", "measured")


def test_sampling_and_features_halve_their_batches(trained, monkeypatch):
    sampler = tcgan.load().sampler
    whole = sampler.generate([0, 1, 2], [0] * 3)
    limited(monkeypatch, GanSampler, "draw", 2, lambda inputs: len(inputs._streams))
    assert abs(sampler.generate([0, 1, 2], [0] * 3).astype(int) - whole).max() <= 1
    extractor = Extractor("mean", "none", 4, "area", lambda images: images.mean(dim=(2, 3)))
    expected = extractor(torch.tensor(whole))
    limited(monkeypatch, Extractor, "_features", 1, len)
    assert torch.equal(extractor(torch.tensor(whole)), expected)
    with pytest.raises(RuntimeError, match="other"):
        memory.in_halves(lambda rows: (_ for _ in ()).throw(RuntimeError("other")), torch.ones(4))


def test_an_unasked_length_is_no_more_than_the_device_does_in_two_hours(cli, photos, monkeypatch):
    monkeypatch.setattr(pace, "kimg_within", lambda minutes, *rest: minutes / 10_000)
    assert cli.json("train-gan", photos, *TINY_GAN)["kimg"] == 0.012


@pytest.mark.parametrize(("speed", "resolution"), [(5e12, 32), (1e14, 64)])
def test_sizes_follow_the_measured_speed_which_is_kept(large_photos, monkeypatch, request, speed, resolution):
    request.addfinalizer(device.is_fast.cache_clear)
    monkeypatch.setattr(device, "device", lambda: torch.device("mps"))
    for measured in (speed, 1e13):
        device.is_fast.cache_clear()
        monkeypatch.setattr(device, "peak_operations_per_second", lambda precision, found=measured: found)
        assert (
            tcgan.dry_run(large_photos, settings={"model.discriminator": "pixels"})[0][1].data.resolution == resolution
        )


def test_fp16_learns_what_fp32_does_and_resumes_its_scale(cli, photos):
    command = ["train-dm", photos, *TINY_UNET, "--set", "train.total_kimg=0.004"]
    cli.json(*command, *IN_FP32, "--out", "single")
    cli.json(*command, "--set", "train.precision=fp16", "--out", "half")
    single, half = (
        torch.cat([v.flatten() for k, v in final_state(run).items() if k.endswith("exp_avg")])
        for run in ("single", "half")
    )
    assert 0 < (half - single).norm() < 0.02 * single.norm()
    cli.json("resume", "half", "--kimg", 0.004)
    assert final_state("half")["fp16.sound_updates"].tolist() == [2]


def test_a_loss_scale_halves_at_an_overflow_and_doubles_after_a_thousand_updates():
    scales = LossScales(2)
    for is_broken in [0.0] * 500 + [1.0] + [0.0] * 999:
        scales.update(0, torch.tensor(is_broken))
    assert scales.scales.tolist() == [512, 1024]
    scales.update(0, torch.tensor(0.0))
    assert scales.scales.tolist() == [1024, 1024]


def test_a_run_that_overflows_fp16_unasked_goes_on_in_fp32(cli, photos, monkeypatch):
    loss = DiffusionObjective.loss

    def overflowing(self, batch):
        value, stats = loss(self, batch)
        return value * (torch.inf if torch.is_autocast_enabled("cpu") else 1), stats

    monkeypatch.setattr(DiffusionObjective, "loss", overflowing)
    monkeypatch.setattr(device, "resolve_precision", lambda precision: "fp16")
    monkeypatch.setattr("tcgan.training.trainer.MOST_SKIPS_IN_A_ROW", 3)
    result = cli("train-dm", photos, "--kimg", 0.02, *TINY_UNET, "--out", "run")
    assert (result.exit_code, "goes on in fp32" in result.stderr) == (0, True)
    assert final_state("run")["optimizer0.0.step"] == 2


def test_spectral_normalisation_is_pytorchs():
    own = [SpectralConvolution(inputs, 4, 1) for inputs in (3, 5, 3)]
    theirs = [torch.nn.utils.parametrizations.spectral_norm(torch.nn.Conv2d(inputs, 4, 3)) for inputs in (3, 5, 3)]
    for mine, other in zip(own, theirs, strict=True):
        with torch.no_grad():
            other.parametrizations.weight.original.normal_()
        mine.load_state_dict(other.state_dict())
        assert list(dict(mine.named_parameters())) == list(dict(other.named_parameters()))
    for weight, mine, other in zip(normalised_filters(own, torch.float32), own, theirs, strict=True):
        expected = other.weight
        torch.testing.assert_close((weight, mine.state_dict()), (expected, other.state_dict()))
        gradients = (
            torch.autograd.grad(w.exp().sum(), m.parametrizations["weight"].original, retain_graph=True)
            for w, m in ((weight, mine), (expected, other))
        )
        torch.testing.assert_close(*gradients)


def test_only_one_place_chooses_the_memory_format():
    package = Path(tcgan.__file__).parent
    assert [p.name for p in package.rglob("*.py") if "torch.channels_last" in p.read_text("utf-8")] == [
        "memory_format.py"
    ]
    assert memory_format(torch.device("mps")) == torch.contiguous_format


@pytest.mark.parametrize(
    ("build", "capability", "hidden", "expected"),
    [
        (None, None, False, "has no CUDA, so it cannot use the GeForce, Ti"),
        ("13.0", None, False, "with driver 535.1. Update the driver"),
        ("13.0", None, True, None),
        ("13.0", (6, 1), False, "no code for the GTX"),
        ("13.0", (8, 9), False, None),
        ("13.0", (13, 0), False, None),
    ],
)
def test_a_card_that_cannot_be_used_is_named_with_the_remedy(monkeypatch, build, capability, hidden, expected):
    monkeypatch.setattr(subprocess, "run", lambda *words, **options: SimpleNamespace(stdout="GeForce, Ti, 535.1\n"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda number: "GTX")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
    assert expected in cards.fault() if expected else cards.fault() is None


def test_the_doctor_passes_a_sound_family_and_fails_a_faulty_one(cli, monkeypatch):
    trials = {"GAN": ("gan", as_dict(TINY_GAN)), "diffusion": ("diffusion", as_dict(TINY_UNET))}
    monkeypatch.setattr(examination, "TRIALS", trials)
    monkeypatch.setattr(examination, "SECONDS_TIMED", 0)
    loss = DiffusionObjective.loss
    monkeypatch.setattr(DiffusionObjective, "loss", lambda self, batch: (-loss(self, batch)[0], {}))
    result = cli("doctor", "--json")
    found = json.loads(result.stdout)
    gan, diffusion = found["findings"]
    assert (result.exit_code, gan["fault"], len(found["faults"])) == (1, None, 1)
    assert (gan["errors"]["fp32"], diffusion["errors"]["fp32"]) == pytest.approx((0, 2), abs=1e-3)
    assert gan["images_per_second"] > 0
    assert f"torch {torch.__version__.partition('+')[0]}" in found["machine"]["packages"]


def test_a_resumed_run_keeps_its_mlflow_run(cli, photos, monkeypatch):
    opened = []

    class Tracker:
        tracker = SimpleNamespace(info=SimpleNamespace(run_id="abc"))

        def __init__(self, experiment, run_id, run_name):
            opened.append(run_id)

        def __getattr__(self, name):
            return lambda *arguments, **options: None

    monkeypatch.setattr("accelerate.tracking.MLflowTracker", Tracker)
    monkeypatch.setattr("tcgan.training.trackers.find_spec", lambda name: True)
    cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN, "--set", 'train.trackers=["mlflow"]')
    cli.json("resume", "--kimg", 0.004)
    assert opened == [None, "abc"]


def test_the_notebooks_cells_run(monkeypatch):
    notebook = json.loads((Path(__file__).parents[2] / "docs/colab.ipynb").read_text(encoding="utf-8"))
    install, *cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    assert install.startswith("%pip install")
    train = tcgan.train
    shown = []
    monkeypatch.setattr(
        tcgan, "train", lambda data, **asked: train(data, kimg=0.004, settings=as_dict(TINY_GAN), out=asked["out"])
    )
    monkeypatch.setattr(examination, "TRIALS", {})
    monkeypatch.setattr(examination, "_on_the_cpu", lambda infos: [])
    names = {"display": shown.append}
    for cell in cells:
        exec(cell, names)
    assert [image.size[0] > 0 for image in shown] == [True] * 3
    assert Path("runs/my-model.safetensors").is_file()
