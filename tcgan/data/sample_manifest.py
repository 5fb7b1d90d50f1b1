"""The list that `sample` leaves beside its files, by which `prepare` knows them from real images."""

import csv
import io

MANIFEST = "manifest.csv"
COLUMNS = ["file", "class", "seed", "model_sha256", "options"]


def manifest_rows(data: bytes) -> list[list[str]] | None:
    """Read a manifest's rows below its headings. The result is None for a file that tcgan did not write."""
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig", errors="replace"), newline=""))
    try:
        return list(filter(None, rows)) if next(rows, None) == COLUMNS else None
    except csv.Error:
        return None


def mask_file(sample: str) -> str:
    return f"{sample.removesuffix('.png')}_mask.png"
