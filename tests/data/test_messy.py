"""Folders as people keep them, and the limits on them."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image

import tcgan
from tcgan.data import sources
from tcgan.data.spool import Spool
from tcgan.training.batches import IMAGE, Batches, PixelPlane
from tests.helpers import TINY_GAN, contents, picture, settings, write_classes


def reasons(remarks):
    return {remark["file"]: remark["reason"] for remark in remarks}


def test_every_altered_file_is_reported_and_strict_refuses(cli, photos):
    picture("tiny", (4, 4)).save(photos / "cat/tiny.png")
    picture("wide", (90, 20)).save(photos / "cat/wide.Tif")
    picture("frame").save(photos / "cat/moving.gif", save_all=True, append_images=[picture("other")])
    picture("page").save(photos / "cat/stack.tiff", save_all=True, append_images=[picture("other")])
    shutil.copy(photos / "cat/0.png", photos / "dog/twin.png")
    for name in ("scan.dcm", "clip.mp4", "raw.NEF"):
        (photos / "owl" / name).write_bytes(b"data")
    assert "8 files were skipped or altered" in cli.refusal("prepare", photos, "--strict")
    assert not list(Path("data").iterdir())
    result = cli.json("prepare", photos)
    assert reasons(result["altered"]) == {
        "cat/tiny.png": "enlarged",
        "cat/wide.Tif": "cropped by more than half",
        "cat/moving.gif": "reduced to the first frame",
        "cat/stack.tiff": "reduced to the first frame",
        "dog/twin.png": "duplicated in another class: same pixels as cat/0.png",
    }
    assert [("convert it" in reason) for reason in reasons(result["skipped"]).values()] == [True] * 3


def test_clean_messy_and_zipped_copies_have_one_fingerprint(photos):
    messy = Path(shutil.copytree(photos, "export (2)/All Photos"))
    upright = Image.Exif()
    upright[0x0112] = 6
    picture("cat/0").transpose(Image.Transpose.ROTATE_90).save(messy / "cat/0.png", exif=upright)
    picture("cat/1").convert("RGBA").save(messy / "cat/1.png")
    picture("cat/2").save(messy / "cat/2.png", "BMP")
    picture("cat/3").convert("CMYK").save(messy / "cat/3.png", "TIFF")
    (messy / "dog/Thumbs.db").write_bytes(b"litter")
    archive = shutil.make_archive("zipped", "zip", messy.parent)
    assert len({tcgan.prepare(source).manifest.fingerprint for source in (photos, messy.parent, archive)}) == 1


def test_a_duplicate_across_the_splits_is_named(cli):
    for split in ("train", "val"):
        write_classes(Path("set", split), {"a": 1, "b": 1})
    assert "in both splits" in reasons(cli.json("prepare", "set")["altered"])["val/a/0.png"]


def test_phone_photographs_are_read():
    Path("phone").mkdir()
    pillow_heif.from_pillow(picture(0, (64, 64))).save("phone/IMG_1.HEIC", quality=95)
    assert np.abs(tcgan.prepare("phone").pixels()[0].astype(int) - picture(0, (64, 64))).mean() < 4


def test_padding_keeps_the_whole_image():
    Path("wide").mkdir()
    Image.new("RGB", (64, 32), "red").save("wide/0.png")
    assert (
        tcgan.prepare("wide", fit="pad", resolution=16).pixels()[0, :, 0, 0].tolist() == [0] * 4 + [255] * 8 + [0] * 4
    )


def test_float_images_are_not_blackened():
    Path("floats").mkdir()
    Image.fromarray(np.full((16, 16), 0.5, dtype=np.float32)).save("floats/0.tif")
    assert (tcgan.prepare("floats").pixels() == 128).all()


def test_thin_classes_are_warned_of_and_can_be_balanced(cli):
    assert "fewer than 2 images: b (1)" in cli("prepare", write_classes(Path("one"), {"a": 3, "b": 1})).stderr
    assert "data.balance" in cli("prepare", write_classes(Path("few"), {"a": 22, "b": 2})).stderr
    labels = np.repeat([0, 1], [95, 5])
    batches = Batches(
        {IMAGE: PixelPlane(np.zeros((100, 1, 1, 1), np.uint8))}, labels, 2000, mirror=True, seed=0, balance=True
    )
    assert batches.at(0).labels.float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("batch", [1, 10, 33])
def test_any_batch_size_works_even_above_the_number_of_images(cli, photos, batch):
    regularised = settings(f"train.batch_size={batch}", "loss.path_length_weight=2", "train.check_samples=0")
    assert cli.json("train-gan", photos, "--kimg", 0.001, *TINY_GAN, *regularised)["kimg"] == batch / 1000


def test_an_interrupted_prepare_publishes_nothing_and_keeps_the_old_dataset(photos, monkeypatch):
    tcgan.prepare(photos, out="data/set")
    before = contents(".")
    monkeypatch.setattr(Spool, "export", lambda *arguments: 1 / 0)
    for out in ("data/set", "data/new"):
        with pytest.raises(ZeroDivisionError):
            tcgan.prepare(photos, out=out, per_class=2, overwrite=True)
    assert contents(".") == before


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MOST_FILES", 1, "more than 1 files"),
        ("MOST_NESTING", 1, "more than 1 deep"),
        ("ANY_EXPANSION_BYTES", 1000, "more than 200 times its size"),
        ("MOST_MEMBER_BYTES", 10, "larger than"),
    ],
)
def test_an_archive_past_a_limit_is_refused_before_it_is_unpacked(cli, monkeypatch, limit, value, message):
    with zipfile.ZipFile("set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("a/b/0.png", "a/b/1.png"):
            archive.writestr(name, bytes(10**6))
    monkeypatch.setattr(sources, limit, value)
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *arguments: 1 / 0)
    assert message in cli.refusal("prepare", "set.zip")


def test_a_damaged_member_is_skipped_and_the_rest_is_read(cli, photos):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for index in range(3):
            archive.write(photos / f"cat/{index}.png", f"{index}.png")
    Path("set.zip").write_bytes(Path("set.zip").read_bytes().replace(b"IDAT", b"oops", 1))
    result = cli.json("prepare", "set.zip")
    assert (result["images"], list(reasons(result["skipped"]))) == (2, ["0.png"])
