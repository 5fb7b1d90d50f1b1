import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from tcgan.config.recipe import parse_setting
from tcgan.training.trainer import Trainer


def settings(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


TINY_GAN = settings(
    "model.channel_base=128",
    "model.channel_max=8",
    "model.latent_dim=16",
    "model.discriminator=pixels",
    "train.batch_size=4",
    "train.check_samples=8",
)


def picture(key, size=(16, 16)):
    """A smooth colour image that depends on `key` alone."""
    coarse = np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def textured(key, size=(32, 32)):
    """Like `picture`, but with the detail by which one photograph is told from another."""
    grain = np.random.default_rng(zlib.crc32(str(key).encode())).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return Image.blend(picture(key, size), Image.fromarray(grain), 0.3)


def write_classes(root, sizes, suffix=".png", size=(16, 16), draw=picture):
    for label, count in sizes.items():
        (root / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            draw(f"{label}/{index}", size).save(root / label / f"{index}{suffix}")
    return root


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file() and path.name != ".lock"}


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def during_step(monkeypatch, number, action):
    step = Trainer.step

    def interrupted(self):
        if self.steps_done == number:
            monkeypatch.setattr(Trainer, "step", step)
            action()
        return step(self)

    monkeypatch.setattr(Trainer, "step", interrupted)


def final_state(run):
    return load_file(max(Path(run).glob("checkpoints/step-*")))


def assert_same_state(first_run, second_run):
    first, second = final_state(first_run), final_state(second_run)
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


TINY_UNET = settings(
    "model.width=8",
    "model.patch=2",
    "model.multipliers=[1, 2]",
    "train.batch_size=4",
    "train.check_samples=0",
    "train.snapshot_every_kimg=1",
)
TINY_RESNET = settings("model.width=4", "train.batch_size=8")


def as_dict(words):
    """`settings` as the Python API takes them."""
    return dict(map(parse_setting, words[1::2]))


def perturbed(network):
    """A fresh U-Net's last layers are zero, which would hide any mistake before them."""
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return network.eval()


ON_LATENTS = [
    *("--resolution", 64),
    *settings("diffusion.space=latents", "model.width=8", "train.batch_size=4", "train.snapshot_every_kimg=1"),
    *settings("train.check_samples=6", "sampling.steps=3"),
]


def put(name, image=None, size=(16, 16), **options):
    """Save an image, by default one that depends on its path."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or picture(name, size)).save(name, **options)


def sprite(number, size=(32, 32), colour="white"):
    image = Image.new("RGBA", size, (9, 200, 9, 0))
    image.paste(colour, (2 + number, 4, 20 + number, 12 + 3 * number))
    return image


def write_defects(root, count=4, size=(96, 64), masks="{folder}/{number}.png"):
    """Grey plates with a dark spot far from their centre, and good ones whose masks are empty."""
    for label in ("spot", "good"):
        for number in range(count):
            plate = textured((label, number), size).convert("L").point(lambda level: 128 + level // 2)
            mask = Image.new("L", size)
            if label == "spot":
                for image, level in ((plate, 0), (mask, 255)):
                    image.paste(level, (2, 4 + 8 * number, 10, 10 + 8 * number))
            put(f"{root}/images/{label}/{number}.jpg", plate, quality=95)
            put(masks.format(root=root, folder=f"{root}/images/{label}", label=label, number=number), mask)
    return root
