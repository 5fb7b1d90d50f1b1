"""Grids of images with a caption for each row."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from tcgan.system.pixels import Extra, colours_of, shown
from tcgan.system.storage import replacing

GRID_COLUMNS = 10
MOST_GRID_ROWS = 100
OWN_MARK = b"tcgan"  # in an animation
_GRID_TITLE = "tcgan grid"
_GAP = 2
_NOTE_HEIGHT = 14
_LONGEST_CAPTION = 28

Row = tuple[str, np.ndarray]  # a caption, and uint8 images (N, H, W, C)


def png_bytes(image: Image.Image, provenance: str = "") -> bytes:
    """Encode a PNG file that says that tcgan wrote it, whether it is a grid, and what a sample was drawn with."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "tcgan")
    if is_grid(image):
        notes.add_text("Title", _GRID_TITLE)
    if provenance:
        notes.add_text("Source", provenance)
    file = io.BytesIO()
    image.save(file, "PNG", pnginfo=notes, compress_level=1)
    return file.getvalue()


def is_grid(image: Image.Image) -> bool:
    return image.info.get("Title") == _GRID_TITLE or OWN_MARK in (image.info.get("comment"), image.info.get("xmp"))


def provenance_of(path: Path) -> str | None:
    """What a sample's file says that it was drawn with, if anything; None where tcgan did not write it."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Source", "") if image.info.get("Software") == "tcgan" else None
    except OSError:
        return None


def crossed_out(shape: tuple[int, ...]) -> np.ndarray:
    """A grey image (H, W, C) with a cross, to stand where one must not be shown."""
    height, width = shape[:2]
    image = Image.new("L", (width, height), 225)
    for ends in ((0, 0, width - 1, height - 1), (0, height - 1, width - 1, 0)):
        ImageDraw.Draw(image).line(ends, 130, max(width // 64, 1))
    pixels = np.full(shape, 255, np.uint8)
    colours_of(pixels)[:] = np.asarray(image)[:, :, None]
    return pixels


def wrapped(images: np.ndarray) -> list[Row]:
    """Wrap images that have no classes into rows without captions."""
    return [("", images[start : start + GRID_COLUMNS]) for start in range(0, len(images), GRID_COLUMNS)]


def cell_size(height: int, width: int, longest: int | None = None) -> tuple[int, int]:
    """The size at which images are shown. Small ones are enlarged to 64 px, and large ones reduced to 256 px."""
    usual = min(math.ceil(64 / min(height, width)), 256 / max(height, width))
    scale = longest / max(height, width) if longest else usual
    return max(round(width * scale), 1), max(round(height * scale), 1)


def grid(
    rows: Sequence[Row], extra: Extra | None = None, notes: Sequence[Sequence[str]] = (), longest: int | None = None
) -> Image.Image:
    """Lay out captioned rows of images, with any `notes` below each one. `longest` sets their longer side."""
    _, height, width, channels = rows[0][1].shape
    cell = cell_size(height, width, longest)
    font = ImageFont.load_default(14)
    captions = [" ".join(caption.split()) for caption, _ in rows]
    captions = [c if len(c) <= _LONGEST_CAPTION else c[: _LONGEST_CAPTION - 3] + "..." for c in captions]
    margin = max(int(font.getlength(caption)) + 16 if caption else 0 for caption in captions)
    across = cell[0] + _GAP
    down = cell[1] + _GAP + (_NOTE_HEIGHT if notes else 0)
    shape = margin + max(len(images) for _, images in rows) * across - _GAP, len(rows) * down - _GAP
    sheet = Image.new("L" if channels == 1 else "RGB", shape, "white")
    pen = ImageDraw.Draw(sheet)
    for row, (caption, (_, images)) in enumerate(zip(captions, rows, strict=True)):
        pen.text((margin - 8, row * down + cell[1] // 2), caption, "black", font, anchor="rm")
        for column, pixels in enumerate(images):
            sheet.paste(shown(pixels, extra, cell), (margin + column * across, row * down))
    small = ImageFont.load_default(11)
    for row, line in enumerate(notes):
        for column, note in enumerate(line):
            pen.text(
                (margin + column * across + cell[0] // 2, row * down + cell[1] + 1), note, "black", small, anchor="ma"
            )
    sheet.info["Title"] = _GRID_TITLE
    return sheet


def save_grid(rows: Sequence[Row], path: Path, extra: Extra | None = None) -> None:
    with replacing(path) as draft:
        draft.write_bytes(png_bytes(grid(rows, extra)))
