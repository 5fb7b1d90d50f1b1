"""How often the copy audit finds disguised copies, and how often it accuses other images.

    python -m benchmarks.copies FOLDER… [--resolution 64]

A third of each folder's images stay unseen, in whole groups of twins. A copy counts as found when it is called one
and is traced to its source or to a twin of that.
"""

import argparse
import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from tcgan.data.decode import decode
from tcgan.data.twins import group_twins, signature
from tcgan.metrics.copies import CopyFinder

MOST_TRAINING = 500
MOST_SAMPLES = 300
FEW_TRAINING = 30
BURST = 10


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def as_pixels(values: np.ndarray | Image.Image) -> np.ndarray:
    return np.atleast_3d(np.rint(np.asarray(values, float)).clip(0, 255).astype(np.uint8))


def blurred(pixels: np.ndarray, share: float = 1 / 32) -> np.ndarray:
    """Blur with a Gaussian whose deviation is `share` of the height."""
    return as_pixels(as_image(pixels).filter(ImageFilter.GaussianBlur(share * len(pixels))))


def zoomed(pixels: np.ndarray, factor: float = 1.2) -> np.ndarray:
    height, width, _ = pixels.shape
    left, top = (side * (1 - 1 / factor) / 2 for side in (width, height))
    box = left, top, width - left, height - top
    return as_pixels(as_image(pixels).resize((width, height), Image.Resampling.BICUBIC, box))


def moved(pixels: np.ndarray) -> np.ndarray:
    """Mirror, shift by up to an eighth over a black edge, and save as a JPEG of quality 75."""
    rng = np.random.default_rng(pixels.sum())
    shift = [int(rng.integers(-(side // 8), side // 8 + 1)) for side in pixels.shape[1::-1]]
    file = io.BytesIO()
    as_image(pixels[:, ::-1]).rotate(0, translate=(shift[0], shift[1])).save(file, "JPEG", quality=75)
    return as_pixels(Image.open(file))


def burst(pixels: np.ndarray, count: int = BURST) -> np.ndarray:
    """Frames (count, H, W, C) that differ by shifts of up to 3%, exposures of up to 10%, and noise."""
    rng = np.random.default_rng(pixels.sum())
    height, width, _ = pixels.shape
    edge = max(height, width) // 8
    padded = as_image(np.pad(pixels, ((edge, edge), (edge, edge), (0, 0)), "reflect"))
    frames = []
    for left, top in edge + rng.uniform(-0.03, 0.03, (count, 2)) * (width, height):
        frame = padded.resize((width, height), Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        frames.append(as_pixels(as_pixels(frame) * rng.uniform(0.9, 1.1) + rng.normal(0, 2, pixels.shape)))
    return np.stack(frames)


DISGUISES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "darker": lambda pixels: as_pixels(0.8 * pixels),
    "brighter": lambda pixels: as_pixels(pixels + 10.0),
    "flatter": lambda pixels: as_pixels(0.6 * pixels + 0.4 * pixels.mean()),
    "tinted": lambda pixels: as_pixels(pixels * np.array([1.15, 1, 0.8])),
    "blurred": blurred,
    "zoomed": zoomed,
    "turned": lambda pixels: as_pixels(as_image(pixels).rotate(10, Image.Resampling.BILINEAR)),
    "moved": moved,
}


def read_folder(folder: Path, resolution: int) -> np.ndarray:
    """Decode a folder's images as `prepare` does. A PNG beside a JPEG of its name is a mask, and is left out."""
    files = [file for file in sorted(folder.rglob("*")) if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    files = [file for file in files if file.suffix != ".png" or not file.with_suffix(".jpg").exists()]
    return np.stack(np.broadcast_arrays(*(decode(file.name, file, resolution).pixels for file in files)))


def rates(images: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """The share called copies for each kind of sample. `groups` numbers the object that each image shows."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(images))
    is_unseen = rng.permutation(groups.max() + 1)[groups[order]] % 3 == 0
    unseen = images[order[is_unseen][:MOST_SAMPLES]]
    trained = order[~is_unseen][:MOST_TRAINING]
    finder = CopyFinder(images[trained])

    def found(finder: CopyFinder, sources: np.ndarray, samples: list[np.ndarray], copied: np.ndarray) -> float:
        matches = finder.match(np.stack(samples))
        return float(np.mean(matches.is_copy & (groups[sources[matches.nearest]] == groups[copied])))

    copied = trained[:MOST_SAMPLES]
    shares = {
        name: found(finder, trained, list(map(change, images[copied])), copied) for name, change in DISGUISES.items()
    }

    copied = trained[: MOST_TRAINING // BURST]
    bursts = [burst(pixels) for pixels in images[copied]]
    samples = [blurred(frames[0]) for frames in bursts]
    shares["in bursts"] = found(CopyFinder(np.concatenate(bursts)), copied.repeat(BURST), samples, copied)

    shares["unseen"] = finder.match(unseen).is_copy.mean()
    shares[f"unseen, {FEW_TRAINING}"] = CopyFinder(images[trained[:FEW_TRAINING]]).match(unseen).is_copy.mean()
    shares["smears"] = finder.match(np.stack([blurred(pixels, 1 / 8) for pixels in unseen])).is_copy.mean()
    shares["noise"] = finder.match(rng.integers(0, 256, unseen.shape, np.uint8)).is_copy.mean()
    return shares


def milliseconds(images: np.ndarray) -> dict[str, float]:
    """The CPU time to build a finder, and to match one sample."""
    training = images[:MOST_TRAINING]
    started = time.process_time()
    finder = CopyFinder(training)
    built = time.process_time()
    finder.match(training)
    return {
        "ms to build": 1000 * (built - started),
        "ms a sample": 1000 * (time.process_time() - built) / len(training),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the copy audit on folders of photographs.")
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--resolution", type=int, default=64)
    arguments = parser.parse_args()
    columns = []
    for folder in arguments.folders:
        images = read_folder(folder, arguments.resolution)
        groups = group_twins(np.stack([signature(pixels) for pixels in images]))
        sizes = np.bincount(groups)
        twins = {"with a twin": np.mean(sizes[groups] > 1), "largest group": sizes.max()}
        columns.append(rates(images, groups) | milliseconds(images) | twins)
    print(" " * 14 + "".join(f"{folder.resolve().name:>14}" for folder in arguments.folders))
    for row in columns[0]:
        print(f"{row:14}" + "".join(f"{column[row]:14.3f}" for column in columns))


if __name__ == "__main__":
    main()
