"""The preview and quick score of each snapshot. They need no download and no training randomness."""

from functools import cached_property
from pathlib import Path

from torch import Tensor, nn

from tcgan import progress
from tcgan.data.dataset import Dataset
from tcgan.families import make_generator
from tcgan.metrics.features import extract, in_batches, spread_over
from tcgan.metrics.networks import load_extractor
from tcgan.metrics.scores import frechet_distance
from tcgan.model_file import ModelInfo
from tcgan.pictures import save_grid
from tcgan.schema import Sampling

_MOST_REAL_IMAGES = 2000


class QuickCheck:
    def __init__(self, dataset: Dataset, info: ModelInfo) -> None:
        self.dataset, self.info = dataset, info
        self.extractors = [load_extractor("pixels")]

    @cached_property
    def real_features(self) -> Tensor:
        pixels = spread_over(self.dataset.pixels(), _MOST_REAL_IMAGES)
        return extract(self.extractors, in_batches(pixels), len(pixels), "real images")[0]

    def __call__(self, network: nn.Module, preview: Path) -> float | None:
        generator, count = make_generator(network, self.info, Sampling()), self.info.recipe.train.check_samples
        save_grid(generator.preview(), preview)
        if not count:
            return None
        with progress.watching():
            (fake,) = extract(self.extractors, generator.batches(*generator.typical(count, seed=0)), count, "samples")
            return frechet_distance(self.real_features, fake)
