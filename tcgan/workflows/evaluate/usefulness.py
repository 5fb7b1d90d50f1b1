"""Whether topping up a dataset with samples helps a classifier on held-out real images."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tcgan.errors import InputError
from tcgan.metrics.classes import Probe
from tcgan.metrics.compare import Labelled
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import cached_features, extract
from tcgan.metrics.networks import Extractor, load_extractor
from tcgan.models.loading import load_sampler
from tcgan.runs.evaluation import MEASURES, Evaluation
from tcgan.runs.run import find_model
from tcgan.system import ranks
from tcgan.workflows.evaluate.scoring import MOST_SAMPLES, Scoring, record
from tcgan.workflows.image_sets import Stored, real_images, stored, unseen
from tcgan.workflows.originals import originals
from tcgan.workflows.top_up import shortfall

SEEDS = 5
_NETWORK = "resnet18"


def usefulness(model: Path | None, size: int, scoring: Scoring, real: Path | None, training: Path | None) -> Evaluation:
    """Measure a linear probe's accuracy, averaged over classes, when each class is filled up to `size` images.

    It is fitted on the real images alone; with the rare classes' images repeated, which shows what mere balance would
    give; and with samples instead.
    """
    path, run = find_model(model)
    sampler = load_sampler(path, scoring.sampling, for_scoring=True)
    info = sampler.info
    extractor = load_extractor(scoring.features or _NETWORK, settings=info.recipe.feature_settings(scoring.features))
    with ExitStack() as cleanup:
        images = real_images(info, run, real, training, cleanup)
        dataset = images.reference
        trained_on = images.needed_training("Passing over copies")
        train, heldout = (stored(dataset, split, info.classes, info.label_set) for split in ("train", "heldout"))
        # Neither the probe nor the model may have seen what the probe is scored on.
        heldout, seen = unseen(heldout, dataset, dataset.manifest.held_out_overlap)
        heldout, seen_by_model = (heldout, 0) if images.is_own else unseen(heldout, trained_on)
        if min(len(set(part.labels.tolist()) - {-1}) for part in (train, heldout)) < 2:
            raise InputError(
                "--top-up needs training images, and unseen held-out ones, of at least two of the model's classes.",
                "Prepare the dataset with --holdout 0.2, and train on that.",
            )
        counts = {label: number for label, number in shortfall(info, dataset, size).items() if number}
        if not 0 < (total := sum(counts.values())) <= MOST_SAMPLES:
            raise InputError(f"--top-up {size} would add {total:,} images.", f"Add from 1 to {MOST_SAMPLES:,}.")
        known, held = (_features_in_classes(extractor, part) for part in (train, heldout))
        finder = CopyFinder(trained_on.pixels())
    alone = Probe(*known)
    added_labels = np.concatenate([known.labels, np.repeat(list(counts), list(counts.values()))])

    def hits_with(extra: Tensor) -> np.ndarray:
        # The same ridge for all, since leaving out one of several repeats would choose it badly.
        probe = Probe(torch.cat([known.features, extra]), added_labels, alone.ridge_share)
        return probe.predict(held.features) == held.labels

    def trial(seed: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(seed)
        repeats = [np.resize(random.permutation(np.flatnonzero(known.labels == c)), n) for c, n in counts.items()]
        first = int(random.integers(2**32 - total))
        places = []

        def pixels() -> Iterator[np.ndarray]:
            for sample in originals(sampler, finder, added_labels[-total:].tolist(), range(first, first + total)):
                places.append(sample.place)
                yield sample.pixels

        drawn = pixels()
        batches = map(np.stack, iter(lambda: list(islice(drawn, sampler.batch_size)), []))
        (samples,) = extract([extractor], batches, total, "samples")
        return hits_with(known.features[np.concatenate(repeats)]), hits_with(samples[np.argsort(places)])

    seeds = range(scoring.seed, scoring.seed + SEEDS)[ranks.share(SEEDS)]
    repeated, topped_up = map(
        np.array, zip(*chain.from_iterable(ranks.each(lambda: list(map(trial, seeds)))), strict=True)
    )
    scores, conclusion = _compared(
        (alone.predict(held.features) == held.labels)[None], repeated, topped_up, held.labels
    )
    protocol = extractor.protocol | {
        "counts": {"real": len(held.labels), "fake": total},
        "top_up": size,
        "seed": scoring.seed,
        "split": "heldout",
        "left_out": seen + seen_by_model,
        "real_fingerprint": dataset.manifest.fingerprint,
        "real_is_own_dataset": images.is_own,
        "measures": MEASURES,
    }
    remarks = [conclusion]
    if seen + seen_by_model:
        remarks.append(f"{seen + seen_by_model:,} held-out images were left out, since their twins were trained on.")
    networks = dict.fromkeys(scores, extractor.name)
    return record(Evaluation(scores=scores, networks=networks, protocol=protocol, remarks=remarks), sampler, path, run)


def _features_in_classes(extractor: Extractor, images: Stored) -> Labelled:
    rows = np.flatnonzero(images.labels >= 0)
    return Labelled(cached_features(extractor, images.pixels, "real images")[rows], images.labels[rows])


def _compared(
    alone: np.ndarray, repeated: np.ndarray, topped_up: np.ndarray, labels: np.ndarray
) -> tuple[dict[str, float | None], str]:
    """Score three sets of hits (seeds, images), and say whether the samples beat the better of the other two."""
    weights = 1 / (np.bincount(labels)[labels] * len(set(labels.tolist())))
    scores: dict[str, float | None] = {"classifier_real": float(alone[0] @ weights)}
    for name, hits in (("classifier_repeated", repeated), ("classifier_topped_up", topped_up)):
        scores |= {name: float((hits @ weights).mean()), f"{name}_std": float((hits @ weights).std(ddof=1))}
    rival, other = max(
        ("the real images alone", alone), ("repeating them", repeated), key=lambda p: (p[1] @ weights).mean()
    )
    gains = topped_up.mean(axis=0) - other.mean(axis=0)
    gain = float(gains @ weights)
    # Other held-out images would give another gain, and so would other seeds.
    variance = np.square(weights * (gains - gain)).sum() + (topped_up @ weights).var(ddof=1) / len(topped_up)
    margin = 2 * float(variance) ** 0.5
    outcome = "made no clear difference" if abs(gain) <= margin else "helped" if gain > 0 else "hurt"
    return scores, f"Topping up {outcome}: {100 * gain:+.1f} ± {100 * margin:.1f} points of accuracy against {rival}."
