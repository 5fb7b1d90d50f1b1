"""The datasets that tcgan knows by name, and their official layouts."""

import io
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tcgan.data import large_sets
from tcgan.data.layout import Item, Reading, class_folders
from tcgan.data.sources import Source, UnreadableError, read_bytes
from tcgan.errors import InputError
from tcgan.system.download import Remote

DEMO_FOLDER = Path(__file__).parent / "demo"
_DEMO_CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot")


class ByHand(NamedTuple):
    """A file that only a person can fetch."""

    name: str
    site: str


class NamedSet(NamedTuple):
    """Where a public dataset comes from, its usual size, and how its layout is read."""

    origin: Remote | ByHand | Path
    resolution: int
    read: Callable[[Source], Reading]


def _in_memory(source: Source, images: dict[Item, np.ndarray]) -> Reading:
    by_name = {item.file: pixels for item, pixels in images.items()}
    return source._replace(names=by_name, fetch=by_name.__getitem__), list(images)


def _demo(source: Source) -> Reading:
    """Read the demo's sheet of 28 px images, a class to a row, and pad them to 32 px."""
    with Image.open(io.BytesIO(read_bytes(source.fetch("fashion-mnist.png")))) as sheet:
        tiles = np.asarray(sheet).reshape(len(_DEMO_CLASSES), 28, -1, 28).swapaxes(1, 2)
    images = {
        Item(f"{label}/{index:03}.png", label): np.pad(tile, 2)
        for label, row in zip(_DEMO_CLASSES, tiles, strict=True)
        for index, tile in enumerate(row)
    }
    return _in_memory(source, images)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        wanted = module.replace("numpy.core", "numpy._core"), name
        if wanted in {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }:
            return super().find_class(*wanted)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _cifar(source: Source, meta: str, names_key: str, labels_key: str) -> Reading:
    def load(name: str) -> dict[str, Any]:
        contents = _ArrayUnpickler(io.BytesIO(read_bytes(source.fetch(name))), encoding="latin1").load()
        return {key.decode() if isinstance(key, bytes) else key: value for key, value in contents.items()}

    files = {name.rpartition("/")[2]: name for name in source.names}
    if meta not in files:
        return class_folders(source)
    images = {}
    try:
        classes = [name.decode() if isinstance(name, bytes) else name for name in load(files[meta])[names_key]]
        for stem, name in files.items():
            if stem.startswith(("data_batch_", "test_batch")) or stem in ("train", "test"):
                batch = load(name)
                planes = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                for index, (pixels, label) in enumerate(zip(planes, batch[labels_key], strict=True)):
                    images[Item(f"{stem}/{index:05}.png", classes[label], stem.startswith("test"))] = pixels
    except (pickle.UnpicklingError, UnreadableError, EOFError, LookupError, ValueError, AttributeError) as error:
        raise InputError(
            f"{source.path} does not hold CIFAR batches: {error}.", "Use the official Python version."
        ) from None
    return _in_memory(source, images)


_IMAGENET = ByHand("ILSVRC2012_img_train.tar", "https://image-net.org")
NAMED_SETS = {
    "food101": NamedSet(
        Remote("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "md5:85eeb15f3717b99a5da872d97d918f87"),
        128,
        partial(class_folders, under="images"),
    ),
    "cub": NamedSet(
        Remote(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            "md5:97eceeb196236b17998738112f37df78",
        ),
        128,
        partial(class_folders, under="images"),
    ),
    "animalface": NamedSet(
        Remote("https://vcla.stat.ucla.edu/people/zhangzhang-si/HiT/AnimalFace.zip"),
        128,
        partial(class_folders, under="Image", without="Natural"),
    ),
    "carnivores": NamedSet(
        Remote("https://github.com/mshahbazi72/transitional-cGAN/raw/main/datasets/ImageNet_Carnivores_20_100.tar"),
        128,
        class_folders,
    ),
    "cifar10": NamedSet(
        Remote("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"),
        32,
        partial(_cifar, meta="batches.meta", names_key="label_names", labels_key="labels"),
    ),
    "cifar100": NamedSet(
        Remote("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"),
        32,
        partial(_cifar, meta="meta", names_key="fine_label_names", labels_key="fine_labels"),
    ),
    "celeba": NamedSet(
        ByHand("img_align_celeba.zip", "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html"), 64, large_sets.celeba
    ),
    "bedroom": NamedSet(Remote("http://dl.yf.io/lsun/scenes/bedroom_train_lmdb.zip"), 64, large_sets.lsun),
    "imagenet": NamedSet(_IMAGENET, 64, large_sets.imagenet),
    "carnivores-all": NamedSet(_IMAGENET, 128, large_sets.carnivores),
    "demo": NamedSet(DEMO_FOLDER, 32, _demo),
}
