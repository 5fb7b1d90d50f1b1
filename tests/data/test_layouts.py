"""Splits, tables and containers, as public datasets have them."""

import io
import json
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import PngImagePlugin

import tcgan
from tests.helpers import picture, put, write_classes

KINDS = "ant", "bee"
THREE_EACH = {"ant": 3, "bee": 3}
STACK = np.stack([picture(number) for number in range(6)])


def table(name, *rows):
    Path(name).write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")


def loose(*folders):
    for folder in folders:
        for number in range(6):
            put(f"set/{folder}/{number}.png")


def counts(result):
    return result["classes"], result["held_out"], len(result["skipped"])


@pytest.mark.parametrize(
    ("training", "other"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set", "test_set"),
        ("train", "dev"),
        ("Train2017", "Val2017"),
        ("Training Data", "afterwards"),
    ],
)
def test_splits_are_known_by_other_names_and_an_unlabelled_one_is_named(cli, training, other):
    for split in (training, other):
        write_classes(Path("set", split), THREE_EACH)
    assert counts(cli.json("prepare", "set")) == (THREE_EACH, 6, 0)
    if other != "afterwards":
        loose("seg_pred/seg_pred")
        result = cli("prepare", "set")
        assert "seg_pred/seg_pred/0.png" in result.stderr
        assert "ant (3), bee (3)" in result.stdout


@pytest.mark.parametrize("form", ["{label}/{split}", "{label}_{split}"])
def test_splits_within_or_beside_the_names_of_classes(cli, form):
    loose(*(form.format(label=label, split=split) for label in KINDS for split in ("train", "test")))
    assert counts(cli.json("prepare", "set")) == ({"ant": 6, "bee": 6}, 12, 0)


@pytest.mark.parametrize(
    "classes", [("bus", "car", "train"), ("bullet_train", "test_tube"), ("steam train", "toy train")]
)
def test_trains_can_be_a_class(cli, classes):
    loose(*classes)
    assert list(cli.json("prepare", "set")["classes"]) == list(classes)


def test_train_beside_one_flat_folder_is_a_question_that_flags_settle(cli):
    loose("train", "bus")
    assert "--splits none" in cli.refusal("prepare", "set")
    assert cli.json("prepare", "set", "--splits", "none")["classes"] == {"bus": 6, "train": 6}
    assert cli.json("prepare", "set", "--include", "train")["images"] == 6


@pytest.mark.parametrize(
    ("name", "heading", "row"),
    [
        ("_classes.csv", "filename, ant, bee", lambda n: f"{n}.png, {1 - n % 2}, {n % 2}"),
        ("_classes.csv", "Export 3\nant,bee,filename,note,", lambda n: f"{1 - n % 2},{n % 2},{n}.png,fine,"),
        ("metadata.csv", "file_name,label", lambda n: f"{n}.png,{KINDS[n % 2]}"),
        ("metadata.jsonl", "", lambda n: json.dumps({"file_name": f"{n}.png", "label": [KINDS[n % 2]]})),
    ],
)
def test_a_table_in_each_split_gives_the_classes(cli, name, heading, row):
    loose("train", "test")
    for split in ("train", "test"):
        table(f"set/{split}/{name}", heading, *map(row, range(6)))
    assert counts(cli.json("prepare", "set")) == (THREE_EACH, 6, 0)
    assert counts(cli.json("prepare", shutil.make_archive("zipped", "zip", ".", "set"))) == (THREE_EACH, 6, 0)


def test_captions_are_no_classes_unless_their_column_is_named(cli):
    loose("train")
    table("set/train/metadata.csv", "file_name,text,kind", *(f"{n}.png,photo {n},{KINDS[n % 2]}" for n in range(6)))
    assert counts(cli.json("prepare", "set")) == ({}, 0, 0)
    assert cli.json("prepare", "set", "--label-column", "Kind")["classes"] == THREE_EACH
    assert "Did you mean kind?" in cli.refusal("prepare", "set", "--label-column", "kinds")


def test_kaggles_labels_are_for_the_training_images(cli):
    loose("train_images", "test_images")
    table("train.csv", "image_id,label", *(f"{n}.png,{KINDS[n % 2]}" for n in range(6)))
    result = cli.json("prepare", "set", "--labels", "train.csv")
    assert counts(result) == (THREE_EACH, 0, 6)
    assert result["skipped"][0]["file"] == "test_images/0.png"


@pytest.mark.parametrize(
    ("heading", "cells"), [("id_code,diagnosis", "0 1 0 1 0 1"), ("file,label", "0 1 0.0 1.00 0 1")]
)
def test_own_headings_and_floats_give_two_classes(cli, heading, cells):
    loose("all")
    table("labels.csv", heading, *(f"{n},{cell}" for n, cell in enumerate(cells.split())))
    assert cli.json("prepare", "set", "--labels", "labels.csv")["classes"] == {"0": 3, "1": 3}


@pytest.mark.parametrize("cells", ["A/B/A|B/B|A/A/B", "A/A;C/A/A/A/A", "1/2/1 2/3/2 3/1", "A/B/\"['A', 'C']\"/A/B/A"])
def test_several_labels_in_a_cell_are_refused_with_a_remedy(cli, cells):
    loose("all")
    table("labels.csv", "file,label", *(f"{n}.png,{cell}" for n, cell in enumerate(cells.split("/"))))
    assert "hold several labels" in cli.refusal("prepare", "set", "--labels", "labels.csv")


def test_filters_choose_files_and_classes(cli, photos):
    put(photos / "cat/old [1]/9.png")
    assert cli.json("prepare", photos, "--exclude", "old [1]", "--exclude", "0.*")["classes"]["cat"] == 5
    assert cli.json("prepare", photos, "--class", "cat", "owl")["classes"] == {"cat": 7, "owl": 4}
    assert cli.json("prepare", photos, "--include", "*/1.png")["classes"] == {"cat": 1, "dog": 1, "owl": 1}
    assert "Did you mean owl?" in cli.refusal("prepare", photos, "--class", "owls")
    assert "matches none" in cli.refusal("prepare", photos, "--exclude", "*.gif")


def test_roboflows_augmented_copies_stay_on_one_side():
    for number in range(12):
        put(f"set/photo{number // 3}_jpg.rf.{number:032x}.jpg")
    files = [name[:6] for name in tcgan.prepare("set", holdout=0.5).files()]
    assert not set(files[:6]) & set(files[6:])


@pytest.mark.parametrize(
    "images", [STACK, STACK / 255, (STACK / 127.5 - 1).astype("f4").transpose(0, 3, 1, 2), STACK.astype("i8")]
)
def test_arrays_in_any_usual_range_and_order_give_the_same_images(images):
    np.savez_compressed("set.npz", x_train=images, y_train=np.arange(6)[:, None] % 2, x_test=images[:2], y_test=[1, 0])
    dataset = tcgan.prepare("set.npz")
    assert (dataset.manifest.classes, dataset.manifest.held_out) == ({"0": 3, "1": 3}, 2)
    assert {image.tobytes() for image in dataset.pixels()[:3]} == {image.tobytes() for image in STACK[::2]}


def test_unnamed_arrays_with_one_hot_labels():
    np.savez("set.npz", np.concatenate([STACK, 255 - STACK]), np.eye(10)[np.arange(12) % 2])
    assert tcgan.prepare("set.npz").manifest.classes == {"0": 6, "1": 6}


def test_arrays_can_be_scored_and_are_never_unpickled(cli, photos):
    np.save("fake.npy", STACK)
    scored = cli.json("eval", "--real", photos, "--fake", "fake.npy", "--features", "pixels", "--metric", "kid")
    assert scored["protocol"]["counts"] == {"real": 16, "fake": 6}
    np.savez("objects.npz", images=STACK, labels=np.array([{}] * 6))
    assert "could run code" in cli.refusal("prepare", "objects.npz")


def hub_table(labels):
    cells = []
    for number in range(len(labels)):
        picture(number).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": None})
    features = {"info": {"features": {"label": {"names": KINDS, "_type": "ClassLabel"}}}}
    return pyarrow.table({"image": cells, "label": labels}, metadata={"huggingface": json.dumps(features)})


def test_parquet_shards_with_named_classes_and_an_unlabelled_split(cli, monkeypatch):
    put("set/teaser.png")
    Path("set/data").mkdir()
    for split, labels in {"train": [0, 1] * 40, "validation": [1, 0], "test": [-1] * 3}.items():
        pyarrow.parquet.write_table(hub_table(labels), f"set/data/{split}-00000-of-00001.parquet", row_group_size=50)
    result = cli.json("prepare", "set")
    assert counts(result) == ({"ant": 40, "bee": 40}, 2, 3)
    bees = np.load(Path(result["path"], "train.npy"))[40:]
    assert {image.tobytes() for image in bees} == {picture(number).tobytes() for number in range(1, 80, 2)}
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in cli.refusal("prepare", "set")


def test_a_saved_hugging_face_dataset(cli):
    rows = hub_table([0, 1] * 3)
    for split in ("train", "test"):
        Path("set", split).mkdir(parents=True)
        with pyarrow.ipc.new_stream(f"set/{split}/data-00000-of-00001.arrow", rows.schema) as writer:
            writer.write_table(rows)
    assert counts(cli.json("prepare", "set")) == (THREE_EACH, 6, 0)


def test_a_zip_from_windows_never_garbles_its_classes(cli):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("AA/0.png", "BB/0.png"):
            picture(name).save(file := io.BytesIO(), "PNG")
            archive.writestr(name, file.getvalue())
    data = Path("set.zip").read_bytes()
    Path("set.zip").write_bytes(data.replace(b"AA/", "猫/".encode("cp932")).replace(b"BB/", "表/".encode("cp932")))
    assert "--encoding" in cli.refusal("prepare", "set.zip")
    assert cli.json("prepare", "set.zip", "--encoding", "cp932")["classes"] == {"猫": 1, "表": 1}


@pytest.mark.parametrize("tag", [(282, 2, 3, b"72\0\0"), (305, 5, 1, struct.pack("<I", 38))])
def test_an_odd_exif_tag_still_turns_the_photograph(tag):
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", *tag)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + struct.pack("<3I", 0, 1, 2)
    put("set/0.jpg", picture(0, (48, 32)), exif=exif, quality=98, subsampling=0)
    assert np.abs(tcgan.prepare("set").pixels()[0].astype(int) - np.rot90(picture(0, (48, 32)), -1)).mean() < 3


def test_a_long_history_in_a_png_is_no_fault(cli):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "history " * 200_000, zip=True)
    put("set/edited.png", pnginfo=notes)
    assert cli.json("prepare", "set")["images"] == 1
