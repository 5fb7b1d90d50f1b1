import csv
import shutil
import signal
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from tcgan.metrics import features
from tests.helpers import TINY_GAN, TINY_RESNET, assert_same_state, contents, during_step, picture


@pytest.fixture
def shades():
    """Three classes that differ in brightness, under names that a spreadsheet would run."""
    for label, level, count in (("=dark", 0, 7), ("grey", 128, 5), ("light", 255, 3)):
        Path("shades", label).mkdir(parents=True)
        for index in range(count):
            Image.blend(Image.new("RGB", (16, 16), (level,) * 3), picture((label, index)), 0.1).save(
                f"shades/{label}/{index}.png"
            )
    return "shades"


def test_clusters_come_with_a_csv_sheets_and_scores(cli, shades):
    result = cli.json("cluster", shades, "--encoder", "pixels", "--k", 3)
    assert (result["name"], result["sizes"]) == ("pixels-k3", [7, 5, 3])
    assert (result["scores"]["nmi"], result["scores"]["purity"]) == pytest.approx((1, 1))
    with Path(result["assignments"]).open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(Path(row["file"]).parent.name, row["cluster"]) for row in rows} == {
        ("=dark", "0"),
        ("grey", "1"),
        ("light", "2"),
    }
    assert all(Path(shades, row["file"]).is_file() and row["file"][0] != "=" for row in rows)
    assert len(list(Path(result["sheet"]).parent.glob("sheets/*.png"))) == 3


def test_another_k_reuses_the_features_and_nothing_is_overwritten(cli, shades, monkeypatch):
    command = ["cluster", shades, "--encoder", "pixels"]
    first = cli.json(*command, "--k", 3)
    before = contents(Path(first["sheet"]).parent)
    monkeypatch.setattr(features, "extract", None)
    assert len(cli.json(*command, "--k", 2)["sizes"]) == 2
    assert cli.json(*command, "--k", 3) == first
    assert cli.json(*command, "--k", 3, "--seed", 1)["name"] == "pixels-k3-2"
    assert "other clusters" in cli.refusal(*command, "--k", 2, "--name", "pixels-k3")
    assert contents(Path(first["sheet"]).parent) == before


def test_auto_shows_how_it_chose(cli, shades):
    assert "two seeds agree" in cli("cluster", shades, "--encoder", "pixels").stdout


def test_labels_serve_a_gan_too_but_never_another_dataset(cli, shades, photos):
    result = cli.json("cluster", shades, "--encoder", "pixels", "--k", 2, "--name", "mine")
    cli.json("train-gan", shades, "--labels", "mine", "--kimg", 0.004, *TINY_GAN)
    assert cli.json("sample", "--class", 1, "--count", 2)["images"] == 2
    other = cli.json("prepare", photos, "--per-class", 5)["path"]
    shutil.copytree(Path(result["dataset"], "labels"), Path(other, "labels"))
    assert "another dataset" in cli.refusal("train-dm", other, "--labels", "mine")
    assert "Did you mean mine?" in cli.refusal("train-dm", shades, "--labels", "mien")


@pytest.mark.parametrize("encoder", ["moco", "simclr"])
def test_an_encoder_trains_resumes_exactly_and_can_be_used_again(cli, photos, encoder, monkeypatch):
    command = ["cluster", photos, "--encoder", encoder, "--k", 2, "--kimg", 0.048, *TINY_RESNET]
    unbroken = cli.json(*command)
    (run,) = Path("runs").iterdir()
    run.rename("unbroken")
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGTERM))
    cli.refusal(*command, status=143)
    assert cli.json(*command) == unbroken
    assert_same_state("unbroken", run)
    assert len(list(run.glob("previews/*.png"))) == 4
    assert cli.json("cluster", photos, "--encoder", run, "--k", 2) == unbroken
    assert "no trained run" in cli.refusal("sample")
    assert "is an encoder" in cli.refusal("sample", run)


def test_a_moco_v3_checkpoint_is_read_without_its_heads(cli, shades, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, depth=1, **options))
    weights = timm.create_model("vit_base_patch16_224", num_classes=0).state_dict() | {"head.0.weight": torch.ones(1)}
    saved = {f"module.base_encoder.{name}": weight for name, weight in weights.items()}
    torch.save({"state_dict": saved | {"module.predictor.0.weight": torch.ones(1)}}, "vit.pth.tar")
    command = ["cluster", shades, "--k", 3, "--encoder", "moco-v3", "--checkpoint", "vit.pth.tar"]
    assert cli.json(*command)["sizes"] == [7, 5, 3]
    saved["module.base_encoder.norm.bias"] += torch.nan
    torch.save({"state_dict": saved}, "vit.pth.tar")
    assert "NaN" in cli.refusal(*command)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--encoder pixels --k 17", "only 16 images"),
        ("--encoder pixels --k 0", "k cannot be 0"),
        ("--encoder pixels --k many", "k cannot be 'many'"),
        ("--encoder pixels --name ../up", "cannot be named"),
        ("--encoder pixels --name classes", "cannot be named"),
        ("--encoder pixels --kimg 1", "not trained here"),
        ("--encoder dinov", "Did you mean dinov2?"),
        ("--encoder moco-v3", "go together"),
        ("--encoder moco-v3 --checkpoint nowhere", "nowhere"),
        ("--encoder moco-v3 --checkpoint photos/cat/0.png", "not a MoCo-v3 checkpoint"),
        ("--encoder moco-v3 --checkpoint other.pth", "not those of a MoCo-v3"),
        ("--encoder other.pth", "not a whole safetensors"),
        ("--encoder moco --set train.micro_batch_size=2", "whole batch"),
    ],
)
def test_bad_input_is_refused(cli, photos, words, message):
    torch.save({"state_dict": {"module.encoder_q.conv1.weight": torch.ones(1)}}, "other.pth")
    assert message in cli.refusal("cluster", photos, *words.split())
    assert not list(Path("data").glob("*/labels"))


def test_duplicates_are_named_as_the_cause(cli):
    Path("same").mkdir()
    for index in range(6):
        picture(index % 2).save(f"same/{index}.png")
    assert "only 2 images are distinct" in cli.refusal("cluster", "same", "--k", 3)
