"""Fetching a file once, whole and checked."""

import http.client
import os
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tcgan.errors import InputError, UnavailableError
from tcgan.system import progress
from tcgan.system.storage import file_digest, replacing

TIMEOUT_SECONDS = 20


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
    with replacing(path) as draft:
        try:
            _save(url, draft, remote.name)
        except (OSError, http.client.HTTPException) as error:
            raise UnavailableError(f"Could not download {url}: {error}.", remedy) from None
        if not remote.matches(draft):
            raise UnavailableError(f"{url} arrived with the wrong checksum.", remedy)
    return path


def _save(url: str, path: Path, name: str) -> None:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page")
        size = response.length
        with progress.task(f"Downloading {name}", size) as update:
            while chunk := response.read(2**20):
                file.write(chunk)
                update(file.tell(), f"{file.tell() / 1e6:,.0f} MB")
        if size is not None and file.tell() < size:
            raise OSError(f"it ended after {file.tell():,} of {size:,} bytes")
