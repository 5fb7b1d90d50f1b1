"""CelebA, LSUN and ImageNet: read an image at a time, and cropped as the diffusion literature crops them."""

import io
import logging
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from PIL import Image

from tcgan.data.dataset import DOWNLOADS
from tcgan.data.decode import centre, cropped
from tcgan.data.formats import IMAGE_SUFFIXES, suffix_of
from tcgan.data.layout import Item, Reading, class_folders
from tcgan.data.sources import DAMAGE, Source, UnreadableError, read_bytes, tar_entries, unpacked
from tcgan.errors import InputError
from tcgan.system import progress
from tcgan.system.download import Remote, fetch

log = logging.getLogger(__name__)

CROP_LIST = Remote("https://github.com/NVlabs/FUNIT/raw/master/datasets/animalface_coordinates.txt")
_CELEBA_TRAINING_IMAGES = 162_770
_CELEBA_SIZE = (178, 218)
_CELEBA_CROP = (25, 57, 153, 185)
_READS_A_MAPPING = 2000
_CROP_NAME = re.compile(r"\.JPEG_(-?\d+)_(-?\d+)_(-?\d+)_(-?\d+)\.jpg$")


def _named(source: Source, wanted: str) -> str | None:
    return next((name for name in source.names if name.rpartition("/")[2] == wanted), None)


def _images(source: Source) -> list[str]:
    return [name for name in source.names if suffix_of(name) in IMAGE_SUFFIXES]


def celeba(source: Source) -> Reading:
    """The official validation and test images, which follow the training images in number, are held out."""
    later = set()
    if partition := _named(source, "list_eval_partition.txt"):
        rows = map(str.split, read_bytes(source.fetch(partition)).decode(errors="replace").splitlines())
        later = {row[0].partition(".")[0] for row in rows if row[1:] in (["1"], ["2"])}

    def item(name: str) -> Item:
        number = name.rpartition("/")[2].partition(".")[0]
        return Item(name, "", number in later or (number.isdecimal() and int(number) > _CELEBA_TRAINING_IMAGES))

    def framing(name: str, image: Image.Image, side: int) -> Image.Image:
        if image.size != _CELEBA_SIZE:
            raise UnreadableError("not one of CelebA's aligned images, of 178 × 218 px")
        return image.crop(_CELEBA_CROP).resize((side, side), Image.Resampling.BILINEAR)

    return source._replace(framing=framing), list(map(item, _images(source)))


def _shorter_side_to(image: Image.Image, side: int, resampling: Image.Resampling) -> Image.Image:
    width, height = (round(length * side / min(image.size)) for length in image.size)
    return centre(image.resize((width, height), resampling), (side, side))


class _Database:
    """An LMDB database, mapped anew from time to time so that the pages read are let go."""

    def __init__(self, file: Path) -> None:
        try:
            import lmdb
        except ImportError:
            raise InputError("LSUN needs tcgan's lsun extra.", "Run: pip install lmdb") from None
        self._open = partial(lmdb.open, str(file), subdir=False, readonly=True, lock=False, readahead=False)
        self._reads = 0
        try:
            self._environment = self._open()
            if file.stat().st_size < (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]:
                self.close()
                raise lmdb.Error("it is cut short")
        except lmdb.Error as error:
            raise InputError(f"data.mdb is not a whole LMDB database ({error}).", "Download it again.") from None

    def keys(self) -> Iterator[bytes]:
        with self._environment.begin() as transaction:
            yield from transaction.cursor().iternext(values=False)

    def get(self, key: bytes) -> bytes:
        if self._reads % _READS_A_MAPPING == 0:
            self.close()
            self._environment = self._open()
        self._reads += 1
        with self._environment.begin() as transaction:
            return transaction.get(key, b"")

    def close(self) -> None:
        self._environment.close()


def lsun(source: Source) -> Reading:
    def framing(name: str, image: Image.Image, side: int) -> Image.Image:
        return _shorter_side_to(image, side, Image.Resampling.BOX)

    if (member := _named(source, "data.mdb")) is None:  # exported as files
        return source._replace(framing=framing), list(map(Item, _images(source)))
    file = source.path / member
    if not source.path.is_dir():  # LMDB maps a file, so it cannot be read inside an archive
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        file = Path(
            source.cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".draft-", dir=DOWNLOADS)), "data.mdb"
        )
        with progress.task("Unpacking the database", None), source.stream(member) as packed, file.open("wb") as copy:
            shutil.copyfileobj(packed, copy)
    database = _Database(file)
    source.cleanup.callback(database.close)
    names = [key.decode("latin1") for key in database.keys()]  # noqa: SIM118
    source = source._replace(names=names, fetch=lambda name: io.BytesIO(database.get(name.encode("latin1"))))
    return source._replace(framing=framing), list(map(Item, names))


def _with_class_tars_opened(source: Source) -> Source:
    """ImageNet comes as a tar that holds a tar for each class."""
    tars = [name for name in source.names if re.search(r"(^|/)n\d{8}\.tar$", name)]
    places: dict[str, tuple[str, int, int]] = {}
    with progress.task("Listing the classes", len(tars)) as update:
        for done, tar in enumerate(tars, start=1):
            try:
                with source.stream(tar) as file, tarfile.open(fileobj=file, mode="r:") as archive:
                    for info in filter(tarfile.TarInfo.isfile, tar_entries(archive)):
                        places[f"{tar[-13:-4]}/{info.name.rpartition('/')[2]}"] = tar, info.offset_data, info.size
            except (*DAMAGE, UnreadableError) as error:
                raise InputError(f"{tar} in {source.path} is not a whole tar ({error}).", "Get it again.") from None
            update(done)

    def read(name: str) -> IO[bytes]:
        tar, offset, size = places[name]
        with source.stream(tar) as file:
            file.seek(offset)
            return io.BytesIO(file.read(size))

    return (
        source._replace(names=places, fetch=lambda name: unpacked(partial(read, name), places[name][2]))
        if tars
        else source
    )


def imagenet(source: Source) -> Reading:
    def framing(name: str, image: Image.Image, side: int) -> Image.Image:
        while min(image.size) >= 2 * side:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        return _shorter_side_to(image, side, Image.Resampling.BICUBIC)

    return class_folders(_with_class_tars_opened(source)._replace(framing=framing), under="train")


def carnivores(source: Source) -> Reading:
    """FUNIT's crops of ImageNet, named as FUNIT names them; or a copy that is cropped already."""
    if any(map(_CROP_NAME.search, source.names)):
        return class_folders(source)
    own_list = _named(source, CROP_LIST.name)
    listing = read_bytes(source.fetch(own_list) if own_list else fetch(CROP_LIST, DOWNLOADS))
    boxes: dict[str, list[str]] = {}
    for number, row in enumerate(map(str.split, listing.decode(errors="replace").splitlines()), start=1):
        if row and not _CROP_NAME.search(f"{'_'.join(row)}.jpg"):
            raise InputError(
                f"Line {number} of {CROP_LIST.name} is not a path and a box.", f"Get {CROP_LIST.url} again."
            )
        if row:
            boxes.setdefault(row[0].rpartition("/")[2], []).append("_".join(row[1:]))
    whole = _with_class_tars_opened(source)
    photographs = {f"{name}_{box}.jpg": name for name in whole.names for box in boxes.pop(name.rpartition("/")[2], ())}
    if boxes and photographs:
        log.warning("%s photographs of the crop list are not in %s.", f"{len(boxes):,}", source.path)

    def framing(name: str, image: Image.Image, side: int) -> Image.Image:
        box: Any = tuple(map(int, _CROP_NAME.findall(name)[0]))
        if box[2] <= box[0] or box[3] <= box[1]:
            raise UnreadableError("its box is empty")
        return cropped(image.crop(box), (side, side))

    crops = whole._replace(names=photographs, fetch=lambda name: whole.fetch(photographs[name]), framing=framing)
    return class_folders(crops)
