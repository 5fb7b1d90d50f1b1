"""Training batches as a function of the step, so that a resumed run sees the same ones."""

import numpy as np
import torch

from tcgan.device import derive_seed, device
from tcgan.training.objective import Batch


class Batches:
    """Shuffled epochs laid end to end. Mirroring doubles an epoch with flipped copies."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray, size: int, mirror: bool, seed: int) -> None:
        self.pixels, self.labels, self.size, self.seed = pixels, labels, size, seed
        self.epoch_length = len(pixels) * (2 if mirror else 1)
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def indices(self, step: int) -> np.ndarray:
        """Positions in the epoch; those past the dataset's end stand for flipped copies."""
        epochs, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), self.epoch_length)
        return np.concatenate([self._shuffled(int(e))[places[epochs == e]] for e in np.unique(epochs)])

    def _shuffled(self, epoch: int) -> np.ndarray:
        if epoch != self._epoch:
            random = np.random.default_rng(derive_seed(self.seed, "epoch", epoch))
            self._epoch, self._order = epoch, random.permutation(self.epoch_length)
        return self._order

    def at(self, step: int) -> Batch:
        copy, index = np.divmod(self.indices(step), len(self.pixels))
        pixels = np.asarray(self.pixels[index])
        pixels[copy == 1] = pixels[copy == 1, :, ::-1]
        images = torch.from_numpy(pixels).to(device()).permute(0, 3, 1, 2)
        return Batch(images / 127.5 - 1, torch.from_numpy(self.labels[index]).to(device()))
