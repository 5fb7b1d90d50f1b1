"""Real and made-up photographs, for the tests of twins and of copies."""

import io
import tarfile
from functools import cache
from itertools import islice
from pathlib import PurePosixPath

import numpy as np
import pytest
from PIL import Image

from tcgan.data.decode import Treatment, decode
from tcgan.data.twins import group_twins, signature
from tests.conftest import SHARED


def scenes(count, size=(64, 64)):
    """Distinct colour images with structure at several scales, as photographs have."""
    rng = np.random.default_rng(0)

    def layer(cells):
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(coarse.resize(size, Image.Resampling.BICUBIC), np.float32)

    return np.stack([(0.4 * layer(4) + 0.4 * layer(10) + 0.2 * layer(24)).astype(np.uint8) for _ in range(count)])


@cache
def photographs(name, resolution, stride=1):
    """The paths and pixels of every `stride`th image in a shared archive, without the tiles' masks."""
    if not (path := SHARED / "data" / f"{name}.tar.gz").exists():
        pytest.skip("../shared/data, which holds real photographs, is absent")
    suffixes = (".jpg",) if name == "tiles" else (".jpg", ".png")
    images = {}
    with tarfile.open(path) as archive:
        members = (member for member in archive if member.name.endswith(suffixes))
        for member in islice(members, 0, None, stride):
            content = io.BytesIO(archive.extractfile(member).read())
            images[PurePosixPath(member.name)] = decode(
                member.name, content, Treatment((resolution, resolution))
            ).pixels[0]
    return list(images), np.stack(np.broadcast_arrays(*images.values()))


def signatures(images):
    return np.stack([signature(pixels) for pixels in images])


def twin_groups(images):
    return group_twins(signatures(images))
