import shutil
from pathlib import Path

import pytest
import timm

from tests.helpers import TINY_GAN

PIXELS = ["--features", "pixels", "--samples", 20]


@pytest.fixture
def untrained_hub(monkeypatch):
    """Every timm name gives a small untrained network; the list holds the names that were asked for."""
    asked, create = [], timm.create_model

    def stand_in(name, **options):
        asked.append(name)
        return create("test_resnet", num_classes=0)

    monkeypatch.setattr(timm, "create_model", stand_in)
    return asked


def test_scores_carry_their_protocol_and_repeat(cli, trained):
    result = cli.json("eval", "--metric", "fid", "kid", "pr", *PIXELS)
    assert list(result["scores"]) == ["fd", "kid", "precision", "recall"]
    assert (result["protocol"]["network"], result["protocol"]["counts"]) == ("pixels", {"real": 16, "fake": 20})
    assert cli.json("eval", "--metric=pr", "kid", "--metric", "fid", trained["run"], *PIXELS) == result
    assert cli.json("eval", "--seed", 1, *PIXELS)["scores"]["fd"] != result["scores"]["fd"]
    assert len(Path(trained["run"], "scores.jsonl").read_text().splitlines()) == 3


def test_without_the_standard_weights_the_score_is_fd_and_says_how_to_get_them(cli, trained, mirror, untrained_hub):
    result = cli("eval", "--metric", "fid", "kid", "pr", "--samples", 4)
    assert untrained_hub == ["inception_v3.tv_in1k", "vgg16.tv_in1k"]
    assert "pt_inception-2015-12-05-6726825d.pth and put it at" in result.stderr
    rows = [line.split()[::2] for line in result.stdout.splitlines()[1:5]]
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
