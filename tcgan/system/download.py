"""Fetching a file once, whole and checked."""

import os
import shutil
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

import filelock

from tcgan.errors import InputError, UnavailableError
from tcgan.system import progress
from tcgan.system.storage import cache_folder, digest, file_digest

if TYPE_CHECKING:
    import requests

TIMEOUT_SECONDS = 20
_RETRIES = 4


class Remote(NamedTuple):
    """A file to download."""

    url: str
    checksum: str = ""  # "md5:…" or "sha256:…", possibly only the digest's start

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        if not self.checksum:
            return True
        algorithm, _, expected = self.checksum.partition(":")
        return file_digest(path, algorithm).startswith(expected)


def fetch(remote: Remote, folder: Path, alternative: str = "") -> Path:
    """The file's path in `folder`, downloading it if it is not there. TCGAN_MIRROR replaces its origin."""
    path = folder / remote.name
    remedy = f"Get {remote.url} and put it at {path.absolute()}{alternative}."
    if path.exists():
        if not remote.matches(path):
            raise InputError(f"{path} does not have the expected checksum ({remote.checksum}).", remedy)
        return path
    mirror = os.environ.get("TCGAN_MIRROR")
    url = f"{mirror.rstrip('/')}/{remote.name}" if mirror else remote.url
    folder.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".{path.name}.part")
    with filelock.FileLock(cache_folder() / "locks" / digest(str(path.resolve()))[:32]):
        if path.exists():  # another command got it meanwhile
            return fetch(remote, folder, alternative)
        try:
            _save(url, part, remote.name)
        except OSError as error:
            if part.exists() and not part.stat().st_size:
                part.unlink()
            raise UnavailableError(f"Could not download {url}: {error}.", remedy) from None
        if not remote.matches(part):
            part.unlink()
            raise UnavailableError(f"{url} arrived with the wrong checksum.", remedy)
        part.replace(path)
    return path


def _save(url: str, part: Path, name: str) -> None:
    """Fill `part` from where an earlier attempt left it, and try again for as long as attempts get further."""
    if url.startswith("file:"):
        shutil.copyfile(url2pathname(urlsplit(url).path), part)
        return None
    import requests  # which would delay every command

    part.touch()
    retries = requests.adapters.Retry(
        _RETRIES, connect=0, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504)
    )
    with requests.Session() as session:
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retries))
        while True:
            had = part.stat().st_size
            try:
                return _continue(session, url, part, name)
            except requests.ConnectionError, requests.exceptions.ChunkedEncodingError:
                if part.stat().st_size <= had:
                    raise


def _continue(session: requests.Session, url: str, part: Path, name: str) -> None:
    headers = {"Range": f"bytes={part.stat().st_size}-", "Accept-Encoding": "identity"}
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and part.stat().st_size:
            part.write_bytes(b"")  # it is no part of this file
            return _continue(session, url, part, name)
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise OSError("the server sent a web page")
        with part.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
            length = response.headers.get("Content-Length")
            with progress.task(f"Downloading {name}", file.tell() + int(length) if length else None) as update:
                for chunk in response.iter_content(2**16):
                    file.write(chunk)
                    update(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
    return None
