"""Images of more than 8 bits: reading their values, and finding the window that a set of them shares."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from tcgan.data.sources import UnreadableError
from tcgan.system.pixels import colours_of

Window = tuple[float, float]  # the values that become black and white

BOUNDS = "tcgan bounds"  # the key, in an image's `info`, of the window that it would have by itself
_MOST_VALUES_MEASURED = 2**18
_OUTLYING_PERCENT = 0.5
_NO_DATA_GAP = 4  # a lone extreme this many ranges from all other values stands for no data
_OUTLYING_SHARE_OF_IMAGES = 0.02
# Each with the share of its range that a set must fill. Floats and 16 bits are often ordinary pictures.
_USUAL_WHITES = {1: 0.5, 255: 0.75, 1023: 0.75, 4095: 0.75, 16383: 0.75, 65535: 0.5}
_NO_DATA_TAG = "GDAL_NODATA"


def bounds_of(values: np.ndarray) -> Window:
    """The darkest and brightest values, without no-data values and hot pixels."""
    ordered = values[np.isfinite(values)]
    if not len(ordered):
        raise UnreadableError("holds no finite values")
    extremes = ordered.min(), ordered.max()
    ordered = np.sort(ordered[:: len(ordered) // _MOST_VALUES_MEASURED + 1]).astype(np.float64)
    inner = ordered[(ordered > ordered[0]) & (ordered < ordered[-1])]
    if len(inner) and (reach := _NO_DATA_GAP * (inner[-1] - inner[0])):
        ordered = ordered[(ordered >= inner[0] - reach) & (ordered <= inner[-1] + reach)]
    low, high = np.percentile(ordered, [_OUTLYING_PERCENT, 100 - _OUTLYING_PERCENT])
    if low == high:  # all that it shows is in its few other pixels
        return float(extremes[0]), float(extremes[1])
    kept = ordered[np.abs(ordered - (low + high) / 2) <= high - low]
    return float(kept[0]), float(kept[-1])


def window_for(bounds: Sequence[Window] | np.ndarray) -> Window:
    """Stretch images with these bounds to full contrast, unless they already fill a usual range."""
    lows, highs = np.transpose(bounds)
    black = float(np.quantile(lows, _OUTLYING_SHARE_OF_IMAGES, method="nearest"))
    white = float(np.quantile(highs, 1 - _OUTLYING_SHARE_OF_IMAGES, method="nearest"))
    for usual, least_share in _USUAL_WHITES.items():
        if black >= 0 and white <= usual and (white == black or white - black > least_share * usual):
            return 0.0, float(usual)
    return black, white if white > black else black + max(abs(black), 1)


def in_8_bits(values: np.ndarray, window: Window | None, no_data: float | None = None) -> Image.Image:
    """Turn values (H, W) or (H, W, 1 to 4), of which the second or fourth is alpha, into an image."""
    values = np.atleast_3d(values)
    if values.shape[2] > 4 or values.dtype.kind not in "biuf":
        raise UnreadableError(f"images with {values.shape[2]} bands of {values.dtype} are not supported")
    colours = colours_of(values).astype(np.float32)
    if no_data is not None:
        colours[colours == np.float32(no_data)] = np.nan
    bounds = bounds_of(colours)
    black, white = window or window_for([bounds])
    planes = [(np.nan_to_num(colours, nan=black).clip(black, white) - black) * (255 / (white - black))]
    if values.shape[2] in (2, 4):
        alpha = np.nan_to_num(values[:, :, -1:].astype(np.float32))
        planes.append(alpha.clip(min=0) * (255 / (alpha.max() or 1)))
    levels = np.rint(np.dstack(planes)).astype(np.uint8)
    image = Image.fromarray(levels[:, :, 0] if levels.shape[2] == 1 else levels)
    image.info[BOUNDS] = bounds
    return image


def deep_tiff(content: IO[bytes], window: Window | None, most_pixels: int) -> Image.Image | None:
    """A TIFF file's first image, or None if it is a plain one of up to 8 bits."""
    import tifffile

    with tifffile.TiffFile(content, name="image.tif", offset=0) as file:
        page = file.pages.first
        if page.dtype is None or (page.bitspersample <= 8 and page.dtype.kind in "bu" and page.samplesperpixel <= 5):
            return None
        if page.size > 4 * most_pixels or page.imagewidth * page.imagelength > most_pixels:
            raise Image.DecompressionBombError
        kinds = tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB):
            raise UnreadableError("deep images are supported in grey and RGB only")
        values: Any = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (separate samples, H, W, interleaved samples)
        values = np.moveaxis(values, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] != tifffile.EXTRASAMPLE.UNSPECIFIED
        if values.shape[2] in (2, 4) and not has_alpha:
            raise UnreadableError(f"images with {values.shape[2]} bands are not supported")
        no_data = page.nodata if _NO_DATA_TAG in page.tags else None
        if page.photometric == kinds.MINISWHITE:
            top = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
            values = np.dstack([top - values[:, :, :1].astype(np.float32), values[:, :, 1:]])
            no_data = None if no_data is None else top - no_data
        image = in_8_bits(values, window, no_data)
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
        image.info |= {"icc_profile": page.iccprofile, "is_animated": file.pages.is_multipage}
        return image


def deep_png(data: bytes, window: Window | None) -> Image.Image:
    """Pillow would keep only the high byte of each colour."""
    import imagecodecs

    return in_8_bits(imagecodecs.png_decode(data), window)
