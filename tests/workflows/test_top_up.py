import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import tcgan
from tcgan.models.gan.sampler import GanSampler
from tcgan.system.pixels import to_image
from tcgan.workflows.orders import SPARE_SEED_STEP as SPARE
from tcgan.workflows.orders import Order, fulfil
from tcgan.workflows.top_up import classifiers, comparison, usefulness
from tcgan.workflows.top_up.painting import painted
from tests.helpers import TINY_GAN, TINY_UNET, as_dict, picture, pixels_of, write_classes, write_defects


def draw_with(monkeypatch, image_of):
    def batches(self, seeds, labels, like=None):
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
    monkeypatch.setitem(classifiers.STEPS, "scratch", 15)
    monkeypatch.setattr(classifiers, "SIDE", 16)
    result = tcgan.evaluate(top_up=40, features="pixels")
    scores = result.scores
    assert ("helped the probe (+" in result.remarks[0]) == is_right
    gain = scores["classifier_topped_up"] - max(scores["classifier_real"], scores["classifier_repeated"])
    assert gain > 0.1 if is_right else gain < 0.05
    assert scores["scratch_real_std"] > 0
    assert np.mean([row["scratch_real"] for row in result.per_class.values()]) == pytest.approx(scores["scratch_real"])
    assert "pretrained_real" not in scores
    assert "classifier_topped_up" in tcgan.write_report().path.read_text(encoding="utf-8")


def test_usefulness_needs_held_out_images(cli, trained):
    assert "--holdout" in cli.refusal("eval", "--top-up", 9, "--features", "pixels")


@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_images_can_be_topped_up(cli, count):
    cli.json("train-gan", write_classes(Path("set"), {"a": count}), "--kimg", 0.004, *TINY_GAN)
    assert cli.json("sample", "--top-up", 4)["images"] == 4 - count


@pytest.mark.parametrize(
    ("hits", "group_size", "outcome"),
    [
        (70, 1, "helped it (+20.0"),
        (51, 1, "made no clear difference to it"),
        (30, 1, "hurt it (-20.0"),
        (70, 20, "no clear"),
    ],
)
def test_the_conclusion_allows_for_the_few_held_out_groups(hits, group_size, outcome):
    places = np.arange(100)
    contest = comparison.Contest((places < 50)[None], np.tile(places < hits, (5, 1)))
    assert outcome in comparison.conclusion({"it": contest}, places % 2, places // group_size)


def examples(labels):
    labels = torch.tensor(labels)
    return classifiers.Examples(torch.arange(len(labels)), torch.nn.functional.one_hot(labels, 2).float(), labels)


def test_every_class_is_drawn_alike_and_keeps_real_images():
    chances = classifiers._chances(examples([0, 0, 0, 0, 1]), examples([1, 1]), 0.25)
    assert chances.tolist() == [0.25] * 4 + [0.75, 0.125, 0.125]


@pytest.mark.parametrize("best", usefulness.SHARES)
def test_the_share_is_chosen_without_a_validation_images_group_or_its_variations(monkeypatch, best):
    groups = np.arange(12) // 2
    known = usefulness._Images(examples([0] * 6 + [1] * 6), None, groups)
    added = usefulness._Images(examples([0] * 6 + [1] * 6), None, groups)
    validated = []

    def predictions(kind, real, synthetic, share, seed, unseen):
        assert not set(groups[unseen]) & {*groups[real.pixels], *groups[synthetic.pixels]}
        assert set(real.labels.tolist()) == {0, 1}
        validated.extend(unseen.tolist())
        return (unseen.numpy() >= 6) * (share >= best)

    monkeypatch.setattr(usefulness, "predictions", predictions)
    assert usefulness._validated_share("scratch", known, added) == best
    assert sorted(validated) == sorted([*range(12)] * len(usefulness.SHARES))


def test_a_pretrained_network_learns_two_colours(hub, monkeypatch):
    monkeypatch.setitem(classifiers.STEPS, "pretrained", 12)
    pixels = np.zeros((2, 16, 16, 3), np.uint8)
    pixels[0, :, :, 0] = pixels[1, :, :, 2] = 255
    real = examples([0, 1])._replace(pixels=classifiers.thumbnails(pixels))
    found = hub(classifiers.predictions, "pretrained", real, real.only(np.arange(0)), 0, 0, real.pixels)
    assert found.tolist() == [0, 1]


def rows_of(result):
    with Path(result["manifest"]).open() as file:
        return list(csv.DictReader(file))


def test_variations_and_blends_start_from_real_images_and_say_so(cli, photos):
    cli.json("train-dm", photos, "--kimg", 0.004, *TINY_UNET)
    result = cli.json("sample", "--top-up", 6, "--method", "variations", "--strength", 0)
    assert (result["variations_of_training_images"], result["copies_passed_over"]) == (2, None)
    for row in rows_of(result):
        assert (row["audit"], row["source_class"]) == ("variation of a training image", "owl")
        assert (pixels_of(Path(result["path"], row["file"])) == pixels_of(photos / row["source"])).all()
    for row in rows_of(cli.json("sample", "--top-up", 6, "--method", "blends", "--strength", 0.5)):
        assert row["source"].startswith(row["source_class"]) and row["source_class"] != row["class"] == "owl"
        assert float(row["source_share"]) == pytest.approx(1 - 0.5**0.8, abs=1e-3)
    assert "draws masks" in cli.refusal("sample", "--top-up", 6, "--method", "painted")
    assert "--method variations" in cli.refusal("sample", "--top-up", 6, "--strength", 0.5)


def test_a_painted_defect_takes_the_grounds_light_and_leaves_the_rest():
    drawn = np.dstack([np.full((32, 32), 99, np.uint8), np.zeros((32, 32), np.uint8)])
    drawn[4:8, 4:8] = 20, 255
    ground = np.dstack([np.full((32, 32), 199, np.uint8), np.zeros((32, 32), np.uint8)])
    ground[20:, :, 0] = 7
    result = painted(drawn, ground)
    assert (result[4:8, 4:8] == (40, 255)).all()
    assert (result[16:] == ground[16:]).all()


def test_defects_are_painted_into_good_images_only(cli):
    cli.json("train-gan", write_defects(Path("parts")), "--resolution", 16, "--kimg", 0.004, *TINY_GAN)
    rows = rows_of(cli.json("sample", "--top-up", 20, "--method", "painted"))
    assert {(row["class"], row["source_class"]) for row in rows} == {("spot", "good")}


def test_topping_up_passes_over_defects_without_a_mask_and_good_images_with_one(cli, monkeypatch):
    cli.json("train-gan", write_defects(Path("parts")), "--resolution", 16, "--kimg", 0.004, *TINY_GAN)
    channels = tcgan.load().info.channels

    def marked_for_odd_tries(seed, label):
        image = np.random.default_rng(seed).integers(256, size=(16, 16, channels), dtype=np.uint8)
        image[:, :, -1] = 255 * ((seed + seed // SPARE) % 2)
        return image

    draw_with(monkeypatch, marked_for_odd_tries)
    result = cli.json("sample", "--top-up", 20)
    masks = {
        (row["class"], pixels_of(Path(result["path"], f"{row['file'][:-4]}_mask.png")).any()) for row in rows_of(result)
    }
    assert masks == {("good", False), ("spot", True)}


def test_samples_outside_their_class_are_drawn_again_but_not_for_ever(trained, monkeypatch):
    draw_with(monkeypatch, lambda seed, label: np.full((2, 2, 3), seed % SPARE > seed // SPARE, np.uint8))
    order = Order([0] * 3, [0, 1, 9], classify=lambda pixels: pixels[:, 0, 0, 0])
    drawn = list(fulfil(tcgan.load().sampler, order))
    assert [(image.seed, image.copies_passed_over) for image in drawn] == [(0, 0), (SPARE + 1, 0), (2 * SPARE + 9, 0)]
