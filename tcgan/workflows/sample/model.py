"""A trained model, as Python users and `sample` see it."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from tcgan.config.recipe import given
from tcgan.errors import InputError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.loading import load_sampler, sampler_for
from tcgan.models.sampling import apportion
from tcgan.runs.run import find_model
from tcgan.system.pixels import mask_of, to_image
from tcgan.system.storage import file_digest, file_name
from tcgan.system.text import printable, suggest
from tcgan.workflows.image_sets import NAME_TRAINING, dataset_with, real_images
from tcgan.workflows.originals import originals

log = logging.getLogger(__name__)

MOST_IMAGES = 10_000_000
MOST_SEARCHED_UNASKED = 10_000  # training images; a search of more takes far longer than drawing does


class Model:
    """A trained model that draws images."""

    def __init__(self, location: Path | None, sampling: Mapping[str, Any]) -> None:
        self.path, self.run = find_model(location)
        self.sampler = load_sampler(self.path, sampling)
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
    def provenance(self) -> tuple[str, str]:
        """The file's SHA-256 and the sampling options: all that an image depends on besides its seed and class."""
        return file_digest(self.path), " ".join(f"{key}={value}" for key, value in self.sampler.sampling)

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

    def generate(
        self, count: int = 1, *, classes: Sequence[str] = (), seed: int = 0, keep_copies: bool = False, **sampling: Any
    ) -> list[Image.Image]:
        """Draw the images of `tcgan sample --count`, by class. Each one's `info` holds its class, seed and any mask.

        `sampling` is as for `tcgan.load`, and holds for this call alone.
        """
        sampler = self.sampler
        if options := given(**sampling):
            sampler = sampler_for(self.path, sampler.network, self.info, self._sampling | options)
        labels, seeds = labels_and_seeds(self.shares(max(count, 0), classes), seed)
        drawn = originals(sampler, None if keep_copies else self.own_finder, labels, seeds)
        categories = self.info.categories
        images = []
        for sample in sorted(drawn, key=lambda sample: sample.place):
            images.append(to_image(sample.pixels, self.info.extra))
            images[-1].info |= {"class": categories[sample.label].name, "seed": sample.seed}
            if self.info.extra == "mask":
                images[-1].info["mask"] = mask_of(sample.pixels)
        return images


def labels_and_seeds(counts: Mapping[int, int], seed: int, shared: bool = False) -> tuple[list[int], list[int]]:
    """Give each image its label and its seed.

    Seeds count on from one class to the next, since a seed draws much the same picture under every label. Only a grid,
    which is there to show that, has them `shared`.
    """
    total = sum(counts.values())
    if total > MOST_IMAGES or not 0 <= seed <= 2**32 - (max(counts.values()) if shared else total):
        raise InputError(
            f"One command draws at most {MOST_IMAGES:,} images, with seeds from 0 to below {2**32:,}.",
            "Ask for fewer, or lower --seed.",
        )
    labels = [label for label, number in counts.items() for _ in range(number)]
    offsets = chain.from_iterable(map(range, counts.values())) if shared else range(total)
    return labels, [seed + offset for offset in offsets]
