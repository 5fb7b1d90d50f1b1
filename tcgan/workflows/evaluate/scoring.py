"""Scoring a model, or any images, against real images, and recording the protocol with the scores."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from tcgan.config.recipe import Table, given
from tcgan.config.schema.common import PAPER_SAMPLES, Eval, Metric
from tcgan.data.dataset import Dataset, Split, evenly_spaced, is_dataset
from tcgan.data.sample_manifest import variations_in
from tcgan.errors import InputError
from tcgan.metrics import compare
from tcgan.metrics.compare import Labelled, Scores
from tcgan.metrics.features import cached_features, extract, in_batches, joined
from tcgan.metrics.networks import Extractor, load_extractor, standard_or_nearest
from tcgan.metrics.thumbnails import layout_extractor
from tcgan.models.loading import load_sampler
from tcgan.models.sampling import ImageSampler
from tcgan.runs.evaluation import MEASURES, Evaluation
from tcgan.runs.run import SCORES, Run, find_model
from tcgan.runs.verdict import judge_scores
from tcgan.system import progress, ranks
from tcgan.system.device import device
from tcgan.system.text import listing
from tcgan.workflows.evaluate.audit import AUDITS_FOLDER, Audit
from tcgan.workflows.image_sets import (
    NAME_TRAINING,
    RealImages,
    Stored,
    open_images,
    real_images,
    stored,
    treatment_of,
    unseen_rows,
)

log = logging.getLogger(__name__)

DEFAULT_METRICS = (Metric.fid, Metric.kid, Metric.variety, Metric.accuracy, Metric.copies)
CPU_SAMPLES = 1000
MOST_SAMPLES = 1_000_000
MOST_REAL_IMAGES = 200_000
MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU = 2500
FEWEST_IMAGES = 4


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

    def filled_from(self, section: Eval) -> Scoring:
        unset = [
            name for name in ("metrics", "features", "samples", "per_class", "split") if getattr(self, name) is None
        ]
        return replace(self, **{name: getattr(section, name) for name in unset})


@dataclass(frozen=True)
class _Subject:
    """The images being judged."""

    name: str
    labels: np.ndarray
    batches: Callable[[slice], Iterable[np.ndarray]]  # of some of them
    name_of: Callable[[int], str]  # the image at a place
    classes: list[str]


@dataclass(frozen=True)
class _Reference:
    """The real images that they are judged against."""

    dataset: Dataset
    images: Stored
    by_class: Callable[[], list[Stored]]  # those for scoring each class by itself, which may be more
    training: Dataset | None  # where copies are looked for
    protocol: dict[str, Any]
    remarks: list[str]


def evaluate(
    model: Path | None = None, scoring: Scoring | None = None, real: Path | None = None, training: Path | None = None
) -> Evaluation:
    """Score untruncated samples, with labels at the training frequencies, against unmirrored real images."""
    asked = scoring or Scoring()
    path, run = find_model(model)
    sampler = load_sampler(path, asked.sampling, for_scoring=True)
    info = sampler.info
    recipe = run.record.recipe if run else info.recipe
    scoring = asked.filled_from(recipe.eval_settings())
    scoring = replace(scoring, feature_settings=recipe.feature_settings(scoring.features))
    is_quick = scoring.samples is None and device().type == "cpu"
    if is_quick:
        log.info("On a CPU the default is %d samples. The papers use --samples %d.", CPU_SAMPLES, PAPER_SAMPLES)
    with ExitStack() as cleanup:
        images = real_images(info, run, real, training, cleanup)
        if asked.metrics and Metric.copies in asked.metrics:
            images.needed_training("The audit of copies")
        if (
            scoring.split == "heldout"
            and not asked.split
            and not (images.is_own and images.reference.manifest.held_out)
        ):
            if images.is_own:
                log.warning("This dataset has no held-out images, so the training images stand in.")
            scoring = replace(scoring, split="train")
        classes = info.classes if images.is_own or info.label_set == "classes" else []
        most_real = MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU if is_quick else MOST_REAL_IMAGES
        reference = _unseen_reference(images, classes, info.label_set, scoring.split or "train", most_real)
        seeds, labels = sampler.typical(scoring.samples or (CPU_SAMPLES if is_quick else PAPER_SAMPLES), scoring.seed)
        categories = info.categories
        subject = _Subject(
            name=path.stem,
            labels=np.array(labels),
            batches=lambda own: sampler.batches(seeds[own], labels[own]),
            name_of=lambda place: f"{categories[labels[place]].name}/{seeds[place]}.png",
            classes=classes,
        )
        result = _score(subject, reference, scoring, run.path / AUDITS_FOLDER if run else AUDITS_FOLDER)
    result.protocol["is_the_recipes"] = asked == Scoring() and not real
    return record(result, sampler, path, run)


def record(result: Evaluation, sampler: ImageSampler, path: Path, run: Run | None) -> Evaluation:
    """Say which model the scores are of, and add them to its run."""
    result.model = str(path)
    result.kimg = sampler.info.kimg
    result.protocol["sampling"] = sampler.sampling.model_dump()
    if run and ranks.index() == 0:
        with suppress(OSError):  # a run that is read-only can still be scored
            run.append(SCORES, result.model_dump(exclude={"copies"}))
    return result


def evaluate_images(real: Path, fake: Path, scoring: Scoring | None = None, training: Path | None = None) -> Evaluation:
    """Score stored images, whatever made them. Copies are looked for in `training`, or else in `real`."""
    scoring = (scoring or Scoring()).filled_from(Eval())
    if scoring.sampling:
        raise InputError(f"--{next(iter(scoring.sampling))} is for a model, not for --fake.", "Leave it out.")
    with ExitStack() as cleanup:
        made, dataset, audited = _opened_alike(fake, real, training, cleanup)
        classes = list(made.manifest.classes)
        reference = _unseen_reference(
            RealImages(dataset, audited, is_own=not training),
            classes,
            "classes",
            scoring.split or "train",
            MOST_REAL_IMAGES,
        )
        reference.protocol["real_is_own_dataset"] = False
        rows = evenly_spaced(np.arange(made.manifest.images), scoring.samples or MOST_SAMPLES)
        images = stored(made, "train", classes).only(rows)
        files = cache(lambda: made.names_of(rows.tolist()))
        subject = _Subject(
            name=made.manifest.name,
            labels=images.labels,
            batches=lambda own: in_batches(images.pixels[own]),
            name_of=lambda place: files()[int(rows[place])],
            classes=classes,
        )
        result = _score(subject, reference, scoring, AUDITS_FOLDER)
    if variations := variations_in(fake):
        result.warnings.append(
            f"By their manifest, {variations:,} of these images are variations of training images. "
            "They are not free of copies, whatever the copy rate."
        )
    return result


def _opened_alike(
    fake: Path, real: Path, training: Path | None, cleanup: ExitStack
) -> tuple[Dataset, Dataset, Dataset]:
    """Open the three sets at one size and on one ground: a prepared real set's, or else the fakes' own."""
    treatment: Table = {"patches": 0}
    is_opaque = False
    if is_dataset(real):
        prepared = Dataset(real).manifest
        is_opaque = prepared.extra != "alpha"
        treatment |= {"resolution": prepared.resolution}
        if not is_dataset(fake):
            treatment = treatment_of(prepared.origin.selection, prepared.extra) | treatment | {"masks": "auto"}
    made = open_images(fake, treatment, cleanup, is_opaque)
    like = treatment_of(made.manifest.origin.selection, made.manifest.extra)
    like |= given(window=made.manifest.window and list(made.manifest.window))
    if made.manifest.extra == "mask" and not is_dataset(fake):  # as samples are, which patches were cut for
        like["patches"] = 1
    if is_dataset(real):
        del like["fit"]
    is_opaque = made.manifest.extra != "alpha"
    dataset = open_images(real, like, cleanup, is_opaque)
    if not is_opaque and dataset.manifest.extra != "alpha":
        made = open_images(fake, treatment, cleanup, is_opaque=True)
    return made, dataset, open_images(training, like, cleanup, is_opaque) if training else dataset


def _unseen_reference(images: RealImages, classes: list[str], label_set: str, split: Split, most: int) -> _Reference:
    """Take a split of the real images, without those that were trained on, unless it is the training set itself."""
    dataset = images.reference
    protocol: dict[str, Any] = {
        "split": split if images.is_own or split == "heldout" else "other",
        "real_is_own_dataset": images.is_own,
    }
    remarks = []

    @cache
    def part(name: Split) -> tuple[Stored, int]:
        whole = stored(dataset, name, classes, label_set)
        if not images.training or (images.is_own and name == "train"):
            return whole, 0
        known = dataset.manifest.held_out_overlap if images.is_own else ()
        rows = unseen_rows(whole, images.training, known)
        return whole.only(rows), len(whole.labels) - len(rows)

    chosen, seen = part(split)
    if seen and not len(chosen.labels) and split == "train":
        chosen = stored(dataset, split, classes, label_set)
        remarks.append(
            "The model was trained on all of these real images, or on their twins, so copying would flatter it."
        )
    elif seen:
        protocol["left_out"] = seen
        remarks.append(f"{seen:,} real images were left out, since the model was trained on them or on their twins.")
    elif not images.training:
        remarks.append(f"Without the training images, copies and overlap with them were not measured. {NAME_TRAINING}")

    def by_class() -> list[Stored]:
        return [chosen] if split == "heldout" else [chosen, part("heldout")[0]]

    return _Reference(dataset, chosen.at_most(most), by_class, images.training, protocol, remarks)


def _score(subject: _Subject, reference: _Reference, scoring: Scoring, audits: Path) -> Evaluation:
    real = reference.images
    labels = subject.labels
    if min(len(real.labels), len(labels)) < FEWEST_IMAGES:
        raise InputError(
            f"Scoring needs {FEWEST_IMAGES} images a side, and has {len(real.labels)} real ({scoring.split}) "
            f"and {len(labels)} other. {' '.join(reference.remarks)}",
            "Give more; `prepare --holdout` sets some aside for --split heldout.",
        )
    classes = _shared_classes(subject, real, scoring)
    asked = scoring.metrics or [m for m in DEFAULT_METRICS if m != Metric.accuracy or len(classes) > 1]
    by_metric = _extractors([m for m in Metric if m in asked], scoring)
    extractors = list(dict.fromkeys(by_metric.values()))
    log.info("Scoring %s samples against %s real images.", f"{len(labels):,}", f"{len(real.labels):,}")
    of_real = {extractor: _features(extractor, [real]) for extractor in extractors}
    audit = Audit(reference.training, len(labels)) if Metric.copies in asked and reference.training else None
    of_fake = _pass_over(subject, extractors, audit)

    result = Evaluation(protocol=_protocol(reference, scoring, by_metric, len(labels)))
    rows: list[Scores] = [{"samples": int((labels == label).sum())} for label in range(len(classes))]

    def note(network: str, overall: Mapping[str, float | None], by_class: list[Scores]) -> None:
        result.scores |= overall
        result.networks |= dict.fromkeys(overall, network)
        for row, values in zip(rows, by_class, strict=False):
            row |= values

    for metric, extractor in by_metric.items():
        fake = Labelled(of_fake[extractor], labels)
        note(extractor.name, *compare.measure(metric, extractor, of_real[extractor], fake, len(classes), scoring.seed))
        if scoring.per_class and metric in compare.FEWEST_IMAGES:
            note(
                extractor.name,
                *_class_by_class(metric, extractor, reference.by_class(), fake, len(classes), scoring.seed),
            )
    if audit:
        flags = audit.flags()
        shares = compare.shares_by_class(flags, labels[audit.places], len(classes))
        note("none", {"copy_rate": float(flags.mean())}, [{"copy_rate": share} for share in shares])
        of = audit.training.manifest.fingerprint
        result.protocol["copies"] = {"samples": len(flags), "of": of, **audit.finder.protocol}
        result.copies = audit.copies(subject.name_of)
        result.copies_picture = ranks.on_main(lambda: audit.save_picture(audits, subject.name))
    elif Metric.copies in asked:
        note("none", {"copy_rate": None}, [])
    by_class = dict(zip(classes, rows, strict=True))
    result.per_class = dict(by_class) if scoring.per_class else {}
    result.warnings, remarks = judge_scores(result, by_class)
    result.remarks = reference.remarks + remarks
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
    """Give each metric the network that was asked for, or else its own usual features.

    Those are VGG-16 for precision and recall, the layouts of training's checks for variety, and Inception for the rest.
    """
    asked = scoring.features
    chosen: dict[Metric, Extractor] = {}
    loaded: dict[str | None, Extractor] = {}
    for metric in (metric for metric in metrics if metric != Metric.copies):
        # Raw pixels would count a collapsed class's changes of brightness as variety.
        if metric == Metric.variety and asked in (None, "pixels"):
            chosen[metric] = layout_extractor()
            continue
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


def _pass_over(subject: _Subject, extractors: list[Extractor], audit: Audit | None) -> dict[Extractor, torch.Tensor]:
    """Compute the judged images' features, and audit them, holding one batch at a time."""
    own = ranks.share(len(subject.labels))
    batches = audit.watch(subject.batches(own), own.start) if audit else subject.batches(own)
    shares = ranks.each(
        lambda: (extract(extractors, batches, own.stop - own.start, "samples"), audit.found if audit else [])
    )
    if audit:
        audit.found = []
        audit.add(chain.from_iterable(found for _, found in shares))
    return dict(zip(extractors, joined([features for features, _ in shares]) if extractors else [], strict=True))


def _class_by_class(
    metric: Metric, extractor: Extractor, parts: list[Stored], fake: Labelled, classes: int, seed: int
) -> tuple[Scores, list[Scores]]:
    """Score each class against its own real images."""
    real = _features(extractor, [part for part in parts if (part.labels >= 0).any()])
    rows = []
    with progress.task(f"{metric} by class", classes) as update:
        for label in range(classes):
            rows.append(compare.between_sets(metric, extractor, real.of(label), fake.of(label), seed))
            update(label + 1)
    means = {f"class_{name}": mean for name, mean in compare.mean_of(rows).items() if name != "kid_stderr"}
    return means, [{"real": int((real.labels == label).sum())} | row for label, row in enumerate(rows)]


def _protocol(
    reference: _Reference, scoring: Scoring, by_metric: dict[Metric, Extractor], samples: int
) -> dict[str, Any]:
    # The network of the distances heads the protocol, where there is one.
    in_order = sorted(by_metric, key=lambda metric: (metric == Metric.variety, metric == Metric.pr))
    main = by_metric[in_order[0]] if in_order else None
    other = by_metric.get(Metric.pr, main)
    return {
        **(main.protocol if main else {"network": "none"}),
        **({"precision_recall": other.protocol} if other and other != main else {}),
        "resolution": reference.dataset.manifest.resolution,
        "fit": reference.dataset.manifest.origin.selection.fit,
        "counts": {"real": len(reference.images.labels), "fake": samples},
        "seed": scoring.seed,
        **reference.protocol,
        "real_fingerprint": reference.dataset.manifest.fingerprint,
        "mirrored": False,
        "measures": MEASURES,
    }
