"""Settings for a run without a recipe, from its data, device and budget. The rest is in base/auto-*."""

import logging
from functools import cache
from typing import Any

from tcgan import ranks
from tcgan.errors import UnavailableError
from tcgan.families import fetch_backbone
from tcgan.recipe import SHIPPED, Table, merge, nested, read
from tcgan.request import Request

log = logging.getLogger(__name__)

_LARGEST_PROJECTED = 256  # the backbone knows no finer detail
_DEFAULT_KIMG = {"gan": (200, 2000), "diffusion": (200, 5000), "encoder": (300, 5000)}  # on a CPU, and elsewhere


def largest_resolution(device_type: str) -> int:
    """The most that a raw folder is prepared at, unless --resolution says otherwise."""
    return 32 if device_type == "cpu" else 128


def budget_kimg(request: Request, device_type: str) -> float:
    asked = request.kimg or request.asked.get("train.total_kimg")
    return asked or _DEFAULT_KIMG[request.family][device_type != "cpu"]


def choose(request: Request, resolution: int, images: int, device_type: str, inherited: Table) -> Table:
    """Wider networks learn more from each image but see fewer, so they need a longer budget to win."""
    on_cpu = device_type == "cpu"
    if request.time_budget:
        is_long = request.time_budget >= (120 if on_cpu else 60)
    else:
        is_long = budget_kimg(request, device_type) >= 2.5 * _DEFAULT_KIMG[request.family][not on_cpu]
    scale = (1 if on_cpu else 2) * (2 if is_long else 1)
    if request.family == "encoder":
        return nested(_encoder(request, images, on_cpu, scale))
    if request.family == "diffusion":
        return merge(nested(_diffusion(resolution, on_cpu, scale)), inherited)
    chosen = nested(_gan(resolution, on_cpu, scale))
    if _wants_projection(request, resolution, inherited):
        projected = read(SHIPPED / "base" / "projected.toml")[""]
        chosen = merge(
            chosen, projected, {"description": request.draft.description, "optimizer": {"lr": 0.004 / scale**0.5}}
        )
    return merge(chosen, inherited)


def _wants_projection(request: Request, resolution: int, inherited: Table) -> bool:
    if inherited or "model.discriminator" in request.asked:
        return request.asked.get("model.discriminator", inherited.get("model", {}).get("discriminator")) == "projected"
    of_pixels = ("model.kind", "model.conditioning", "loss.r1_", "loss.generator_every", "ada.", "optimizer.frozen")
    if resolution > _LARGEST_PROJECTED or any(key.startswith(of_pixels) for key in request.asked):
        return False
    return ranks.on_main(_has_backbone)


@cache
def _has_backbone() -> bool:
    try:
        log.info("Using %s. --set model.discriminator=pixels needs no outside weights.", fetch_backbone())
    except UnavailableError as error:
        log.warning("%s The discriminator will look at pixels instead, which learns more slowly.", error.cause)
        return False
    return True


def _gan(resolution: int, on_cpu: bool, scale: int) -> dict[str, Any]:
    return {
        "model.channel_max": 64 * scale,
        "model.channel_base": 16 * scale * max(resolution, 32),
        "optimizer.lr": 0.006 / scale,
        "loss.r1_gamma": resolution / 64,
        "train.batch_size": 16 if on_cpu or resolution > 128 else 32,
        "train.micro_batch_size": max(2**22 // resolution**2, 4) if resolution > 256 else None,
    }


def _diffusion(resolution: int, on_cpu: bool, scale: int) -> dict[str, Any]:
    patch = 2 if resolution > (16 if on_cpu else 64) else 1
    levels = min(max((resolution // patch // 4).bit_length(), 2), 8)  # down to 4 px
    return {
        "model.width": 48 * scale,
        "model.patch": patch,
        "model.multipliers": [1, *[1 if on_cpu else 2] * (levels - 1)],
        "model.blocks": 1 if on_cpu else 2,
        "model.attention": [] if on_cpu else [16, 8],
        "optimizer.lr": 0.003 / scale**2,
        "train.batch_size": 16 if on_cpu else 128,
        "train.micro_batch_size": max(2**20 // resolution**2, 1) if resolution > 64 else None,
    }


def _encoder(request: Request, images: int, on_cpu: bool, scale: int) -> dict[str, Any]:
    is_simclr = request.asked.get("contrast.method") == "simclr"
    return {
        "model.width": 32 if scale == 1 else 64,
        "model.size": 16 if scale == 1 else 32,
        # An image that meets itself among the negatives teaches the wrong thing.
        "train.batch_size": max(min(128 if on_cpu else 256, images // 2), 4),
        "contrast.queue": max(min(4096, images // 2), 1),
        "contrast.temperature": 0.5 if is_simclr else 0.2,
    }
