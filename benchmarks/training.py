"""Training speed, in images a second. Run it on an idle machine.

A GAN step is both main phases, path length every 4 steps and R1 every 16, with optimiser steps and the
weight average, ADA's `bgc` at p = 0.4, 20 classes and λ = 0.5.
"""

import argparse
import json
import time

import numpy as np
import torch

from tcgan import device
from tcgan.families import make_objective
from tcgan.model_file import ModelInfo
from tcgan.request import Request
from tcgan.training.batches import Batches
from tcgan.training.trainer import Trainer

CLASSES, IMAGES = 20, 640


def gan(resolution, base, widest, batch):
    settings = {
        "model.channel_base": base,
        "model.channel_max": widest,
        "train.batch_size": batch,
        "train.micro_batch_size": batch,
        "transition.start_kimg": 0,
        "transition.end_kimg": 0,
        "transition.clip": 0.5,
        "ada.horizon_kimg": 1e9,
    }
    return "gan", "base/stylegan2-ada", resolution, settings


CASES = {
    "gan-32-narrow": gan(32, 512, 64, 32),
    "gan-32": gan(32, 1024, 128, 32),
    "gan-64": gan(64, 2048, 128, 16),
    "gan-128-paper": gan(128, 16384, 512, 4),
    "diffusion-32-small": ("diffusion", "base/auto-diffusion", 32, {}),
}


def trainer_for(case, precision):
    family, name, resolution, settings = CASES[case]
    recipe = Request(family, recipe=name, settings=settings | {"train.precision": precision}).draft
    classes = {"classes": list(map(str, range(CLASSES))), "class_sizes": [IMAGES // CLASSES] * CLASSES}
    info = ModelInfo(recipe=recipe, resolution=resolution, channels=3, kimg=0, dataset_fingerprint="", **classes)
    objective = make_objective(info)
    if family == "gan":
        objective.ada_p = 0.4
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGES, resolution, resolution, 3), dtype=np.uint8)
    return Trainer(
        objective, Batches(pixels, np.arange(IMAGES) % CLASSES, recipe.train.batch_size, True, 0), recipe.train, 0
    )


def images_per_second(trainer, steps=16):
    """Sixteen steps hold a whole cycle of the regularisers, wherever they start."""
    started = time.perf_counter()
    for _ in range(steps):
        trainer.step()
    device.synchronize()
    return steps * trainer.config.batch_size / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=[name for name in CASES if "paper" not in name])
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for case in arguments.case:
        for precision in arguments.precision or dict.fromkeys(["fp32", device.resolve_precision("auto")]):
            trainer = trainer_for(case, precision)
            with device.tuned_for_training():
                images_per_second(trainer, steps=2)
                best = max(images_per_second(trainer) for _ in range(arguments.repeats))
            where = {"device": device.device().type, "threads": torch.get_num_threads()}
            print(json.dumps({"case": case, "precision": precision, **where, "images_per_second": round(best, 1)}))


if __name__ == "__main__":
    main()
