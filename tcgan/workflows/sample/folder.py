"""The folder that `sample` writes to, in which nothing is lost."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tcgan.data.sample_manifest import COLUMNS, MANIFEST, manifest_rows, mask_file
from tcgan.errors import InputError
from tcgan.system import ranks
from tcgan.system.grids import png_bytes, provenance_of
from tcgan.system.pixels import Extra, mask_of
from tcgan.system.storage import holding, new_folder, replacing, write_beside, write_csv
from tcgan.workflows.sample.model import Model

log = logging.getLogger(__name__)

SAMPLES_FOLDER = Path("samples")
_FOREIGN = "exists, and tcgan did not write it."


class SampleFolder:
    """A folder that this command holds. Unasked, a sample in it is replaced only by the same sample."""

    def __init__(self, path: Path, provenance: str, overwrite: bool, extra: Extra | None) -> None:
        self.extra = extra
        self.path = path
        self.provenance = provenance
        self.overwrite = overwrite
        self.manifest = path / MANIFEST

    def check_free(self, names: Iterable[str]) -> None:
        """Refuse, before anything is written, if any of these samples would cover other work."""
        if self.manifest.exists() and manifest_rows(self.manifest.read_bytes()) is None:
            raise InputError(f"{self.manifest} {_FOREIGN}", "Choose another --out.")
        for name in names:
            self.check_file(name)

    def check_file(self, name: str) -> None:
        self._check_path(self.path / name)
        if self.extra == "mask":
            self._check_path(self.path / mask_file(name))

    def _check_path(self, path: Path) -> None:
        if not path.exists() or not path.stat().st_size:  # an empty file holds nothing that could be lost
            return
        provenance = provenance_of(path)
        if provenance is None:
            raise InputError(f"{path} {_FOREIGN}", "Choose another --out.")
        if provenance != self.provenance and not self.overwrite:
            raise InputError(
                f"{path} was drawn by another model, or with other options.",
                "Choose another --out or --seed, or add --overwrite.",
            )

    def save_sample(self, pixels: np.ndarray, picture: Image.Image, name: str) -> None:
        masks = {mask_file(name): mask_of(pixels)} if self.extra == "mask" else {}
        for file, image in (masks | {name: picture}).items():
            with replacing(self.path / file, durable=False) as draft:
                draft.write_bytes(png_bytes(image, self.provenance))

    def save_overview(self, data: bytes, name: str) -> Path:
        """Write a grid or an animation. It is numbered where an earlier one has its name."""
        path = self.path / name
        if self.overwrite and provenance_of(path) is not None:
            path.unlink()
        return write_beside(path, data)

    def add_to_manifest(self, rows: Iterable[list[Any]]) -> None:
        """List files in the manifest. Those of earlier commands are still in the folder, so their rows stay."""
        earlier = manifest_rows(self.manifest.read_bytes()) if self.manifest.exists() else None
        write_csv(self.manifest, [COLUMNS, *{row[0]: row for row in chain(earlier or [], rows)}.values()])


@contextmanager
def sample_folder(model: Model, out: Path | None, overwrite: bool, options: str = "") -> Iterator[SampleFolder]:
    """Hold `out`, waiting for any other command that does, or else a new folder under samples/."""
    with ExitStack() as held:

        def claim() -> Path:
            if out is None:
                return held.enter_context(new_folder(SAMPLES_FOLDER / model.name))
            if not held.enter_context(holding(out)):
                log.info("Waiting for another command that writes to %s.", out)
                held.enter_context(holding(out, wait=True))
            return out

        yield SampleFolder(ranks.on_main(claim), " ".join(model.provenance(options)), overwrite, model.info.extra)
