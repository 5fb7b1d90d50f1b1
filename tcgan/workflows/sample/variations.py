"""Orders for images that start from a user's pictures: variations, blends and edits."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from tcgan.config.sampling import Variations
from tcgan.errors import InputError
from tcgan.metrics.copies import CopyFinder
from tcgan.models.sampling import ImageSampler, Like, as_images
from tcgan.system.device import device
from tcgan.system.storage import digest, file_digest, file_names
from tcgan.system.text import listing, printable
from tcgan.workflows.orders import MOST_IMAGES, Order, Source, too_many
from tcgan.workflows.sample.pictures import Canvas, read_picture

log = logging.getLogger(__name__)


def varied_order(
    sampler: ImageSampler,
    asked: Variations,
    toward: Sequence[int],
    seeds: Sequence[int],
    finder: CopyFinder | None,
    keep_copies: bool,
) -> tuple[Order, Canvas | None]:
    """Order an image for each picture and seed: in each class of `toward`, or else in the picture's own.

    The canvas is that of an edit.
    """
    info = sampler.info
    if asked.mask and not sampler.CAN_REDRAW_PARTS:
        raise InputError(f"A {info.recipe.NOUN} cannot redraw a part of a picture.", "Use a model from train-dm.")
    if len(asked.pictures) * max(len(toward), 1) * len(seeds) > MOST_IMAGES or seeds[-1] >= 2**32:
        raise too_many()
    pixels = np.stack([read_picture(path, info) for path in asked.pictures])
    are_trained_on = finder.match(pixels).is_copy if finder else np.zeros(len(pixels), bool)
    canvas = Canvas(asked.pictures[0], asked.mask, info) if asked.mask else None
    if canvas:
        pixels = canvas.pixels[None]
    labels = _labels_of(sampler, asked.pictures, pixels)
    codes = sampler.embed(as_images(pixels), torch.tensor(labels, device=device()))
    names = [printable(path.name) for path in asked.pictures]
    sources = list(map(Source, names, are_trained_on.tolist(), labels, strict=True))
    if known := [source.name for source in sources if source.is_training_image]:
        log.warning(
            "The model was trained on %s. The manifest marks such variations, which may be copies.", listing(known)
        )
    if asked.blend:
        codes = codes.mean(dim=0, keepdim=True)
        sources = [Source(" + ".join(names), bool(known), labels[0])]

    stems = ["blend"] if asked.blend else file_names([printable(path.stem) for path in asked.pictures])
    wanted = [(row, c, seed) for row, s in enumerate(sources) for c in toward or [s.label] for seed in seeds]
    rows, own_labels, own_seeds = zip(*wanted, strict=True)
    redrawn = torch.tensor(canvas.redrawn, device=device()).float()[None, None] if canvas else None
    contents = digest([file_digest(path) for path in (*asked.pictures, asked.mask) if path])[:16]
    order = Order(
        own_labels,
        own_seeds,
        None if keep_copies else finder,
        [sources[row] for row in rows],
        [f"{stems[row]}-" for row in rows],
        Like(codes, rows, asked.own_strength, redrawn),
        f"{'blend' if asked.blend else 'like'}={contents} strength={asked.own_strength:g}",
    )
    return order, canvas


def _labels_of(sampler: ImageSampler, paths: Sequence[Path], pixels: np.ndarray) -> list[int]:
    """Each picture's class: the one that its folder is named after, or else the likeliest."""
    names = [category.name for category in sampler.info.categories]
    if len(names) == 1:
        return [0] * len(paths)
    numbers = {name: label for spelling in (file_names(names), names) for label, name in enumerate(spelling)}
    labels = [numbers.get(printable(path.absolute().parent.name), -1) for path in paths]
    if unknown := [row for row, label in enumerate(labels) if label < 0]:
        for row, label in zip(unknown, sampler.likeliest_labels(as_images(pixels[unknown])).tolist(), strict=True):
            labels[row] = label
            log.info("%s looks most like the class %s. --class draws another.", paths[row], names[label])
    return labels
