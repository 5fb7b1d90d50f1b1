"""Features of many images, with progress, and cached by content for stored ones."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from tcgan import progress
from tcgan.metrics.networks import Extractor
from tcgan.storage import cache_folder, digest, replacing

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_READ_VALUES = 2**22


def extract(extractors: Sequence[Extractor], batches: Iterable[np.ndarray], count: int, what: str) -> list[Tensor]:
    """Each extractor's features of `count` uint8 images, which pass through once."""
    features: dict[int, Tensor] = {}
    # A CPU is fastest while activations fit its cache; a GPU wants more at once.
    values = 2**23 if torch.accelerator.is_available() else 2**19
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
    size = max(_READ_VALUES // pixels[0].size, 1)
    return (np.ascontiguousarray(pixels[start : start + size]) for start in range(0, len(pixels), size))


def features_of(extractor: Extractor, pixels: np.ndarray, what: str = "images") -> Tensor:
    return extract([extractor], in_batches(pixels), len(pixels), what)[0]


def cached_features(extractor: Extractor, pixels: np.ndarray, what: str) -> Tensor:
    content = hashlib.sha256()
    for batch in in_batches(pixels):
        content.update(batch.data)
    key = digest([_CACHE_VERSION, extractor.protocol, pixels.shape, content.hexdigest()])
    path = cache_folder() / "features" / f"{key[:40]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return torch.from_numpy(np.load(path))
    features = features_of(extractor, pixels, what)
    try:
        with replacing(path) as draft:
            np.save(draft, features.numpy())
    except OSError as error:
        log.warning("The features could not be cached: %s. TCGAN_CACHE names another folder.", error)
    return features
