"""The check of each snapshot: pictures, a distance, variety by class, labels and copies.

Its size follows from the recipe alone, never from a clock, and it draws on no training randomness.
"""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.data.dataset import Dataset, evenly_spaced, read_rows
from tcgan.data.labels import Labels
from tcgan.errors import UnavailableError
from tcgan.metrics.agreement import nearest
from tcgan.metrics.classes import Probe, variety
from tcgan.metrics.compare import Labelled
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import features_of
from tcgan.metrics.networks import Extractor, load_extractor, standard_or_nearest
from tcgan.metrics.scores import Gaussian, frechet_distance
from tcgan.metrics.textures import contour_deficit, contour_extractor, texture_extractor, texture_gap
from tcgan.metrics.thumbnails import layout_extractor
from tcgan.models.families import family_of, make_sampler
from tcgan.models.sampling import ImageSampler, apportion
from tcgan.models.space import space_of
from tcgan.runs.evaluation import MEASURES
from tcgan.runs.model_file import ModelInfo
from tcgan.runs.snapshots import ClassFindings, Findings, Pictures
from tcgan.runs.verdict import chance_accuracy
from tcgan.system import progress, ranks
from tcgan.system.grids import GRID_COLUMNS, crossed_out, save_grid, wrapped
from tcgan.system.storage import replacing
from tcgan.training.trainer import Trainer

log = logging.getLogger(__name__)

SHARE_OF_TRAINING = 0.05  # estimated from arithmetic; with the fixed costs, checks stay within a tenth
FEWEST_REAL_IMAGES = 5
FEWEST_FOR_A_CLASS = 3
_PREVIEW_ROWS = 20
_MOST_WITHOUT_INCEPTION = 2000
_FEWEST_FOR_INCEPTION = 2000
_MOST_AUDITED = 200
_FEWEST_SEARCHED = 10_000
_INCEPTION_OPERATIONS = 12e9
_SECONDS_OF_ANALYSIS = 0.5
_SEEDS_A_CLASS = 100_003


class _Features(NamedTuple):
    """What a check measures images by."""

    scored: Tensor  # for the distance: textures too, unless Inception takes their place
    contours: Tensor
    textures: Tensor
    layouts: Tensor
    colours: Tensor

    @classmethod
    def join(cls, parts: Iterable[_Features]) -> _Features:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


class SampleCheck:
    """The check of a model that draws images."""

    def __init__(
        self, dataset: Dataset, labels: Labels, info: ModelInfo, auxiliary_networks: Mapping[str, nn.Module]
    ) -> None:
        self.auxiliary_networks = auxiliary_networks
        self.pixels = dataset.pixels()
        self.labels = labels
        self.info = info
        self.categories = info.categories
        train = info.recipe.train
        operations = info.recipe.operations_per_image(info.shape)
        cost = family_of(info).SAMPLE_COST + space_of(info).operations / operations
        allowance = SHARE_OF_TRAINING * 1000 * train.snapshot_every_kimg
        scored_cost = cost + _INCEPTION_OPERATIONS / operations
        self.wants_inception = train.check_features == "inception" and allowance / scored_cost >= _FEWEST_FOR_INCEPTION
        affordable = max(allowance / (scored_cost if self.wants_inception else cost), 80 / cost, 32)
        self.count = int(min(train.check_samples or GRID_COLUMNS * _PREVIEW_ROWS, affordable))
        if not self.wants_inception:
            self.count = min(self.count, _MOST_WITHOUT_INCEPTION)
        # A search costs in proportion to the training set, which a short run on a large one could not afford.
        self.search_step = math.ceil(len(self.pixels) / max(500 * train.snapshot_every_kimg, _FEWEST_SEARCHED))
        self.searched = self.pixels[:: self.search_step]
        # Where there are too many classes to draw a few of each, those past the preview's are spread evenly.
        everyone = np.arange(len(self.categories))
        others = evenly_spaced(everyone[_PREVIEW_ROWS:], max(self.count // FEWEST_FOR_A_CLASS - _PREVIEW_ROWS, 1))
        self.measured = np.concatenate([everyone[:_PREVIEW_ROWS], others])

    @cached_property
    def real_rows(self) -> np.ndarray:
        """The training images that samples are held against, among them a few of each measured class."""
        spread = evenly_spaced(np.flatnonzero(np.isin(self.labels.indices, self.measured)), _MOST_WITHOUT_INCEPTION)
        members = self.labels.members()
        return np.unique(np.concatenate([spread, *(members[label][:FEWEST_REAL_IMAGES] for label in self.measured)]))

    @cached_property
    def textures(self) -> Extractor:
        return texture_extractor(read_rows(self.pixels, self.real_rows))

    @cached_property
    def inception(self) -> Extractor | None:
        if self.wants_inception:
            try:
                return standard_or_nearest()
            except UnavailableError as error:
                log.warning("Snapshots are scored on textures instead. %s", error.cause)
        return None

    def _features(self, pixels: np.ndarray, scorer: Extractor | None) -> _Features:
        textures = features_of(self.textures, pixels)
        colours = replace(load_extractor("pixels"), size=4)
        scored = features_of(scorer, pixels) if scorer else textures
        contours = replace(contour_extractor(), size=min(*pixels.shape[1:3], 32))
        return _Features(
            scored,
            features_of(contours, pixels),
            textures,
            features_of(layout_extractor(), pixels),
            features_of(colours, pixels),
        )

    @cached_property
    def real(self) -> _Features:
        return self._features(read_rows(self.pixels, self.real_rows), None)

    @cached_property
    def real_scored(self) -> Labelled:
        if not self.inception:
            return Labelled(self.real.textures, self.labels.indices[self.real_rows])
        most = self.info.recipe.train.check_samples
        return Labelled(
            features_of(self.inception, evenly_spaced(self.pixels, most)), evenly_spaced(self.labels.indices, most)
        )

    @cached_property
    def real_gaussian(self) -> Gaussian:
        return Gaussian.fit(self.real_scored.features)

    def _probe_inputs(self, features: _Features) -> Tensor:
        """Put textures, layouts and colours side by side, each with the same weight."""
        pairs = zip(features[2:], self.real[2:], strict=True)
        return torch.cat([part / (real.var(dim=0).sum() + 1e-9).sqrt() for part, real in pairs], dim=1)

    @cached_property
    def probe(self) -> Probe | None:
        return (
            Probe(self._probe_inputs(self.real), self.labels.indices[self.real_rows])
            if len(self.categories) > 1
            else None
        )

    @cached_property
    def finder(self) -> CopyFinder:
        return CopyFinder(self.searched)

    def _sampler(self, network: nn.Module) -> ImageSampler:
        sampler = make_sampler(network, self.info, self.auxiliary_networks)
        sampler.decodes_quickly = True
        return sampler

    def seconds(self, network: nn.Module) -> float:
        """Estimate how long one check takes, from drawing one batch."""
        return _SECONDS_OF_ANALYSIS + self.count * self._sampler(network).seconds_an_image()

    def __call__(self, network: nn.Module, pictures: Pictures) -> Findings | None:
        with progress.watching():
            return self._check(network, pictures)

    def _check(self, network: nn.Module, pictures: Pictures) -> Findings | None:
        # The distance needs the classes at their frequencies; variety and the preview need some of each.
        shares = np.array(apportion(self.count, [self.categories[label].size for label in self.measured]))
        rows = min(len(shares), _PREVIEW_ROWS)
        columns = min(max(self.count // len(shares), FEWEST_FOR_A_CLASS), GRID_COLUMNS * (1 if rows > 1 else 6))
        counts = np.concatenate([shares[:rows].clip(min=columns), shares[rows:].clip(min=FEWEST_FOR_A_CLASS)])
        labels = np.repeat(self.measured, counts)
        places = np.concatenate([np.arange(count) for count in counts])
        seeds = (labels * _SEEDS_A_CLASS + places) % 2**32
        is_shown = (labels < rows) & (places < columns)
        is_kept = is_shown.copy()
        is_kept[evenly_spaced(np.flatnonzero(~is_shown), max(_MOST_AUDITED - is_shown.sum(), _MOST_AUDITED // 4))] = (
            True
        )

        _ = self.real, self.real_scored  # while every process can take a share of them
        own = ranks.share(len(labels))
        drawn = ranks.each(lambda: list(self._draw(network, seeds[own], labels[own], is_kept[own])))
        kept, features = zip(*chain.from_iterable(drawn), strict=True)
        copy_rate = ranks.on_main(lambda: self._audit(np.concatenate(kept), is_shown[is_kept], rows, pictures))
        if not self.info.recipe.train.check_samples or len(self.pixels) < FEWEST_REAL_IMAGES:
            return None
        typical = np.flatnonzero(places < np.repeat(shares, counts))
        return ranks.on_main(lambda: self._findings(_Features.join(features), labels, typical, copy_rate))

    def _draw(
        self, network: nn.Module, seeds: np.ndarray, labels: np.ndarray, is_kept: np.ndarray
    ) -> Iterator[tuple[np.ndarray, _Features]]:
        """Yield those of each batch of samples that are kept, and the features of all."""
        done = 0
        for batch in self._sampler(network).batches(seeds.tolist(), labels.tolist()):
            yield batch[is_kept[done : done + len(batch)]], self._features(batch, self.inception)
            done += len(batch)

    def _audit(self, images: np.ndarray, is_shown: np.ndarray, rows: int, pictures: Pictures) -> float:
        """Draw the check's pictures, and return the share of copies."""

        def save_preview(shown: np.ndarray, path: Path) -> None:
            captions = (category.caption for category in self.categories)
            lines = list(zip(captions, np.split(shown, rows), strict=False)) if rows > 1 else wrapped(shown)
            save_grid(lines, path, self.info.extra)

        matches = self.finder.match(images)
        worst = np.argsort(-matches.margin, kind="stable")[:GRID_COLUMNS]
        save_grid(
            [("sample", images[worst]), ("nearest real", self.searched[matches.nearest[worst]])],
            pictures.nearest,
            self.info.extra,
        )
        shareable = images[is_shown]
        shareable[matches.is_copy[is_shown]] = crossed_out(images.shape[1:])
        if matches.is_copy[is_shown].any():
            save_preview(shareable, pictures.without_copies)
        save_preview(images[is_shown], pictures.grid)
        with replacing(pictures.firsts) as draft:
            np.save(draft, shareable[:: len(shareable) // rows])
        return float(matches.is_copy.mean())

    def _findings(self, fake: _Features, labels: np.ndarray, typical: np.ndarray, copy_rate: float) -> Findings:
        real_labels = self.labels.indices[self.real_rows]
        classes = {}
        for label in self.measured:
            own = torch.from_numpy(labels == label)
            share = variety(self.real.layouts[torch.from_numpy(real_labels == label)], fake.layouts[own])
            if math.isfinite(share) and len(real := self.real_scored.of(label)):
                found = ClassFindings(distance=frechet_distance(real, fake.scored[own]), variety=share)
                classes[self.categories[label].caption] = found
        accuracy = None
        if self.probe:
            hits = self.probe.predict(self._probe_inputs(fake)) == labels
            accuracy = float(hits[typical].mean()), self.probe.accuracy
        return Findings(
            network=(self.inception or self.textures).name,
            samples=self.count,
            distance=self.real_gaussian.distance(Gaussian.fit(fake.scored[typical])),
            accuracy=accuracy,
            copy_rate=copy_rate,
            classes=classes,
            measures=MEASURES,
            contour_deficit=contour_deficit(self.real.contours, fake.contours),
            searched=1 / self.search_step,
            chance=chance_accuracy(np.bincount(real_labels).tolist()),
            texture_gap=texture_gap(self.real.textures, fake.textures[typical]) if len(typical) > 1 else None,
        )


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
        features = F.normalize(features_of(extractor, pixels))
        queries = evenly_spaced(np.arange(len(features)), GRID_COLUMNS)
        rows = np.column_stack([queries, nearest(features, torch.from_numpy(queries), GRID_COLUMNS - 1)])
        save_grid([("", pixels[row]) for row in rows], path, self.info.extra)


def check_for(dataset: Dataset, labels: Labels, info: ModelInfo, trainer: Trainer) -> SampleCheck | NeighbourCheck:
    auxiliary_networks = trainer.objective.auxiliary_networks()
    return (
        SampleCheck(dataset, labels, info, auxiliary_networks)
        if info.recipe.DRAWS_IMAGES
        else NeighbourCheck(dataset, info)
    )
