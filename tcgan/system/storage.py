"""Writing files safely, naming them, and reading versioned records."""

import csv
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self

import filelock
import platformdirs
from pydantic import BaseModel, ValidationError

from tcgan.errors import InputError, NewerFormatError, TakenError

# Each of these files marks a folder as tcgan's own.
DATASET_RECORD = "tcgan-dataset.json"
RUN_RECORD = "tcgan-run.json"
STUDY_RECORD = "tcgan-study.json"
OWN_PICTURES = ".tcgan"

_FORMULA_STARTS = ("=", "+", "-", "@")
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class _Version(BaseModel):
    format_version: int = 1


class Record(_Version):
    """The JSON part of a stored format. Fields that a later version adds have defaults, so earlier ones still parse."""

    VERSION: ClassVar[int] = 1

    def model_post_init(self, context: Any) -> None:
        self.format_version = self.VERSION

    @classmethod
    def parse(cls, text: str | bytes, origin: Path) -> Self:
        try:
            version = _Version.model_validate_json(text).format_version
            if version > cls.VERSION:
                raise NewerFormatError(
                    f"{origin} has format version {version}; this tcgan reads up to {cls.VERSION}.",
                    "Upgrade tcgan.",
                )
            return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"])) or "contents"
            raise InputError(
                f"{origin} is damaged, or tcgan did not write it ({where}: {fault['msg']}).",
                "Restore it from a copy, or make it again.",
            ) from None

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    def write(self, path: Path) -> None:
        with replacing(path) as draft:
            draft.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write to, which then takes `path`'s place in one step. A `durable` file survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    try:
        draft.touch()
        permissions = draft.stat().st_mode
        yield draft
        draft.chmod(permissions)  # safetensors ignores the umask
        if durable:
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def publishing(out: Path, marker: str, overwrite: bool = False) -> Iterator[Path]:
    """Yield a folder to fill, which then becomes `out`. The file `marker` says that it is whole."""
    draft = _draft_of(out.absolute())
    draft.mkdir(parents=True)
    try:
        yield draft
        if not out.exists():
            with suppress(OSError):  # it fails if another command has just published there
                draft.rename(out)
                return
        if not overwrite and (out / marker).exists():
            raise TakenError(f"Another command has just written {out}.", "Choose another --out.")
        # The marker goes first and returns last, so a half-replaced folder is never taken for whole.
        (out / marker).unlink(missing_ok=True)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == marker):
            shutil.move(path, out / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".draft-{secrets.token_hex(4)}{path.suffix}")


def write_beside(path: Path, data: bytes) -> Path:
    """Write to `path`, or to `path`-2 and so on if other contents are there, and give the file that holds `data`."""
    names = (name.with_name(name.name + path.suffix) for name in numbered(path.with_suffix("")))
    free = next(name for name in names if not name.exists() or name.read_bytes() in (data, b""))
    with replacing(free) as draft:
        draft.write_bytes(data)
    return free


@contextmanager
def holding(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Lock a folder, and yield whether that worked. The system releases it if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    with suppress(filelock.Timeout):
        lock.acquire(blocking=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Lock the first of `path`, `path-2` and so on that is vacant, so that no other command takes the same one."""
    for folder in filter(is_vacant, numbered(path)):
        with holding(folder) as is_held:
            if is_held and is_vacant(folder):
                yield folder
                return


def mark_as_own(folder: Path) -> None:
    """Make a folder for pictures that must never be taken for training images."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OWN_PICTURES).touch()


def is_vacant(path: Path) -> bool:
    """Whether a new folder can go here without covering anything."""
    return not path.exists() or (path.is_dir() and all(is_junk(item.name) for item in path.iterdir()))


def check_new(*paths: Path) -> None:
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists.", "Choose another --out, or remove it.")


def is_junk(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name.lower() in {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


def numbered(path: Path) -> Iterator[Path]:
    """Yield `path`, `path-2`, `path-3`, and so on."""
    yield path
    for number in count(2):
        yield path.with_name(f"{path.name}-{number}")


def file_name(text: str) -> str:
    """Turn a user's text into one harmless path component."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", text.encode()[:120].decode(errors="ignore"))
    return f"_{name}" if not name or _RESERVED_ON_WINDOWS.match(name) else name


def file_names(texts: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Turn texts into file names that are distinct even on a file system that ignores case."""
    names = []
    used = set(taken)
    for text in texts:
        name = next(p.name for p in numbered(Path(file_name(text))) if p.name.casefold() not in used)
        used.add(name.casefold())
        names.append(name)
    return names


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def csv_path(path: str) -> str:
    """A relative path that still opens, but that a spreadsheet does not take for a formula."""
    return f"./{path}" if path.lstrip().startswith(_FORMULA_STARTS) else path


def harmless_cell(cell: Any) -> Any:
    """Text that a spreadsheet would run gets an apostrophe in front."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(harmless_cell, row) for row in rows)


def finite_json(value: Any) -> str:
    """JSON in which NaN and the infinities are null, and paths are strings."""
    plain = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(plain)


def cache_folder() -> Path:
    return Path(os.environ.get("TCGAN_CACHE") or platformdirs.user_cache_dir("tcgan"))
