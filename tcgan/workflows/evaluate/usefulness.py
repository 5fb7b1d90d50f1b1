"""Whether topping up a dataset with samples helps a classifier on held-out real images."""

from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch

from tcgan.errors import InputError
from tcgan.metrics.classes import Probe
from tcgan.metrics.compare import Labelled, shares_by_class
from tcgan.metrics.copies import CopyFinder
from tcgan.metrics.features import cached_features, extract
from tcgan.metrics.networks import load_extractor
from tcgan.models.loading import load_sampler
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.run import find_model
from tcgan.system import ranks
from tcgan.workflows.evaluate.scoring import MOST_SAMPLES, Scoring, record
from tcgan.workflows.image_sets import real_images, stored, training_set
from tcgan.workflows.top_up import MOST_TRIES, originals, shortfall

SEEDS = 5
_NETWORK = "resnet18"


def usefulness(model: Path | None, count: int, scoring: Scoring, real: Path | None) -> Evaluation:
    """A linear probe's accuracy, averaged over classes: on the real images alone, with the rare classes' images
    repeated up to `count`, and with samples instead. Repeating shows what mere balance would give."""
    path, run = find_model(model)
    sampler = load_sampler(path, scoring.sampling, for_scoring=True)
    info = sampler.info
    extractor = load_extractor(scoring.features or _NETWORK)
    with ExitStack() as cleanup:
        dataset = real_images(info, run, real, cleanup)
        train, heldout = (stored(dataset, split, info.classes, info.label_set) for split in ("train", "heldout"))
        if min(len(set(part.labels.tolist()) - {-1}) for part in (train, heldout)) < 2:
            raise InputError(
                "--top-up needs training and held-out images of at least two of the model's classes.",
                "Prepare the dataset with --holdout 0.2, and train on that.",
            )
        counts = {label: number for label, number in shortfall(info, dataset, count).items() if number}
        if not 0 < (total := sum(counts.values())) <= MOST_SAMPLES:
            raise InputError(f"--top-up {count} would add {total:,} images.", f"Add from 1 to {MOST_SAMPLES:,}.")
        known, unseen = (
            Labelled(
                cached_features(extractor, p.pixels, "real images")[torch.tensor(p.labels >= 0)],
                p.labels[p.labels >= 0],
            )
            for p in (train, heldout)
        )
        finder = CopyFinder((training_set(info, run) or dataset).pixels())
    alone = Probe(*known)
    added = np.repeat(list(counts), list(counts.values()))

    def accuracy(extra: torch.Tensor | None = None) -> float:
        # The same ridge for all, since leaving out one of several repeats would choose it badly.
        probe = alone
        if extra is not None:
            probe = Probe(torch.cat([known.features, extra]), np.concatenate([known.labels, added]), alone.ridge_share)
        hits = probe.predict(unseen.features) == unseen.labels
        return float(np.nanmean(shares_by_class(hits, unseen.labels, len(info.classes))))

    def trial(seed: int) -> tuple[float, float]:
        random = np.random.default_rng(seed)
        repeats = [np.resize(random.permutation(np.flatnonzero(known.labels == c)), n) for c, n in counts.items()]
        drawn = (p for _, _, p in originals(sampler, finder, counts, int(random.integers(2**32 - MOST_TRIES * count))))
        batches = map(np.stack, iter(lambda: list(islice(drawn, sampler.batch_size)), []))
        return accuracy(known.features[np.concatenate(repeats)]), accuracy(
            *extract([extractor], batches, total, "samples")
        )

    seeds = range(scoring.seed, scoring.seed + SEEDS)[ranks.share(SEEDS)]
    repeated, topped_up = zip(*(p for part in ranks.each(lambda: list(map(trial, seeds))) for p in part), strict=True)
    scores: dict[str, float | None] = {"classifier_real": accuracy()}
    for name, values in (("classifier_repeated", repeated), ("classifier_topped_up", topped_up)):
        scores |= {name: fmean(values), f"{name}_std": stdev(values)}
    protocol = extractor.protocol | {
        "counts": {"real": len(unseen.labels), "fake": total},
        "top_up": count,
        "seed": scoring.seed,
        "split": "heldout",
        "real_fingerprint": dataset.manifest.fingerprint,
        "real_is_own_dataset": dataset.manifest.fingerprint == info.dataset_fingerprint,
    }
    result = Evaluation(scores=scores, networks=dict.fromkeys(scores, extractor.name), protocol=protocol)
    return record(result, sampler, path, run)
