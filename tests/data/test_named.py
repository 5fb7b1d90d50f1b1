"""The named datasets, as miniature archives in their official layouts."""

import hashlib
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from tcgan.data.dataset import Dataset
from tcgan.data.named import NAMED_SETS
from tests.helpers import TINY_GAN, write_classes

PLANES = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)


def lay_out(name, root, classes=3):
    def images(folder, label):
        write_classes(root / folder, {label(index): 2 for index in range(classes)}, ".jpg", (24, 20))

    def files(folder, **contents):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for file, value in contents.items():
            (root / folder / file).write_bytes(pickle.dumps(value, 2) if isinstance(value, dict) else value)

    if name == "food101":
        images("food-101/images", lambda index: f"dish_{index}")
        files("food-101/meta", **{"classes.txt": b"dish_0\n", "train.json": b"{}"})
    elif name == "cub":
        images("CUB_200_2011/images", lambda index: f"{index + 1:03}.Bird")
        files("CUB_200_2011", **{"images.txt": b"1 001.Bird/0.jpg\n", "README": b""})
        files("", **{"attributes.txt": b""})
    elif name == "animalface":
        images("Image", lambda index: f"Animal{index}Head")
        write_classes(root / "Image", {"Natural": 2}, ".jpg")
        (root / "Image/Animal0Head/0.jpg").rename(root / "Image/Animal0Head/a,b..JPG")
    elif name == "carnivores":
        images("ImageNet_Carnivores_20_100", lambda index: f"n0208{index:04}")
    elif name == "cifar10":
        batch = {"data": PLANES[:3], "labels": [2, 0, 1]}
        meta = {"batches.meta": {"label_names": ["a", "b", "c"]}}
        files("cifar-10-batches-py", data_batch_1=batch, data_batch_2=batch, test_batch=batch, **meta)
    else:
        batch = {"data": np.tile(PLANES[:3], (2, 1)), "fine_labels": [2, 0, 1] * 2, "coarse_labels": [0] * 6}
        files("cifar-100-python", train=batch, test=batch, meta={"fine_label_names": ["a", "b", "c"]})
    return root


@pytest.fixture
def serve(mirror, monkeypatch):
    def serve(name, classes=3):
        named = NAMED_SETS[name]
        kind = {".zip": "zip", ".tar": "tar"}.get(Path(named.origin.name).suffix, "gztar")
        archive = Path(shutil.make_archive(name, kind, lay_out(name, Path("official"), classes)))
        if named.origin.checksum:
            origin = named.origin._replace(checksum=f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}")
            monkeypatch.setitem(NAMED_SETS, name, named._replace(origin=origin))
        return archive.rename(mirror / named.origin.name)

    return serve


@pytest.mark.parametrize("name", ["food101", "cub", "animalface", "carnivores", "cifar10", "cifar100"])
def test_a_download_an_archive_and_a_folder_give_the_same_dataset(cli, serve, name):
    archive = serve(name)
    result = cli.json("prepare", name)
    assert (list(result["classes"].values()), result["skipped"]) == ([2, 2, 2], [])
    assert result["resolution"] == (32 if "cifar" in name else 128)
    for copy, out in ((archive, "a"), ("official", "b")):
        assert cli.json("prepare", name, "--from", copy, "--out", out)["fingerprint"] == result["fingerprint"]


def test_cifar_planes_and_labels_are_read_and_its_test_batch_held_out(cli):
    dataset = Dataset(Path(cli.json("prepare", "cifar10", "--from", lay_out("cifar10", Path("c")))["path"]))
    assert dataset.manifest.held_out == 3
    assert (dataset.pixels()[-1] == PLANES[0].reshape(3, 32, 32).transpose(1, 2, 0)).all()


def test_a_cifar_pickle_cannot_run_code(cli):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    root = lay_out("cifar10", Path("c"))
    (root / "cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(MakesAFolder()))
    assert "mkdir" in cli.refusal("prepare", "cifar10", "--from", root)
    assert not Path("ran").exists()


def test_a_failed_download_says_what_to_get_and_where_to_put_it(cli, serve):
    archive = serve("cub")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:-1])
    assert "wrong checksum" in cli.refusal("prepare", "cub", status=1)
    archive.unlink()
    message, place = cli.refusal("prepare", "cub", status=1), Path("data/downloads/CUB_200_2011.tgz").absolute()
    assert NAMED_SETS["cub"].origin.url in message
    assert str(place) in message
    assert list(place.parent.iterdir()) == []
    place.write_bytes(whole)
    assert cli.json("prepare", "cub")["images"] == 6


def test_the_demo_needs_no_download(cli):
    result = cli.json("prepare", "demo")
    assert (list(result["classes"].values()), result["channels"], result["resolution"]) == ([100] * 10, 1, 32)


def test_prepare_makes_exactly_what_the_recipe_trains_on(cli, serve):
    archive = serve("food101", classes=22)
    prepared = cli.json("prepare", "food101", "--classes", 20, "--per-class", 100)
    archive.unlink()
    shutil.rmtree("data/downloads")
    cli.json("train-gan", "--recipe", "recipes/food101.toml", "--kimg", 0.004, *TINY_GAN)
    assert [str(path) for path in Path("data").iterdir()] == [prepared["path"]]


def test_a_recipe_downloads_and_prepares_its_own_dataset(cli, serve):
    serve("animalface")
    cli.json("prepare", "animalface", "--resolution", 16)
    result = cli.json("train-gan", "--recipe", "recipes/animalface.toml", "--kimg", 0.004, *TINY_GAN)
    assert result["run"] == str(Path("runs/animalface"))
    assert Dataset(Path("data/animalface-128px")).manifest.images == 6
