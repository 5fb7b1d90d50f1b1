"""Preparing, sampling, scoring and starting up, through the library and the command line."""

import itertools
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import tcgan
from benchmarks.race import Race, command
from benchmarks.training import exported, gan, unet
from tcgan.metrics import scores
from tcgan.metrics.networks import load_extractor
from tcgan.models.families import make_objective
from tcgan.runs.model_file import save_model
from tcgan.system import device

_outputs = (f"out{number}" for number in itertools.count())


@cache
def made_up_images(count, classes, size, seed=0):
    """JPEG files with detail at several scales, which compress about as photographs do."""
    folder, random = Path(f"images-{count}-{classes}-{size[0]}-{seed}").resolve(), np.random.default_rng(seed)
    for index in range(count):
        coarse, fine = (
            Image.fromarray(random.integers(0, 256, (side, side, 3), dtype=np.uint8)).resize(size)
            for side in (6, max(size[0] // 4, 8))
        )
        (folder / str(index % classes)).mkdir(parents=True, exist_ok=True)
        Image.blend(coarse, fine, 0.2).save(folder / str(index % classes) / f"{index}.jpg", quality=90)
    return folder


def preparing(name, count, source, is_large=False):
    ours = {
        "tcgan library": lambda: source() and (lambda: tcgan.prepare(source(), resolution=128, out=next(_outputs))),
        "tcgan command": lambda: lambda: command("prepare", source(), "--resolution", 128, "--out", next(_outputs)),
    }
    return Race(f"prepare {name}", count, ours, {}, is_large, source)


def sampling(name, info, count, peers, is_large=False):
    @cache
    def model():
        save_model(path := Path(f"{name}.safetensors"), make_objective(info).model(), info, {})
        return path

    ours = {
        "tcgan library": lambda: (
            model() and (lambda: tcgan.generate(model(), count=count, keep_copies=True, out=next(_outputs)))
        ),
        "tcgan command": lambda: (
            lambda: command("sample", model(), "--count", count, "--keep-copies", "--out", next(_outputs))
        ),
    }
    return Race(f"sample {name}", count, ours, peers, is_large, info)


def diffusers_sampling(info, count):
    pipeline = exported(info, "exported")

    def work():
        for start in range(0, count, 64):
            for index, image in enumerate(pipeline(min(count - start, 64), num_inference_steps=20).images):
                image.save(f"exported/{start + index}.png")

    return work


@cache
def features(count, seed):
    return np.random.default_rng(seed).standard_normal((count, 2048), dtype=np.float32).clip(0)


def distances(name, real_count, fake_count):
    def both():
        return features(real_count, 0), features(fake_count, 1)

    def peer():
        from cleanfid import fid

        return partial(fid.fid_from_feats if name == "fid" else fid.kernel_distance, *both())

    def ours():
        return partial(
            scores.frechet_distance if name == "fid" else scores.kernel_distance, *map(torch.from_numpy, both())
        )

    title, is_large = f"{name} from {real_count:,} and {fake_count:,} features", fake_count > 10_000
    return Race(title, real_count + fake_count, {"tcgan library": ours}, {"clean-fid": peer}, is_large)


def scoring(count, is_large=False):
    real, fake = (partial(made_up_images, count, 2, (64, 64), seed) for seed in (1, 2))

    def ours(is_cached, through_the_library=True):
        def work():
            if not is_cached:
                shutil.rmtree("cache", ignore_errors=True)
            if through_the_library:
                return tcgan.evaluate(
                    real=real(), fake=fake(), metrics=["fid"], features="inception-tv", resize="clean"
                )
            return command("eval", "--real", real(), "--fake", fake(), *words)

        words = ["--metric", "fid", "--features", "inception-tv", "--resize", "clean"]
        real(), fake(), load_extractor("inception-tv")
        return work

    def peer():
        import timm
        from cleanfid import fid

        def work():
            network = (
                timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval().to(device.device())
            )
            options = {"device": device.device(), "num_workers": 0, "use_dataparallel": False, "verbose": False}
            fid.compute_fid(str(real()), str(fake()), custom_feat_extractor=lambda x: network(x / 127.5 - 1), **options)

        return work

    sides = {
        "tcgan command": partial(ours, False, False),
        "tcgan library": partial(ours, False),
        "tcgan library, cached": partial(ours, True),
    }
    return Race(f"eval {count:,} and {count:,} files", 2 * count, sides, {"clean-fid": peer}, is_large)


def starting():
    until_the_first_step = (
        "import os; from tcgan.cli.app import main; from tcgan.training.trainer import Trainer; "
        "Trainer.step = lambda self: os._exit(0); main()"
    )

    def python(code, *words):
        subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)

    def ours():
        folder = made_up_images(200, 10, (64, 64))
        return lambda: python(until_the_first_step, "train-gan", folder, "--out", next(_outputs))

    imports = "import os, torch, torchvision, accelerate; os._exit(0)"
    return Race("start train-gan", 1, {"tcgan command": ours}, {"imports alone": lambda: partial(python, imports)})


def races(photos):
    if photos:
        yield preparing("your photographs", sum(path.is_file() for path in photos.rglob("*")), lambda: photos)
    yield preparing("512 px files", 1000, partial(made_up_images, 1000, 10, (512, 384)))
    yield preparing("12-megapixel files", 60, partial(made_up_images, 60, 2, (4000, 3000)), is_large=True)
    yield sampling("gan 32px", gan(32, 1024, 128, 32), 2000, {})
    yield sampling("gan 128px", gan(128, 16384, 512, 4), 40, {}, is_large=True)
    for width, blocks, count in ((32, 1, 64), (128, 3, 8)):
        info = unet(width, blocks, 4)
        peers = {"diffusers": partial(diffusers_sampling, info, count)}
        yield sampling(f"diffusion width {width}", info, count, peers, is_large=width > 32)
    for name in ("fid", "kid"):
        yield from (distances(name, 2000, count) for count in (10_000, 50_000))
    yield scoring(100)
    yield scoring(1000, is_large=True)
    yield starting()
