"""Features of many images, with progress, and cached by content for stored ones."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tcgan.data.dataset import read_rows
from tcgan.metrics.networks import Extractor
from tcgan.system import progress, ranks
from tcgan.system.device import device
from tcgan.system.storage import cache_folder, digest, replacing

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_READ_VALUES = 2**22


def extract(extractors: Sequence[Extractor], batches: Iterable[np.ndarray], count: int, what: str) -> list[Tensor]:
    """Compute each extractor's features of `count` uint8 images, which pass through once."""
    features: dict[int, Tensor] = {}
    # A CPU is fastest while activations fit its cache; a GPU wants more at once.
    values = 2**19 if device().type == "cpu" else 2**23
    size = max(values // max((extractor.size for extractor in extractors), default=16) ** 2, 1)
    done = 0
    with progress.task(f"Features of {what}", count) as update:
        for images in (part for batch in batches for part in torch.tensor(batch).split(size)):
            for number, extractor in enumerate(extractors):
                part = extractor(images)
                if number not in features:
                    features[number] = torch.empty(count, part.shape[1])
                features[number][done : done + len(part)] = part
            done += len(images)
            update(done)
    return list(features.values())


def in_batches(pixels: np.ndarray) -> Iterator[np.ndarray]:
    size = max(_READ_VALUES // math.prod(pixels.shape[1:]), 1)
    return (read_rows(pixels, slice(start, start + size)) for start in range(0, len(pixels), size))


def features_of(extractor: Extractor, pixels: np.ndarray, what: str = "images") -> Tensor:
    own = pixels[ranks.share(len(pixels))]
    return joined(ranks.each(lambda: extract([extractor], in_batches(own), len(own), what)))[0]


def joined(parts: list[list[Tensor]]) -> list[Tensor]:
    """Join each extractor's features from what `extract` gave in each process."""
    parts = [part for part in parts if part]
    return parts[0] if len(parts) == 1 else [torch.cat(features) for features in zip(*parts, strict=True)]


def cached_features(extractor: Extractor, pixels: np.ndarray, what: str) -> Tensor:
    path, features = ranks.on_main(lambda: _look_up(extractor, pixels))
    if features is None:
        features = features_of(extractor, pixels, what)
        if ranks.index() == 0:
            try:
                with replacing(path) as draft:
                    np.save(draft, features.numpy())
            except OSError as error:
                log.warning("The features could not be cached: %s. TCGAN_CACHE names another folder.", error)
    return features


def _look_up(extractor: Extractor, pixels: np.ndarray) -> tuple[Path, Tensor | None]:
    content = hashlib.sha256()
    for batch in in_batches(pixels):
        content.update(np.ascontiguousarray(batch).data)
    key = digest([_CACHE_VERSION, extractor.protocol, pixels.shape, content.hexdigest()])
    path = cache_folder() / "features" / f"{key[:40]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return path, torch.from_numpy(np.load(path))
    return path, None
