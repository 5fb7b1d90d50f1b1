"""Training batches as a function of the step, so that a resumed run sees the same ones."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tcgan.data.dataset import read_rows
from tcgan.system.device import derive_seed, device, upload

IMAGE = "image"  # the plane that every batch has
FRAMING = "framing"  # how each example was reframed, where any are

_MOST_BYTES_ON_THE_DEVICE = 2**28


class Batch(NamedTuple):
    """Some training examples, on the device."""

    planes: Mapping[str, Tensor]  # by name, each with a row an example
    labels: Tensor  # int64 (N,); zeros without labels

    @property
    def images(self) -> Tensor:
        """The images as the model's space gives them: in pixels, float32 (N, C, H, W) in [-1, 1]."""
        return self.planes[IMAGE]

    def tensors(self) -> list[Tensor]:
        return [*self.planes.values(), self.labels]

    def part(self, rows: slice) -> Batch:
        return Batch({name: plane[rows] for name, plane in self.planes.items()}, self.labels[rows])


class Plane(Protocol):
    """One array for each training example, such as its pixels."""

    def take(self, rows: np.ndarray, views: np.ndarray) -> Tensor:
        """Put these examples' arrays on the device. View 0 is the image; any mirror image and reframings follow."""


class PixelPlane:
    """Stored uint8 images (N, H, W, C), given out as float32 (N, C, H, W) in [-1, 1]."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        is_resident = device().type != "cpu" and pixels.nbytes <= _MOST_BYTES_ON_THE_DEVICE
        self._resident = torch.tensor(pixels, device=device()) if is_resident else None

    def take(self, rows: np.ndarray, views: np.ndarray) -> Tensor:
        places, flips = upload(torch.tensor(np.stack([rows, views])))
        if self._resident is None:
            pixels = upload(torch.from_numpy(read_rows(self.pixels, rows)))
        else:
            pixels = self._resident[places]
        pixels = torch.where(flips.view(-1, 1, 1, 1) == 1, pixels.flip(2), pixels)
        return pixels.permute(0, 3, 1, 2) / 127.5 - 1


class Batches:
    """Shuffled epochs laid end to end. Mirroring doubles an epoch with flipped copies."""

    def __init__(
        self,
        planes: Mapping[str, Plane],
        labels: np.ndarray,
        size: int,
        mirror: bool,
        seed: int,
        balance: bool = False,
        rows: np.ndarray | None = None,  # those to train on, where that is not all of them
        reframings: int = 0,  # of each image, which the planes must hold
    ) -> None:
        self.planes = planes
        self.all_labels = labels
        self.rows = np.arange(len(labels)) if rows is None else rows
        self.labels = labels[self.rows]
        self.size = size
        self.seed = seed
        self.balance = balance
        self.plain_views = 2 if mirror else 1
        self.reframings = reframings
        self.epoch_length = len(self.rows) * self.plain_views
        self._epoch = -1
        self._order = np.empty(0, dtype=np.int64)

    def rows_by_class(self) -> dict[int, np.ndarray]:
        """The rows that are trained on, for each label that has any."""
        return {int(label): self.rows[self.labels == label] for label in np.unique(self.labels)}

    def indices(self, step: int) -> np.ndarray:
        """A step's positions in the epoch. Those past the dataset's end stand for flipped copies."""
        epochs, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), self.epoch_length)
        return np.concatenate([self._shuffled(int(e))[places[epochs == e]] for e in np.unique(epochs)])

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng(derive_seed(self.seed, "epoch", epoch))
            self._epoch = epoch
            self._order = random.permutation(self.epoch_length)
            if self.balance:
                chances = np.resize(1 / np.bincount(self.labels)[self.labels], self.epoch_length)
                self._order = random.choice(self.epoch_length, self.epoch_length, p=chances / chances.sum())
        return self._order

    def at(self, step: int, share: slice = slice(None)) -> Batch:
        views, places = np.divmod(self.indices(step)[share], len(self.rows))
        if self.reframings:
            random = np.random.default_rng(derive_seed(self.seed, "views", step))
            views = random.integers(self.plain_views + self.reframings, size=self.size)[share]
        return self.gather(self.rows[places], views)

    def gather(self, rows: np.ndarray, views: np.ndarray) -> Batch:
        planes = {name: plane.take(rows, views) for name, plane in self.planes.items()}
        return Batch(planes, upload(torch.tensor(self.all_labels[rows])))
