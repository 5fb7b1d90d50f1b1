"""The check of each snapshot: pictures, a distance, variety by class, and copies.

Its size follows from the recipe alone, never from a clock, and it draws on no training randomness.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tcgan import progress, ranks
from tcgan.data.dataset import Dataset, spread_over
from tcgan.data.labels import Labels
from tcgan.errors import UnavailableError
from tcgan.families import make_extractor, make_generator
from tcgan.generator import apportion
from tcgan.metrics.agreement import nearest
from tcgan.metrics.classes import Probe, variety
from tcgan.metrics.compare import Labelled
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import features_of
from tcgan.metrics.networks import Extractor, load_extractor, standard_or_nearest
from tcgan.metrics.scores import Gaussian, frechet_distance
from tcgan.metrics.textures import texture_extractor
from tcgan.model_file import ModelInfo
from tcgan.pictures import GRID_COLUMNS, save_grid, wrapped
from tcgan.runs import ClassFindings, Findings, Pictures
from tcgan.schema import DiffusionRecipe, EncoderRecipe
from tcgan.storage import replacing

log = logging.getLogger(__name__)

SHARE_OF_TRAINING = 0.05  # by arithmetic, which leaves room for fixed costs within a tenth
FEWEST_FOR_A_CLASS = 5
_PREVIEW_ROWS = 20
_MOST_WITHOUT_INCEPTION = 2000
_FEWEST_FOR_INCEPTION = 2000
_INCEPTION_OPERATIONS = 12e9
_SECONDS_OF_ANALYSIS = 0.5
_SEEDS_A_CLASS = 100_003


class QuickCheck:
    def __init__(self, dataset: Dataset, labels: Labels, info: ModelInfo) -> None:
        self.pixels, self.labels, self.info = dataset.pixels(), labels, info
        self.classes = info.classes or [""]
        train = info.recipe.train
        # What a sample costs, drawn and analysed, in training images.
        cost = 8.0 if isinstance(info.recipe, DiffusionRecipe) else 0.4
        allowance = SHARE_OF_TRAINING * 1000 * train.snapshot_every_kimg
        scored_cost = cost + _INCEPTION_OPERATIONS / info.recipe.model.operations_per_image(info.resolution)
        self.wants_inception = train.check_features == "inception" and allowance / scored_cost >= _FEWEST_FOR_INCEPTION
        affordable = max(allowance / (scored_cost if self.wants_inception else cost), 80 / cost, 32)
        self.count = int(min(train.check_samples or GRID_COLUMNS * _PREVIEW_ROWS, affordable))
        if not self.wants_inception:
            self.count = min(self.count, _MOST_WITHOUT_INCEPTION)

    @cached_property
    def extractor(self) -> Extractor:
        if self.wants_inception:
            try:
                return standard_or_nearest()
            except UnavailableError as error:
                log.warning("Snapshots are scored on textures instead. %s", error.cause)
        return texture_extractor(spread_over(self.pixels, _MOST_WITHOUT_INCEPTION))

    def _of_real_images(self, features: Callable[[np.ndarray], Tensor], most: int) -> Labelled:
        return Labelled(features(spread_over(self.pixels, most)), spread_over(self.labels.indices, most))

    @cached_property
    def real(self) -> Labelled:
        most = self.info.recipe.train.check_samples if self.wants_inception else _MOST_WITHOUT_INCEPTION
        return self._of_real_images(partial(features_of, self.extractor), most)

    @cached_property
    def real_shapes(self) -> Labelled:
        return self._of_real_images(_shapes, max(self.count, _MOST_WITHOUT_INCEPTION))

    @cached_property
    def real_gaussian(self) -> Gaussian:
        return Gaussian.fit(self.real.features)

    @cached_property
    def probe(self) -> Probe | None:
        return Probe(*self.real_shapes) if len(self.classes) > 1 else None

    @cached_property
    def finder(self) -> CopyFinder:
        return CopyFinder(self.pixels, calibration_images=min(self.count, 1000))

    def __call__(self, network: nn.Module, pictures: Pictures) -> Findings | None:
        with progress.watching():
            if isinstance(self.info.recipe, EncoderRecipe):
                ranks.on_main(lambda: self._draw_neighbours(network, pictures.grid))
                return None
            return self._check_samples(network, pictures)

    def seconds(self, network: nn.Module) -> float:
        """About how long one check takes, from drawing one batch."""
        if isinstance(self.info.recipe, EncoderRecipe):
            return 0.0
        generator, started = make_generator(network, self.info, {}), time.perf_counter()
        generator.generate([0], [0])
        return _SECONDS_OF_ANALYSIS + (time.perf_counter() - started) * self.count / generator.batch_size

    def _check_samples(self, network: nn.Module, pictures: Pictures) -> Findings | None:
        # The distance needs the classes at their frequencies, and the preview needs some of each.
        shares = np.array(apportion(self.count, self.info.class_sizes or [1]))
        rows = min(len(shares), _PREVIEW_ROWS)
        columns = min(max(self.count // rows, 1), GRID_COLUMNS * (1 if rows > 1 else 6))
        counts = np.concatenate([shares[:rows].clip(min=columns), shares[rows:]])
        labels, places = np.repeat(np.arange(len(counts)), counts), np.concatenate([np.arange(n) for n in counts])
        seeds = (labels * _SEEDS_A_CLASS + places) % 2**32
        is_shown = (labels < rows) & (places < columns)
        is_kept = is_shown | np.isin(np.arange(len(labels)), spread_over(np.arange(len(labels)), 500))

        own = ranks.share(len(labels))
        drawn = ranks.each(lambda: list(self._draw(network, seeds[own], labels[own], is_kept[own])))
        kept, parts, shapes = zip(*chain.from_iterable(drawn), strict=True)
        images = np.concatenate(kept)
        ranks.on_main(lambda: self._save_previews(np.split(images[is_shown[is_kept]], rows), pictures))
        if not self.info.recipe.train.check_samples or len(self.pixels) < FEWEST_FOR_A_CLASS:
            return None

        fake, made_shapes = Labelled(torch.cat(parts), labels), Labelled(torch.cat(shapes), labels)
        typical = fake.features[np.flatnonzero(places < shares[labels])]
        _ = self.real  # while every process can take a share of it
        return ranks.on_main(
            lambda: Findings(
                network=self.extractor.name,
                samples=self.count,
                distance=self.real_gaussian.distance(Gaussian.fit(typical)),
                accuracy=self._accuracy(made_shapes),
                copy_rate=self._audit(images, pictures.nearest),
                classes=dict(self._by_class(fake, made_shapes)),
            )
        )

    def _draw(
        self, network: nn.Module, seeds: np.ndarray, labels: np.ndarray, is_kept: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Tensor, Tensor]]:
        """For each batch of samples, those that are kept, and the features and shapes of all."""
        done, extractor = 0, self.extractor
        for batch in make_generator(network, self.info, {}).batches(seeds.tolist(), labels.tolist()):
            yield batch[is_kept[done : done + len(batch)]], features_of(extractor, batch), _shapes(batch)
            done += len(batch)

    def _save_previews(self, rows: list[np.ndarray], pictures: Pictures) -> None:
        save_grid(list(zip(self.classes, rows, strict=False)) if len(rows) > 1 else wrapped(rows[0]), pictures.grid)
        with replacing(pictures.firsts) as draft:
            np.save(draft, np.stack([row[0] for row in rows]))

    def _accuracy(self, shapes: Labelled) -> tuple[float, float] | None:
        if self.probe is None:
            return None
        return float((self.probe.predict(shapes.features) == shapes.labels).mean()), self.probe.accuracy

    def _by_class(self, fake: Labelled, shapes: Labelled) -> Iterator[tuple[str, ClassFindings]]:
        for label, name in enumerate(self.classes):
            real, made = self.real.of(label), fake.of(label)
            if min(len(real), len(made)) >= FEWEST_FOR_A_CLASS:
                share = variety(self.real_shapes.of(label), shapes.of(label))
                if not math.isnan(share):
                    yield name, ClassFindings(distance=frechet_distance(real, made), variety=share)

    def _audit(self, images: np.ndarray, path: Path) -> float:
        """The share of copies. The picture shows the samples that are nearest to being ones."""
        matches = self.finder.match(images)
        worst = np.argsort(matches.ratios, kind="stable")[:GRID_COLUMNS]
        save_grid([("sample", images[worst]), ("nearest real", self.pixels[matches.nearest[worst]])], path)
        return float(self.finder.are_copies(matches).mean())

    def _draw_neighbours(self, network: nn.Module, path: Path) -> None:
        """Each row is an image, and then those that the encoder finds most like it."""
        pixels = spread_over(self.pixels, _MOST_WITHOUT_INCEPTION)
        features = torch.nn.functional.normalize(features_of(make_extractor(network, self.info), pixels))
        queries = spread_over(np.arange(len(features)), GRID_COLUMNS)
        rows = np.column_stack([queries, nearest(features, torch.from_numpy(queries), GRID_COLUMNS - 1)])
        save_grid([("", pixels[row]) for row in rows], path)


def _shapes(pixels: np.ndarray) -> Tensor:
    """Thumbnails without brightness, contrast and tint, in which a collapsed class often still varies."""
    planes = features_of(load_extractor("pixels"), pixels).unflatten(1, (3, -1))
    centred = (planes - planes.mean(dim=2, keepdim=True)).flatten(1)
    return centred / (centred.std(dim=1, keepdim=True) + 0.02)
