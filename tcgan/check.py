"""The preview and quick score of each snapshot. They need no download and no training randomness."""

import time
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tcgan import progress
from tcgan.cluster.agreement import nearest
from tcgan.data.dataset import Dataset, spread_over
from tcgan.families import make_extractor, make_generator
from tcgan.generator import MOST_PREVIEW_IMAGES
from tcgan.metrics.features import extract, in_batches
from tcgan.metrics.networks import Extractor, load_extractor
from tcgan.metrics.scores import frechet_distance
from tcgan.model_file import ModelInfo
from tcgan.pictures import GRID_COLUMNS, save_grid
from tcgan.schema.encoder import EncoderRecipe

_MOST_REAL_IMAGES = 2000


class QuickCheck:
    def __init__(self, dataset: Dataset, info: ModelInfo) -> None:
        self.pixels, self.info = spread_over(dataset.pixels(), _MOST_REAL_IMAGES), info
        self.is_encoder = isinstance(info.recipe, EncoderRecipe)

    def _features_of_real_images(self, extractor: Extractor) -> Tensor:
        return extract([extractor], in_batches(self.pixels), len(self.pixels), "real images")[0]

    @cached_property
    def real_features(self) -> Tensor:
        return self._features_of_real_images(load_extractor("pixels"))

    def __call__(self, network: nn.Module, preview: Path) -> float | None:
        with progress.watching():
            if self.is_encoder:
                self._draw_neighbours(network, preview)
                return None
            generator, count = make_generator(network, self.info, {}), self.info.recipe.train.check_samples
            save_grid(generator.preview(), preview)
            if not count:
                return None
            batches = generator.batches(*generator.typical(count, seed=0))
            return frechet_distance(self.real_features, extract([load_extractor("pixels")], batches, count, "")[0])

    def _draw_neighbours(self, network: nn.Module, preview: Path) -> None:
        """Each row is an image, and then those that the encoder finds most like it."""
        features = torch.nn.functional.normalize(self._features_of_real_images(make_extractor(network, self.info)))
        queries = spread_over(np.arange(len(features)), GRID_COLUMNS)
        rows = np.column_stack([queries, nearest(features, torch.from_numpy(queries), GRID_COLUMNS - 1)])
        save_grid([("", self.pixels[row]) for row in rows], preview)

    def seconds(self, network: nn.Module) -> float:
        """About how long one check takes, from drawing one batch."""
        if self.is_encoder:
            return 0.0
        generator, started = make_generator(network, self.info, {}), time.perf_counter()
        generator.generate([0], [0])
        images = self.info.recipe.train.check_samples + min(
            len(self.info.classes) * GRID_COLUMNS or 60, MOST_PREVIEW_IMAGES
        )
        return (time.perf_counter() - started) * images / generator.batch_size
