"""Training steps.

A GAN step is both main phases, path length every 4 steps and R1 every 16, with optimiser steps and the
weight average, ADA's `bgc` at p = 0.4, 20 classes and λ = 0.5. Sixteen steps hold one whole cycle.
"""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from benchmarks.race import Race
from tcgan.config.request import Request
from tcgan.interop import to_diffusers
from tcgan.models.families import make_objective
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system import device
from tcgan.training.batches import Batches
from tcgan.training.compiler import fastest_trainer
from tcgan.training.trainer import Trainer
from tcgan.workflows.train.defaults import resolve

CLASSES, IMAGES = 20, 640
GANS = [(32, 512, 64, 32), (32, 768, 96, 32), (32, 1024, 128, 32), (64, 2048, 128, 16), (128, 16384, 512, 4)]


def batch_for(on_a_cpu, on_a_gpu):
    return on_a_cpu if device.device().type == "cpu" else on_a_gpu


def described(family, name, resolution, settings):
    return model_of(Request(family, recipe=name, settings=settings).draft, resolution)


def default(family, resolution, **more):
    return model_of(resolve(Request(family, settings={"data.resolution": resolution} | more), None), resolution)


def model_of(recipe, resolution):
    classes = {"classes": list(map(str, range(CLASSES))), "class_sizes": [IMAGES // CLASSES] * CLASSES}
    return ModelInfo(recipe=recipe, resolution=resolution, channels=3, kimg=0, dataset_fingerprint="", **classes)


def gan(resolution, base, widest, batch, **more):
    settings = {"model.channel_base": base, "model.channel_max": widest, "ada.horizon_kimg": 1e9}
    settings |= {"train.batch_size": batch, "train.micro_batch_size": batch}
    settings |= {"transition.start_kimg": 0, "transition.end_kimg": 0, "transition.clip": 0.5}
    return described("gan", "base/stylegan2-ada", resolution, settings | more)


def unet(width, blocks, batch, **more):
    settings = {
        "model.width": width,
        "model.blocks": blocks,
        "train.batch_size": batch,
        "train.micro_batch_size": batch,
    }
    return described("diffusion", "base/iddpm-32", 32, settings | more)


def encoder(method, batch, **more):
    return described("encoder", f"base/{method}", 32, {"train.batch_size": batch, "model.depth": 18} | more)


def random_images(resolution):
    return np.random.default_rng(0).integers(0, 256, (IMAGES, resolution, resolution, 3), dtype=np.uint8)


def repeated(step, steps):
    def work():
        with device.tuned_for_training():
            for _ in range(steps):
                step()

    with device.tuned_for_training():
        for _ in range(batch_for(1, 17)):  # on a GPU, until every phase is tuned and any graph is captured
            step()
    return work


def ours(info, steps):
    planes = space_of(info).planes(random_images(info.resolution), False, 0)

    def make(recipe):
        objective = device.settled(make_objective(info))
        objective.ada_p = 0.4
        batches = Batches(planes, np.arange(IMAGES) % CLASSES, recipe.train.batch_size, False, 0)
        objective.fit(batches)
        return Trainer(objective, batches, recipe.train, 0)

    return repeated(fastest_trainer(info.recipe, make).step, steps)


def sides(describe, steps, shared=False):
    precisions = "fp32", device.resolve_precision("auto")
    variants = {name: {"train.precision": name, "train.compile": "off"} for name in precisions}
    if shared:
        variants |= {f"{name}, shared pass": keys | {"loss.shared_pass": True} for name, keys in variants.items()}
    if device.device().type == "cuda":
        variants |= {f"compile={mode}": {"train.compile": mode} for mode in ("on", "graphs")}
        variants["uncompiled graphs"] = {"train.minutes": 1}  # as any short run has
    return {f"tcgan {name}": partial(ours, describe(**keys), steps) for name, keys in variants.items()}


def exported(info, folder):
    """The same U-Net as a diffusers pipeline."""
    from diffusers import DiffusionPipeline

    Path(folder).mkdir(exist_ok=True)
    to_diffusers.write(make_objective(info).model(), None, info, Path(folder), folder)
    pipeline = DiffusionPipeline.from_pretrained(folder, trust_remote_code=True).to(device.device())
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def on_gpus_in_bf16():
    return torch.autocast("cuda", torch.bfloat16, enabled=device.device().type == "cuda")


def diffusers_steps(info, steps):
    from diffusers import DDPMScheduler, EMAModel

    network, count = exported(info, "exported").unet.train(), info.recipe.train.batch_size
    optimizer, average = torch.optim.AdamW(network.parameters(), 1e-4), EMAModel(network.parameters())
    clean, scheduler = torch.rand(count, 3, 32, 32, device=device.device()), DDPMScheduler()

    def step():
        noise, times = torch.randn_like(clean), torch.randint(1000, (count,), device=clean.device)
        with on_gpus_in_bf16():
            output = network(scheduler.add_noise(clean, noise, times), times, class_labels=times % CLASSES).sample
        F.mse_loss(output.float(), noise).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(network.parameters())

    return repeated(step, steps)


class Views(torch.utils.data.Dataset):
    def __init__(self):
        from torchvision import transforms as T

        self.images = random_images(32)
        jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
        steps = [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), jitter, T.RandomGrayscale(0.2), T.ToTensor()]
        self.view = T.Compose(steps)

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        image = Image.fromarray(self.images[index % IMAGES])
        return self.view(image), self.view(image)


def torchvision_steps(info, steps):
    """The same ResNet and loss, fed the usual way."""
    from torchvision.models import resnet18

    from tcgan.models.encoder.objective import moco_loss, simclr_loss
    from tcgan.system.threads import usable_cores

    network = resnet18()
    network.conv1, network.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    network.fc = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 128))
    trailing, config = copy.deepcopy(network.to(device.device())), info.recipe.contrast
    optimizer = torch.optim.SGD(network.parameters(), 0.03, 0.9)
    queue = F.normalize(torch.randn(config.queue, 128, device=device.device()))
    loader = iter(torch.utils.data.DataLoader(Views(), info.recipe.train.batch_size, num_workers=usable_cores() // 4))

    def step():
        first, second = (view.to(device.device()) for view in next(loader))
        with on_gpus_in_bf16():
            if config.method == "simclr":
                loss, _ = simclr_loss(F.normalize(network(torch.cat([first, second]))), 0.5)
            else:
                with torch.no_grad():
                    for old, new in zip(trailing.parameters(), network.parameters(), strict=True):
                        old.lerp_(new, 0.001)
                    keys = F.normalize(trailing(second))
                loss, _ = moco_loss(F.normalize(network(first)), keys, queue, 0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return repeated(step, steps)


def races():
    for family in ("gan", "diffusion"):
        describe, steps = partial(default, family, 128), batch_for(4, 50)
        batch = describe().recipe.train.batch_size
        yield Race(f"train default {family} 128px", steps * batch, sides(describe, steps), {}, is_large=True)
    for resolution, base, widest, batch in GANS:
        size = resolution, base, widest, batch_for(batch, 64 if resolution < 128 else 16)
        name, is_large = f"train gan {resolution}px {base}/{widest}", resolution == 128
        yield Race(name, 16 * size[3], sides(partial(gan, *size), 16, shared=not is_large), {}, is_large, gan(*size))
    for width, blocks, batch in ((32, 1, 32), (128, 3, 4)):
        describe, steps = partial(unet, width, blocks, batch := batch_for(batch, 128)), batch_for(3, 20)
        peers = {"diffusers": partial(diffusers_steps, describe(), steps)}
        yield Race(
            f"train diffusion width {width}", steps * batch, sides(describe, steps), peers, width > 32, describe()
        )
    for method in ("moco-v2", "simclr"):
        describe, steps = partial(encoder, method, batch := batch_for(64, 512)), batch_for(1, 40)
        peers = {"torchvision": partial(torchvision_steps, describe(), steps)}
        yield Race(f"train {method}", steps * batch, sides(describe, steps), peers)
