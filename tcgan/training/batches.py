"""Training batches as a function of the step, so that a resumed run sees the same ones."""

import numpy as np
import torch

from tcgan.data.dataset import read_rows
from tcgan.device import derive_seed, device
from tcgan.training.objective import Batch

_MOST_BYTES_ON_THE_DEVICE = 2**28


class Batches:
    """Shuffled epochs laid end to end. Mirroring doubles an epoch with flipped copies."""

    def __init__(
        self, pixels: np.ndarray, labels: np.ndarray, size: int, mirror: bool, seed: int, balance: bool = False
    ) -> None:
        self.pixels, self.labels, self.size, self.seed = pixels, labels, size, seed
        self.epoch_length = len(pixels) * (2 if mirror else 1)
        self.balance = balance
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)
        is_resident = device().type != "cpu" and pixels.nbytes <= _MOST_BYTES_ON_THE_DEVICE
        self._resident = torch.tensor(pixels, device=device()) if is_resident else None

    def indices(self, step: int) -> np.ndarray:
        """Positions in the epoch; those past the dataset's end stand for flipped copies."""
        epochs, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), self.epoch_length)
        return np.concatenate([self._shuffled(int(e))[places[epochs == e]] for e in np.unique(epochs)])

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng(derive_seed(self.seed, "epoch", epoch))
            self._epoch, self._order = epoch, random.permutation(self.epoch_length)
            if self.balance:
                chances = np.resize(1 / np.bincount(self.labels)[self.labels], self.epoch_length)
                self._order = random.choice(self.epoch_length, self.epoch_length, p=chances / chances.sum())
        return self._order

    def at(self, step: int, share: slice = slice(None)) -> Batch:
        copy, rows = np.divmod(self.indices(step)[share], len(self.pixels))
        is_flipped, places, labels = torch.tensor(np.stack([copy, rows, self.labels[rows]]), device=device())
        if self._resident is None:
            pixels = torch.from_numpy(read_rows(self.pixels, rows)).to(device())
        else:
            pixels = self._resident[places]
        pixels = torch.where(is_flipped.view(-1, 1, 1, 1) == 1, pixels.flip(2), pixels)
        return Batch(pixels.permute(0, 3, 1, 2) / 127.5 - 1, labels)
