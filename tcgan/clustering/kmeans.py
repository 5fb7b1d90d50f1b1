"""k-means through faiss, in a process of its own: faiss and torch crash each other on macOS.

Run as a script, this file is that process. It must never import torch.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tcgan.errors import InputError, TcganError
from tcgan.system import progress

RESTARTS = 10
ITERATIONS = 25
_LEAST_POINTS_FOR_STARTS = 20_000
_POINTS_PER_CLUSTER_FOR_STARTS = 20
_BLOCK = 16_384


class Job(NamedTuple):
    """One clustering to compute."""

    k: int
    seed: int


def count_distinct(rows: np.ndarray, up_to: int) -> int:
    seen: set[int] = set()
    for row in rows:
        seen.add(hash(row.tobytes()))
        if len(seen) >= up_to:
            break
    return len(seen)


def check_enough(rows: np.ndarray, k: int) -> None:
    if k > len(rows):
        raise InputError(f"{k:,} clusters were asked for, but there are only {len(rows):,} images.", "Lower --k.")
    if (distinct := count_distinct(rows, k)) < k:
        raise InputError(
            f"{k:,} clusters were asked for, but only {distinct:,} images are distinct; the rest are duplicates.",
            "Lower --k.",
        )


def kmeans(points: np.ndarray, jobs: Sequence[Job]) -> list[np.ndarray]:
    """Give every point's cluster, for each job. No cluster is empty, and they are numbered from the largest."""
    if not all(np.isfinite(points[start : start + _BLOCK]).all() for start in range(0, len(points), _BLOCK)):
        raise InputError("The encoder gave NaN or infinite features.", "Use another checkpoint or encoder.")
    check_enough(points, max(job.k for job in jobs))
    with tempfile.TemporaryDirectory() as folder, progress.task("k-means", len(jobs)) as update:
        np.save(Path(folder) / "points.npy", np.ascontiguousarray(points, dtype=np.float32))
        command = [sys.executable, "-P", "-m", __name__, folder, json.dumps(jobs)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            assert worker.stdout is not None
            try:
                for line in worker.stdout:
                    update(float(line))
            except BaseException:
                worker.kill()
                raise
        if worker.returncode:
            raise TcganError(f"k-means ended with status {worker.returncode}.", "If memory ran out, use fewer images.")
        return list(np.load(Path(folder) / "clusters.npy"))


def _spread_starts(points: np.ndarray, k: int, random: np.random.Generator) -> np.ndarray:
    """Greedy k-means++: of a few far points, each start is the one that lowers the cost most."""
    norms = np.einsum("ij,ij->i", points, points)
    chosen = []
    nearest = np.full(len(points), np.inf, dtype=np.float32)
    candidates = random.integers(len(points), size=1)
    for _ in range(k):
        distances = np.minimum((norms - 2 * points[candidates] @ points.T + norms[candidates, None]).clip(0), nearest)
        best = distances.sum(axis=1).argmin()
        chosen.append(candidates[best])
        nearest = distances[best]
        shares = nearest.cumsum(dtype=np.float64)
        candidates = shares.searchsorted(random.random(2 + int(np.log(k))) * shares[-1])
    return points[chosen]


def _lloyd(points: np.ndarray, starts: np.ndarray, iterations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centres, and each point's squared distance and cluster."""
    import faiss

    # faiss would otherwise train on only 256 points a cluster, and warn below 39.
    limits = {"min_points_per_centroid": 1, "max_points_per_centroid": len(points)}
    solver = faiss.Kmeans(points.shape[1], len(starts), niter=iterations, **limits)
    solver.train(points, init_centroids=starts)
    return np.asarray(solver.centroids), *solver.assign(points)


def _solve(points: np.ndarray, job: Job, number: int) -> np.ndarray:
    random = np.random.default_rng(job.seed)
    size = max(_LEAST_POINTS_FOR_STARTS, _POINTS_PER_CLUSTER_FOR_STARTS * job.k)
    # On many points the restarts compete on a sample, and only the winner goes on to all of them.
    sample = points if len(points) <= size else points[np.sort(random.choice(len(points), size, replace=False))]
    trials = []
    for restart in range(RESTARTS):
        centres, distances, _ = _lloyd(sample, _spread_starts(sample, job.k, random), ITERATIONS)
        trials.append((float(distances.sum()), centres))
        print(number + (restart + 1) / RESTARTS * len(sample) / (len(sample) + len(points) / RESTARTS), flush=True)
    _, distances, clusters = _lloyd(points, min(trials, key=lambda trial: trial[0])[1], ITERATIONS)

    sizes = np.bincount(clusters, minlength=job.k)
    for empty in np.flatnonzero(sizes == 0):
        stray = np.where(sizes[clusters] > 1, distances, -np.inf).argmax()
        sizes[clusters[stray]] -= 1
        sizes[empty], clusters[stray] = 1, empty
    return np.argsort(np.argsort(-sizes, kind="stable"))[clusters]


def _work(folder: Path, jobs: list[Job]) -> None:
    points = np.asarray(np.load(folder / "points.npy", mmap_mode="r"))
    np.save(folder / "clusters.npy", [_solve(points, job, number) for number, job in enumerate(jobs)])


if __name__ == "__main__":
    _work(Path(sys.argv[1]), [Job(*job) for job in json.loads(sys.argv[2])])
