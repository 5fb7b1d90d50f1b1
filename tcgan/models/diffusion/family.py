"""Diffusion as a family: its parts, and its settings for a run without a recipe."""

import math
from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from tcgan.config.recipe import Table, merge, nested
from tcgan.config.schema.diffusion import PIXELS_A_LATENT, SMALLEST_FOR_LATENTS, DiffusionRecipe, DiffusionSampling
from tcgan.config.shape import ImageShape
from tcgan.models.diffusion.objective import DiffusionObjective
from tcgan.models.diffusion.sampler import DiffusionSampler
from tcgan.models.family import Circumstances, Family, GuideLoader, additions, can_have
from tcgan.models.latents import autoencoder
from tcgan.models.networks import build_network
from tcgan.models.sampling import sampling_options
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system import ranks
from tcgan.system.pixels import Extra

_SMALLEST_ON_LATENTS = 128  # in a smaller image, the autoencoder loses much
_MOST_IMAGES_FOR_A_GAN = 100
_FEWEST_FOR_STRONG_GUIDANCE = 200  # images; it breaks up pictures that were learnt from 80, and helps at 200
# A count rather than a timing, so that the same command makes the same choice. It is about half a minute's work.
_MOST_PIXELS_ENCODED_A_MINUTE = 100 * 128**2
_YOUNGEST_GUIDE_KIMG = 18  # a younger guide has not learnt the colours, and steering away from it makes them garish
_LATEST_GUIDE_SHARE = 0.25
_KEYS_OF_PIXEL_MODELS = "model.", "denoiser.", "terms.", "diffusion.process", "diffusion.schedule.", "sampling.clip"
_KEYS_OF_BOTH = "model.width", "model.blocks", "model.dropout"


class DiffusionFamily(Family):
    """A denoiser, trained and sampled under one noising process."""

    DEFAULT_KIMG = 200, 5000
    MODEL_KEY = "unet"
    SAMPLE_COST = 8.0

    def default_settings(self, circumstances: Circumstances) -> Table:
        return _latent_settings(circumstances) if _wants_latents(circumstances) else _pixel_settings(circumstances)

    def larger_sides(self, asked: Mapping[str, Any], is_slow: bool) -> list[int]:
        return [] if _is_held_to_pixels(asked) else [128 if is_slow else 256]

    def learns_quickly(self, shape: ImageShape, extra: Extra | None) -> bool:
        return _latents_suit(shape, extra)

    def reason_to_prefer(self, shape: ImageShape, extra: Extra | None) -> str | None:
        if _latents_suit(shape, extra):
            return "diffusion on latents, which at this size draws varied photographs better than a GAN does"
        return None

    def reason_to_give_way(self, shape: ImageShape, images: int, minutes: float | None) -> str | None:
        if images <= _MOST_IMAGES_FOR_A_GAN:
            return f"a GAN, which does better than diffusion on as few as {images}"
        if minutes and images * shape.area > minutes * _MOST_PIXELS_ENCODED_A_MINUTE:
            return f"a GAN, since diffusion would spend much of {minutes:g} minutes on encoding them"
        return None

    def objective(self, info: ModelInfo) -> DiffusionObjective:
        return DiffusionObjective(cast(DiffusionRecipe, info.recipe), space_of(info).shape, len(info.classes))

    def network(self, info: ModelInfo) -> nn.Module:
        info.recipe.check_fit(info.shape)
        return build_network(info.recipe, "denoiser", space_of(info).shape, len(info.classes))

    def sampler(
        self, network: Any, info: ModelInfo, options: Mapping[str, Any], load_guide: GuideLoader | None = None
    ) -> DiffusionSampler:
        if info.recipe.stores_guide:
            options = {**info.recipe.scoring_options(), **options}
        sampling = sampling_options(DiffusionSampling, options, info)
        guide = load_guide() if load_guide and sampling.autoguidance != 1 else None
        return DiffusionSampler(network, info, sampling, guide)


def _is_held_to_pixels(asked: Mapping[str, Any]) -> bool:
    if "diffusion.space" in asked:
        return asked["diffusion.space"] != "latents"
    return any(key.startswith(_KEYS_OF_PIXEL_MODELS) and key not in _KEYS_OF_BOTH for key in asked)


def _wants_latents(circumstances: Circumstances) -> bool:
    asked = circumstances.asked
    inherited = circumstances.inherited.get("diffusion", {}).get("space")
    if space := asked.get("diffusion.space", inherited):
        return space == "latents"
    # A slow device learns so little in pixels that it gains even from small latents. A small sprite needs its pixels.
    smallest = SMALLEST_FOR_LATENTS if circumstances.is_slow and not circumstances.extra else _SMALLEST_ON_LATENTS
    return not _is_held_to_pixels(asked) and _latents_suit(circumstances.shape, circumstances.extra, smallest)


def _latents_suit(shape: ImageShape, extra: Extra | None, smallest: int = _SMALLEST_ON_LATENTS) -> bool:
    # What a mask marks is often smaller than the 8 px that one latent stands for.
    if shape.short_side < smallest or extra == "mask":
        return False
    if_not = "Training goes on in pixels, which learns far more slowly at this size."
    return ranks.on_main(lambda: can_have(autoencoder.autoencoder_folder, f"Using {autoencoder.CREDIT}.", if_not))


def _guide_kimg(share: float) -> float:
    """Where that share of the run lies in the default schedules, which are then scaled to the budget."""
    return share * additions("auto-diffusion")["train"]["total_kimg"]


def _pixel_settings(circumstances: Circumstances) -> Table:
    resolution = circumstances.shape.mean_side
    is_slow = circumstances.is_slow
    patch = 2 if resolution > (16 if is_slow else 64) else 1
    levels = min(max(len(circumstances.shape.reduced(patch).pyramid), 2), 8)
    chosen = {
        "model.width": 48 * circumstances.scale,
        "model.patch": patch,
        "model.multipliers": [1, *[1 if is_slow else 2] * (levels - 1)],
        "model.blocks": 1 if is_slow else 2,
        "model.attention": [] if is_slow else [16, 8],
        "optimizer.lr": 0.003 / circumstances.scale**2,
        "train.batch_size": 16 if is_slow else 128,
        "train.micro_batch_size": max(2**20 // resolution**2, 1) if resolution > 64 else None,
    }
    if not circumstances.inherited:  # a model that starts out trained has no weak youth to be steered away from
        chosen |= {"diffusion.guide_kimg": _guide_kimg(_LATEST_GUIDE_SHARE), "sampling.autoguidance": 2.0}
    return nested(chosen)


def _latent_settings(circumstances: Circumstances) -> Table:
    base = additions("latents")
    levels = max(len(circumstances.shape.reduced(PIXELS_A_LATENT).pyramid), 2)
    # A wider network memorises sooner, so only more images call for one.
    scale = min(circumstances.scale, 1 if circumstances.images < 2000 else 2 if circumstances.images < 20_000 else 4)
    chosen = {
        "model.width": 64 * scale,
        "model.multipliers": [1, *[2] * (levels - 1)],
        "optimizer.lr": base["optimizer"]["lr"] / scale,
        "train.batch_size": 64 if circumstances.is_slow else 128,
        # A GPU's far longer runs need more snapshots, so that one of them comes before any copying.
        "train.snapshot_every_kimg": 50 if circumstances.is_slow else 10,
    }
    guide_share = min(_YOUNGEST_GUIDE_KIMG / circumstances.kimg, _LATEST_GUIDE_SHARE)
    chosen["diffusion.guide_kimg"] = max(base["diffusion"]["guide_kimg"], _guide_kimg(guide_share))
    level = base["diffusion"]["log_level_mean"]
    if circumstances.extra == "alpha":
        # An outline is settled at high noise levels, without which a sprite comes in pieces. Its views cost double.
        level = -0.3
        chosen |= {"diffusion.log_level_deviation": 1.3, "diffusion.views_kimg": 0.65, "sampling.autoguidance": 2.0}
    # At twice the side, it takes twice the noise to hide the same layout (Hoogeboom et al., 2023).
    shift = math.log(max(circumstances.shape.mean_side / _SMALLEST_ON_LATENTS, 1))
    chosen["diffusion.log_level_mean"] = round(level + shift, 2)
    if circumstances.images < _FEWEST_FOR_STRONG_GUIDANCE:
        chosen["sampling.autoguidance"] = 1.5
    return merge(base, nested(chosen))


FAMILY = DiffusionFamily()
