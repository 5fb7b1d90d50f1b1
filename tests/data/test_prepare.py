import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tcgan.config.schema.common import Selection
from tcgan.data import subset
from tcgan.data.dataset import Dataset
from tcgan.data.layout import Item
from tcgan.data.prepare import prepare
from tcgan.data.spool import Spool
from tests.helpers import contents, picture, pixels_of, write_classes


def test_class_folders_give_their_pixels_labels_and_a_sheet(cli, photos):
    result = cli.json("prepare", photos)
    assert (result["images"], result["resolution"], result["channels"]) == (16, 16, 3)
    assert result["classes"] == {"cat": 6, "dog": 6, "owl": 4}
    dataset = Dataset(Path(result["path"]))
    labels = dataset.labels("classes")
    assert isinstance(dataset.pixels(), np.memmap)
    for file, label, pixels in zip(dataset.files(), labels.indices, dataset.pixels(), strict=True):
        assert file.startswith(labels.names[label])
        assert (pixels == pixels_of(photos / file)).all()
    assert pixels_of(result["sheet"]).shape[0] == 3 * 66 - 2


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_gives_the_same_subset_as_its_folder(photos, kind):
    archive = shutil.make_archive("copy", kind, photos.parent, photos.name)
    fingerprints = {
        prepare(source, Selection(classes=2, per_class=3)).manifest.fingerprint for source in (photos, archive)
    }
    assert len(fingerprints) == 1


def test_a_messy_folder_gives_the_same_fingerprint_and_names_what_it_skipped(cli, photos):
    messy = Path(shutil.copytree(photos, "messy [1]/wrapper"))
    (messy / "cat/0.png").rename(messy / "cat/zéro.JPG")
    (messy / "cat/1.png").rename(messy / "cat/no extension")
    (messy / "dog/deeper").mkdir()
    (messy / "dog/0.png").rename(messy / "dog/deeper/0.png")
    (messy / "dog/loop").symlink_to(messy.absolute())
    (messy / "empty").mkdir()
    write_classes(messy, {"__MACOSX": 1, ".ipynb_checkpoints": 1})
    whole = io.BytesIO()
    picture("cut", (64, 64)).save(whole, "JPEG")
    broken = {"cat/cut.jpg": whole.getvalue()[:-200], "cat/page.jpg": b"<html>", "owl/0.heic": b"", "README.txt": b"hi"}
    for name, data in (broken | {".DS_Store": b"", "cat/._1.png": b""}).items():
        (messy / name).write_bytes(data)
    result = cli.json("prepare", messy.parent)
    assert result["fingerprint"] == cli.json("prepare", photos)["fingerprint"]
    assert {entry["file"] for entry in result["skipped"]} == {f"wrapper/{name}" for name in broken}


def test_a_flat_grey_folder_has_one_channel_and_no_classes(cli):
    Path("flat").mkdir()
    for index in range(3):
        picture(index, (28, 28)).convert("L").convert("RGB" if index else "L").save(f"flat/{index}.png")
    result = cli.json("prepare", "flat")
    assert (result["channels"], result["classes"], result["resolution"]) == (1, {}, 32)


def test_loose_images_beside_class_folders_are_explained(cli, photos):
    picture("loose").save(photos / "loose.png")
    assert "loose.png" in cli.refusal("prepare", photos)
    assert cli.json("prepare", photos, "--labels", "none")["images"] == 17


def test_splits_are_not_classes(cli):
    write_classes(Path("set/train"), {"a": 3, "b": 2})
    write_classes(Path("set/val"), {"a": 1, "c": 1})
    result = cli.json("prepare", "set")
    assert (result["classes"], result["held_out"], len(result["skipped"])) == ({"a": 3, "b": 2}, 1, 1)


def test_a_stylegan_zip_takes_its_labels_from_dataset_json(cli):
    write_classes(Path("set"), {"00000": 2, "00001": 1})
    labels = [["00000/0.png", 10], ["00000/1.png", 2], ["00001/0.png", 10]]
    Path("set/dataset.json").write_text(json.dumps({"labels": labels}))
    assert list(cli.json("prepare", shutil.make_archive("set", "zip", "set"))["classes"].items()) == [
        ("2", 1),
        ("10", 2),
    ]
    Path("set/dataset.json").write_text(json.dumps({"labels": labels[1:]}))
    assert "no label for 1 images: 00000/0.png" in cli.refusal("prepare", "set")


def test_a_subset_is_seeded_recorded_and_refilled_past_unreadable_files(photos):
    first = prepare(photos, Selection(per_class=3))
    assert (first.manifest.images, first.manifest.held_out, len(first.pixels("heldout"))) == (9, 7, 7)
    assert first.manifest.origin.selection == Selection(resolution=16, per_class=3)
    assert prepare(photos, Selection(per_class=3, seed=1)).manifest.fingerprint != first.manifest.fingerprint
    (photos / next(first.files())).write_bytes(b"")
    assert prepare(photos, Selection(per_class=3)).manifest.classes == first.manifest.classes


@given(
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=5),
    per_class=st.integers(1, 12),
    holdout=st.floats(0, 0.99),
    seed=st.integers(0, 99),
)
def test_splits_partition_each_class_and_smaller_subsets_nest(sizes, per_class, holdout, seed):
    items = [Item(f"{label}/{index}.png", str(label)) for label, size in enumerate(sizes) for index in range(size)]
    selection = Selection(per_class=per_class, holdout=holdout, seed=seed)
    larger = subset.candidates(items[::-1], Selection(seed=seed))
    for label, members in subset.candidates(items, selection).items():
        train, heldout, _ = subset.split(members, np.arange(len(members)), selection)
        assert len(train) == min(max(round(len(members) * (1 - holdout)), 1), per_class)
        assert [members[place] for place in (*train, *heldout)] == larger[label]


@given(
    images=st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12)), min_size=1, max_size=40),
    per_class=st.none() | st.integers(1, 12),
    holdout=st.floats(0, 0.99),
)
def test_no_group_is_on_both_sides_and_every_class_is_trained_on(images, per_class, holdout):
    labels, groups = map(np.array, zip(*sorted(images, key=lambda image: image[0]), strict=True))
    items = [Item(str(place), label) for place, label in enumerate(labels)]
    train, heldout, left_out = subset.split(items, groups, Selection(per_class=per_class, holdout=holdout))
    assert not set(groups[train]) & set(groups[heldout])
    assert set(labels[train]) == set(labels)
    assert len(train) + len(heldout) + left_out == len(items)
    assert per_class or not left_out


def test_the_same_request_is_reused_and_a_changed_source_goes_beside_it(photos):
    first = prepare(photos)
    assert prepare(photos).manifest.created == first.manifest.created
    write_classes(photos, {"owl": 5})
    second = prepare(photos)
    assert (second.path.name, second.manifest.images) == ("photos-16px-2", 17)
    assert Dataset(first.path).manifest == first.manifest


def test_output_inside_the_source_is_not_read_back(photos):
    first = prepare(photos, out=photos / "prepared")
    assert prepare(photos).manifest.fingerprint == first.manifest.fingerprint


def test_existing_output_is_replaced_only_on_request_and_never_a_users_files(cli, photos):
    cli.json("prepare", photos, "--out", "out")
    before = contents(".")
    assert "--overwrite" in cli.refusal("prepare", photos, "--out", "out", "--per-class", 2)
    assert "not a prepared dataset" in cli.refusal("prepare", photos, "--out", photos, "--overwrite")
    assert contents(".") == before
    assert cli.json("prepare", photos, "--out", "out", "--per-class", 2, "--overwrite")["images"] == 6
    Path("out/notes.txt").write_text("mine")
    assert "notes.txt" in cli.refusal("prepare", photos, "--out", "out", "--overwrite")


def test_links_and_escaping_paths_in_archives_are_skipped(cli, photos):
    with tarfile.open("set.tar", "w") as archive:
        archive.add(photos, "photos")
        link = tarfile.TarInfo("photos/cat/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(photos / "dog/0.png")
        archive.addfile(link)
    assert cli.json("prepare", "set.tar")["skipped"] == [
        {"file": "photos/cat/link.png", "reason": "a link or a special file"}
    ]
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("a.png", "b.png", "../up.png"):
            archive.writestr(name, (photos / "cat/0.png").read_bytes())
    result = cli.json("prepare", "set.zip")
    assert (result["images"], result["skipped"][0]["file"]) == (2, "../up.png")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_truncated_archive_is_refused(cli, photos, kind):
    archive = Path(shutil.make_archive("cut", kind, photos))
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2 + 7])
    assert "not a whole zip or tar" in cli.refusal("prepare", archive)


@pytest.mark.parametrize(
    ("kept", "rest"), [(0, b""), (100, b""), (100, b"damage" * 5000)], ids=["at", "within", "garbled"]
)
def test_a_tar_that_breaks_at_a_header_is_not_taken_for_a_shorter_one(cli, photos, kept, rest):
    archive = Path(shutil.make_archive("cut", "tar", photos))
    with tarfile.open(archive) as whole:
        offset = whole.getmembers()[8].offset
    archive.write_bytes(archive.read_bytes()[: offset + kept] + rest)
    assert "not a whole zip or tar" in cli.refusal("prepare", archive)


def test_sixteen_bit_images_share_one_window():
    Path("scans").mkdir()
    for value in (1000, 4095):
        Image.fromarray(np.full((16, 16), value, dtype=np.uint16)).save(f"scans/{value}.png")
    dataset = prepare("scans")
    assert dataset.manifest.window == (0, 4095)
    assert sorted(dataset.pixels()[:, 0, 0, 0]) == [62, 255]


def test_accented_class_names_are_the_same_from_a_macs_zip():
    write_classes(Path("set"), {"cafeXX": 1, "tea": 1})
    archive = Path(shutil.make_archive("set", "zip", "set"))
    archive.write_bytes(archive.read_bytes().replace(b"cafeXX", "cafe\u0301".encode()))  # decomposed, and unflagged
    assert list(prepare(archive).manifest.classes) == ["café", "tea"]


def test_a_folder_named_like_a_public_dataset_is_never_silently_passed_over(cli, photos):
    photos.rename("demo")
    assert "./demo" in cli.refusal("prepare", "demo")
    assert "./demo" in cli.refusal("train-gan", "demo")
    assert cli.json("prepare", "./demo")["images"] == 16


def test_two_commands_that_prepare_at_once_lose_nothing(photos, monkeypatch):
    other, export, inner = write_classes(Path("other/photos"), {"emu": 2, "yak": 2}), Spool.export, []

    def start_another(*arguments):
        monkeypatch.setattr(Spool, "export", export)
        inner.append(prepare(other))
        export(*arguments)

    monkeypatch.setattr(Spool, "export", start_another)
    outer = prepare(photos)
    assert [Dataset(dataset.path).manifest.images for dataset in (outer, *inner)] == [16, 4]
