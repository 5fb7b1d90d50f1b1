"""The papers' methods, and recipes of several runs."""

import csv
import io
import math
import statistics
from pathlib import Path

import pytest
import torch

from tcgan.config.recipe import SHIPPED
from tcgan.config.schema.gan import BigGan
from tcgan.config.shape import ImageShape
from tcgan.models.gan import biggan
from tcgan.models.gan.losses import lecam_penalty
from tcgan.runs.run import Run
from tests.helpers import TINY_GAN, TINY_RESNET, contents, final_state, settings

SCORED = ["--features", "pixels", "--samples", 8, "--metric", "fid"]
BRIEF = settings(
    "train.batch_size=4", "train.micro_batch_size=4", "train.check_samples=0", "train.snapshot_every_kimg=1"
)


def test_each_gan_method_trains_differently_samples_and_is_scored(cli, photos):
    outcomes = set()
    for method in (methods := ["", *(f"methods/{path.stem}" for path in (SHIPPED / "methods").iterdir())]):
        Path("mine.toml").write_text(f"extends = {['base/stylegan2-ada', *filter(None, [method])]}")
        small = settings("model.width=4") if method.endswith("gan") else TINY_GAN
        busy = settings("ada.target=0", "ada.horizon_kimg=0.02", "loss.lecam_start_kimg=0")
        run = cli.json("train-gan", photos, "--recipe", "mine.toml", "--kimg", 0.032, *small, *BRIEF, *busy)["run"]
        assert cli.json("sample", run, "--count", 3)["images"] == 3
        assert cli.json("eval", run, *SCORED)["scores"]["fd"] > 0
        outcomes.add(sum(float(tensor.double().abs().sum()) for tensor in final_state(run).values()))
    assert len(outcomes) == len(methods) == 12


@pytest.mark.parametrize("variant", ["none/celeba", "k10/cifar10", "classes/imagenet"])
def test_each_diffusion_method_trains_samples_and_is_scored(cli, photos, variant):
    Path("encoder.toml").write_text(
        'extends = "base/moco-v2"\nmodel.width = 4\ntrain = { batch_size = 8, total_kimg = 0.016 }\ncontrast.queue = 8'
    )
    small = settings(
        "model.width=8", "model.multipliers=[1, 2]", "model.blocks=1", "cluster.encoder_recipe=encoder.toml"
    )
    run = cli.json("train-dm", photos, "--recipe", "scdm/table1", "--variant", variant, "--kimg", 0.008, *small, *BRIEF)
    assert cli.json("sample", run["run"], "--count", 2, "--steps", 2)["images"] == 2
    assert cli.json("eval", run["run"], *SCORED, "--steps", 2)["scores"]["fd"] > 0


@pytest.mark.parametrize("recipe", ["simclr-34", "simclr-50", "moco-celeba"])
def test_each_encoder_recipe_trains_and_clusters(cli, photos, recipe):
    command = ["cluster", photos, "--recipe", f"scdm/encoders/{recipe}", "--k", 2, "--kimg", 0.008]
    assert sum(cli.json(*command, *TINY_RESNET, "--set", "model.size=16")["sizes"]) == 16


def test_every_cell_of_the_diffusion_table_has_its_published_figure(cli):
    runs = cli.json("train-dm", "--recipe", "scdm/table1", "--dry-run")["runs"]
    assert len(runs) == 16
    assert all(run["reported"]["fid"] > 1 and run["reported"]["source"] for run in runs)


def test_lecam_and_the_contrastive_loss_equal_their_definitions():
    assert lecam_penalty(*map(torch.tensor, ([2.0, -3.0], [-1.0, 5.0], 1.0, -1.0))) == 9 / 2 + 4 / 2
    network = (
        biggan.Discriminator(BigGan(width=4, conditioning="contrastive"), ImageShape.of(16, 3), 2)
        .eval()
        .requires_grad_(False)
    )
    features, labels = torch.randn(4, 8), torch.tensor([0, 1, 0, 0])
    images, proxies, total = network.contrast_head(features), network.embedding(labels), 0
    for i in range(4):
        near = [math.exp(torch.cosine_similarity(images[i], proxies[i] if i == j else images[j], 0)) for j in range(4)]
        total -= math.log(sum(value for j, value in enumerate(near) if labels[j] == labels[i]) / sum(near))
    assert float(network.contrastive_loss(features, labels)) == pytest.approx(total / 4, rel=1e-5)


STUDY = """
extends = "base/stylegan2-ada"
sweep.seed = [0, 1]
eval = { features = "pixels", samples = 8, metrics = ["fid"] }

[variants]
"=plain_1/x" = { extends = "methods/unconditional", reported.fid = 31 }
"faded/x" = {}
"""


def test_variants_run_in_turn_skip_the_finished_and_make_a_table(cli, photos):
    Path("study.toml").write_text(STUDY)
    command = ["train-gan", photos, "--recipe", "study.toml", "--kimg", 0.008, *TINY_GAN, *BRIEF]
    assert "Did you mean faded/x?" in cli.refusal(*command, "--variant", "fadedx")
    first = cli.json(*command, "--variant", "faded", "--seed", 1)
    before = contents(first["run"])
    whole = cli.json(*command)
    assert (len(first["runs"]), len(whole["runs"]), whole["study"]) == (1, 4, first["study"])
    assert contents(first["run"]) == before
    scores = [Run(Path(run["run"])).evaluations()[0].scores["fd"] for run in whole["runs"][::2]]
    plain, _ = csv.DictReader(io.StringIO(cli("report", whole["study"], "--format", "csv").stdout))
    assert (plain["row"], plain["seeds"], plain["published"], plain["comparable"]) == (
        "'=plain_1",
        "2",
        "31.0",
        "False",
    )
    assert float(plain["mean"]) == pytest.approx(statistics.mean(scores))
    assert float(plain["deviation"]) == pytest.approx(statistics.stdev(scores))
    for style, row in (("terminal", "=plain_1 "), ("markdown", "| =plain_1 |"), ("latex", r"=plain\_1 &")):
        assert row in cli("report", whole["study"], "--format", style).stdout
    assert len(cli.json("eval", whole["study"], "--samples", 9)["runs"]) == 4
    assert len(cli.json("report", whole["study"])["tables"]) == 2  # other protocols, other tables
