"""Finding near copies of training images, also when mirrored, shifted or recompressed.

An image is a copy when it is much nearer to one training image than to the next few. A blurry image is
about equally near to many, so it is not mistaken for one. No network takes part.
"""

import tempfile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.data.dataset import evenly_spaced, read_rows
from tcgan.metrics.scores import squared_distances
from tcgan.system.device import device

FALSE_ALARMS = 0.01
# Near duplicates among the real images would drag the calibrated threshold to 0, and hide every copy.
LOWEST_THRESHOLD = 0.4
MOST_TRAINING_IMAGES = 200_000
_SIDE = 32
_SHORTLIST = 16
_RIVALS = 8
QUERIES_AT_ONCE = 32


class Matches(NamedTuple):
    nearest: np.ndarray  # each image's nearest training image
    ratios: np.ndarray  # its distance, over the median distance of the next few


class CopyFinder:
    def __init__(self, training: np.ndarray, calibration_images: int = 1000) -> None:
        self.side, self.channels = min(training.shape[1], _SIDE), training.shape[3]
        self.reach = self.side // 8
        self._rows = evenly_spaced(np.arange(len(training)), MOST_TRAINING_IMAGES)
        # On disk, so that memory does not grow with the training set.
        with tempfile.TemporaryFile() as coarse, tempfile.TemporaryFile() as fine:
            for start in range(0, len(self._rows), step := max(2**21 // training[0].size, 1)):
                centres = self._centres(self._thumbnails(read_rows(training, self._rows[start : start + step])))
                for file, values in zip((coarse, fine), centres, strict=True):
                    file.write(values.cpu().numpy().tobytes())
                    file.flush()
            self._coarse, self._fine = (
                np.memmap(f, np.float32, "r").reshape(len(self._rows), -1) for f in (coarse, fine)
            )
        own = evenly_spaced(np.arange(len(self._rows)), calibration_images)
        ratios = self.match(read_rows(training, self._rows[own]), leave_out=own).ratios
        self.threshold = max(float(np.quantile(ratios, FALSE_ALARMS)), LOWEST_THRESHOLD)

    def _thumbnails(self, pixels: np.ndarray) -> Tensor:
        images = torch.tensor(pixels, device=device()).permute(0, 3, 1, 2).float() / 127.5 - 1
        if images.shape[1] != self.channels:
            images = images.mean(dim=1, keepdim=True).expand(-1, self.channels, -1, -1)
        return F.adaptive_avg_pool2d(images.contiguous(), self.side)

    def _windows(self, images: Tensor, cell: int, step: int) -> Tensor:
        """(N, shifts, values): the central part at each shift, averaged over cells of `cell` pixels."""
        span = self.side - 2 * self.reach - cell + 1
        windows = F.avg_pool2d(images, cell, stride=1).unfold(2, span, step).unfold(3, span, step)
        return windows[..., ::cell, ::cell].permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)

    def _centres(self, images: Tensor) -> tuple[Tensor, Tensor]:
        centre = images[:, :, self.reach : -self.reach, self.reach : -self.reach]
        return F.avg_pool2d(centre, self.reach).flatten(1), F.avg_pool2d(centre, self.reach // 2).flatten(1)

    def _rough_distances(self, windows: Tensor) -> Tensor:
        """(queries, training images): the least distance over each query's windows."""
        # Filled in place, since small results kept between large temporaries would fragment the heap.
        step, done = 2**10 if windows.is_cpu else 2**15, 0
        least = windows.new_empty(len(self._coarse), len(windows))
        for start in range(0, len(self._coarse), step):
            centres = torch.from_numpy(read_rows(self._coarse, slice(start, start + step))).to(device())
            for block in squared_distances(centres, windows.flatten(0, 1)):
                torch.amin(block.unflatten(1, windows.shape[:2]), dim=2, out=least[done : done + len(block)])
                done += len(block)
        return least.t()

    def match(self, pixels: np.ndarray, leave_out: np.ndarray | None = None) -> Matches:
        """Match uint8 images (N, R, R, C). `leave_out` names, for each, a training image to ignore."""
        nearest, ratios = [], []
        for start in range(0, len(pixels), QUERIES_AT_ONCE):
            part = slice(start, start + QUERIES_AT_ONCE)
            images = self._thumbnails(pixels[part])
            both = images, images.flip(3)
            # Coarse cells at every other shift pick a shortlist, which fine cells at every shift then rank.
            coarse = torch.cat([self._windows(x, self.reach, self.reach // 2) for x in both], dim=1)
            rough = self._rough_distances(coarse)
            if leave_out is not None:
                rough[torch.arange(len(rough)), torch.from_numpy(leave_out[part])] = torch.inf
            shortlist = rough.topk(min(_SHORTLIST, len(self._rows) - 1), largest=False).indices
            fine = torch.cat([self._windows(x, self.reach // 2, 1) for x in both], dim=1)
            listed = torch.from_numpy(read_rows(self._fine, shortlist.flatten().cpu().numpy())).to(device())
            distances, order = torch.cdist(listed.unflatten(0, shortlist.shape), fine).amin(dim=2).sort(dim=1)
            nearest.append(shortlist.gather(1, order[:, :1])[:, 0])
            rivals = distances[:, 1 : _RIVALS + 1].quantile(0.5, dim=1)
            # Below about one grey level a cell, distances are rounding; a match among duplicates is still a copy.
            ratios.append(distances[:, 0] / rivals.clamp(min=fine.shape[2] ** 0.5 / 127.5))
        return Matches(self._rows[torch.cat(nearest).cpu().numpy()], torch.cat(ratios).cpu().numpy())

    def are_copies(self, matches: Matches) -> np.ndarray:
        return matches.ratios < self.threshold
