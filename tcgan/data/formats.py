"""Opening an image file by its content, however it was saved."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tcgan.data.deep import Window, deep_png, deep_tiff, in_8_bits
from tcgan.data.sources import Content, UnreadableError

MOST_PIXELS = 150_000_000
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".jp2", ".j2k", ".jpx", ".heic", ".heif"),
}
_OTHER_FORMATS = ["WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF"]
_TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_PNG_DEPTH = 24  # its place in the file
_CONVERT = "this format is not supported; convert it to PNG or JPEG"
_UNSUPPORTED = (
    *(".dcm", ".nii", ".nrrd", ".fits", ".fit", ".czi", ".nd2", ".h5", ".hdf5", ".mat", ".tfrecord", ".tfrec"),
    *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".psd", ".xcf", ".kra", ".aseprite", ".svg", ".pdf", ".eps"),
    *(".exr", ".hdr", ".jxl", ".tga", ".dds", ".ktx", ".qoi", ".pcx", ".ico", ".icns"),
)
_WHY_NOT_AN_IMAGE = {
    **dict.fromkeys(_UNSUPPORTED, _CONVERT),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"), "an archive inside the source; unpack it"),
    **dict.fromkeys((".csv", ".tsv", ".jsonl"), "not an image; if it holds labels, name it with --labels"),
    **dict.fromkeys((".npy", ".npz", ".parquet", ".arrow"), "data among image files; to read it, give its own path"),
}
# Pillow would take their thumbnails for TIFF images.
_RAW_SUFFIXES = {".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2", ".pef"}
_PLACES_OF_EXIF = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors keep their whole history in one chunk


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return dot + suffix.lower() if dot else ""


@cache
def _other_formats() -> list[str]:
    """Load Pillow's rarer formats, which takes longer than decoding a small folder of JPEGs."""
    if find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return [kind for kind in _OTHER_FORMATS if kind in Image.OPEN]


def _open(file: IO[bytes], window: Window | None) -> Image.Image:
    start = file.read(32)
    file.seek(0)
    if start.startswith(_TIFF_SIGNATURES) and (deep := deep_tiff(file, window, MOST_PIXELS)):
        return deep
    try:
        image = Image.open(file, "r", ["JPEG", "PNG"])
    except UnidentifiedImageError:
        image = Image.open(file, "r", _other_formats())
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError
    if image.format == "PNG" and start[_PNG_DEPTH] == 16:
        file.seek(0)
        deep = deep_png(file.read(), window)
    elif image.mode.startswith(("I", "F")):
        deep = in_8_bits(np.asarray(image), window)
    else:
        return image
    deep.info |= {key: image.info[key] for key in ("exif", "icc_profile") if key in image.info}
    return deep


@contextmanager
def opened(name: str, content: Content, window: Window | None = None) -> Iterator[Image.Image]:
    """Open an image in 8 bits, by `window` if it has more. Any fault while it is open makes the file unreadable."""
    try:
        if isinstance(content, np.ndarray):
            yield Image.fromarray(content) if content.dtype == np.uint8 else in_8_bits(content, window)
            return
        with content.open("rb") if isinstance(content, Path) else content as file:
            if suffix_of(name) in _RAW_SUFFIXES:
                raise UnreadableError(_CONVERT)
            yield _open(file, window)
    except UnreadableError:
        raise
    except UnidentifiedImageError:
        if suffix_of(name) in (".heic", ".heif") and "HEIF" not in _other_formats():
            raise UnreadableError("HEIC needs tcgan's heic extra; run pip install pillow-heif") from None
        raise UnreadableError(_WHY_NOT_AN_IMAGE.get(suffix_of(name), "not an image")) from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"more than {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise every kind, and one file must not end the job
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        raise UnreadableError(f"cannot be decoded ({error})") from None


def alpha_of(image: Image.Image) -> Image.Image | None:
    """The alpha channel, unless every pixel is opaque."""
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    return alpha if alpha and alpha.getextrema() != (255, 255) else None


def _turn(image: Image.Image) -> Image.Transpose | None:
    if image.format in ("JPEG", "PNG") and _PLACES_OF_EXIF.isdisjoint(image.info):
        return None
    with suppress(Exception):  # viewers, too, show an image whose EXIF they cannot read
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's own function also rewrites the other tags, and fails on odd ones."""
    image.load()  # which turns a TIFF image by itself
    turn = _turn(image)
    return image if turn is None else image.transpose(turn)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The size that `upright` gives, from the header alone."""
    is_sideways = "exif" in image.info and _turn(image) in list(_TURNS.values())[3:]
    return (image.height, image.width) if is_sideways else image.size
