"""Folders, zips and tars behind one interface. Archives are read in place and never extracted."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan import progress
from tcgan.errors import InputError
from tcgan.storage import is_litter

MOST_MEMBER_BYTES = 2**30
MANIFEST = "tcgan-dataset.json"
RUN_RECORD = "tcgan-run.json"
_DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError)

Content = Path | io.BytesIO | np.ndarray


class UnreadableError(Exception):
    """One file cannot be used; the message says why."""


class Source(NamedTuple):
    path: Path
    stamps: dict[str, str]  # by file, in the order that is cheapest to read; a stamp changes with its file
    fetch: Callable[[str], Content]


def read_bytes(content: Content) -> bytes:
    assert not isinstance(content, np.ndarray)
    return content.read_bytes() if isinstance(content, Path) else content.getvalue()


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    if path.is_dir():
        yield Source(path, dict(_walk(path)), lambda name: path / name)
        return
    if not path.is_file():
        raise InputError(f"{path} does not exist.", "Give the path of a folder of images, a zip or a tar.")
    try:
        # A tar may end with a zip among its members, so its own signature is asked first.
        archive = tarfile.open(path) if tarfile.is_tarfile(path) else zipfile.ZipFile(path)  # noqa: SIM115
        members = dict(_tar_members(archive) if isinstance(archive, tarfile.TarFile) else _zip_members(archive))
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a whole zip or tar ({error}).",
            "Copy or download it again, or give a folder of images.",
        ) from None

    def fetch(name: str) -> Content:
        member = members[name]
        if member.size > MOST_MEMBER_BYTES:
            raise UnreadableError(f"larger than {MOST_MEMBER_BYTES // 2**30} GiB")
        try:
            return io.BytesIO(member.read())
        except _DAMAGE as error:
            raise UnreadableError(f"cannot be unpacked ({error})") from None

    with archive:
        wanted = (name for name in members if not any(is_litter(p) for p in name.split("/") if p != ".."))
        yield Source(path, {name: members[name].stamp for name in wanted}, fetch)


def _walk(root: Path) -> Iterator[tuple[str, str]]:
    """Follow links, but enter no folder twice, and none that tcgan wrote."""
    entered, pending = set(), [root]
    linked: list[Path] = []  # last, so that a folder keeps its real name
    while pending or linked:
        folder = (pending or linked).pop()
        if folder.resolve() in entered:
            continue
        entered.add(folder.resolve())
        entries = sorted((e for e in os.scandir(folder) if not is_litter(e.name)), key=lambda e: e.name)
        if any(entry.name in (MANIFEST, RUN_RECORD) for entry in entries):
            continue
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        for entry in entries:
            if os.path.isdir(entry):  # noqa: PTH112
                (linked if entry.is_symlink() else pending).append(Path(entry))
            elif os.path.isfile(entry):  # noqa: PTH113
                yield prefix + entry.name, f"{entry.stat().st_size}:{entry.stat().st_mtime_ns}"
            elif entry.is_symlink():
                yield prefix + entry.name, "broken link"


class _Member(NamedTuple):
    size: int
    stamp: str
    read: Callable[[], bytes]


def _normal(name: str) -> str:
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", "."))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so."""
    with suppress(UnicodeError):
        return info.filename if info.flag_bits & 0x800 else info.filename.encode("cp437").decode()
    return info.filename


def _zip_members(archive: zipfile.ZipFile) -> Iterator[tuple[str, _Member]]:
    for info in archive.infolist():
        if not info.filename.endswith(("/", "\\")):

            def read(info: zipfile.ZipInfo = info) -> bytes:
                return archive.read(info)

            yield _normal(_zip_name(info)), _Member(info.file_size, str(info.CRC), read)


def _tar_members(archive: tarfile.TarFile) -> Iterator[tuple[str, _Member]]:
    with progress.task("Listing the archive", None) as update:
        for count, info in enumerate(archive):
            update(count, f"{count:,} files")
            if not info.isdir():

                def read(info: tarfile.TarInfo = info) -> bytes:
                    file = archive.extractfile(info) if info.isfile() else None
                    if file is None:
                        raise UnreadableError("a link, not a file")
                    return file.read()

                yield _normal(info.name), _Member(info.size, f"{info.size}:{info.mtime}", read)
