"""From an image file, however it was saved, to a square of pixels."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tcgan.data.sources import Content, Framing, UnreadableError

MOST_PIXELS = 150_000_000
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".pfm", ".jp2", ".j2k", ".jpx", ".heic", ".heif"),
}
_COMMON_FORMATS = ["JPEG", "PNG"]
_OTHER_FORMATS = ["WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF"]
_CONVERT = "this format is not supported; convert it to PNG or JPEG"
_WHY_NOT_AN_IMAGE = {
    **dict.fromkeys((".dcm", ".mp4", ".mov", ".avi", ".psd", ".svg", ".pdf"), _CONVERT),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"), "an archive inside the source; unpack it"),
    **dict.fromkeys((".csv", ".tsv"), "not an image; if it holds labels, name it with --labels"),
}
_RAW_SUFFIXES = {".cr2", ".cr3", ".nef", ".arw", ".dng"}  # Pillow would take their thumbnails for TIFF images


class Decoded(NamedTuple):
    """One image at the dataset's size, with notes on what it lost."""

    pixels: np.ndarray  # (R, R, 1 or 3) uint8, or (R, R, 1) float32 for more than 8 bits
    notes: list[str]
    span: tuple[float, float] | None = None  # the darkest and brightest value, for more than 8 bits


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


def _open(content: Content) -> Image.Image:
    if isinstance(content, np.ndarray):
        return Image.fromarray(content)
    try:
        return Image.open(content, "r", _COMMON_FORMATS)
    except UnidentifiedImageError:
        return Image.open(content, "r", _other_formats())


@contextmanager
def opened(name: str, content: Content) -> Iterator[Image.Image]:
    """Open by content, whatever the extension. Any fault while it is open makes the file unreadable."""
    try:
        with nullcontext() if isinstance(content, Path | np.ndarray) else closing(content):
            if suffix_of(name) in _RAW_SUFFIXES:
                raise UnreadableError(_CONVERT)
            with _open(content) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except UnidentifiedImageError:
        if suffix_of(name) in (".heic", ".heif") and "HEIF" not in _other_formats():
            raise UnreadableError("HEIC needs tcgan's heic extra; run pip install pillow-heif") from None
        raise UnreadableError(_WHY_NOT_AN_IMAGE.get(suffix_of(name), "not an image")) from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"more than {MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError) as error:
        raise UnreadableError(f"cannot be decoded ({error})") from None


def decode(name: str, content: Content, resolution: int, pads: bool = False, framing: Framing | None = None) -> Decoded:
    """Turn upright, put on white, crop the centre or pad, resize with Lanczos and convert to sRGB.

    A dataset's own `framing` replaces all of that.
    """
    with opened(name, content) as image:
        if framing:
            return _plain(framing(name, image.convert("RGB"), resolution), [])
        notes = _losses(image, resolution, pads)
        profile = image.info.get("icc_profile")
        # A large JPEG decodes much faster at a fraction of its size; this margin keeps Lanczos honest.
        image.draft(None, (3 * resolution // 2,) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        fit = _padded if pads else cropped
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, dtype=np.float32)
            if not np.isfinite(values).all():
                raise UnreadableError("holds NaN or infinite values")
            darkest = float(values.min())
            brightest = float(values.max())
            square = np.asarray(fit(Image.fromarray(values), resolution))
            return Decoded(square[:, :, None], notes, (darkest, brightest))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = fit(image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB"), resolution)
        if profile and image.mode != "L" and (transform := _to_srgb(profile, image.mode)):
            image = transform.apply(image)
        return _plain(image, notes)


def _plain(image: Image.Image, notes: list[str]) -> Decoded:
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    is_grey = (pixels[:, :, 0] == pixels[:, :, 1]).all() and (pixels[:, :, 0] == pixels[:, :, 2]).all()
    return Decoded(pixels[:, :, :1] if is_grey else pixels, notes)


def _losses(image: Image.Image, resolution: int, pads: bool) -> list[str]:
    applies = {
        "enlarged": (max if pads else min)(image.size) < resolution,
        "cropped by more than half": not pads and max(image.size) > 2 * min(image.size),
        "reduced to the first frame": image.format != "MPO" and getattr(image, "is_animated", False),
    }
    return [note for note, holds in applies.items() if holds]


def centre(image: Image.Image, side: int) -> Image.Image:
    left = (image.width - side) // 2
    top = (image.height - side) // 2
    return image if image.size == (side, side) else image.crop((left, top, left + side, top + side))


def cropped(image: Image.Image, resolution: int) -> Image.Image:
    return centre(image, min(image.size)).resize((resolution,) * 2, Image.Resampling.LANCZOS)


def _padded(image: Image.Image, resolution: int) -> Image.Image:
    width, height = (max(round(side * resolution / max(image.size)), 1) for side in image.size)
    # Below any value that a deep image's window could start at.
    black = {"F": -1e30, "CMYK": (255,) * 4}.get(image.mode, 0)
    square = Image.new(image.mode, (resolution,) * 2, black)  # type: ignore[arg-type]
    square.paste(
        image.resize((width, height), Image.Resampling.LANCZOS), ((resolution - width) // 2, (resolution - height) // 2)
    )
    return square


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = io.BytesIO(profile)
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None  # viewers, too, ignore a profile that does not fit its image


def window_for(darkest: float, brightest: float) -> tuple[float, float]:
    """The values that become black and white, shared by all of a dataset's images of more than 8 bits."""
    if darkest >= 0:
        for white in (1, 255, 1023, 4095, 16383, 65535):
            if brightest <= white:
                return 0.0, float(white)
    return darkest, max(brightest, darkest + 1e-6)
