"""The images that fill a dataset's rare classes up."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tcgan.config.sampling import TopUp
from tcgan.data.dataset import Dataset, read_rows
from tcgan.errors import InputError
from tcgan.metrics.classes import Probe
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import cached_features, in_batches
from tcgan.metrics.networks import load_extractor
from tcgan.models.sampling import ImageSampler, Like, as_images
from tcgan.runs.model_file import ModelInfo
from tcgan.system import progress
from tcgan.system.device import device
from tcgan.system.text import listing
from tcgan.workflows.image_sets import RealImages, Stored, stored
from tcgan.workflows.orders import Order, Source, labels_and_seeds
from tcgan.workflows.top_up.painting import painted

log = logging.getLogger(__name__)

NETWORK = "resnet18"
_STRENGTHS = {"variations": 0.6, "blends": 0.8}
_RIDGE_SHARE = 0.1
_NEARLY_ALL = 0.9
_SOFTNESS = 0.8  # a blend's own class has its strength to this power of its label (Wang et al., 2024)


def shortfall(info: ModelInfo, dataset: Dataset, count: int) -> dict[int, int]:
    """Count the images that each of the dataset's classes lacks, by the model's label of the same name."""
    if not info.classes:
        if dataset.manifest.classes:
            raise InputError("This model has no classes to top up.", "Train it with the dataset's labels.")
        return {0: max(count - dataset.manifest.images, 0)}
    labels = stored(dataset, "train", info.classes, info.label_set).labels
    if (labels < 0).all():
        raise InputError("The model and the real images have no class in common.", "Name the folders alike.")
    if info.label_set == "classes" and (unknown := dataset.manifest.classes.keys() - set(info.classes)):
        log.warning("The model cannot draw %s.", listing(sorted(unknown)))
    return {
        int(label): max(count - int(size), 0) for label, size in np.column_stack(np.unique_counts(labels)) if label >= 0
    }


def top_up_order(
    sampler: ImageSampler, images: RealImages, asked: TopUp, chosen: Sequence[int], seed: int
) -> tuple[Order, np.ndarray | None]:
    """Order the images that fill each of the `chosen` classes up. Give each one's real source too, as its row."""
    info = sampler.info
    dataset = images.reference
    finder = CopyFinder(images.needed_training("Passing over copies").pixels())
    lacking = shortfall(info, dataset, asked.size)
    real = stored(dataset, "train", info.classes or [""], info.label_set)
    real = real if info.classes else Stored(real.pixels, np.zeros_like(real.labels))
    if asked.method != "samples" and dataset.manifest.shape != info.shape:
        raise InputError(f"--method {asked.method} needs real images of the model's own kind.", "Leave out --real.")
    is_marked = _marked_classes(real) if info.extra == dataset.manifest.extra == "mask" else {}
    is_sound = _are_sound(real, is_marked) if asked.method == "painted" else np.zeros(len(real.labels), bool)
    # A class without any defect has nothing to paint.
    flawless = {label for label in lacking if is_sound[real.labels == label].all()}
    counts = {label: number for label, number in lacking.items() if number and label in set(chosen) - flawless}
    if not counts:
        raise InputError(f"Those classes already have {asked.size:,} images.", "Raise --top-up.")
    labels, seeds = labels_and_seeds(counts, seed)
    order = Order(labels, seeds, finder, is_marked=is_marked)
    if asked.reject:
        order = replace(order, classify=_classifier_of(real), options=f"reject={dataset.manifest.fingerprint[:16]}")
    if asked.method == "samples":
        return order, None

    def candidates(label: int) -> np.ndarray:
        is_own = real.labels == label
        is_fit = {"variations": is_own, "blends": ~is_own & (real.labels >= 0), "painted": is_sound}[asked.method]
        if not is_fit.any():
            raise InputError("A blend needs real images of another class.", "Use --method variations.")
        return np.random.default_rng([seed, label]).permutation(np.flatnonzero(is_fit))

    rows = np.concatenate([np.resize(candidates(label), number) for label, number in counts.items()])
    strength = _STRENGTHS.get(asked.method, 1.0) if asked.strength is None else asked.strength
    share = 1 - strength**_SOFTNESS if asked.method == "blends" else 0.0
    used, places = np.unique(rows, return_inverse=True)
    pictures = real.only(used)
    files = dataset.names_of(used.tolist())
    # Any image of the set that is topped up is about to be trained on, if it has not been.
    sources = [Source(files[row], True, int(real.labels[row]), share) for row in used.tolist()]
    options = f"{asked.method}={dataset.manifest.fingerprint[:16]} from={seed} to={asked.size} strength={strength:g}"
    order = replace(order, sources=[sources[place] for place in places], options=f"{order.options} {options}".strip())
    if asked.method == "painted":
        return replace(
            order, finish=lambda place, drawn: painted(drawn, read_rows(pictures.pixels, places[[place]])[0])
        ), rows
    return replace(order, like=Like(_codes(sampler, pictures), places.tolist(), strength)), rows


def _marked_classes(real: Stored) -> dict[int, bool]:
    """By label, whether nearly all of a class's masks mark something, or none does. Other classes are left out."""
    is_marked = np.concatenate([batch[..., -1].any(axis=(1, 2)) for batch in in_batches(real.pixels)])
    shares = {int(label): is_marked[real.labels == label].mean() for label in np.unique(real.labels[real.labels >= 0])}
    return {label: bool(share) for label, share in shares.items() if not 0 < share < _NEARLY_ALL}


def _are_sound(real: Stored, is_marked: Mapping[int, bool]) -> np.ndarray:
    """Whether each image belongs to a class whose masks are all empty."""
    is_sound = np.isin(real.labels, [label for label, marks in is_marked.items() if not marks])
    if not is_sound.any():
        raise InputError(
            "--method painted needs a model that draws masks, and a class of good images whose masks are empty.",
            "Use another method.",
        )
    return is_sound


def _codes(sampler: ImageSampler, pictures: Stored) -> Tensor:
    codes: list[Tensor] = []
    with progress.task("Reading the real images", len(pictures.labels)) as update:
        for start in range(0, len(pictures.labels), sampler.batch_size):
            rows = slice(start, start + sampler.batch_size)
            labels = torch.tensor(pictures.labels[rows], device=device())
            with progress.watching():
                codes.append(sampler.embed(as_images(read_rows(pictures.pixels, rows)), labels))
            update(start + len(labels))
    return torch.cat(codes)


def _classifier_of(real: Stored) -> Callable[[np.ndarray], np.ndarray]:
    """A probe that takes all classes to be equally likely, or it would reject every sample of a rare one."""
    extractor = load_extractor(NETWORK)
    rows = balanced_rows(real.labels)
    if len(set(real.labels[rows].tolist())) < 2:
        raise InputError("--reject needs at least two classes.", "Leave it out.")
    probe = Probe(cached_features(extractor, real.pixels, "real images")[rows], real.labels[rows], _RIDGE_SHARE)
    return lambda pixels: probe.predict(extractor(torch.tensor(pixels)))


def balanced_rows(labels: np.ndarray) -> np.ndarray:
    """Rows that repeat each class's images up to the size of the largest. A label of -1 is no class."""
    members = [np.flatnonzero(labels == label) for label in np.unique(labels[labels >= 0])]
    return np.concatenate([np.resize(rows, max(map(len, members))) for rows in members])
