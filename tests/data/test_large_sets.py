"""CelebA, LSUN, ImageNet and FUNIT's crops, as miniatures of their official layouts."""

import io
import shutil
import tarfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from PIL import Image

import tcgan
from tests.helpers import picture, write_classes


def test_celeba_has_its_stated_crop_and_its_official_split(cli):
    assert "img_align_celeba.zip" in cli.refusal("prepare", "celeba")
    Path("celeba/img_align_celeba").mkdir(parents=True)
    for number in (1, 162_770, 162_771):
        image = Image.new("RGB", (178, 218), "red")
        image.paste((0, number % 256, 255), (25, 57, 153, 185))
        image.save(f"celeba/img_align_celeba/{number:06}.png")
    dataset = tcgan.prepare("celeba", copy=shutil.make_archive("faces", "zip", "celeba"))
    assert (dataset.pixels().shape, dataset.manifest.held_out, dataset.manifest.classes) == ((2, 64, 64, 3), 1, {})
    assert (dataset.pixels()[..., 0] == 0).all()


def test_lsun_is_read_from_its_database_in_a_folder_or_a_zip(cli):
    Path("lsun").mkdir()
    with lmdb.open("lsun/bedroom_train_lmdb") as database, database.begin(write=True) as transaction:
        for index in range(5):
            picture(index, (100, 80)).save(file := io.BytesIO(), "WEBP")
            transaction.put(f"{index:040x}".encode(), file.getvalue())
    archive = shutil.make_archive("rooms", "zip", "lsun")
    first, second = (tcgan.prepare("bedroom", copy=copy, out=out) for copy, out in (("lsun", "a"), (archive, "b")))
    assert (first.pixels().shape, first.manifest.fingerprint) == ((5, 64, 64, 3), second.manifest.fingerprint)
    assert not list(Path("data/downloads").iterdir())
    file = Path("lsun/bedroom_train_lmdb/data.mdb")
    file.write_bytes(file.read_bytes()[:9000])
    assert "not a whole LMDB" in cli.refusal("prepare", "bedroom", "--from", "lsun", "--out", "c")


@pytest.fixture
def imagenet():
    """A tar that holds a tar for each class."""
    with tarfile.open("train.tar", "w") as whole:
        for label in write_classes(Path("train"), {"n02085620": 2, "n01440764": 3}, ".JPEG", (300, 200)).iterdir():
            with tarfile.open(f"{label.name}.tar", "w") as part:
                for file in list(label.iterdir()):
                    part.add(file := file.rename(label / f"{label.name}_{file.name}"), file.name)
            whole.add(f"{label.name}.tar")
    return "train.tar"


def test_imagenet_is_the_same_from_its_nested_tars_and_from_folders(imagenet):
    packed, unpacked = (tcgan.prepare("imagenet", copy=copy, out=f"from-{copy}") for copy in (imagenet, "train"))
    assert (packed.manifest.classes, packed.manifest.resolution) == ({"n01440764": 3, "n02085620": 2}, 64)
    assert packed.manifest.fingerprint == unpacked.manifest.fingerprint


def test_carnivores_are_cut_from_imagenet_by_funits_list(imagenet, mirror):
    boxes = ["n02085620_0.JPEG 10 20 138 148", "n02085620_0.JPEG 150 20 250 120", "n02085620_1.JPEG 5 5 5 5"]
    (mirror / "animalface_coordinates.txt").write_text("".join(f"n02085620/{box}\n" for box in boxes))
    dataset = tcgan.prepare("carnivores-all", copy=imagenet)
    assert (dataset.manifest.classes, dataset.manifest.skipped[0].reason) == ({"n02085620": 2}, "its box is empty")
    with Image.open("train/n02085620/n02085620_0.JPEG") as whole:
        assert any((pixels == np.asarray(whole)[20:148, 10:138]).all() for pixels in dataset.pixels())
