"""From a dataset to a named set of clusters: features, k-means, scores and contact sheets."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tcgan.clustering.choose import choose_k
from tcgan.clustering.kmeans import Job, check_enough, kmeans
from tcgan.config.schema.common import Cluster
from tcgan.data.dataset import RESERVED_LABEL_NAMES, SHEET, Dataset, evenly_spaced
from tcgan.data.label_file import is_label_file
from tcgan.data.labels import ASSIGNMENTS, LABEL_RECORD, LABELS_FOLDER, LabelSet, Trial
from tcgan.errors import InputError, TakenError
from tcgan.metrics import agreement
from tcgan.metrics.features import cached_features
from tcgan.metrics.networks import Extractor
from tcgan.system import ranks
from tcgan.system.grids import save_grid, wrapped
from tcgan.system.storage import file_name, numbered, publishing

_IMAGES_A_SHEET = 50


@dataclass(frozen=True)
class Clustering:
    """A label set, and where its files are."""

    name: str
    dataset: Path
    sizes: list[int]
    assignments: Path
    sheet: Path
    scores: dict[str, float]
    trials: list[dict[str, Any]]


def check_clustering(dataset: Dataset, config: Cluster, name: str | None) -> None:
    """Refuse what could not be clustered, before any time goes into the features."""
    if name is not None and (name != file_name(name) or name in RESERVED_LABEL_NAMES or is_label_file(name)):
        raise InputError(
            f"A label set cannot be named {name!r}.", "Use letters, digits and hyphens, such as my-clusters."
        )
    if config.k != "auto":
        check_enough(dataset.pixels(), config.k)
    if (config.encoder == "moco-v3") != bool(config.checkpoint):
        raise InputError("--encoder moco-v3 and --checkpoint go together.", "Give both, or neither.")


def add_label_set(dataset: Dataset, extractor: Extractor, config: Cluster, name: str | None) -> Clustering:
    """Add a label set to the dataset, or reuse the one that the same encoder and settings made."""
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


def _label_set(dataset: Dataset, features: torch.Tensor, config: Cluster, made_by: dict[str, Any]) -> LabelSet:
    if made_by["network"] != "pixels":
        torch.nn.functional.normalize(features, out=features)
    trials: list[Trial] = []
    if config.k == "auto":
        clusters, trials = choose_k(features.numpy(), config.seed)
    else:
        (clusters,) = kmeans(features.numpy(), [Job(config.k, config.seed)])
    truth = dataset.labels("classes")
    scores = {}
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
    labels = label_set.labels(folder.name)
    pixels = dataset.pixels()
    with suppress(TakenError), publishing(folder, LABEL_RECORD) as draft:
        label_set.write(draft / LABEL_RECORD)
        label_set.write_assignments(dataset.files(), draft / ASSIGNMENTS)
        save_grid(dataset.examples(labels), draft / SHEET, dataset.manifest.extra)
        for name, members in zip(labels.names, labels.members(), strict=True):
            save_grid(
                wrapped(pixels[evenly_spaced(members, _IMAGES_A_SHEET)]),
                draft / "sheets" / f"{name}.png",
                dataset.manifest.extra,
            )
