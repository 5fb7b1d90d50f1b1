"""How time and peak memory grow with the job, each in a process of its own."""

import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

from benchmarks.commands import made_up_images


def measure(name, *arguments):
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(part.memory_info().rss for part in (job, *job.children())))
            time.sleep(0.02)
    assert job.returncode == 0, name
    print(f"  {name:44}{time.perf_counter() - started:8.1f} s {peak / 2**20:8,.0f} MiB", flush=True)


def commands(images, classes):
    """The training budget stays the same, and there are a tenth as many samples as images."""
    print(f"{images:,} images of 32 px in {classes} classes")
    data, run, samples = f"data{images}", f"run{images}", images // 10
    for words in (
        f"prepare {made_up_images(images, classes, (32, 32))} --out {data}",
        f"train-gan {data} --kimg 2 --set train.snapshot_every_kimg=2 --out {run}",
        f"train-dm {data} --kimg 2 --set train.snapshot_every_kimg=2 --out {run}-dm",
        f"cluster {data} --encoder pixels --k 10",
        f"sample {run} --count {samples}",
        f"eval {run} --samples {samples} --features pixels --per-class",
        f"report {run}",
    ):
        measure(words.split()[0], "-m", "tcgan", *words.split())


def blobs(count, width, centres, seed):
    random = np.random.default_rng(seed)
    points = random.standard_normal((count, width), dtype=np.float32)
    means = np.random.default_rng(0).standard_normal((centres, width), dtype=np.float32)
    for block in np.array_split(points, 100):
        block += 0.3 * means[random.integers(centres, size=len(block))]
    return points


def clustering():
    from tcgan.clustering.kmeans import Job, kmeans

    kmeans(blobs(1_000_000, 512, 3000, seed=1), [Job(1000, seed=0)])


def precision_recall():
    import torch

    from tcgan.metrics import scores

    scores.precision_recall(*(torch.from_numpy(blobs(50_000, 4096, 100, seed)) for seed in (1, 2)))


def jobs(large):
    def alone(name, function):
        code = f"import sys; sys.path += {sys.path!r}; from benchmarks import scaling; scaling.{function}()"
        return partial(measure, name, "-c", code)

    small = {"scaling 10,000": partial(commands, 10_000, 20)}
    return (
        small
        | {
            "scaling 100,000": partial(commands, 100_000, 200),
            "k-means": alone("k-means, 1,000,000 × 512 into 1,000", "clustering"),
            "precision-recall": alone("precision and recall, 2 × 50,000 × 4,096", "precision_recall"),
        }
        if large
        else small
    )
