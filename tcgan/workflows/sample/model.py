"""A trained model, as Python users and `sample` see it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from tcgan.config.recipe import given
from tcgan.config.sampling import checked_seeds, variations_of
from tcgan.errors import InputError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.loading import load_raw_weights, load_sampler, sampler_for
from tcgan.models.sampling import ImageSampler, apportion
from tcgan.runs.run import find_model
from tcgan.system.grids import GRID_COLUMNS
from tcgan.system.pixels import mask_of, to_image
from tcgan.system.storage import file_digest, file_name
from tcgan.system.text import printable, suggest
from tcgan.workflows.image_sets import NAME_TRAINING, dataset_with, real_images
from tcgan.workflows.orders import MOST_IMAGES, Order, fulfil, labels_and_seeds
from tcgan.workflows.sample.pictures import Canvas
from tcgan.workflows.sample.variations import varied_order

log = logging.getLogger(__name__)

MOST_SEARCHED_UNASKED = 10_000  # training images; a search of more takes far longer than drawing does


class Model:
    """A trained model that draws images."""

    def __init__(self, location: Path | None, sampling: Mapping[str, Any], raw_weights: bool = False) -> None:
        self.path, self.run = find_model(location, is_last=raw_weights)
        self.sampler = load_sampler(self.path, sampling)
        self._is_raw = raw_weights
        if raw_weights:
            if not self.run or self.path.name != self.run.last().file or self.run.last().steps != self.run.record.steps:
                raise InputError(
                    "Raw weights are kept only in a run's folder, and only for its newest snapshot.",
                    "Name a run that has ended or was stopped, or leave out --raw-weights.",
                )
            load_raw_weights(self.sampler, self.run)
        self.info = self.sampler.info
        self.name = file_name(self.run.name if self.run else self.path.stem)
        self._sampling = dict(sampling)

    @property
    def classes(self) -> list[str]:
        """The classes' names, by label."""
        return self.info.classes

    @property
    def module(self) -> nn.Module:
        """The network as a plain differentiable module, in evaluation mode. `generate` draws with this same one.

        A GAN's is `module(z, labels)`, with z of width `module.latent_dim`. A diffusion model's is its denoiser,
        `module(x, time, labels)`.
        """
        return self.sampler.network.requires_grad_()

    @cached_property
    def _digest(self) -> str:
        return file_digest(self.path)

    def provenance(self, more_options: str = "") -> tuple[str, str]:
        """The file's SHA-256 and the options: all that an image depends on besides its seed and class."""
        options = [f"{key}={value}" for key, value in self.sampler.sampling]
        return self._digest, " ".join(filter(None, [*options, "weights=raw" * self._is_raw, more_options]))

    @cached_property
    def own_finder(self) -> CopyFinder | None:
        """What finds copies of the model's training images, if those are at hand and few enough."""
        dataset = dataset_with(self.info.dataset_fingerprint, self.run)
        if dataset and dataset.manifest.images <= MOST_SEARCHED_UNASKED:
            return CopyFinder(dataset.pixels())
        reason = f"there are more than {MOST_SEARCHED_UNASKED:,} of them" if dataset else "they are not under data/"
        log.info("Copies of training images are not looked for, since %s. %s", reason, NAME_TRAINING)
        return None

    def finder(self, training: Path | None) -> CopyFinder | None:
        """What finds copies of the images in `training`, or else of the model's own."""
        if training is None:
            return self.own_finder
        with ExitStack() as cleanup:
            return CopyFinder(real_images(self.info, self.run, None, training, cleanup).reference.pixels())

    def labels_named(self, classes: Sequence[str]) -> list[int]:
        """The labels of `classes`, or all of them if none is named."""
        numbers = {category.name: label for label, category in enumerate(self.info.categories)}
        names = [printable(str(name)) for name in ([classes] if isinstance(classes, str) else classes)]
        for name in (name for name in names if name not in numbers):
            raise InputError(f"The model has no class {name!r}.", suggest(name, numbers))
        return list(dict.fromkeys(numbers[name] for name in names) or numbers.values())

    def shares(self, count: int, classes: Sequence[str]) -> dict[int, int]:
        """Share `count` images among the labels of `classes`, at their training frequencies."""
        labels = self.labels_named(classes)
        categories = self.info.categories
        sizes = [categories[label].size for label in labels]
        return dict(zip(labels, apportion(min(count, MOST_IMAGES + 1), sizes), strict=True))

    def order(
        self,
        classes: Sequence[str],
        seeds: Sequence[int] | None,
        seed: int,
        count: int | None,
        per_class: int | None,
        finder: CopyFinder | None,
    ) -> Order:
        """Order `count` images in all, or else `per_class` of each class, which share their seeds, as `seeds` do."""
        chosen = self.labels_named(classes)
        if seeds:
            return Order([label for label in chosen for _ in seeds], list(seeds) * len(chosen), finder)
        usual = GRID_COLUMNS if len(chosen) > 1 else 5 * GRID_COLUMNS
        counts = dict.fromkeys(chosen, per_class or usual) if count is None else self.shares(count, classes)
        return Order(*labels_and_seeds(counts, seed, shared=count is None), finder)

    def generate(
        self,
        count: int = 1,
        *,
        classes: Sequence[str] = (),
        seed: int = 0,
        seeds: Sequence[int] | None = None,
        keep_copies: bool = False,
        **sampling: Any,
    ) -> list[Image.Image]:
        """Draw the images of `tcgan sample --count`, or of `--seeds`. Each `info` holds its class, seed and any mask.

        `sampling` is as for `tcgan.load`, and holds for this call alone.
        """
        finder = None if keep_copies else self.own_finder
        order = self.order(classes, None if seeds is None else checked_seeds(seeds), seed, max(count, 0), None, finder)
        return self._images(self._sampler_with(sampling), order)

    def vary(
        self,
        *pictures: str | PathLike[str],
        strength: float | None = None,
        mask: str | PathLike[str] | None = None,
        blend: bool = False,
        classes: Sequence[str] = (),
        seeds: Sequence[int] = (0,),
        keep_copies: bool = False,
        **sampling: Any,
    ) -> list[Image.Image]:
        """Draw the images of `tcgan sample --like`. Each `info` also holds its `source`, and the manifest's `audit`."""
        sampler = self._sampler_with(sampling)
        asked = variations_of(pictures, strength, mask, blend)
        toward = self.labels_named(classes) if classes else []
        return self._images(
            sampler, *varied_order(sampler, asked, toward, checked_seeds(seeds), self.own_finder, keep_copies)
        )

    def _sampler_with(self, sampling: Mapping[str, Any]) -> ImageSampler:
        if options := given(**sampling):
            return sampler_for(self.path, self.sampler.network, self.info, self._sampling | options)
        return self.sampler

    def _images(self, sampler: ImageSampler, order: Order, canvas: Canvas | None = None) -> list[Image.Image]:
        categories = self.info.categories
        images = []
        for sample in sorted(fulfil(sampler, order), key=lambda sample: sample.place):
            image = canvas.edited(sample.pixels) if canvas else to_image(sample.pixels, self.info.extra)
            image.info |= {"class": categories[sample.label].name, "seed": sample.seed}
            if order.sources:
                image.info |= {"source": order.sources[sample.place].name, "audit": order.audit(sample.place)}
            if self.info.extra == "mask":
                image.info["mask"] = mask_of(sample.pixels)
            images.append(image)
        return images
