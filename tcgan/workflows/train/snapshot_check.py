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

from tcgan.data.dataset import Dataset, evenly_spaced
from tcgan.data.labels import Labels
from tcgan.errors import UnavailableError
from tcgan.metrics.agreement import nearest
from tcgan.metrics.classes import Probe, variety
from tcgan.metrics.compare import Labelled
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import features_of
from tcgan.metrics.networks import Extractor, load_extractor, standard_or_nearest
from tcgan.metrics.scores import Gaussian, frechet_distance
from tcgan.metrics.textures import texture_extractor
from tcgan.metrics.thumbnails import normalised_thumbnails
from tcgan.models.families import family_of, make_sampler
from tcgan.models.sampling import apportion
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.snapshots import ClassFindings, Findings, Pictures
from tcgan.system import progress, ranks
from tcgan.system.grids import GRID_COLUMNS, save_grid, wrapped
from tcgan.system.storage import replacing

log = logging.getLogger(__name__)

SHARE_OF_TRAINING = 0.05  # by arithmetic, which leaves room for fixed costs within a tenth
FEWEST_FOR_A_CLASS = 5
_PREVIEW_ROWS = 20
_MOST_WITHOUT_INCEPTION = 2000
_FEWEST_FOR_INCEPTION = 2000
_INCEPTION_OPERATIONS = 12e9
_SECONDS_OF_ANALYSIS = 0.5
_SEEDS_A_CLASS = 100_003


class SampleCheck:
    """The check of a model that draws images."""

    def __init__(self, dataset: Dataset, labels: Labels, info: ModelInfo) -> None:
        self.pixels = dataset.pixels()
        self.labels = labels
        self.info = info
        self.classes = [category.caption for category in info.categories]
        train = info.recipe.train
        cost = family_of(info).SAMPLE_COST
        allowance = SHARE_OF_TRAINING * 1000 * train.snapshot_every_kimg
        scored_cost = cost + _INCEPTION_OPERATIONS / info.recipe.model.operations_per_image(info.shape)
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
        return texture_extractor(evenly_spaced(self.pixels, _MOST_WITHOUT_INCEPTION))

    def _of_real_images(self, features: Callable[[np.ndarray], Tensor], most: int) -> Labelled:
        return Labelled(features(evenly_spaced(self.pixels, most)), evenly_spaced(self.labels.indices, most))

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
            return self._check_samples(network, pictures)

    def seconds(self, network: nn.Module) -> float:
        """Estimate how long one check takes, from drawing one batch."""
        sampler = make_sampler(network, self.info, {})
        started = time.perf_counter()
        sampler.generate([0], [0])
        return _SECONDS_OF_ANALYSIS + (time.perf_counter() - started) * self.count / sampler.batch_size

    def _check_samples(self, network: nn.Module, pictures: Pictures) -> Findings | None:
        # The distance needs the classes at their frequencies, and the preview needs some of each.
        shares = np.array(apportion(self.count, [category.size for category in self.info.categories]))
        rows = min(len(shares), _PREVIEW_ROWS)
        columns = min(max(self.count // rows, 1), GRID_COLUMNS * (1 if rows > 1 else 6))
        counts = np.concatenate([shares[:rows].clip(min=columns), shares[rows:]])
        labels = np.repeat(np.arange(len(counts)), counts)
        places = np.concatenate([np.arange(n) for n in counts])
        seeds = (labels * _SEEDS_A_CLASS + places) % 2**32
        is_shown = (labels < rows) & (places < columns)
        is_kept = is_shown | np.isin(np.arange(len(labels)), evenly_spaced(np.arange(len(labels)), 500))

        own = ranks.share(len(labels))
        drawn = ranks.each(lambda: list(self._draw(network, seeds[own], labels[own], is_kept[own])))
        kept, parts, shapes = zip(*chain.from_iterable(drawn), strict=True)
        images = np.concatenate(kept)
        ranks.on_main(lambda: self._save_previews(np.split(images[is_shown[is_kept]], rows), pictures))
        if not self.info.recipe.train.check_samples or len(self.pixels) < FEWEST_FOR_A_CLASS:
            return None

        fake = Labelled(torch.cat(parts), labels)
        made_shapes = Labelled(torch.cat(shapes), labels)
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
        done = 0
        extractor = self.extractor
        for batch in make_sampler(network, self.info, {}).batches(seeds.tolist(), labels.tolist()):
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
            real = self.real.of(label)
            made = fake.of(label)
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


class NeighbourCheck:
    """An encoder's check: a picture in which each row is an image, and then those that it finds most alike."""

    def __init__(self, dataset: Dataset, info: ModelInfo) -> None:
        self.pixels = dataset.pixels()
        self.info = info

    def seconds(self, network: nn.Module) -> float:
        return 0.0

    def __call__(self, network: nn.Module, pictures: Pictures) -> None:
        with progress.watching():
            ranks.on_main(lambda: self._draw(network, pictures.grid))

    def _draw(self, network: nn.Module, path: Path) -> None:
        pixels = evenly_spaced(self.pixels, _MOST_WITHOUT_INCEPTION)
        extractor = family_of(self.info).extractor(network, self.info)
        features = torch.nn.functional.normalize(features_of(extractor, pixels))
        queries = evenly_spaced(np.arange(len(features)), GRID_COLUMNS)
        rows = np.column_stack([queries, nearest(features, torch.from_numpy(queries), GRID_COLUMNS - 1)])
        save_grid([("", pixels[row]) for row in rows], path)


def check_for(dataset: Dataset, labels: Labels, info: ModelInfo) -> SampleCheck | NeighbourCheck:
    return SampleCheck(dataset, labels, info) if info.recipe.DRAWS_IMAGES else NeighbourCheck(dataset, info)


def _shapes(pixels: np.ndarray) -> Tensor:
    images = features_of(load_extractor("pixels"), pixels).unflatten(1, (3, 16, 16))
    return normalised_thumbnails(2 * images - 1, 16)
