"""Small classifiers, trained with balanced sampling and ordinary augmentation, and perhaps with synthetic images."""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.metrics.networks import pretrained_timm, resize
from tcgan.models.warping import affine_maps, warped
from tcgan.system import device
from tcgan.system.memory_format import laid_out, placed
from tcgan.system.pixels import colours_of

Kind = Literal["scratch", "pretrained"]

PRETRAINED = "resnet18.a1_in1k"
NAMES: dict[Kind, str] = {"scratch": "four convolutions", "pretrained": f"timm/{PRETRAINED}"}
SIDE = 64
STEPS: dict[Kind, int] = {"scratch": 600, "pretrained": 150}  # at least; a large set gets ten epochs
_RATES: dict[Kind, float] = {"scratch": 3e-3, "pretrained": 1e-3}
_EPOCHS = 10
_MOST_STEPS = 5000
_BATCH = 32


class Examples(NamedTuple):
    """Images for a classifier, with labels that may be soft."""

    pixels: Tensor  # uint8 (N, 3, SIDE, SIDE)
    targets: Tensor  # (N, classes), with rows that sum to 1
    labels: Tensor  # the class that each stands for

    def only(self, rows: np.ndarray) -> Examples:
        return Examples(*(part[torch.from_numpy(rows)] for part in self))


def thumbnails(pixels: np.ndarray) -> Tensor:
    """Bring uint8 images (N, H, W, C) to the classifiers' size. A mask would give the class away, so it is left out."""
    images = torch.tensor(colours_of(pixels)).permute(0, 3, 1, 2).float()
    return resize(images, SIDE, "bilinear").round().byte().expand(-1, 3, -1, -1)


def _network(kind: Kind, classes: int) -> nn.Module:
    if kind == "pretrained":
        network: Any = pretrained_timm(PRETRAINED, num_classes=classes)
        # The early layers are general, and take most of the time.
        for layer in (network.conv1, network.bn1, network.layer1, network.layer2):
            layer.requires_grad_(False)
        return network
    layers: list[nn.Module] = []
    for inputs, width in pairwise([3, 24, 48, 96, 128]):
        layers += [nn.Conv2d(inputs, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(width, classes))


def _augmented(images: Tensor) -> Tensor:
    """Mirror, zoom, turn, shift and relight images in [-1, 1]."""
    mirror, zoom, turn, right, down, brightness, contrast = 2 * torch.rand(7, len(images), device=images.device) - 1
    scale = 0.85 + 0.15 * zoom
    moved = warped(images, affine_maps(scale * mirror.sign(), scale, 0.3 * turn, 0.15 * torch.stack([right, down])))
    return moved * (1 + 0.25 * contrast.view(-1, 1, 1, 1)) + 0.25 * brightness.view(-1, 1, 1, 1)


def _chances(real: Examples, synthetic: Examples, share: float) -> Tensor:
    """Each image's chance: the same for every class, of which `share` goes to any synthetic images that it has."""
    classes = real.targets.shape[1]
    own, added = (torch.bincount(part.labels, minlength=classes) for part in (real, synthetic))
    shares = share * (added > 0)
    return torch.cat([((1 - shares) / own)[real.labels], (shares / added)[synthetic.labels]])


def predictions(kind: Kind, real: Examples, synthetic: Examples, share: float, seed: int, unseen: Tensor) -> np.ndarray:
    """Train a classifier, and give its label for each of the `unseen` thumbnails."""
    pixels, targets, _ = (torch.cat(parts) for parts in zip(real, synthetic, strict=True))
    steps = min(max(STEPS[kind], math.ceil(_EPOCHS * len(real.labels) / _BATCH)), _MOST_STEPS)
    precision = device.resolve_precision("auto")

    def logits(images: Tensor) -> Tensor:
        with torch.autocast(device.device().type, torch.bfloat16, enabled=precision == "bf16"):
            return network(2 * laid_out(images)).float()

    def on_device(thumbnails: Tensor) -> Tensor:
        return thumbnails.to(device.device()) / 127.5 - 1

    with device.seeded("classifier", seed), torch.enable_grad():
        network = placed(_network(kind, targets.shape[1]), device.device()).train()
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATES[kind], steps, cycle_momentum=False)
        for rows in torch.multinomial(_chances(real, synthetic, share), steps * _BATCH, replacement=True).split(_BATCH):
            wanted = targets[rows].to(device.device())
            F.cross_entropy(logits(_augmented(on_device(pixels[rows]))), wanted, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    network.eval()
    with torch.no_grad():
        return torch.cat([logits(on_device(part)).argmax(dim=1) for part in unseen.split(128)]).cpu().numpy()
