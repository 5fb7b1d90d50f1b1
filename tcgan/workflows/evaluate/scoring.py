"""Scoring a model, or any images, against real images, and recording the protocol with the scores."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tcgan.config.schema.common import PAPER_SAMPLES, Eval, Metric
from tcgan.data.dataset import Dataset, Split, evenly_spaced, is_dataset
from tcgan.errors import InputError
from tcgan.metrics import compare
from tcgan.metrics.compare import Labelled, Scores
from tcgan.metrics.copies import QUERIES_AT_ONCE, CopyFinder
from tcgan.metrics.features import cached_features, extract, in_batches, joined
from tcgan.metrics.networks import Extractor, load_extractor, standard_or_nearest
from tcgan.models.loading import load_sampler
from tcgan.models.sampling import ImageSampler
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.run import SCORES, Run, find_model
from tcgan.system import progress, ranks
from tcgan.system.device import device
from tcgan.system.text import listing
from tcgan.workflows.image_sets import Stored, open_images, real_images, stored, training_set

log = logging.getLogger(__name__)

DEFAULT_METRICS = (Metric.fid, Metric.kid, Metric.variety, Metric.accuracy, Metric.copies)
CPU_SAMPLES = 1000
MOST_SAMPLES = 1_000_000
MOST_REAL_IMAGES = 200_000
MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU = 2500
FEWEST_IMAGES = 4
_MOST_PAIRS_AUDITED = 10**8  # of a sample and a training image
_FEWEST_AUDITED = 1000


@dataclass(frozen=True)
class Scoring:
    """What to measure, and how. What is unset comes from the model's recipe."""

    metrics: Collection[Metric] | None = None
    features: str | None = None
    samples: int | None = None
    per_class: bool | None = None
    split: Split | None = None
    resize: Literal["paper", "clean"] = "paper"
    seed: int = 0
    sampling: Mapping[str, Any] = field(default_factory=dict)
    feature_settings: Mapping[str, Any] = field(default_factory=dict)  # of a plug-in's network

    def __post_init__(self) -> None:
        if self.samples is not None and not FEWEST_IMAGES <= self.samples <= MOST_SAMPLES:
            raise InputError(f"--samples cannot be {self.samples}.", f"Give from {FEWEST_IMAGES} to {MOST_SAMPLES:,}.")

    def filled_from(self, section: Eval) -> "Scoring":
        unset = [
            name for name in ("metrics", "features", "samples", "per_class", "split") if getattr(self, name) is None
        ]
        return replace(self, **{name: getattr(section, name) for name in unset})


@dataclass(frozen=True)
class _Subject:
    """The images being judged, and what they are judged against."""

    images: ImageSampler | Stored
    classes: list[str]
    label_set: str
    real: Dataset
    training: Dataset
    most_real: int = MOST_REAL_IMAGES
    samples: int = 0


def evaluate(model: Path | None = None, scoring: Scoring | None = None, real: Path | None = None) -> Evaluation:
    """Score untruncated samples, with labels at the training frequencies, against unmirrored real images."""
    scoring = scoring or Scoring()
    path, run = find_model(model)
    sampler = load_sampler(path, scoring.sampling, for_scoring=True)
    info = sampler.info
    training = training_set(sampler.info, run)
    recipe = run.record.recipe if run else info.recipe
    section = recipe.eval_settings()
    if not real and section.split == "heldout" and training and not training.manifest.held_out and not scoring.split:
        log.warning("This dataset has no held-out images, so the training images stand in.")
        section = section.model_copy(update={"split": "train"})
    is_the_recipes = scoring == Scoring() and not real
    scoring = scoring.filled_from(section)
    scoring = replace(scoring, feature_settings=recipe.feature_settings(scoring.features))
    is_quick = scoring.samples is None and device().type == "cpu"
    with ExitStack() as cleanup:
        reference = real_images(info, run, real, cleanup)
        if is_quick:
            log.info("On a CPU the default is %d samples. The papers use --samples %d.", CPU_SAMPLES, PAPER_SAMPLES)
        is_own = reference.manifest.fingerprint == info.dataset_fingerprint
        subject = _Subject(
            sampler,
            info.classes if is_own or info.label_set == "classes" else [],
            info.label_set,
            reference,
            training or reference,
            MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU if is_quick else MOST_REAL_IMAGES,
            scoring.samples or (CPU_SAMPLES if is_quick else PAPER_SAMPLES),
        )
        result = _score(subject, scoring)
    result.protocol |= {"real_is_own_dataset": is_own, "is_the_recipes": is_the_recipes}
    return record(result, sampler, path, run)


def record(result: Evaluation, sampler: ImageSampler, path: Path, run: Run | None) -> Evaluation:
    """Say which model the scores are of, and add them to its run."""
    result.model = str(path)
    result.kimg = sampler.info.kimg
    result.protocol["sampling"] = sampler.sampling.model_dump()
    if run and ranks.index() == 0:
        with suppress(OSError):  # a run that is read-only can still be scored
            run.append(SCORES, result.model_dump())
    return result


def evaluate_images(real: Path, fake: Path, scoring: Scoring | None = None) -> Evaluation:
    """Score stored images, whatever made them. Classes are matched by name."""
    scoring = (scoring or Scoring()).filled_from(Eval())
    if scoring.sampling:
        raise InputError(f"--{next(iter(scoring.sampling))} is for a model, not for --fake.", "Leave it out.")
    with ExitStack() as cleanup:
        made = open_images(fake, Dataset(real).manifest.resolution if is_dataset(real) else None, cleanup)
        reference = open_images(real, made.manifest.resolution, cleanup)
        classes = list(made.manifest.classes)
        images = stored(made, "train", classes).at_most(scoring.samples or MOST_SAMPLES)
        return _score(_Subject(images, classes, "classes", reference, reference), scoring)


def _score(subject: _Subject, scoring: Scoring) -> Evaluation:
    real = stored(subject.real, scoring.split or "train", subject.classes, subject.label_set).at_most(subject.most_real)
    count = subject.samples or len(subject.images.pixels)  # type: ignore[union-attr]
    if min(len(real.pixels), count) < FEWEST_IMAGES:
        raise InputError(
            f"Scoring needs {FEWEST_IMAGES} images a side, "
            f"and has {len(real.pixels)} real ({scoring.split}) and {count} other.",
            "Give more; `prepare --holdout` sets some aside for --split heldout.",
        )
    classes = _shared_classes(subject, real, scoring)
    asked = scoring.metrics or [m for m in DEFAULT_METRICS if m != Metric.accuracy or len(classes) > 1]
    by_metric = _extractors([m for m in Metric if m in asked], scoring)
    extractors = list(dict.fromkeys(by_metric.values()))
    log.info("Scoring %s samples against %s real images.", f"{count:,}", f"{len(real.pixels):,}")
    of_real = {extractor: _features(extractor, [real]) for extractor in extractors}
    finder = CopyFinder(subject.training.pixels()) if Metric.copies in asked else None
    is_audited = np.zeros(count, bool)
    most = max(_MOST_PAIRS_AUDITED // subject.training.manifest.images, _FEWEST_AUDITED)
    is_audited[evenly_spaced(np.arange(count), most)] = True
    of_fake, labels, copies = _pass_over_fakes(subject, scoring, extractors, finder, is_audited)

    result = Evaluation(protocol=_protocol(subject, scoring, by_metric, {"real": len(real.pixels), "fake": count}))
    rows: list[Scores] = [{"samples": int((labels == label).sum())} for label in range(len(classes))]

    def note(network: str, overall: Scores, by_class: list[Scores]) -> None:
        result.scores |= overall
        result.networks |= dict.fromkeys(overall, network)
        for row, values in zip(rows, by_class, strict=False):
            row |= values

    for metric, extractor in by_metric.items():
        fake = Labelled(of_fake[extractor], labels)
        note(extractor.name, *compare.measure(metric, extractor, of_real[extractor], fake, len(classes), scoring.seed))
        if scoring.per_class and metric in compare.FEWEST_IMAGES:
            note(extractor.name, *_class_by_class(metric, extractor, subject, scoring, fake))
    if finder:
        by_class = [{"copy_rate": share} for share in compare.shares_by_class(copies, labels[is_audited], len(classes))]
        note("none", {"copy_rate": float(copies.mean())}, by_class)
        result.protocol["copies"] = {
            "samples": len(copies),
            "threshold": finder.threshold,
            "of": subject.training.manifest.fingerprint,
        }
    if scoring.per_class:
        result.per_class = dict(zip(classes, rows, strict=True))
    return result


def _shared_classes(subject: _Subject, real: Stored, scoring: Scoring) -> list[str]:
    """The subject's classes, if the real images have them too."""
    present = set(real.labels.tolist())
    missing = [name for label, name in enumerate(subject.classes) if label not in present]
    if len(missing) < len(subject.classes):
        if missing:
            log.warning("The real images have none of %s; scores by class leave those out.", listing(missing))
        return subject.classes
    if scoring.per_class:
        raise InputError("The two sides have no class in common.", "Leave out --per-class, or name the folders alike.")
    return []


def _extractors(metrics: list[Metric], scoring: Scoring) -> dict[Metric, Extractor]:
    """The network that was asked for; or else the paper's: VGG-16 for precision and recall, else Inception."""
    asked = scoring.features
    chosen: dict[Metric, Extractor] = {}
    loaded: dict[str | None, Extractor] = {}
    for metric in (metric for metric in metrics if metric != Metric.copies):
        name = asked or ("vgg16" if metric == Metric.pr else None)
        if name not in loaded:
            extractor = load_extractor(name, settings=scoring.feature_settings) if name else standard_or_nearest()
            loaded[name] = extractor.with_clean_resizing() if scoring.resize == "clean" else extractor
        chosen[metric] = loaded[name]
    if Metric.inception_score in chosen and chosen[Metric.inception_score].classifier is None:
        raise InputError(f"Inception Score needs a classifier, and {asked} has none.", "Use another --features.")
    return chosen


def _features(extractor: Extractor, parts: list[Stored]) -> Labelled:
    features = [cached_features(extractor, part.pixels, f"real images ({extractor.name})") for part in parts]
    return Labelled(torch.cat(features) if len(parts) > 1 else features[0], np.concatenate([p.labels for p in parts]))


def _pass_over_fakes(
    subject: _Subject, scoring: Scoring, extractors: list[Extractor], finder: CopyFinder | None, is_audited: np.ndarray
) -> tuple[dict[Extractor, torch.Tensor], np.ndarray, np.ndarray]:
    """Compute the judged images' features and labels, and audit some for copies, holding one batch at a time."""
    if isinstance(subject.images, Stored):
        labels = subject.images.labels
        batches = in_batches(subject.images.pixels[own := ranks.share(len(labels))])
    else:
        seeds, drawn = subject.images.typical(subject.samples, scoring.seed)
        labels = np.array(drawn)
        own = ranks.share(len(drawn))
        batches = subject.images.batches(seeds[own], drawn[own])
    copies = [np.zeros(0, dtype=bool)]

    def audited() -> Iterator[np.ndarray]:
        done = own.start
        waiting = []
        for batch in batches:
            waiting += list(batch[is_audited[done : done + len(batch)]]) if finder else []
            done += len(batch)
            # Each search reads the whole training set, so it waits for enough samples.
            if finder and waiting and (len(waiting) >= QUERIES_AT_ONCE or done == own.stop):
                copies.append(finder.are_copies(finder.match(np.stack(waiting))))
                waiting = []
            yield batch

    shares = ranks.each(lambda: (extract(extractors, audited(), len(labels[own]), "samples"), np.concatenate(copies)))
    features = joined([features for features, _ in shares]) if extractors else []
    return dict(zip(extractors, features, strict=True)), labels, np.concatenate([flags for _, flags in shares])


def _class_by_class(
    metric: Metric, extractor: Extractor, subject: _Subject, scoring: Scoring, fake: Labelled
) -> tuple[Scores, list[Scores]]:
    """Score each class against all of its real images, held-out ones too, unless only those were asked for."""
    splits: tuple[Split, ...] = ("heldout",) if scoring.split == "heldout" else ("train", "heldout")
    parts = [stored(subject.real, split, subject.classes, subject.label_set) for split in splits]
    real = _features(extractor, [part for part in parts if (part.labels >= 0).any()])
    rows = []
    with progress.task(f"{metric} by class", len(subject.classes)) as update:
        for label in range(len(subject.classes)):
            rows.append(compare.between_sets(metric, extractor, real.of(label), fake.of(label), scoring.seed))
            update(label + 1)
    means = {f"class_{name}": mean for name, mean in compare.mean_of(rows).items() if name != "kid_stderr"}
    return means, [{"real": int((real.labels == label).sum())} | row for label, row in enumerate(rows)]


def _protocol(
    subject: _Subject, scoring: Scoring, by_metric: dict[Metric, Extractor], counts: dict[str, int]
) -> dict[str, Any]:
    main = next((extractor for metric, extractor in by_metric.items() if metric != Metric.pr), by_metric.get(Metric.pr))
    other = by_metric.get(Metric.pr, main)
    return {
        **(main.protocol if main else {"network": "none"}),
        **({"precision_recall": other.protocol} if other and other != main else {}),
        "resolution": subject.real.manifest.resolution,
        "counts": counts,
        "seed": scoring.seed,
        "split": scoring.split,
        "real_fingerprint": subject.real.manifest.fingerprint,
        "mirrored": False,
    }
