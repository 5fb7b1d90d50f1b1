"""Diffusion as a family: its parts, and its settings for a run without a recipe."""

from collections.abc import Mapping
from typing import Any, cast

from torch import nn

from tcgan.config.recipe import SHIPPED, Table, merge, nested, read
from tcgan.config.schema.diffusion import PIXELS_A_LATENT, DiffusionRecipe, DiffusionSampling
from tcgan.models.diffusion.objective import DiffusionObjective
from tcgan.models.diffusion.sampler import DiffusionSampler
from tcgan.models.family import Circumstances, Family, GuideLoader
from tcgan.models.networks import build_network
from tcgan.models.sampling import sampling_options
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo


class DiffusionFamily(Family):
    """A denoiser, trained and sampled under one noising process."""

    DEFAULT_KIMG = 200, 5000
    SAMPLE_COST = 8.0

    def default_settings(self, circumstances: Circumstances) -> Table:
        inherited = circumstances.inherited.get("diffusion", {}).get("space")
        if circumstances.asked.get("diffusion.space", inherited) == "latents":
            return _latent_settings(circumstances)
        resolution = circumstances.shape.side
        on_cpu = circumstances.on_cpu
        patch = 2 if resolution > (16 if on_cpu else 64) else 1
        levels = min(max((resolution // patch // 4).bit_length(), 2), 8)  # down to 4 px
        return nested(
            {
                "model.width": 48 * circumstances.scale,
                "model.patch": patch,
                "model.multipliers": [1, *[1 if on_cpu else 2] * (levels - 1)],
                "model.blocks": 1 if on_cpu else 2,
                "model.attention": [] if on_cpu else [16, 8],
                "optimizer.lr": 0.003 / circumstances.scale**2,
                "train.batch_size": 16 if on_cpu else 128,
                "train.micro_batch_size": max(2**20 // resolution**2, 1) if resolution > 64 else None,
            }
        )

    def objective(self, info: ModelInfo) -> DiffusionObjective:
        return DiffusionObjective(cast(DiffusionRecipe, info.recipe), space_of(info), len(info.classes))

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


def _latent_settings(circumstances: Circumstances) -> Table:
    additions = read(SHIPPED / "base" / "latents.toml")[""]
    del additions["description"]
    side = circumstances.shape.side // PIXELS_A_LATENT
    levels = max((side // 4).bit_length(), 2)  # down to 4 × 4
    chosen = {
        "model.width": 64 * circumstances.scale,
        "model.multipliers": [1, *[2] * (levels - 1)],
        "optimizer.lr": additions["optimizer"]["lr"] / circumstances.scale,
        "train.batch_size": 32 if circumstances.on_cpu else 128,
    }
    return merge(additions, nested(chosen))


FAMILY = DiffusionFamily()
