"""A dataset's latents. Each image is encoded once, and cached by its content."""

import hashlib
import logging
import sqlite3
import tempfile
from collections.abc import Sequence
from contextlib import closing
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor

from tcgan.config.shape import ImageShape
from tcgan.data.dataset import read_rows
from tcgan.models.latents.autoencoder import Autoencoder
from tcgan.models.latents.views import PARAMETERS, reframed
from tcgan.system import progress, ranks
from tcgan.system.device import upload
from tcgan.system.storage import cache_folder, digest
from tcgan.training.batches import FRAMING, IMAGE

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_IMAGES_A_PROCESS = 16  # between two writes to the cache, so a stop loses no more than these


class StoredPlane:
    """Stored arrays (views, N, …). The first views are the images and, where it is used, their mirror image."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def take(self, rows: np.ndarray, views: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(self.values[views, rows])).float()


class _Cache:
    """Latents by their image's hash. A cache that cannot be used costs time, and never the run."""

    def __init__(self, protocol: str) -> None:
        self.path = cache_folder() / "latents" / f"{digest([_CACHE_VERSION, protocol])[:32]}.sqlite"
        self.is_usable = True

    def _execute(self, statement: str, rows: Sequence[tuple[bytes, ...]]) -> list[tuple[bytes] | None]:
        if self.is_usable:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                    database.execute("CREATE TABLE IF NOT EXISTS latents (image BLOB PRIMARY KEY, latent BLOB)")
                    return [database.execute(statement, row).fetchone() for row in rows]
            except (OSError, sqlite3.Error) as error:
                log.warning("Latents cannot be cached in %s: %s. TCGAN_CACHE names another folder.", self.path, error)
                self.is_usable = False
        return [None] * len(rows)

    def find(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        found = self._execute("SELECT latent FROM latents WHERE image = ?", [(key,) for key in keys])
        return {key: row[0] for key, row in zip(keys, found, strict=True) if row}

    def add(self, latents: dict[bytes, bytes]) -> None:
        self._execute("INSERT OR REPLACE INTO latents VALUES (?, ?)", list(latents.items()))


def _key(image: np.ndarray) -> bytes:
    return hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()


def _encode(autoencoder: Autoencoder, images: Sequence[np.ndarray]) -> list[bytes]:
    tensors = (torch.tensor(image.copy()).permute(2, 0, 1)[None] / 127.5 - 1 for image in images)
    return [autoencoder.encode(tensor).half().cpu().numpy().tobytes() for tensor in tensors]


def _latents_of(autoencoder: Autoencoder, cache: _Cache, images: np.ndarray) -> bytes:
    """Look up the images' latents, and share the encoding of any others among the processes."""
    keys = [_key(image) for image in images]
    known = ranks.on_main(lambda: cache.find(keys))
    if missing := {key: image for key, image in zip(keys, images, strict=True) if key not in known}:
        own = list(missing.values())[ranks.share(len(missing))]
        encoded = dict(zip(missing, chain.from_iterable(ranks.each(lambda: _encode(autoencoder, own))), strict=True))
        ranks.on_main(lambda: cache.add(encoded))
        known |= encoded
    return b"".join(known[key] for key in keys)


def latent_planes(
    autoencoder: Autoencoder,
    pixels: np.ndarray,
    shape: ImageShape,
    mirror: bool,
    reframings: int = 0,
    has_alpha: bool = False,
) -> dict[str, StoredPlane]:
    """Encode uint8 images (N, H, W, C) into latents of `shape`, and so many reframed views of each.

    The mirror image of a latent is not the latent of the mirror image, so that too is encoded by itself.
    """
    plain = 2 if mirror else 1
    views = plain + reframings
    framings = np.zeros((views, len(pixels), PARAMETERS if reframings else 0), np.float32)
    cache = _Cache(ranks.on_main(lambda: autoencoder.protocol))
    size = _IMAGES_A_PROCESS * ranks.count()
    # Through a scratch file, so that memory does not grow with the set.
    with tempfile.TemporaryFile() as file, progress.task("Encoding", views * len(pixels)) as update:
        for view, start in product(range(views), range(0, len(pixels), size)):
            rows = slice(start, start + size)
            images = read_rows(pixels, rows)
            if view >= plain:
                images, framings[view, rows] = reframed(images, view - plain, mirror, has_alpha)
            elif view:
                images = images[:, :, ::-1]
            file.write(_latents_of(autoencoder, cache, images))
            update(view * len(pixels) + start + len(images))
        file.flush()
        latents = np.memmap(file, np.float16, "r", shape=(views, len(pixels), *shape.channels_first))
    return {IMAGE: StoredPlane(latents)} | ({FRAMING: StoredPlane(framings)} if reframings else {})
