"""The GAN as a family: its parts, and its settings for a run without a recipe."""

import logging
from collections.abc import Mapping
from functools import cache
from typing import Any, cast

from tcgan.config.recipe import SHIPPED, Table, merge, nested, read
from tcgan.config.schema.gan import GanRecipe, GanSampling
from tcgan.errors import UnavailableError
from tcgan.models.family import Circumstances, Family, GuideLoader
from tcgan.models.gan import projected
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.gan.objective import GanObjective, build_generator
from tcgan.models.gan.sampler import GanSampler
from tcgan.models.sampling import sampling_options
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system import ranks

log = logging.getLogger(__name__)

_LARGEST_PROJECTED = 256  # the backbone knows no finer detail
_KEYS_OF_OTHER_DISCRIMINATORS = (
    *("model.kind", "model.conditioning", "discriminator."),
    *("loss.r1_", "loss.generator_every", "ada.", "optimizer.frozen"),
)


class GanFamily(Family):
    """A generator, trained against a discriminator."""

    DEFAULT_KIMG = 200, 2000
    SAMPLE_COST = 0.4

    def default_settings(self, circumstances: Circumstances) -> Table:
        resolution = circumstances.shape.side
        scale = circumstances.scale
        chosen = nested(
            {
                "model.channel_max": 64 * scale,
                "model.channel_base": 16 * scale * max(resolution, 32),
                "optimizer.lr": 0.006 / scale,
                "loss.r1_gamma": resolution / 64,
                "train.batch_size": 16 if circumstances.on_cpu or resolution > 128 else 32,
                "train.micro_batch_size": max(2**22 // resolution**2, 4) if resolution > 256 else None,
            }
        )
        if not _wants_projection(circumstances):
            return chosen
        additions = read(SHIPPED / "base" / "projected.toml")[""]
        del additions["description"]
        return merge(chosen, additions, {"optimizer": {"lr": 0.004 / scale**0.5}})

    def objective(self, info: ModelInfo) -> GanObjective:
        return GanObjective(cast(GanRecipe, info.recipe), space_of(info).shape, info.class_sizes)

    def network(self, info: ModelInfo) -> BaseGenerator:
        return build_generator(cast(GanRecipe, info.recipe), space_of(info).shape, len(info.classes))

    def pretrained_credits(self, info: ModelInfo) -> list[str]:
        return [projected.CREDIT] if cast(GanRecipe, info.recipe).is_projected else []

    def sampler(
        self, network: Any, info: ModelInfo, options: Mapping[str, Any], load_guide: GuideLoader | None = None
    ) -> GanSampler:
        return GanSampler(network, info, sampling_options(GanSampling, options, info))


def _wants_projection(circumstances: Circumstances) -> bool:
    asked = circumstances.asked
    inherited = circumstances.inherited
    if inherited or "model.discriminator" in asked:
        kind = asked.get("model.discriminator", inherited.get("model", {}).get("discriminator"))
        return kind == "projected" and "discriminator" not in inherited
    if circumstances.shape.side > _LARGEST_PROJECTED or any(k.startswith(_KEYS_OF_OTHER_DISCRIMINATORS) for k in asked):
        return False
    return ranks.on_main(_has_backbone)


@cache
def _has_backbone() -> bool:
    try:
        projected.backbone()
    except UnavailableError as error:
        log.warning("%s The discriminator will look at pixels instead, which learns more slowly.", error.cause)
        return False
    log.info("Using %s. --set model.discriminator=pixels needs no outside weights.", projected.CREDIT)
    return True


FAMILY = GanFamily()
