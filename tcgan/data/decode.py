"""From an image file to the pixels that a dataset stores."""

import io
import math
import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from tcgan.data import patches
from tcgan.data.deep import BOUNDS, Window
from tcgan.data.formats import alpha_of, opened, upright
from tcgan.data.masks import marked
from tcgan.data.patches import Size
from tcgan.data.sources import Content, Framing, UnreadableError
from tcgan.system.pixels import GROUND, Extra

_OVERVIEW = 128, 128


class Treatment(NamedTuple):
    """What is done to each of a dataset's images."""

    size: Size
    pads: bool = False
    resampling: Image.Resampling = Image.Resampling.LANCZOS
    background: str | None = None  # under transparent images, and in the padding
    flattens: bool = False  # transparent images go on white even without a background
    window: Window | None = None
    patches: int = 0
    seed: int = 0
    extra: Extra | None = None  # the channel that every image gets; without it, only transparent ones get alpha
    framing: Framing | None = None  # a named dataset's own way, in place of all that


class Decoded(NamedTuple):
    """An image or its patches at the dataset's size, with notes on what it lost."""

    pixels: np.ndarray  # uint8 (patches, H, W, C)
    notes: list[str]
    bounds: Window | None = None  # for more than 8 bits
    overview: np.ndarray | None = None  # all of an image that was cut into patches, by which its twins are found


def decode(name: str, content: Content, treatment: Treatment, mask: Content | None = None) -> Decoded:
    """Turn upright; crop the centre or pad, and resize, or else cut patches; and convert to sRGB."""
    is_marked = None if mask is None else marked(mask)
    with opened(name, content, treatment.window) as image:
        if treatment.framing:
            return Decoded(_stored(treatment.framing(name, image.convert("RGB"), treatment.size[0]), None)[None], [])
        info = dict(image.info)
        is_animated = image.format != "MPO" and getattr(image, "is_animated", info.get("is_animated"))
        width = image.width
        if not treatment.patches and is_marked is None and treatment.resampling != Image.Resampling.NEAREST:
            # A large JPEG decodes much faster at a fraction of its size; this margin keeps Lanczos honest.
            image.draft(None, (3 * max(treatment.size) // 2,) * 2)
        reduction = width / image.width
        image = upright(image)
        notes = _losses(image.size, reduction, treatment)
        notes += ["reduced to the first frame"] * bool(is_animated) + ["reduced to 8 bits"] * (BOUNDS in info)

        profile = info.get("icc_profile")
        alpha = alpha_of(image)
        if alpha and (treatment.background or treatment.flattens or treatment.extra == "mask"):
            ground = Image.new("RGBA", image.size, treatment.background or "white")
            image = Image.alpha_composite(ground, image.convert("RGBA"))
            notes += [] if treatment.background else ["put on white, since the set has no transparency"]
            alpha = None
        image = image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")
        plane = alpha or (Image.new("L", image.size, 255) if treatment.extra == "alpha" else None)
        fill = (GROUND,) * 3 if plane else treatment.background
        if fill and (plane or treatment.pads):  # the profile must not change the colour that is added
            image = _in_srgb(image, profile).convert("RGB")
            profile = None
        if alpha:
            image = Image.composite(image, Image.new("RGB", image.size, fill), alpha)
        if treatment.extra == "mask":
            plane = _mask_for(image, is_marked)

        overview = None
        if treatment.patches:
            overview = _stored(cropped(image, _OVERVIEW).convert("RGB"), None)
            pieces = _cut(image, plane, treatment, zlib.crc32(overview.tobytes()))
        else:
            pieces = [(_fitted(image, treatment, fill), plane and _fitted(plane, treatment, None))]
        stored = [_stored(_in_srgb(piece, profile), plane, treatment.extra == "mask") for piece, plane in pieces]
        channels = max(piece.shape[2] for piece in stored)
        return Decoded(np.array([widened(piece, channels) for piece in stored]), notes, info.get(BOUNDS), overview)


def _mask_for(image: Image.Image, is_marked: np.ndarray | None) -> Image.Image:
    if is_marked is None:
        return Image.new("L", image.size)
    mask = Image.fromarray(is_marked * np.uint8(255))
    if not math.isclose(mask.width / mask.height, image.width / image.height, rel_tol=0.02):
        raise UnreadableError(f"its mask has another shape ({mask.width} × {mask.height} px)")
    return mask.resize(image.size, Image.Resampling.NEAREST)


def _stored(image: Image.Image, plane: Image.Image | None, is_mask: bool = False) -> np.ndarray:
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    # One pixel settles it for most photographs.
    is_grey = len(set(pixels[0, 0].tobytes())) == 1 and (pixels[:, :, 1:] == pixels[:, :, :1]).all()
    colours = pixels[:, :, :1] if is_grey else pixels
    if plane is None:
        return colours
    return np.dstack([colours, (np.asarray(plane) > 127) * np.uint8(255) if is_mask else np.asarray(plane)])


def widened(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Give images (…, C) three colours in place of one, and an opaque alpha, as far as `channels` calls for."""
    if pixels.shape[-1] < 3 <= channels:
        pixels = np.concatenate([pixels[..., :1], pixels[..., :1], pixels], axis=-1)
    if pixels.shape[-1] < channels:
        pixels = np.concatenate([pixels, np.full_like(pixels[..., :1], 255)], axis=-1)
    return pixels


def _losses(size: Size, reduction: float, treatment: Treatment) -> list[str]:
    least, most = sorted(side * reduction / wanted for side, wanted in zip(size, treatment.size, strict=True))
    is_cropped = not treatment.pads and not treatment.patches
    applies = {
        "enlarged": (least if is_cropped or treatment.patches else most) < 1,
        "cropped by more than half": is_cropped and most > 2 * least,
    }
    return [note for note, holds in applies.items() if holds]


def centre(image: Image.Image, size: Size) -> Image.Image:
    left = (image.width - size[0]) // 2
    top = (image.height - size[1]) // 2
    return image if image.size == size else image.crop((left, top, left + size[0], top + size[1]))


def _scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def cropped(image: Image.Image, size: Size, resampling: Image.Resampling = Image.Resampling.LANCZOS) -> Image.Image:
    if image.size == size:
        return image
    return centre(image, _scaled(size, min(image.width / size[0], image.height / size[1]))).resize(size, resampling)


def _fitted(image: Image.Image, treatment: Treatment, fill: str | tuple[int, ...] | None) -> Image.Image:
    size = treatment.size
    if not treatment.pads:
        return cropped(image, size, treatment.resampling)
    width, height = _scaled(image.size, min(size[0] / image.width, size[1] / image.height))
    padded = Image.new(image.mode, size, fill or ((255,) * 4 if image.mode == "CMYK" else 0))
    padded.paste(image.resize((width, height), treatment.resampling), ((size[0] - width) // 2, (size[1] - height) // 2))
    return padded


def _cut(
    image: Image.Image, plane: Image.Image | None, treatment: Treatment, content: int
) -> list[tuple[Image.Image, Image.Image | None]]:
    """Cut patches at the image's own scale. From one that is too small, they are cut smaller and enlarged."""
    size = _scaled(treatment.size, min(image.width / treatment.size[0], image.height / treatment.size[1], 1))
    random = np.random.default_rng([treatment.seed, content])
    if plane and treatment.extra == "mask" and plane.getbbox():
        corners = patches.around(np.asarray(plane) > 0, size, treatment.patches, random)
    else:
        corners = patches.spread(image.size, size, treatment.patches, random)

    def patch(whole: Image.Image, left: int, top: int) -> Image.Image:
        return whole.crop((left, top, left + size[0], top + size[1])).resize(treatment.size, treatment.resampling)

    return [(patch(image, *corner), plane and patch(plane, *corner)) for corner in corners]


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _to_srgb(profile, image.mode) if profile and image.mode != "L" else None
    return transform.apply(image) if transform else image


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = io.BytesIO(profile)
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError:
        return None  # viewers, too, ignore a profile that does not fit its image
