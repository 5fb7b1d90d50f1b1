"""Scoring a model against real images, and recording the protocol with the scores."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tcgan.data.dataset import Dataset, is_dataset, prepared_datasets, spread_over
from tcgan.data.prepare import prepare
from tcgan.device import device
from tcgan.errors import InputError, UnavailableError
from tcgan.families import load_generator
from tcgan.metrics import scores
from tcgan.metrics.features import cached_features, extract
from tcgan.metrics.networks import STANDARD, Extractor, load_extractor
from tcgan.model_file import ModelInfo
from tcgan.runs import Run, find_model
from tcgan.schema.common import GeneratorRecipe, Metric, Selection

log = logging.getLogger(__name__)

PAPER_SAMPLES = 50_000
CPU_SAMPLES = 1000
MOST_SAMPLES = 1_000_000
MOST_REAL_IMAGES = 200_000
MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU = 2500
FEWEST_IMAGES = scores.NEIGHBOURS + 1


@dataclass(frozen=True)
class Evaluation:
    model: Path
    kimg: float
    scores: dict[str, float]
    networks: dict[str, str]  # by score
    protocol: dict[str, Any]


def evaluate(
    model: Path | None = None,
    metrics: Collection[Metric] = (Metric.fid, Metric.kid),
    *,
    features: str | None = None,
    samples: int | None = None,
    real: Path | None = None,
    seed: int = 0,
    sampling: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score untruncated samples, with labels at the training frequencies, against unmirrored real images."""
    if samples is not None and not FEWEST_IMAGES <= samples <= MOST_SAMPLES:
        raise InputError(f"--samples cannot be {samples}.", f"Give from {FEWEST_IMAGES} to {MOST_SAMPLES:,}.")
    path, run = find_model(model)
    generator = load_generator(path, sampling, for_scoring=True)
    info = generator.info
    assert isinstance(info.recipe, GeneratorRecipe)
    is_quick = samples is None and device().type == "cpu"
    samples = samples or (CPU_SAMPLES if is_quick else PAPER_SAMPLES)
    with _real_images(info, run, real) as dataset:
        pixels = spread_over(dataset.pixels(), MOST_REAL_IMAGES_BY_DEFAULT_ON_A_CPU if is_quick else MOST_REAL_IMAGES)
        if len(pixels) < FEWEST_IMAGES:
            raise InputError(f"Scoring needs at least {FEWEST_IMAGES} real images.", "Give more with --real.")
        by_metric = _extractors(metrics, features or info.recipe.eval.features)
        extractors = list(dict.fromkeys(by_metric.values()))
        hint = f" The papers use --samples {PAPER_SAMPLES}." if is_quick else ""
        log.info("Scoring %s samples against %s real images.%s", f"{samples:,}", f"{len(pixels):,}", hint)
        of_real = {e: cached_features(e, pixels, f"real images ({e.name})") for e in extractors}
    batches = generator.batches(*generator.typical(samples, seed))
    of_fake = dict(zip(extractors, extract(extractors, batches, samples, "samples"), strict=True))

    values: dict[str, float] = {}
    networks: dict[str, str] = {}
    for metric, extractor in by_metric.items():
        measured = _measure(metric, extractor, of_real[extractor], of_fake[extractor], seed)
        values |= measured
        networks |= dict.fromkeys(measured, extractor.name)
    protocol: dict[str, Any] = {
        **extractors[0].protocol,
        **({"precision_recall": extractors[1].protocol} if len(extractors) > 1 else {}),
        "counts": {"real": len(pixels), "fake": samples},
        "seed": seed,
        "real_fingerprint": dataset.manifest.fingerprint,
        "mirrored": False,
        "sampling": generator.sampling.model_dump(),
    }
    result = Evaluation(path, info.kimg, values, networks, protocol)
    if run:
        with suppress(OSError):  # a run that is read-only can still be scored
            run.append("scores.jsonl", asdict(result))
    return result


def _measure(metric: Metric, extractor: Extractor, real: Tensor, fake: Tensor, seed: int) -> dict[str, float]:
    if metric == Metric.fid:
        return {"fid" if extractor.name == STANDARD else "fd": scores.frechet_distance(real, fake)}
    if metric == Metric.kid:
        return {"kid": scores.kernel_distance(real, fake, seed)}
    precision, recall = scores.precision_recall(real.to(device()), fake.to(device()))
    return {"precision": precision, "recall": recall}


def _extractors(metrics: Collection[Metric], asked: str | None) -> dict[Metric, Extractor]:
    """The network that was asked for; or else the paper's, Inception for distances and VGG-16 for the rest."""
    ordered = [metric for metric in Metric if metric in metrics]
    if asked:
        return dict.fromkeys(ordered, load_extractor(asked))
    chosen = {}
    if distances := [metric for metric in ordered if metric != Metric.pr]:
        try:
            extractor = load_extractor(STANDARD)
        except UnavailableError as error:
            log.warning(
                "Without the standard Inception weights, this scores with inception-tv, whose fd is not FID.\n%s\n%s",
                *(error.cause, error.remedy),
            )
            extractor = load_extractor("inception-tv")
        chosen = dict.fromkeys(distances, extractor)
    return chosen | ({Metric.pr: load_extractor("vgg16")} if Metric.pr in ordered else {})


@contextmanager
def _real_images(info: ModelInfo, run: Run | None, real: Path | None) -> Iterator[Dataset]:
    if real is None:
        yield _training_set(info, run)
    elif is_dataset(real):
        dataset = Dataset(real)
        if dataset.manifest.resolution != info.resolution:
            raise InputError(
                f"{real} is at {dataset.manifest.resolution} px, but the model draws {info.resolution} px.",
                "Give the original images, or a dataset prepared at the model's resolution.",
            )
        yield dataset
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            selection = Selection(resolution=info.resolution)
            yield prepare(real, selection, out=Path(scratch) / "real", ignore_classes=True)


def _training_set(info: ModelInfo, run: Run | None) -> Dataset:
    recorded = [Dataset(Path(run.record.dataset))] if run and is_dataset(Path(run.record.dataset)) else []
    for dataset in recorded + prepared_datasets():
        if dataset.manifest.fingerprint == info.dataset_fingerprint:
            return dataset
    raise InputError(
        f"The images that this model was trained on ({info.recipe.data.dataset}) are not under data/.",
        "Name them, or other real images, with --real PATH.",
    )
