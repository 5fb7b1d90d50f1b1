"""Users' own networks and loss terms."""

import shutil
import signal
from pathlib import Path

import pytest
import torch

import tcgan
from tcgan.config import registry
from tcgan.runs.run import Run
from tests.helpers import TINY_GAN, TINY_UNET, assert_same_state, during_step, final_state, settings

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE = ["--plugin", EXAMPLES / "mode_seeking.py"]

EVERY_ROLE = """
from pathlib import Path

import torch
from torch import nn

import tcgan

Path("imported").touch()


class Wide(tcgan.Settings):
    width: int = 3
    start_kimg: float = 100.0


@tcgan.register("discriminator", "linear", Wide)
class Linear(nn.Module):
    def __init__(self, settings, shape, classes):
        super().__init__()
        self.hidden = nn.Linear(shape.area * shape.channels, settings.width).requires_grad_(False)
        self.heads = nn.Linear(settings.width, 2)

    def forward(self, images, labels):
        return self.heads(self.hidden(images.flatten(1)))


@tcgan.register("denoiser", "conv", Wide)
class Conv(nn.Conv2d):
    def __init__(self, settings, shape, classes):
        super().__init__(shape.channels, shape.channels, 3, padding=1)
        self.register_buffer("gain", torch.tensor(0.5), persistent=False)

    def forward(self, x, time, labels):
        return self.gain * super().forward(x)


@tcgan.register("features", "means", Wide)
class Means(nn.AdaptiveAvgPool2d):
    size = 8

    def __init__(self, settings):
        super().__init__(settings.width)


@tcgan.register("denoiser_loss", "pull")
@tcgan.register("discriminator_loss", "pull")
class Pull(nn.Module):
    def __init__(self, settings, shape, classes):
        super().__init__()
        self.value = nn.Parameter(torch.ones(()))

    def forward(self, step):
        drawn = step.generate(torch.ones(1, step.latent_dim), step.fake_labels[:1]) if hasattr(step, "fake") else None
        assert step.denoised.requires_grad if drawn is None else not (drawn.requires_grad or step.fake.requires_grad)
        return self.value.square()
"""


@pytest.fixture(autouse=True)
def forget_plugins():
    """Makes the next command stand for a new process."""

    def forget():
        for key in [key for key, entry in registry._entries.items() if not entry.is_built_in]:
            del registry._entries[key]

    yield forget
    forget()


@pytest.fixture
def plugin():
    Path("mine.py").write_text(EVERY_ROLE)
    return ["--plugin", "mine.py"]


def test_the_example_runs_beside_the_papers_method_and_its_model_says_what_it_needs(cli, photos, forget_plugins):
    brief = settings("eval.features=pixels", "eval.samples=8", "eval.split=train", "train.snapshot_every_kimg=0.008")
    command = ["train-gan", photos, "--recipe", EXAMPLES / "mode_seeking.toml", "--kimg", 0.016, *TINY_GAN, *brief]
    assert "--plugin FILE" in cli.refusal(*command)
    for variant in ("transitional", "mode-seeking"):
        result = cli.json(*command, *EXAMPLE, "--variant", variant)
    assert cli.json("sample", result["model"], *EXAMPLE, "--count", 2)["images"] == 2

    forget_plugins()
    report = cli.json("report", result["study"])
    seeds = {f["row"]: len(f["values"]) for f in report["tables"][0]["figures"] if f["score"] == "fd"}
    assert seeds == {"transitional": 2, "mode-seeking": 2}
    assert "terms.png" in [Path(file).name for file in report["files"]]
    assert Run(Path(result["run"])).log_entries()[0]["generator_loss/mode-seeking"] > 0
    shutil.copy(result["model"], "shared.safetensors")
    for words in (["sample"], ["eval"], ["export", "--format", "onnx", "--out", "model.onnx"]):
        message = cli.refusal(*words, "shared.safetensors")
        assert "generator 'upsampler'. It was made with mode_seeking.py." in message


def test_a_term_changes_training_by_its_weight_and_its_model_needs_no_plugin(cli, photos, forget_plugins):
    command = ["train-gan", photos, "--kimg", 0.008, *TINY_GAN]
    plain = final_state(cli.json(*command)["run"])
    swept = cli.json(*command, *EXAMPLE, "--set", "sweep.terms.mode-seeking.weight=[0, 1]")["runs"]
    name = "average.synthesis.start"
    assert [torch.equal(final_state(run["run"])[name], plain[name]) for run in swept] == [True, False]
    forget_plugins()
    assert cli.json("sample", swept[1]["run"], "--count", 1)["images"] == 1


@pytest.mark.parametrize(
    ("command", "keys", "term"),
    [
        (["train-gan", *TINY_GAN], ["discriminator.kind=linear", "loss.shared_pass=true"], "discriminator_terms"),
        (["train-dm", *TINY_UNET], ["denoiser.kind=conv"], "terms"),
    ],
)
def test_every_role_trains_resumes_exactly_and_is_scored(cli, photos, plugin, monkeypatch, command, keys, term):
    keys = settings(*keys, "terms.pull.weight=1", "features.means.width=1", "eval.features=means")
    command = [*command, photos, "--kimg", 0.016, *plugin, *keys]
    cli.json(*command, "--out", "unbroken")
    during_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    cli.refusal(*command, "--out", "run", status=143)
    early = final_state("run")
    cli.json(*command, "--out", "run")
    assert_same_state("unbroken", "run")
    state = final_state("run")
    assert state[f"objective.{term}.0.value"] < early[f"objective.{term}.0.value"] < 1
    assert all(torch.equal(state[name], early[name]) for name in state if ".hidden." in name)
    scored = cli.json("eval", "run", *plugin, "--metric", "fid", "--samples", 8)
    assert (scored["networks"], scored["protocol"]["weights"][:7]) == ({"fd": "means"}, "plug-in")
    assert cli.json("cluster", photos, *plugin, "--encoder", "means", "--k", 2)["name"] == "means-k2"
    assert "Reset: none" in cli(*command[:1], photos, "--init", "run", "--kimg", 0.004, *plugin).stderr

    Path("mine.py").write_text(EVERY_ROLE + "# edited")
    assert "mine.py has changed since run began" in cli(*command, "--out", "run").stderr


def test_nothing_but_the_option_imports_code(cli, photos, plugin, forget_plugins):
    Path("mine.toml").write_text('family = "diffusion"\ndenoiser.kind = "conv"')
    command = ["train-dm", photos, "--recipe", "mine.toml", "--kimg", 0.004, *TINY_UNET]
    run = cli.json(*command, *plugin)["run"]
    Path("imported").unlink()
    forget_plugins()
    for words in (command, ["sample", run]):
        assert "denoiser 'conv'" in cli.refusal(*words)
    with pytest.raises(tcgan.InputError, match=r"mine\.py"):
        tcgan.load(run)
    assert not Path("imported").exists()
    tcgan.load_plugin("mine.py")
    assert tcgan.load(run).module.gain == 0.5


def test_a_plugins_settings_are_filled_in_and_scaled_with_the_budget(cli, plugin):
    Path("mine.toml").write_text('extends = "food101"\ndiscriminator.kind = "linear"')
    (run,) = cli.json("train-gan", "--recipe", "mine.toml", "--kimg", 80, *plugin, "--dry-run")["runs"]
    assert run["discriminator"] == {"kind": "linear", "width": 3, "start_kimg": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("discriminator.kind=linear discriminator.widht=2", "Did you mean discriminator.width?"),
        ("discriminator.kind=linear discriminator.width=x", "discriminator.width cannot be 'x'"),
        ("discriminator.kind=liner", "The plug-ins given define: linear"),
        ("discriminator.kind=projected", "needs a plug-in"),
        ("discriminator.width=2", "discriminator.kind is missing"),
        ("terms.pull.weight=x", "terms.pull.weight cannot be 'x'"),
        ("terms.pull.weight=1 terms.pull.more=1", "unknown key terms.pull.more"),
        ("generator.kind=upsampler loss.style_mixing=0.5", "no styles to mix"),
    ],
)
def test_wrong_settings_are_refused(cli, photos, plugin, keys, message):
    assert message in cli.refusal("train-gan", photos, *plugin, *EXAMPLE, *TINY_GAN, *settings(*keys.split()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("import tcgan", "import tcgan.nothing"), "mine.py failed at line 7: ModuleNotFoundError"),
        (("class Wide(", "class Wide(("), "SyntaxError"),
        (('"denoiser",', '"denoizer",'), "Did you mean denoiser?"),
        (("settings.width, 2)", "settings.width, 3)"), "gave (4, 3).\nIt must give (4, 1) or (4, 2)."),
    ],
)
def test_a_faulty_plugin_gets_its_cause(cli, photos, plugin, change, message):
    Path("mine.py").write_text(EVERY_ROLE.replace(*change))
    assert message in cli.refusal("train-gan", photos, *plugin, *TINY_GAN, "--set", "discriminator.kind=linear")
    assert "not a Python file" in cli.refusal("sample", "--plugin", "nowhere.py")
