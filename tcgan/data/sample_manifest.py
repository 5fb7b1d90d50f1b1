"""The list that `sample` leaves beside its files, by which `prepare` knows them from real images."""

import csv
import io
from pathlib import Path

MANIFEST = "manifest.csv"
COLUMNS = ["file", "class", "seed", "model_sha256", "options", "audit", "source", "source_class", "source_share"]
_COLUMNS_OF_EVERY_RELEASE = 5

# What the column `audit` says.
NO_COPY = "no copy found"
NOT_SEARCHED = "not searched"
VARIATION = "variation of a training image"


def manifest_rows(data: bytes) -> list[list[str]] | None:
    """Read a manifest's rows below its headings. The result is None for a file that tcgan did not write."""
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig", errors="replace"), newline=""))
    try:
        if next(rows, None) not in (COLUMNS, COLUMNS[:_COLUMNS_OF_EVERY_RELEASE]):
            return None
        return [row + [""] * (len(COLUMNS) - len(row)) for row in rows if row]
    except csv.Error:
        return None


def variations_in(folder: Path) -> int:
    """Count the files that the manifests in, or just above, a folder mark as variations of training images."""
    inside = folder.resolve()
    files = (
        manifest.parent / row[0]
        for manifest in (inside.parent / MANIFEST, *inside.rglob(MANIFEST))
        if manifest.is_file()
        for row in manifest_rows(manifest.read_bytes()) or []
        if row[COLUMNS.index("audit")] == VARIATION
    )
    return sum(file.is_relative_to(inside) and file.exists() for file in files)


def mask_file(sample: str) -> str:
    return f"{sample.removesuffix('.png')}_mask.png"
