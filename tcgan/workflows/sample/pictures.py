"""A user's pictures and masks, as a model takes them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from tcgan.data.decode import Treatment, decode, widened
from tcgan.data.deep import BOUNDS
from tcgan.data.formats import alpha_of, opened, upright
from tcgan.data.masks import looks_like_mask, marked
from tcgan.data.sample_manifest import mask_file
from tcgan.data.sources import Content, UnreadableError
from tcgan.errors import InputError
from tcgan.runs.model_file import ModelInfo
from tcgan.system.pixels import colours_of, to_image

_FADE = 6  # of the model's pixels, over which an edit fades in


@contextmanager
def _reading(path: Path, flag: str) -> Iterator[None]:
    if not path.is_file():
        raise InputError(
            f"{path} {'is a folder' if path.is_dir() else 'does not exist'}.", f"Give {flag} an image file."
        )
    try:
        yield
    except UnreadableError as error:
        raise InputError(f"{path} cannot be used: {error}.", f"Give {flag} an image file.") from None


def _for_model(name: str, content: Content, info: ModelInfo, mask: Path | None = None) -> np.ndarray:
    selection = info.recipe.data.selection
    treatment = Treatment(
        size=(info.shape.width, info.shape.height),
        pads=selection.fit == "pad",
        resampling=Image.Resampling[selection.resample.upper()],
        background=selection.background,
        flattens=info.extra != "alpha",
        window=info.window,
        extra=info.extra,
    )
    pixels = decode(name, content, treatment, mask).pixels[0]
    if info.shape.colours == 1:
        grey = np.asarray(to_image(colours_of(pixels)).convert("L"))
        pixels = np.dstack([grey, pixels[:, :, -1]]) if info.extra else grey[:, :, None]
    return widened(pixels, info.channels)


def read_picture(path: Path, info: ModelInfo) -> np.ndarray:
    """Read a file as the model's training images were read. A sample's mask is found beside it."""
    mask = path.with_name(mask_file(f"{path.stem}.png"))
    with _reading(path, "--like"):
        return _for_model(path.name, path, info, mask if info.extra == "mask" and mask.is_file() else None)


class Canvas:
    """A picture at its own size, a masked part of which is redrawn through a window of the model's shape."""

    def __init__(self, path: Path, mask_path: Path, info: ModelInfo) -> None:
        if info.extra == "mask":
            raise InputError("This model draws masks of its own, so it cannot redraw a part.", "Leave out --mask.")
        self.extra = info.extra
        with _reading(path, "--like"), opened(path.name, path) as file:
            is_deep = BOUNDS in file.info
            self.profile = file.info.get("icc_profile") if file.mode != "CMYK" else None
            image = upright(file)
            is_grey = image.mode in ("1", "L") and info.shape.colours == 1
            self.image = image.convert("RGBA" if info.extra or alpha_of(image) else "L" if is_grey else "RGB")
            self.profile = None if file.mode in ("L", "LA") and not is_grey else self.profile
        if is_deep:
            raise InputError(f"{path} has more than 8 bits, which an edit would lose.", "Save a copy with 8 bits.")
        self.mask = _read_mask(mask_path, self.image.size)
        size = info.shape.width, info.shape.height
        self.window = _window_around(self.mask, size[0] / size[1])
        self.pixels = _for_model("", np.asarray(self.image.resize(size, Image.Resampling.LANCZOS, self.window)), info)
        part = self.mask.crop(self.window)
        self.redrawn = np.asarray(part.convert("F").resize(size, Image.Resampling.BOX)) > 0
        self._weights = _faded_in(part, _FADE * part.width / size[0])

    def edited(self, pixels: np.ndarray) -> Image.Image:
        """The whole picture, with its masked part from an image that the model drew."""
        drawn = to_image(pixels, self.extra).resize(self._weights.size, Image.Resampling.LANCZOS)
        drawn = drawn.convert(self.image.mode)
        if self.image.mode == "RGBA" and not self.extra:
            drawn.putalpha(self.image.getchannel("A").crop(self.window))
        whole = self.image.copy()
        whole.paste(drawn, self.window, self._weights)
        whole.info = {"icc_profile": self.profile}
        return whole


def _faded_in(mask: Image.Image, width: float) -> Image.Image:
    """Weights that rise from a mask's edge over `width` pixels, or over less in a narrow one. All of it is inside."""
    from scipy import ndimage  # which would delay every other command

    is_marked = np.asarray(mask) > 0
    if is_marked.all():
        return mask
    depth = ndimage.distance_transform_edt(is_marked)
    return Image.fromarray((255 * depth / min(width, depth.max() / 2)).clip(0, 255).astype(np.uint8))


def _read_mask(path: Path, size: tuple[int, int]) -> Image.Image:
    remedy = "Give --mask an image of the picture's shape: white where it is to be redrawn, and black elsewhere."
    with _reading(path, "--mask"):
        with opened(path.name, path) as file:
            is_flat = looks_like_mask(file)
        if not is_flat:
            raise InputError(f"{path} is a picture, not a mask.", remedy)
        mask = Image.fromarray(marked(path) * np.uint8(255))
    if not math.isclose(mask.width / mask.height, size[0] / size[1], rel_tol=0.02):
        raise InputError(f"{path} is {mask.width} × {mask.height} px, and the picture {size[0]} × {size[1]}.", remedy)
    mask = mask.resize(size, Image.Resampling.NEAREST)
    if not mask.getbbox():
        raise InputError(f"{path} marks nothing.", remedy)
    return mask


def _window_around(mask: Image.Image, aspect: float) -> tuple[int, int, int, int]:
    """The largest window of this aspect, as central as the mask allows. It is widened where the mask would not fit."""
    box = mask.getbbox()
    assert box is not None
    largest = min(mask.width, round(mask.height * aspect)), min(mask.height, round(mask.width / aspect))
    spans = []
    for whole, length, first, last in zip(mask.size, largest, box[:2], box[2:], strict=True):
        length = max(length, last - first)
        start = min(max((whole - length) // 2, last - length), first)
        spans.append((start, start + length))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom
