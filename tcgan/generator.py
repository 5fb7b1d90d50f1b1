"""What every trained model offers: images as a function of seed and class."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tcgan.device import device
from tcgan.model_file import ModelInfo
from tcgan.pictures import GRID_COLUMNS, Row, wrapped
from tcgan.schema.common import Section

MOST_PREVIEW_IMAGES = 200


class ImageGenerator:
    def __init__(self, info: ModelInfo, sampling: Section) -> None:
        self.info, self.sampling = info, sampling
        pixels = 2**15 if device().type == "cpu" else 2**20
        self.batch_size = min(max(pixels // info.resolution**2, 1), 64)

    def draw(self, streams: Sequence[np.random.RandomState], labels: Tensor) -> Tensor:
        """Images (N, C, R, R) in about [-1, 1], each using only its own stream of random numbers."""
        raise NotImplementedError

    def batches(self, seeds: Sequence[int], labels: Sequence[int]) -> Iterator[np.ndarray]:
        """uint8 images (N, R, R, C), in order."""
        for start in range(0, len(seeds), self.batch_size):
            # Kernels round differently at other batch sizes, so a short batch is filled up.
            places = np.minimum(np.arange(start, start + self.batch_size), len(seeds) - 1)
            streams = [np.random.RandomState(seeds[place]) for place in places]
            with torch.no_grad():
                images = self.draw(streams, torch.tensor([labels[p] for p in places], device=device()))
            levels = (images[: len(seeds) - start] * 127.5 + 128).clamp(0, 255).to(torch.uint8)
            yield levels.permute(0, 2, 3, 1).cpu().numpy()

    def generate(self, seeds: Sequence[int], labels: Sequence[int]) -> np.ndarray:
        return np.concatenate(list(self.batches(seeds, labels)))

    def typical(self, count: int, seed: int) -> tuple[list[int], list[int]]:
        """Distinct seeds, and labels at the training set's frequencies."""
        sizes = apportion(count, self.info.class_sizes or [1])
        seeds = np.random.default_rng(seed).choice(2**32, count, replace=False)
        return seeds.tolist(), np.repeat(np.arange(len(sizes)), sizes).tolist()

    def preview(self) -> list[Row]:
        """A row for each class, with the same seed down each column."""
        classes = self.info.classes[: MOST_PREVIEW_IMAGES // GRID_COLUMNS]
        if not classes:
            return wrapped(self.generate(range(GRID_COLUMNS * 6), [0] * GRID_COLUMNS * 6))
        labels, seeds = np.divmod(np.arange(len(classes) * GRID_COLUMNS), GRID_COLUMNS)
        return list(zip(classes, np.split(self.generate(seeds.tolist(), labels.tolist()), len(classes)), strict=True))


def normals(streams: Sequence[np.random.RandomState], *shape: int) -> Tensor:
    """The next standard normal values of each stream, stacked on the device."""
    return torch.from_numpy(np.stack([stream.randn(*shape) for stream in streams])).float().to(device())


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Whole shares of `count` in proportion to the weights, by largest remainder."""
    shares, remainders = np.divmod(np.array(weights, dtype=np.int64) * count, sum(weights))
    shares[np.argsort(-remainders, kind="stable")[: count - shares.sum()]] += 1
    return shares.tolist()
