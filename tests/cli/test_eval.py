import shutil
from pathlib import Path

import pytest
import timm

from tcgan.workflows.evaluate import scoring
from tests.helpers import TINY_GAN, write_classes

PIXELS = ["--features", "pixels", "--samples", 20]


@pytest.fixture
def untrained_hub(monkeypatch):
    """Every timm name gives a small untrained network; the list holds the names that were asked for."""
    asked, create = [], timm.create_model

    def stand_in(name, **options):
        asked.append(name)
        return create("test_resnet")

    monkeypatch.setattr(timm, "create_model", stand_in)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda url: None)
    return asked


def test_scores_carry_their_protocol_and_repeat(cli, trained):
    result = cli.json("eval", "--metric", "fid", "kid", "pr", *PIXELS)
    assert list(result["scores"]) == ["fd", "kid", "kid_stderr", "precision", "recall"]
    assert (result["protocol"]["network"], result["protocol"]["counts"]) == ("pixels", {"real": 16, "fake": 20})
    assert cli.json("eval", "--metric=pr", "kid", "--metric", "fid", trained["run"], *PIXELS) == result
    assert cli.json("eval", "--seed", 1, *PIXELS)["scores"]["fd"] != result["scores"]["fd"]
    assert len(Path(trained["run"], "scores.jsonl").read_text().splitlines()) == 3


def test_without_the_standard_weights_the_score_is_fd_and_says_how_to_get_them(cli, trained, mirror, untrained_hub):
    result = cli("eval", "--metric", "fid", "kid", "pr", "--samples", 4)
    assert untrained_hub == ["inception_v3.tv_in1k", "vgg16.tv_in1k"]
    assert "pt_inception-2015-12-05-6726825d.pth and put it at" in result.stderr
    rows = [line.split()[::2] for line in result.stdout.splitlines()[1:6] if "stderr" not in line]
    assert rows == [["fd", "inception-tv"], ["kid", "inception-tv"], ["precision", "vgg16"], ["recall", "vgg16"]]


def test_a_network_that_was_asked_for_is_never_replaced(cli, trained, mirror, untrained_hub):
    assert "Could not download" in cli.refusal("eval", "--features", "inception", status=1)
    assert "Did you mean resnet18?" in cli.refusal("eval", "--features", "resnet-18")
    assert untrained_hub == []


def test_the_newest_run_is_the_one_trained_last_not_the_one_touched_last(cli, trained, photos):
    second = cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN)
    cli.json("eval", trained["run"], *PIXELS)
    assert cli.json("eval", *PIXELS)["model"] == second["best"]


def test_real_images_can_be_named_when_the_dataset_is_gone(cli, trained, photos):
    expected = cli.json("eval", *PIXELS)["scores"]["fd"]
    shutil.rmtree("data")
    assert "--real" in cli.refusal("eval", *PIXELS)
    assert cli.json("eval", "--real", photos, *PIXELS)["scores"]["fd"] == pytest.approx(expected)
    larger = cli.json("prepare", photos, "--resolution", 32)["path"]
    assert "32 px" in cli.refusal("eval", "--real", larger, *PIXELS)


def test_classes_are_scored_against_all_their_images_or_the_held_out_ones(cli):
    data = cli.json("prepare", write_classes(Path("set"), {"a": 14, "b": 12}), "--per-class", 6)["path"]
    cli.json("train-gan", data, "--kimg", 0.004, *TINY_GAN)
    result = cli.json(
        "eval", "--per-class", "--metric", "fid", "kid", "pr", "dc", "variety", "accuracy", "copies", *PIXELS
    )
    rows = result["per_class"]
    assert [(row["real"], row["samples"]) for row in rows.values()] == [(14, 10), (12, 10)]
    assert result["protocol"]["counts"]["real"] == 12
    for name in ("fd", "kid", "precision", "recall", "density", "coverage"):
        assert result["scores"][f"class_{name}"] == pytest.approx((rows["a"][name] + rows["b"][name]) / 2)
    held = cli.json("eval", "--per-class", "--split", "heldout", *PIXELS)
    assert ([row["real"] for row in held["per_class"].values()], held["protocol"]["counts"]["real"]) == ([8, 6], 14)
    assert "variety" in cli("eval", "--per-class", *PIXELS).stdout


def test_folders_archives_and_datasets_score_alike_and_classes_match_by_name(cli, photos):
    fake = write_classes(Path("fake"), {"dog": 6, "owl": 4, "yak": 3})
    command = ["eval", "--features", "pixels", "--per-class"]
    result = cli.json(*command, "--real", photos, "--fake", fake)
    rows = result["per_class"]
    assert (rows["dog"]["fd"], rows["owl"]["variety"], rows["owl"]["copy_rate"]) == pytest.approx((0, 1, 1), abs=1e-4)
    assert (rows["yak"]["fd"], rows["yak"]["real"], result["scores"]["accuracy"] > 0) == (None, 0, True)
    others = ["--real", cli.json("prepare", photos)["path"], "--fake", shutil.make_archive("fake", "zip", fake)]
    assert cli.json(*command, *others) == result
    assert cli.json(*command, *others, "--resize", "clean")["protocol"]["resizing"].startswith("clean")


def test_a_folder_of_samples_is_scored_without_its_grids(cli, trained, photos):
    cli.json("sample", "--per-class", 3, "--out", "made")
    cli.json("sample", "--interpolate", "latents", "--count", 2, "--out", "made")
    result = cli.json("eval", "--real", photos, "--fake", "made", "--features", "pixels", "--per-class")
    assert [row["samples"] for row in result["per_class"].values()] == [3, 3, 3]


def test_what_cannot_be_scored_is_refused(cli, trained, photos):
    assert "needs a classifier" in cli.refusal("eval", "--metric", "is", *PIXELS)
    assert "--holdout" in cli.refusal("eval", "--split", "heldout", *PIXELS)
    assert "goes with --real" in cli.refusal("eval", "--fake", photos)
    assert "no class in common" in cli.refusal("eval", "--real", photos / "cat", "--per-class", *PIXELS)


def test_a_large_audit_takes_an_even_spread_of_the_samples(cli, photos, monkeypatch):
    fake = write_classes(Path("fake"), {"cat": 6, "emu": 6})
    monkeypatch.setattr(scoring, "_MOST_PAIRS_AUDITED", 16)
    monkeypatch.setattr(scoring, "_FEWEST_AUDITED", 4)
    result = cli.json("eval", "--real", photos, "--fake", fake, "--metric", "copies", "--per-class")
    assert (result["protocol"]["copies"]["samples"], result["per_class"]["cat"]["copy_rate"]) == (4, 1)
    assert result["scores"]["copy_rate"] == 0.5
