"""Held-out images are not the training images over again."""

import json
from pathlib import Path

import pytest
from PIL import ImageEnhance

import tcgan
from tcgan.data import subset
from tcgan.data.dataset import Dataset
from tests.helpers import TINY_GAN, textured, write_classes

PIXELS = ["--features", "pixels", "--samples", 20]


def sides(dataset, group_of):
    groups = [group_of(Path(file)) for file in dataset.files()]
    return set(groups[: dataset.manifest.images]), set(groups[dataset.manifest.images :])


def write_exposures(folder, objects):
    folder.mkdir(parents=True, exist_ok=True)
    for number in objects:
        for exposure, gain in enumerate((0.6, 0.8, 1, 1)):
            ImageEnhance.Brightness(textured(number)).enhance(gain).save(folder / f"{number}_{exposure}.png")
    return folder


def object_of(file):
    return file.stem.partition("_")[0]


def test_twins_stay_on_one_side_unless_told_otherwise():
    source = write_exposures(Path("set"), range(20))
    train, heldout = sides(tcgan.prepare(source, holdout=0.2), object_of)
    assert (len(train), len(heldout), train & heldout) == (16, 4, set())
    assert set.intersection(*sides(tcgan.prepare(source, holdout=0.2, groups="none"), object_of))
    subset_ = tcgan.prepare(source, per_class=10)
    train, heldout = sides(subset_, object_of)
    assert (train & heldout, subset_.manifest.twins_left_out) == (set(), 4 * len(train) - 10)
    assert subset_.manifest.fingerprint == tcgan.prepare(source, per_class=10, groups="none").manifest.fingerprint


@pytest.mark.parametrize("stated_by", ["pattern", "file", "column"])
def test_stated_groups_stay_on_one_side_across_classes(cli, stated_by):
    Path("set").mkdir()
    rows = [(f"p{n % 10}_{n}.png", "ab"[n // 20], f"patient {n % 10}") for n in range(40)]
    for name, label, _ in rows:
        Path("set", label).mkdir(exist_ok=True)
        textured(name).save(Path("set", label, name))
    Path("table.csv").write_text("\n".join(map(";".join, [("File", "Label", "Group"), *rows])))
    words = {"pattern": ["--groups", r"p(\d)_"], "file": ["--groups", "table.csv"], "column": ["--labels", "table.csv"]}
    result = cli.json("prepare", "set", "--holdout", 0.3, *words[stated_by])
    train, heldout = sides(Dataset(Path(result["path"])), object_of)
    assert (len(heldout), train & heldout, result["classes"]) == (3, set(), {"a": 14, "b": 14})


@pytest.mark.parametrize(("groups", "message"), [("(", "not a regular"), ("zzz", "matches none"), ("no.csv", "no.csv")])
def test_wrong_groups_are_refused(cli, photos, groups, message):
    assert message in cli.refusal("prepare", photos, "--holdout", 0.2, "--groups", groups)


@pytest.mark.parametrize("text", ["", "file,group\n", "file,group\ncat/0.png,\n", "file\ncat/0.png\n"])
def test_a_table_without_groups_is_refused(cli, photos, text):
    Path("groups.csv").write_text(text)
    assert "file and group" in cli.refusal("prepare", photos, "--holdout", 0.2, "--groups", "groups.csv")


def test_a_holdout_drops_nothing_however_large(monkeypatch):
    monkeypatch.setattr(subset, "MOST_HELD_OUT_PER_CLASS", 2)
    manifest = tcgan.prepare(write_classes(Path("set"), {"a": 20, "b": 20}), holdout=0.25, groups="none").manifest
    assert (manifest.images, manifest.held_out) == (30, 10)


def test_scores_leave_out_real_images_that_were_trained_on_and_say_so(cli):
    write_exposures(Path("set/train"), range(5))
    write_exposures(Path("set/test"), range(3, 9))
    assert "8 of the source's held-out images have a twin" in cli("prepare", "set").stderr
    cli.json("train-gan", "set", "--kimg", 0.004, *TINY_GAN)
    for words in (["--split", "heldout"], ["--real", "set/test"]):
        result = cli.json("eval", *words, *PIXELS)
        assert (result["protocol"]["counts"]["real"], result["protocol"]["left_out"]) == (16, 8)
        assert result["remarks"][0].startswith("8 real images were left out")
    for exposure in range(4):
        Path(f"set/train/0_{exposure}.png").unlink()
    assert "trained on all of these" in cli("eval", "--real", "set/train", *PIXELS).stdout


def test_the_sources_own_split_is_checked_against_stated_groups_too(cli):
    for split, patients in (("train", "12"), ("val", "23")):
        Path("set", split).mkdir(parents=True)
        for name in (f"{patient}_{index}.png" for patient in patients for index in range(5)):
            textured((split, name)).save(Path("set", split, name))
    data = cli.json("prepare", "set", "--groups", r"(\d)_")
    cli.json("train-gan", data["path"], "--kimg", 0.004, *TINY_GAN)
    assert (data["held_out_overlap"], cli.json("eval", "--split", "heldout", *PIXELS)["protocol"]["left_out"]) == (5, 5)


@pytest.mark.parametrize(
    "change",
    [{"classes": {"cat": 6}}, {"images": 0}, {"held_out_classes": {}}, {"held_out_overlap": [7]}, {"held_out": -1}],
)
def test_an_edited_record_is_called_damaged(cli, photos, change):
    record = Path(cli.json("prepare", photos)["path"], "tcgan-dataset.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    assert "is damaged" in cli.refusal("train-gan", record.parent, "--kimg", 0.004, *TINY_GAN)
