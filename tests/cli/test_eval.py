import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import ImageEnhance

from tcgan.data.dataset import Dataset
from tcgan.interop.cards import model_card
from tcgan.models.gan.sampler import GanSampler
from tcgan.runs.model_file import model_info
from tcgan.runs.run import Run, find_model
from tcgan.system.text import number
from tcgan.workflows.evaluate import audit
from tests.helpers import TINY_GAN, picture, pixels_of, textured, write_classes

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
    data = cli.json("prepare", write_classes(Path("set"), {"a": 14, "b": 12}, draw=textured), "--per-class", 6)["path"]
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
    monkeypatch.setattr(audit, "_MOST_PAIRS", 16)
    monkeypatch.setattr(audit, "_FEWEST_AUDITED", 4)
    result = cli.json("eval", "--real", photos, "--fake", fake, "--metric", "copies", "--per-class")
    assert (result["protocol"]["copies"]["samples"], result["per_class"]["cat"]["copy_rate"]) == (4, 1)
    assert result["scores"]["copy_rate"] == 0.5


def test_each_copy_is_named_with_its_source_and_pictured(cli, photos):
    fake = write_classes(Path("fake"), {"emu": 5})
    ImageEnhance.Brightness(picture("dog/3")).enhance(0.8).save("fake/emu/dark.png")
    command = ["eval", "--real", photos, "--fake", fake, "--metric", "copies"]
    result = cli.json(*command)
    assert [(copy["sample"], copy["source"]) for copy in result["copies"]] == [("emu/dark.png", "dog/3.png")]
    assert result["copies"][0]["likeness"] > 0.95
    assert pixels_of(result["copies_picture"]).shape[0] == 2 * 66 - 2
    assert all(part in cli(*command).stdout for part in ("dog/3.png", "Warning: Copying: 17%", "scores are rough"))
    shutil.rmtree(fake)
    assert cli.json("prepare", ".")["classes"] == {"cat": 6, "dog": 6, "owl": 4}


def test_other_images_never_stand_in_for_the_training_set(cli, photos, monkeypatch):
    data = cli.json("prepare", photos, "--per-class", 4)["path"]
    cli.json("train-gan", data, "--kimg", 0.004, *TINY_GAN)
    copy = np.array(Dataset(Path(data)).pixels()[:1])
    monkeypatch.setattr(GanSampler, "batches", lambda self, seeds, labels: (copy for _ in seeds))
    shutil.rmtree("data")
    other = ["--real", write_classes(Path("other"), {"emu": 5, "yak": 5})]
    result = cli.json("eval", *other, *PIXELS)
    assert (result["scores"]["copy_rate"], "--training" in result["remarks"][0]) == (None, True)
    assert "--training" in cli.refusal("eval", *other, "--metric", "copies")
    assert "--training" in cli.refusal("eval", *other, "--top-up", 9, "--features", "pixels")
    assert "--training" in cli.refusal(
        "sample", "--real", write_classes(Path("more"), {"cat": 1, "dog": 1}), "--top-up", 9
    )
    # The source of the training set is recognised, though the model saw only a subset of it.
    for words in ([*other, "--training", photos], ["--real", photos]):
        assert cli.json("eval", *words, *PIXELS)["scores"]["copy_rate"] == 1


def test_real_images_are_padded_as_the_models_were(cli):
    wide = write_classes(Path("wide"), {"a": 5, "b": 5}, size=(32, 16))
    cli.json("train-gan", cli.json("prepare", wide, "--fit", "pad")["path"], "--kimg", 0.004, *TINY_GAN)
    assert cli.json("eval", "--real", wide, *PIXELS)["scores"] == cli.json("eval", *PIXELS)["scores"]
    assert "--fit crop" in cli.refusal("eval", "--real", cli.json("prepare", wide)["path"], *PIXELS)


def test_the_card_tells_other_images_from_the_training_set_and_names_a_collapse(cli, photos, monkeypatch):
    def one_picture(self, seeds, labels):
        yield np.array([picture("one")] * len(seeds))

    monkeypatch.setattr(GanSampler, "batches", one_picture)
    cli.json("train-gan", photos, "--kimg", 0.016, *TINY_GAN)
    cli.json("eval", *PIXELS)
    other = cli.json("eval", "--real", write_classes(Path("other"), {"emu": 8, "yak": 8}), *PIXELS)
    assert (other["protocol"]["split"], other["warnings"][0][:9]) == ("other", "Collapsed")
    path, run = find_model(None)
    card = model_card("name", model_info(path), run, "")
    assert all(part in card for part in ("16 training images", "16 other real images", "**Collapsed: 3 of 3 classes"))
    assert card.count("| fd |") == 2


def test_the_terminal_the_report_and_eval_show_one_variety(cli, photos):
    result = cli("train-gan", photos, "--kimg", 0.016, "--out", "run", *TINY_GAN, "--set", "train.check_samples=200")
    variety = Run(Path("run")).last().findings.variety
    assert f"variety {number(variety)}" in result.stderr.splitlines()[-1]
    assert f"{Run(Path('run')).best().findings.variety:.0%} of the real images' variety" in result.stdout
    scored = cli.json("eval", Run(Path("run")).snapshot_path(Run(Path("run")).last()), "--metric", "variety")
    assert (scored["scores"]["variety"], scored["networks"]) == (
        pytest.approx(variety, rel=0.15),
        {"variety": "layouts"},
    )
