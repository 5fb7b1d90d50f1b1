import csv
from pathlib import Path

import numpy as np
import pytest

import tcgan
from tcgan.models.gan.sampler import GanSampler
from tcgan.system.grids import to_image
from tcgan.workflows.evaluate import usefulness
from tests.helpers import TINY_GAN, as_dict, picture, pixels_of, write_classes


def draw_with(monkeypatch, image_of):
    def batches(self, seeds, labels):
        return (np.array([image_of(seed, label)]) for seed, label in zip(seeds, labels, strict=True))

    monkeypatch.setattr(GanSampler, "batches", batches)


def test_rare_classes_are_filled_and_copies_left_out(cli, monkeypatch):
    photos = write_classes(Path("photos"), {"cat": 30, "dog": 27, "owl": 25})
    cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN)
    draw_with(monkeypatch, lambda seed, label: picture(f"cat/{seed % 30}") if seed % 2 else picture((seed, label)))
    result = cli.json("sample", "--top-up", 29, "--out", "more")
    with Path(result["manifest"]).open() as file:
        listed = [row["file"] for row in csv.DictReader(file)]
    assert listed == ["dog/0.png", "dog/2.png", "owl/20.png", "owl/22.png", "owl/24.png", "owl/26.png"]
    assert sorted(path.relative_to("more").as_posix() for path in Path("more").glob("*/*")) == listed
    assert (pixels_of("more/owl/24.png") == picture((24, 2))).all()
    assert "already have" in cli.refusal("sample", "--top-up", 25)
    draw_with(monkeypatch, lambda seed, label: picture("cat/0"))
    assert "only 0 are not copies" in cli.refusal("sample", "--top-up", 29, status=1)


@pytest.mark.parametrize("is_right", [True, False])
def test_usefulness_rises_with_good_samples_and_falls_with_mislabelled_ones(monkeypatch, is_right):
    def image_of(seed, label):
        noise = np.random.default_rng([seed, label]).normal(0, 40, (16, 16, 3))
        return (128 + noise + 0.06 * np.asarray(picture(label))).clip(0, 255).astype(np.uint8)

    for split, sizes in (("train", (40, 3)), ("val", (100, 100))):
        for label, size in enumerate(sizes):
            (folder := Path("set", split, str(label))).mkdir(parents=True)
            for index in range(size):
                to_image(image_of(index + 1000 * len(split), label)).save(folder / f"{index}.png")
    tcgan.train("set", kimg=0.004, settings=as_dict(TINY_GAN))
    draw_with(monkeypatch, lambda seed, label: image_of(seed, label if is_right else 0))
    result = tcgan.evaluate(top_up=40, features="pixels")
    scores = result.scores
    assert result.remarks[0].startswith("Topping up helped: +") == is_right
    gain = scores["classifier_topped_up"] - max(scores["classifier_real"], scores["classifier_repeated"])
    assert gain > 0.1 if is_right else gain < 0.05
    assert scores["classifier_topped_up_std"] > 0
    assert "classifier_topped_up" in tcgan.write_report().path.read_text(encoding="utf-8")


def test_usefulness_needs_held_out_images(cli, trained):
    assert "--holdout" in cli.refusal("eval", "--top-up", 9, "--features", "pixels")


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_images_can_be_topped_up(cli, count):
    cli.json("train-gan", write_classes(Path("set"), {"a": count}), "--kimg", 0.004, *TINY_GAN)
    assert cli.json("sample", "--top-up", 4)["images"] == 4 - count


@pytest.mark.parametrize(
    ("hits", "outcome"), [(70, "helped: +20.0"), (51, "made no clear difference"), (30, "hurt: -20.0")]
)
def test_the_conclusion_allows_for_the_few_held_out_images(hits, outcome):
    places = np.arange(100)
    alone, topped_up = (places < 50)[None], np.tile(places < hits, (5, 1))
    assert outcome in usefulness._compared(alone, alone.repeat(5, axis=0), topped_up, places % 2)[1]
