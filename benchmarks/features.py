"""Time and peak memory of the work done on features, at full scale. Run one job at a time, on an idle machine."""

import argparse
import json
import resource
import sys
import time

import numpy as np


def blobs(count, width, centres, seed):
    random = np.random.default_rng(seed)
    points = random.standard_normal((count, width), dtype=np.float32)
    means = np.random.default_rng(0).standard_normal((centres, width), dtype=np.float32)
    for block in np.array_split(points, 100):
        block += 0.3 * means[random.integers(centres, size=len(block))]
    return points


def clustering(scale):
    from tcgan.clustering.kmeans import Job, kmeans

    points = blobs(int(1_000_000 * scale), 512, 3000, seed=1)
    return lambda: kmeans(points, [Job(1000, seed=0)])


def precision_recall(scale):
    import torch

    from tcgan.metrics import scores

    real, fake = (torch.from_numpy(blobs(int(50_000 * scale), 4096, 100, seed)) for seed in (1, 2))
    return lambda: scores.precision_recall(real, fake)


def main():
    jobs = {"clustering": clustering, "precision-recall": precision_recall}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--scale", type=float, default=1, help="share of the full number of points")
    arguments = parser.parse_args()
    job, started = jobs[arguments.job](arguments.scale), time.perf_counter()
    job()
    seconds = time.perf_counter() - started
    peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    gib = peak / 2 ** (30 if sys.platform == "darwin" else 20)
    print(json.dumps({"job": arguments.job, "seconds": round(seconds, 1), "peak_gib_of_all_processes": round(gib, 2)}))


if __name__ == "__main__":
    main()
