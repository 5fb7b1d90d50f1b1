"""From a dataset to a named set of clusters: features, k-means, scores and contact sheets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tcgan import ranks
from tcgan.clustering import encoders
from tcgan.clustering.choose import choose_k
from tcgan.clustering.kmeans import Job, check_enough, kmeans
from tcgan.data.dataset import RESERVED_LABEL_NAMES, SHEET, Dataset, spread_over
from tcgan.data.label_file import is_label_file
from tcgan.data.labels import ASSIGNMENTS, LABEL_RECORD, LABELS_FOLDER, LabelSet, Trial
from tcgan.errors import InputError
from tcgan.fit import fit
from tcgan.metrics import agreement
from tcgan.metrics.features import cached_features
from tcgan.metrics.networks import Extractor
from tcgan.pictures import save_grid, wrapped
from tcgan.request import Request
from tcgan.runs import find_model, is_run
from tcgan.schema.common import Cluster
from tcgan.storage import file_name, numbered, publishing

TRAINABLE = ("moco", "simclr")
_IMAGES_A_SHEET = 50


@dataclass(frozen=True)
class EncoderTraining:
    """The budget and settings of an encoder that must first be trained."""

    kimg: float | None = None
    minutes: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Clustering:
    name: str
    dataset: Path
    sizes: list[int]
    assignments: Path
    sheet: Path
    scores: dict[str, float]
    trials: list[dict[str, Any]]


def cluster(
    dataset: Dataset, config: Cluster, name: str | None = None, training: EncoderTraining | None = None
) -> Clustering:
    """Add a label set to the dataset, or reuse the one that the same encoder and settings made."""
    if name is not None and (name != file_name(name) or name in RESERVED_LABEL_NAMES or is_label_file(name)):
        raise InputError(
            f"A label set cannot be named {name!r}.", "Use letters, digits and hyphens, such as my-clusters."
        )
    if config.k != "auto":
        check_enough(dataset.pixels(), config.k)
    extractor = _extractor(dataset, config, training or EncoderTraining())
    made_by = {**extractor.protocol, "k": config.k, "seed": config.seed}
    for folder in numbered(dataset.path / LABELS_FOLDER / (name or file_name(f"{extractor.name}-k{config.k}"))):
        if not ranks.on_main(folder.exists):
            features = cached_features(extractor, dataset.pixels(), f"the images ({extractor.name})")
            ranks.on_main(partial(_write, dataset, features, config, made_by, extractor.credit, folder))
        label_set = dataset.label_set(folder.name)
        if label_set.made_by == made_by:
            break
        if name:
            raise InputError(f"{folder} holds other clusters, which runs may depend on.", "Choose another --name.")
    trials = [trial.model_dump() for trial in label_set.trials]
    sizes = label_set.labels(folder.name).sizes
    return Clustering(folder.name, dataset.path, sizes, folder / ASSIGNMENTS, folder / SHEET, label_set.scores, trials)


def _extractor(dataset: Dataset, config: Cluster, training: EncoderTraining) -> Extractor:
    encoder = config.encoder
    if (encoder == "moco-v3") != bool(config.checkpoint):
        raise InputError("--encoder moco-v3 and --checkpoint go together.", "Give both, or neither.")
    if encoder in TRAINABLE:
        settings: dict[str, Any] = {"seed": config.seed} if config.seed else {}
        settings |= {"contrast.method": encoder, **training.settings}
        request = Request(
            "encoder", dataset.path, config.encoder_recipe, None, training.kimg, training.minutes, settings
        )
        return encoders.trained(fit(request, dataset, dataset.labels("none")).model, dataset.manifest)
    if training != EncoderTraining() or config.encoder_recipe:
        raise InputError(
            f"{encoder} is not trained here, so it takes no budget, settings or encoder recipe.",
            "Leave them out, or use --encoder moco or simclr.",
        )
    if config.checkpoint:
        return encoders.moco_v3(Path(config.checkpoint))
    if is_run(Path(encoder)) or Path(encoder).is_file():
        return encoders.trained(find_model(Path(encoder))[0], dataset.manifest)
    return encoders.pretrained(encoder, dataset.manifest)


def _label_set(dataset: Dataset, features: torch.Tensor, config: Cluster, made_by: dict[str, Any]) -> LabelSet:
    if made_by["network"] != "pixels":
        torch.nn.functional.normalize(features, out=features)
    trials: list[Trial] = []
    if config.k == "auto":
        clusters, trials = choose_k(features.numpy(), config.seed)
    else:
        (clusters,) = kmeans(features.numpy(), [Job(config.k, config.seed)])
    truth, scores = dataset.labels("classes"), {}
    if len(truth.names) > 1:
        scores = {
            "nmi": agreement.nmi(clusters, truth.indices),
            "purity": agreement.purity(clusters, truth.indices),
            "knn_accuracy": agreement.knn_accuracy(features, truth.indices),
        }
    fingerprint = dataset.manifest.fingerprint
    return LabelSet(
        dataset_fingerprint=fingerprint, made_by=made_by, clusters=clusters.tolist(), scores=scores, trials=trials
    )


def _write(
    dataset: Dataset, features: torch.Tensor, config: Cluster, made_by: dict[str, Any], credit: str, folder: Path
) -> None:
    label_set = _label_set(dataset, features, config, made_by)
    label_set.credit = credit and f"{credit}, for the clusters"
    labels, pixels = label_set.labels(folder.name), dataset.pixels()
    with publishing(folder, LABEL_RECORD) as draft:
        label_set.write(draft / LABEL_RECORD)
        label_set.write_assignments(dataset.files(), draft / ASSIGNMENTS)
        save_grid(dataset.examples(labels), draft / SHEET)
        for name, members in zip(labels.names, labels.members(), strict=True):
            save_grid(wrapped(pixels[spread_over(members, _IMAGES_A_SHEET)]), draft / "sheets" / f"{name}.png")
