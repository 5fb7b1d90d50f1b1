"""Whether topping up a dataset with samples helps classifiers on held-out real images."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tcgan.config.sampling import TopUp
from tcgan.data.dataset import Dataset, Split
from tcgan.data.groups import groups_by_pattern, join_groups
from tcgan.data.twins import group_twins
from tcgan.errors import InputError
from tcgan.metrics.classes import Probe
from tcgan.metrics.features import cached_features, in_batches
from tcgan.metrics.networks import Extractor, load_extractor, pretrained_timm
from tcgan.models.family import can_have
from tcgan.models.loading import load_sampler
from tcgan.models.sampling import ImageSampler
from tcgan.runs.evaluation import MEASURES, Evaluation
from tcgan.runs.run import find_model
from tcgan.system import progress, ranks
from tcgan.workflows.evaluate.scoring import Scoring, record
from tcgan.workflows.image_sets import RealImages, Stored, real_images, stored, stored_signatures, unseen_rows
from tcgan.workflows.orders import Order, fulfil
from tcgan.workflows.top_up import classifiers
from tcgan.workflows.top_up.classifiers import Examples, Kind, predictions, thumbnails
from tcgan.workflows.top_up.comparison import Contest, class_weights, conclusion
from tcgan.workflows.top_up.order import NETWORK, top_up_order

log = logging.getLogger(__name__)


SEEDS = 5
SHARES = 0.0, 0.25, 0.5
MOST_IMAGES = 100_000  # of each kind, since the classifiers hold them in memory
_FOLDS = 3
_WORDS = {"scratch": "the network from scratch", "pretrained": "the pretrained network", "classifier": "the probe"}


class _Images(NamedTuple):
    """One set of images, as the networks and as the probe take them."""

    examples: Examples
    features: Tensor
    groups: np.ndarray  # of the real images that show one thing; a synthetic image has its source's, or -1

    @property
    def labels(self) -> np.ndarray:
        return self.examples.labels.numpy()


def usefulness(
    model: Path | None, asked: TopUp, scoring: Scoring, real: Path | None, training: Path | None
) -> Evaluation:
    """Measure balanced accuracy with and without the images that `sample --top-up` would write."""
    path, run = find_model(model)
    sampler = load_sampler(path, scoring.sampling, for_scoring=True)
    info = sampler.info
    extractor = load_extractor(scoring.features or NETWORK, settings=info.recipe.feature_settings(scoring.features))
    with ExitStack() as cleanup:
        images = real_images(info, run, real, training, cleanup)
        train, heldout, rows, left_out = _splits(images, info.classes, info.label_set)
        order, sources = top_up_order(sampler, images, asked, range(len(info.classes)), scoring.seed)
        if (most := max(len(order.seeds), len(train.labels), len(rows))) > MOST_IMAGES:
            raise InputError(f"The classifiers would get {most:,} images of one kind.", f"Use up to {MOST_IMAGES:,}.")
        groups = _groups(images.reference, "train")
        known = _real(train, np.flatnonzero(train.labels >= 0), groups, extractor, len(info.classes))
        held = _real(heldout, rows, _groups(images.reference, "heldout"), extractor, len(info.classes))
        added = _drawn(sampler, order, np.full(len(order.seeds), -1) if sources is None else groups[sources], extractor)

    protocol = extractor.protocol | {
        "counts": {"real": len(rows), "fake": len(order.seeds)},
        "top_up": asked.size,
        "top_up_options": asked.model_dump(exclude={"size"}, exclude_none=True),
        "seed": scoring.seed,
        "split": "heldout",
        "left_out": left_out,
        "real_fingerprint": images.reference.manifest.fingerprint,
        "real_is_own_dataset": images.is_own,
        "measures": MEASURES,
    }
    result = Evaluation(protocol=protocol, per_class={info.classes[label]: {} for label in np.unique(held.labels)})
    weights = class_weights(held.labels)

    def note(name: str, network: str, hits: np.ndarray) -> None:
        accuracies = hits @ weights
        scores = {name: float(accuracies.mean())} | ({f"{name}_std": accuracies.std(ddof=1)} if len(hits) > 1 else {})
        result.scores |= scores
        result.networks |= dict.fromkeys(scores, network)
        for label in np.unique(held.labels):
            recalls = result.per_class[info.classes[label]]
            result.per_class[info.classes[label]] = {**recalls, name: float(hits[:, held.labels == label].mean())}

    contests = {}
    shares = []
    for kind in _kinds(extractor):
        share = _validated_share(kind, known, added)
        contests[_WORDS[kind]] = contest = _contest(kind, known, added, share, held, scoring.seed)
        note(f"{kind}_real", classifiers.NAMES[kind], contest.rival)
        note(f"{kind}_topped_up", classifiers.NAMES[kind], contest.topped_up)
        result.scores[f"{kind}_synthetic_share"] = share
        result.networks[f"{kind}_synthetic_share"] = classifiers.NAMES[kind]
        shares.append(f"{share:.0%} for {_WORDS[kind]}")
    probes = _probe_hits(known, added, held, scoring.seed)
    for name, hits in probes.items():
        note(f"classifier_{name}", extractor.name, hits)
    rival = max(probes["real"], probes["repeated"], key=lambda hits: (hits @ weights).mean())
    contests[_WORDS["classifier"]] = Contest(rival, probes["topped_up"])

    result.remarks = [
        conclusion(contests, held.labels, held.groups),
        f"On the training images, validation chose a synthetic share of {' and '.join(shares)}.",
    ]
    if left_out:
        result.remarks.append(f"{left_out:,} held-out images were left out, since their twins were trained on.")
    return record(result, sampler, path, run)


def _splits(images: RealImages, classes: Sequence[str], label_set: str) -> tuple[Stored, Stored, np.ndarray, int]:
    """Give both splits, the held-out rows that neither a classifier nor the model has seen, and how many they have."""
    dataset = images.reference
    trained_on = images.needed_training("Passing over copies")
    train, heldout = (stored(dataset, split, classes, label_set) for split in ("train", "heldout"))
    rows = unseen_rows(heldout, dataset, dataset.manifest.held_out_overlap)
    rows = rows if images.is_own else np.intersect1d(rows, unseen_rows(heldout, trained_on))
    seen = len(heldout.labels) - len(rows)
    rows = rows[heldout.labels[rows] >= 0]
    if min(len(set(labels.tolist()) - {-1}) for labels in (train.labels, heldout.labels[rows])) < 2:
        raise InputError(
            "--top-up needs training images, and unseen held-out ones, of at least two of the model's classes.",
            "Prepare the dataset with --holdout 0.2, and train on that.",
        )
    return train, heldout, rows, seen


def _groups(dataset: Dataset, split: Split) -> np.ndarray:
    """Number the groups of a split's twins, patches of one file, and files that `--groups` matched alike."""
    images = dataset.manifest.images
    files = list(islice(dataset.files(), *((0, images) if split == "train" else (images, None))))
    groups = join_groups(group_twins(stored_signatures(dataset.pixels(split))), files)
    stated = groups_by_pattern(files, dataset.manifest.origin.selection.groups)
    return join_groups(groups, (stated.get(file, "") for file in files))


def _real(images: Stored, rows: np.ndarray, groups: np.ndarray, extractor: Extractor, classes: int) -> _Images:
    chosen = images.only(rows)
    labels = torch.tensor(chosen.labels)
    pixels = torch.cat(list(map(thumbnails, in_batches(chosen.pixels))))
    features = cached_features(extractor, chosen.pixels, "real images")
    return _Images(Examples(pixels, F.one_hot(labels, classes).float(), labels), features, groups[rows])


def _drawn(sampler: ImageSampler, order: Order, groups: np.ndarray, extractor: Extractor) -> _Images:
    def draw_share() -> list[tuple[int, Tensor, Tensor]]:
        found: list[tuple[int, Tensor, Tensor]] = []
        drawn = fulfil(sampler, order, own)
        with progress.task("Sampling", own.stop - own.start) as update:
            while batch := list(islice(drawn, sampler.batch_size)):
                pixels = np.stack([sample.pixels for sample in batch])
                places = [sample.place for sample in batch]
                found += zip(places, thumbnails(pixels), extractor(torch.tensor(pixels)), strict=True)
                update(len(found))
        return found

    own = ranks.share(len(order.seeds))
    _, pixels, features = zip(*sorted(chain.from_iterable(ranks.each(draw_share)), key=lambda x: x[0]), strict=True)
    labels = torch.tensor(order.labels)
    targets = F.one_hot(labels, len(sampler.info.classes)).float()
    for row, source in enumerate(order.sources):
        targets[row] *= 1 - source.share
        targets[row, source.label] += source.share
    return _Images(Examples(torch.stack(pixels), targets, labels), torch.stack(features), groups)


def _pretrained_weights() -> None:
    pretrained_timm(classifiers.PRETRAINED)


def _kinds(extractor: Extractor) -> list[Kind]:
    """The networks to train. Features that need no download stand for a wish to download nothing."""
    name = classifiers.NAMES["pretrained"]
    if_not = "Only a network from scratch is trained."
    has_weights = extractor.weights != "none" and can_have(_pretrained_weights, f"Also fine-tuning {name}.", if_not)
    return ["scratch", "pretrained"] if has_weights else ["scratch"]


def _shared_out[Job](description: str, train: Callable[[Job], np.ndarray], jobs: Sequence[Job]) -> list[np.ndarray]:
    def do_share() -> list[np.ndarray]:
        results = []
        with progress.task(description, len(own)) as update:
            for job in own:
                results.append(train(job))
                update(len(results))
        return results

    own = jobs[ranks.share(len(jobs))]
    return list(chain.from_iterable(ranks.each(do_share)))


def folds_of(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Deal whole groups out to the folds, class by class."""
    _, firsts, places = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).random(len(firsts))
    return np.lexsort([shuffled, labels[firsts]]).argsort()[places] % _FOLDS


def _validated_share(kind: Kind, known: _Images, added: _Images) -> float:
    """The synthetic share that does best across folds of the training images; the lowest of any that tie."""
    folds = folds_of(known.labels, known.groups)
    numbers = np.unique(folds)
    if len(numbers) < 2:
        return 0.0

    def hits(job: tuple[float, int]) -> np.ndarray:
        share, fold = job
        is_held = folds == fold
        # A variation of a validation image would give that image away.
        synthetic = added.examples.only(~np.isin(added.groups, known.groups[is_held]))
        held = known.examples.only(is_held)
        found = predictions(kind, known.examples.only(~is_held), synthetic, share, fold, held.pixels)
        return (found == held.labels.numpy()) @ class_weights(known.labels)[is_held]

    scores = _shared_out(f"Validating {_WORDS[kind]}", hits, list(product(SHARES, numbers.tolist())))
    return SHARES[int(np.reshape(scores, (len(SHARES), -1)).sum(axis=1).round(9).argmax())]


def _contest(kind: Kind, known: _Images, added: _Images, share: float, held: _Images, first_seed: int) -> Contest:
    def hits(job: tuple[float, int]) -> np.ndarray:
        return predictions(kind, known.examples, added.examples, *job, held.examples.pixels) == held.labels

    jobs = list(product(sorted({0.0, share}), range(first_seed, first_seed + SEEDS)))
    found = np.array(_shared_out(f"Training {_WORDS[kind]}", hits, jobs))
    return Contest(found[:SEEDS], found[-SEEDS:])


def _probe_hits(known: _Images, added: _Images, held: _Images, seed: int) -> dict[str, np.ndarray]:
    """A linear probe's hits: on the real images, with the rare classes' repeated, and with the samples instead."""
    alone = Probe(known.features, known.labels)
    labels = np.concatenate([known.labels, added.labels])

    def hits_with(extra: Tensor) -> np.ndarray:
        # The same ridge for all, since leaving out one of several repeats would choose it badly.
        probe = Probe(torch.cat([known.features, extra]), labels, alone.ridge_share)
        return probe.predict(held.features) == held.labels

    def repeats(random: np.random.Generator) -> Tensor:
        rows = np.empty(len(added.labels), np.int64)
        for label, count in zip(*np.unique_counts(added.labels), strict=True):
            rows[added.labels == label] = np.resize(random.permutation(np.flatnonzero(known.labels == label)), count)
        return known.features[torch.from_numpy(rows)]

    return {
        "real": (alone.predict(held.features) == held.labels)[None],
        "repeated": np.array([hits_with(repeats(np.random.default_rng(s))) for s in range(seed, seed + SEEDS)]),
        "topped_up": hits_with(added.features)[None],
    }
