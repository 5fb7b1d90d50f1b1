"""From an image file, however it was saved, to a square of pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tcgan.data.sources import Content, UnreadableError

MOST_PIXELS = 150_000_000
_FORMATS = {"JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000"}
IMAGE_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
_OPENERS = sorted(_FORMATS & set(Image.OPEN))
_NEEDS_CONVERSION = {".heic", ".heif", ".dcm", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".mp4", ".mov", ".avi"}


class Decoded(NamedTuple):
    pixels: np.ndarray  # (R, R, 1 or 3) uint8, or (R, R, 1) float32 for more than 8 bits
    notes: list[str]
    span: tuple[float, float] | None = None  # the darkest and brightest value, for more than 8 bits


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


@contextmanager
def opened(name: str, content: Content) -> Iterator[Image.Image]:
    """Open by content, whatever the extension. Any fault while it is open makes the file unreadable."""
    if suffix_of(name) in _NEEDS_CONVERSION:
        raise UnreadableError("this format is not supported; convert it to PNG or JPEG")
    try:
        image = Image.fromarray(content) if isinstance(content, np.ndarray) else Image.open(content, "r", _OPENERS)
        with image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise UnreadableError("not an image") from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"more than {MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UnreadableError(f"cannot be decoded ({error})") from None


def decode(name: str, content: Content, resolution: int) -> Decoded:
    """Turn upright, put on white, crop the centre, resize with Lanczos and convert to sRGB."""
    with opened(name, content) as image:
        notes = _losses(image, resolution)
        profile = image.info.get("icc_profile")
        # A large JPEG decodes much faster at a fraction of its size; twice the target keeps Lanczos honest.
        image.draft(None, (2 * resolution, 2 * resolution))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            values = np.asarray(image, dtype=np.float32)
            if not np.isfinite(values).all():
                raise UnreadableError("holds NaN or infinite values")
            square = np.asarray(_fit(Image.fromarray(values), resolution))
            return Decoded(square[:, :, None], notes, (float(values.min()), float(values.max())))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = _fit(image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB"), resolution)
        if profile and image.mode != "L" and (transform := _to_srgb(profile, image.mode)):
            image = transform.apply(image)
        pixels = np.asarray(image.convert("RGB"))
    is_grey = (pixels[:, :, 0] == pixels[:, :, 1]).all() and (pixels[:, :, 0] == pixels[:, :, 2]).all()
    return Decoded(pixels[:, :, :1] if is_grey else pixels, notes)


def _losses(image: Image.Image, resolution: int) -> list[str]:
    applies = {
        "enlarged": min(image.size) < resolution,
        "cropped by more than half": max(image.size) > 2 * min(image.size),
        "reduced to the first frame": image.format != "MPO" and getattr(image, "is_animated", False),
    }
    return [note for note, holds in applies.items() if holds]


def _fit(image: Image.Image, resolution: int) -> Image.Image:
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side)).resize((resolution,) * 2, Image.Resampling.LANCZOS)


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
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
