"""Finding copies of training images, also when relit, tinted, blurred, mirrored, shifted, zoomed, turned or redrawn.

Coarse sketches pick a shortlist of training images for each sample, and each of those is aligned with it. Their
likeness is the correlation of their detail. A sample is a copy when it is much more like one training image, its
source, than like the best rival, so objects that are all much alike do not count. The source's own twins are no
rivals. No network takes part.
"""

import tempfile
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcgan.data.dataset import evenly_spaced, read_rows
from tcgan.metrics import alignment
from tcgan.metrics.alignment import SIDE, WINDOW
from tcgan.system.device import device

METHOD = "aligned-detail-1"  # raise the number with any change that moves a score
LOWEST_LIKENESS = 0.6  # below this, nothing is a copy
CERTAIN_LIKENESS = 0.9  # from this on, everything is
LEAD_OVER_RIVAL = 0.5  # between them, a copy closes this share of the gap from its rival's likeness to 1
TWIN_LIKENESS = 0.75  # a training image this like the source is its twin
MOST_TRAINING_IMAGES = 200_000
QUERIES_AT_ONCE = 32
_SHORTLIST = 12
_BOTH_WAYS = 2
_HIGHEST_FREQUENCY = 8  # cycles a window
_BLURS = (1.0, 1.8)  # pixels of a thumbnail


class Matches(NamedTuple):
    """For each of N samples, the training image that it is most like."""

    nearest: np.ndarray  # that image's index
    likeness: np.ndarray  # the correlation of their detail once aligned: 1 for the same picture, 0 for none shared
    margin: np.ndarray  # the likeness less what a copy needs here; the highest are the nearest to being copies
    is_copy: np.ndarray  # whether the margin is 0 or more


class CopyFinder:
    """Searches uint8 training images (N, H, W, C), or MOST_TRAINING_IMAGES evenly spaced ones of them."""

    def __init__(self, training: np.ndarray) -> None:
        if not len(training):
            raise ValueError("A search for copies needs at least one training image.")
        self._aspect = training.shape[2] / training.shape[1]
        self._poses = alignment.starting_poses(self._aspect)
        self._rows = evenly_spaced(np.arange(len(training)), MOST_TRAINING_IMAGES)
        unmoved = torch.eye(3, device=device())[None]
        step = max(2**20 // max(training[0].size, SIDE**2), 1)
        # On disk, so that memory does not grow with the training set.
        with tempfile.TemporaryFile() as thumbnails, tempfile.TemporaryFile() as sketches:
            for start in range(0, len(self._rows), step):
                images = alignment.thumbnails(read_rows(training, self._rows[start : start + step]))
                thumbnails.write(images.half().cpu().numpy().tobytes())
                sketches.write(alignment.sketches(images, unmoved).cpu().numpy().tobytes())
            thumbnails.flush()
            sketches.flush()
            self._thumbnails = np.memmap(thumbnails, np.float16, "r").reshape(-1, SIDE, SIDE)
            self._sketches = np.memmap(sketches, np.float32, "r").reshape(len(self._rows), -1)

    @property
    def protocol(self) -> dict[str, str | float]:
        """The method and its thresholds. Copy rates are comparable only where these agree."""
        return {
            "method": METHOD,
            "lowest_likeness": LOWEST_LIKENESS,
            "certain_likeness": CERTAIN_LIKENESS,
            "lead_over_rival": LEAD_OVER_RIVAL,
            "twin_likeness": TWIN_LIKENESS,
            "most_training_images": MOST_TRAINING_IMAGES,
        }

    def match(self, pixels: np.ndarray) -> Matches:
        """Match uint8 samples (N, H, W, C), whose size and channels need not be the training images'."""
        nearest = np.empty(len(pixels), np.int64)
        likeness = np.empty(len(pixels), np.float32)
        rival = np.empty(len(pixels), np.float32)
        for start in range(0, len(pixels), QUERIES_AT_ONCE):
            part = slice(start, start + QUERIES_AT_ONCE)
            found = self._compare(alignment.thumbnails(pixels[part]))
            nearest[part], likeness[part], rival[part] = (values.cpu().numpy() for values in found)
        needed = np.clip(rival + LEAD_OVER_RIVAL * (1 - rival), LOWEST_LIKENESS, CERTAIN_LIKENESS)
        margin = likeness - needed
        return Matches(self._rows[nearest], likeness, margin, margin >= 0)

    def _compare(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each thumbnail's source, its likeness to that, and its likeness to the best rival (0 without one)."""
        shortlist, poses = self._shortlist(images)
        windows = alignment.window(images)
        candidates = _gather(self._thumbnails, shortlist)
        poses = alignment.refined_poses(windows, candidates, poses, self._aspect)

        sample = _detail(windows)[:, :, None]
        sharp = _detail(alignment.windows_at(candidates, poses, "bicubic"))
        # Either side may be softened, since a blurred copy lacks the finest detail and a noisy one has false detail.
        views = [sharp @ sample, sharp @ _detail(alignment.blurred(windows, _BLURS[0]))[:, :, None]]
        for sigma in _BLURS:
            views.append(_detail(alignment.windows_at(alignment.blurred(candidates, sigma), poses)) @ sample)
        likenesses = torch.cat(views, dim=2).amax(dim=2).clamp(0, 1)
        likeness, best = likenesses.max(dim=1)

        each = torch.arange(len(images), device=device())
        is_twin = (sharp @ sharp[each, best, :, None])[:, :, 0] >= TWIN_LIKENESS
        source = shortlist[each, best]
        rival = likenesses.masked_fill(is_twin | (shortlist == source[:, None]), 0).amax(dim=1)
        return source, likeness, rival

    def _shortlist(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest sources (N, K) of thumbnails, and the poses (N, K, 3, 3) that lay each roughly over them."""
        sketches = alignment.sketches(images, self._poses)
        scores = sketches.new_empty(len(images), 0)
        shortlist = scores.long()
        step = 2**9 if sketches.is_cpu else 2**14
        for start in range(0, len(self._rows), step):
            block = torch.from_numpy(read_rows(self._sketches, slice(start, start + step))).to(device())
            places = torch.arange(start, start + len(block), device=device()).expand(len(images), -1)
            scores = torch.cat([scores, (sketches @ block.T).amax(dim=1)], dim=1)
            scores, kept = scores.topk(min(_SHORTLIST, scores.shape[1]))
            shortlist = torch.cat([shortlist, places], dim=1).gather(1, kept)
        fits = _gather(self._sketches, shortlist) @ sketches.mT
        best_poses = fits.argmax(dim=2)
        # Sketches cannot tell which way round a nearly symmetric object is, so the favourites are tried both ways.
        is_mirrored = self._poses[:, 0, 0] < 0
        is_tried = is_mirrored == is_mirrored[best_poses[:, :_BOTH_WAYS, None]]
        other_poses = fits[:, :_BOTH_WAYS].masked_fill(is_tried, -torch.inf).argmax(dim=2)
        # The search moved the sample, whereas alignment moves the training image.
        poses = torch.linalg.inv(self._poses)[torch.cat([best_poses, other_poses], dim=1)]
        return torch.cat([shortlist, shortlist[:, :_BOTH_WAYS]], dim=1), poses


def _gather(stored: np.ndarray, places: Tensor) -> Tensor:
    """The rows of a mapped array at `places` (N, K), as float32 (N, K, ...) on the device."""
    rows = read_rows(stored, places.flatten().cpu().numpy())
    return torch.from_numpy(rows).to(device()).float().unflatten(0, places.shape)


@cache
def _passband() -> Tensor:
    down = torch.fft.fftfreq(WINDOW, 1 / WINDOW)
    across = torch.fft.rfftfreq(WINDOW, 1 / WINDOW)
    frequency = torch.hypot(down[:, None], across).round(decimals=3)
    return ((frequency > 0) & (frequency <= _HIGHEST_FREQUENCY)).to(device())


def _detail(windows: Tensor) -> Tensor:
    """Describe windows (..., WINDOW, WINDOW) by unit vectors in which all places and frequencies count alike.

    Without that, one strong outline or a few stripes would make two different objects correlate.
    """
    spectrum = torch.fft.rfft2(alignment.normalised_detail(windows))
    strength = torch.hypot(spectrum.real, spectrum.imag)
    # Weak frequencies are mostly noise, so they are not raised all the way.
    noise = 0.6 * strength.mean(dim=(-2, -1), keepdim=True) + 0.01
    whitened = WINDOW * torch.fft.irfft2(spectrum * (_passband() / (strength + noise)))
    energy = whitened.square()
    floor = 0.1 * energy.mean(dim=(-2, -1), keepdim=True) + 0.01
    return alignment.unit(whitened * (alignment.blurred(energy, 1.5) + floor).rsqrt())
