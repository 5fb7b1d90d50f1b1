"""Folders, zips and tars behind one interface. Archives are read in place and never extracted."""

import errno
import hashlib
import io
import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
from PIL import Image

from tcgan.errors import InputError
from tcgan.system import progress
from tcgan.system.storage import DATASET_RECORD, OWN_PICTURES, RUN_RECORD, STUDY_RECORD, is_junk

MOST_MEMBER_BYTES = 2**30
MOST_FILES = 10_000_000
MOST_NESTING = 64
MOST_EXPANSION = 200  # of an archive that unpacks to more than ANY_EXPANSION_BYTES
ANY_EXPANSION_BYTES = 2**32
ARRAY_SUFFIXES = ".npy", ".npz"
TABLE_SUFFIXES = ".parquet", ".arrow"
NAME_ENCODING = "Name theirs with --encoding: cp932 (Japanese), gbk, big5, cp949 (Korean), cp866 (Cyrillic) or cp850."
_MOST_BYTES_IN_MEMORY = 2**22
_OWN_FOLDERS = (DATASET_RECORD, RUN_RECORD, STUDY_RECORD, OWN_PICTURES)
DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)

Content = Path | IO[bytes] | np.ndarray
Framing = Callable[[str, Image.Image, int], Image.Image]  # from a file's name, its image and a side to a square


class UnreadableError(Exception):
    """One file cannot be used; the message says why."""


class Source(NamedTuple):
    """The files of a folder or an archive, by their relative paths."""

    path: Path
    names: Collection[str]  # in the order that is cheapest to read
    fetch: Callable[[str], Content]
    stream: Callable[[str], IO[bytes]]  # a file of any size
    stamp: str  # changes with the files
    cleanup: ExitStack  # closes with the source
    framing: Framing | None = None  # a dataset's own way to crop and resize
    guessed_names: Collection[str] = ()  # of a zip's folders, whose encoding it does not state


def read_bytes(content: Content) -> bytes:
    assert not isinstance(content, np.ndarray)
    if isinstance(content, Path):
        return content.read_bytes()
    with content:
        return content.read()


def local_file(source: Source, name: str) -> Path:
    """A path of one of the source's files, for a reader that maps it or jumps about in it."""
    if source.path.is_dir():
        return source.path / name
    if source.path.suffix.lower() in ARRAY_SUFFIXES + TABLE_SUFFIXES:
        return source.path
    with source.stream(name) as packed:
        return scratch_copy(source, packed)


def scratch_copy(source: Source, stream: IO[bytes]) -> Path:
    path = Path(source.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "copy")
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return path


class _Listing:
    """Counts files against the limits, and sums a stamp that does not depend on their order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = 0
        self.size = 0
        self.stamp = 0
        self.most_bytes = max(MOST_EXPANSION * path.stat().st_size, ANY_EXPANSION_BYTES) if path.is_file() else None

    def add(self, name: str, size: int, version: float) -> None:
        self.files = self.files + 1
        self.size = self.size + size
        self.stamp += int.from_bytes(hashlib.blake2b(ascii((name, size, version)).encode(), digest_size=16).digest())
        if self.files > MOST_FILES:
            raise InputError(f"{self.path} holds more than {MOST_FILES:,} files.", "Give a part of it.")
        if name.count("/") > MOST_NESTING:
            raise InputError(f"{self.path} nests folders more than {MOST_NESTING} deep.", "Move the images up.")
        if self.most_bytes and self.size > self.most_bytes:
            raise InputError(
                f"{self.path} unpacks to more than {MOST_EXPANSION} times its size.",
                "If you trust it, unpack it and give the folder.",
            )


@contextmanager
def open_source(path: Path, encoding: str | None = None, is_archive: bool = False) -> Iterator[Source]:
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} does not exist.", "Give the path of a folder of images, a zip or a tar.")
    listing = _Listing(path)
    with ExitStack() as cleanup:
        if path.is_dir():
            names = list(_walk(path, listing))
            yield Source(path, names, path.joinpath, lambda name: (path / name).open("rb"), str(listing.stamp), cleanup)
            return
        if path.suffix.lower() in ARRAY_SUFFIXES + TABLE_SUFFIXES and not is_archive:
            listing.add(path.name, path.stat().st_size, path.stat().st_mtime_ns)
            yield Source(path, [path.name], lambda _: path, lambda _: path.open("rb"), str(listing.stamp), cleanup)
            return
        try:
            # A tar may end with a zip among its members, so its own signature is asked first.
            is_tar = tarfile.is_tarfile(path)
            archive = _Tar(path, cleanup, listing) if is_tar else _Zip(path, cleanup, listing, encoding)
        except DAMAGE as error:
            if path.suffix and not re.search(r"\.(zip|npz|tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", path.name.lower()):
                raise InputError(
                    f"A {path.suffix} file is not supported as a source.",
                    "Give a folder of images, a zip, a tar, or a .npy, .npz or .parquet file.",
                ) from None
            raise InputError(
                f"{path} is not a whole zip or tar ({error}).",
                "Copy or download it again, or give a folder of images.",
            ) from None

        def fetch(name: str) -> Content:
            return unpacked(lambda: archive.stream(name), archive.size(name))

        guessed = archive.guessed if isinstance(archive, _Zip) else ()
        yield Source(path, archive.members.keys(), fetch, archive.stream, str(listing.stamp), cleanup, None, guessed)


def unpacked(stream: Callable[[], IO[bytes]], size: int) -> IO[bytes]:
    """A copy that another thread can read. Many wait at once, so a large one waits on the disk."""
    if size > MOST_MEMBER_BYTES:
        raise UnreadableError(f"larger than {MOST_MEMBER_BYTES // 2**30} GiB")
    try:
        with stream() as member:
            if size <= _MOST_BYTES_IN_MEMORY:
                return io.BytesIO(member.read(size))
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(member, copy)
            copy.seek(0)
            return copy
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise UnreadableError(f"cannot be unpacked ({error})") from None


def _walk(root: Path, listing: _Listing) -> Iterator[str]:
    """Follow links, but enter no folder twice, and none that tcgan wrote."""
    entered = set()
    pending = [root]
    linked: list[Path] = []  # last, so that a folder keeps its real name
    while pending or linked:
        folder = (pending or linked).pop()
        if folder.resolve() in entered or any((folder / own).exists() for own in _OWN_FOLDERS):
            continue
        entered.add(folder.resolve())
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        for name in sorted(name for name in os.listdir(folder) if not is_junk(name)):  # noqa: PTH208
            try:
                status = os.stat(f"{folder}/{name}")  # noqa: PTH116
            except OSError:  # a broken link, which decoding then reports
                yield prefix + name
                continue
            if stat.S_ISDIR(status.st_mode):
                (linked if (folder / name).is_symlink() else pending).append(folder / name)
            elif stat.S_ISREG(status.st_mode):
                listing.add(prefix + name, status.st_size, status.st_mtime_ns)
                yield prefix + name


def _wanted_name(name: str) -> str:
    """The name with forward slashes, or "" for litter."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    return "" if any(is_junk(part) for part in parts if part != "..") else "/".join(parts)


class _Zip:
    def __init__(self, path: Path, cleanup: ExitStack, listing: _Listing, encoding: str | None) -> None:
        self.archive = cleanup.enter_context(zipfile.ZipFile(path))
        self.guessed: set[str] = set()
        self.members: dict[str, zipfile.ZipInfo] = {}
        for info in self.archive.infolist():
            written = info.filename
            # macOS and Linux write UTF-8 names without the flag that says so. Windows writes its own code page.
            if not info.flag_bits & 0x800 and not written.isascii():
                try:
                    written = info.orig_filename.encode("cp437").decode(encoding or "utf-8")
                except UnicodeError:
                    if encoding:
                        raise InputError(f"The names in {path} are not {encoding}.", NAME_ENCODING) from None
                    self.guessed.update(part for part in _wanted_name(written).split("/")[:-1] if not part.isascii())
            if (name := _wanted_name(written)) and not written.endswith(("/", "\\")):
                listing.add(name, info.file_size, info.CRC)
                self.members[name] = info

    def size(self, name: str) -> int:
        return self.members[name].file_size

    def stream(self, name: str) -> IO[bytes]:
        return self.archive.open(self.members[name])


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, and so would drop the rest without a word."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(error) from None


def tar_entries(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yield a tar's entries without tarfile's own list of them, which for a million files takes half a gigabyte."""
    archive.tarinfo = _Header
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        yield info


def tar_part(archive: tarfile.TarFile, offset: int, size: int) -> IO[bytes]:
    info = tarfile.TarInfo()
    info.offset_data = offset
    info.size = size
    return tarfile.ExFileObject(archive, info)


class _Tar:
    def __init__(self, path: Path, cleanup: ExitStack, listing: _Listing) -> None:
        self.archive = cleanup.enter_context(tarfile.open(path))  # noqa: SIM115
        self.members: dict[str, tuple[int, int] | None] = {}  # each plain file's offset and size
        with progress.task("Listing the archive", None) as update:
            for info in tar_entries(self.archive):
                name = _wanted_name(info.name)
                listing.add(name, info.size, info.mtime)
                if name and not info.isdir():
                    self.members[name] = (info.offset_data, info.size) if info.isfile() and not info.sparse else None
                update(listing.files, f"{listing.files:,} files")

    def size(self, name: str) -> int:
        return (self.members[name] or (0, 0))[1]

    def stream(self, name: str) -> IO[bytes]:
        if not (place := self.members[name]):
            raise UnreadableError("a link or a special file")
        return tar_part(self.archive, *place)
