import csv
from pathlib import Path

import numpy as np
import pytest

import tcgan
from tcgan.models.gan.sampler import GanSampler
from tcgan.system.pixels import to_image
from tcgan.workflows.evaluate import usefulness
from tcgan.workflows.originals import SPARE_SEED_STEP as SPARE
from tests.helpers import TINY_GAN, as_dict, picture, pixels_of, write_classes


def draw_with(monkeypatch, image_of):
    def batches(self, seeds, labels):
        return (np.array([image_of(seed, label)]) for seed, label in zip(seeds, labels, strict=True))

    monkeypatch.setattr(GanSampler, "batches", batches)


def odd_seeds_copy(seed, label):
    return picture(f"cat/{seed % 6}") if seed % 2 and seed < SPARE else picture((seed, label))


def test_sample_passes_over_copies_unless_told_otherwise(cli, trained, photos, monkeypatch):
    draw_with(monkeypatch, odd_seeds_copy)
    result = cli("sample", "--count", 4, "--class", "dog", "--out", "new")
    assert "2 seeds gave copies" in result.stderr
    assert {int(path.stem) for path in Path("new/dog").iterdir()} == {0, SPARE + 1, 2, SPARE + 3}
    model = tcgan.load()
    assert [image.info["seed"] for image in model.generate(4, classes=["dog"])] == [0, SPARE + 1, 2, SPARE + 3]
    assert [image.info["seed"] for image in model.generate(2, classes=["dog"], keep_copies=True)] == [0, 1]
    assert (
        cli.json("sample", "--count", 2, "--class", "dog", "--keep-copies", "--out", "all")["copies_passed_over"]
        is None
    )
    assert (pixels_of("all/dog/1.png") == picture("cat/1")).all()

    Path("data").rename("gone")
    assert "not looked for" in cli("sample", "--count", 2).stderr
    assert cli.json("sample", "--count", 4, "--training", photos)["copies_passed_over"] == 2


def test_a_spare_seed_covers_no_other_work(cli, trained, monkeypatch):
    draw_with(monkeypatch, odd_seeds_copy)
    Path("out/dog").mkdir(parents=True)
    Path(f"out/dog/{SPARE + 1}.png").write_text("mine")
    assert "did not write it" in cli.refusal("sample", "--count", 2, "--class", "dog", "--out", "out")
    assert Path(f"out/dog/{SPARE + 1}.png").read_text() == "mine"


def test_rare_classes_are_filled_and_copies_left_out(cli, monkeypatch):
    photos = write_classes(Path("photos"), {"cat": 30, "dog": 27, "owl": 25})
    cli.json("train-gan", photos, "--kimg", 0.004, *TINY_GAN)
    draw_with(monkeypatch, odd_seeds_copy)
    result = cli.json("sample", "--top-up", 29, "--out", "more")
    with Path(result["manifest"]).open() as file:
        listed = sorted(row["file"] for row in csv.DictReader(file))
    spare = [f"dog/{SPARE + 1}.png", f"owl/{SPARE + 3}.png", f"owl/{SPARE + 5}.png"]
    assert listed == sorted(["dog/0.png", "owl/2.png", "owl/4.png", *spare])
    assert sorted(path.relative_to("more").as_posix() for path in Path("more").glob("*/*")) == listed
    assert (pixels_of("more/owl/4.png") == picture((4, 2))).all()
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
