"""The GAN as a family: its parts, and its settings for a run without a recipe."""

from collections.abc import Mapping
from typing import Any, cast

from tcgan.config.recipe import Table, merge, nested
from tcgan.config.schema.gan import GanRecipe, GanSampling
from tcgan.config.shape import ImageShape
from tcgan.models.family import Circumstances, Family, GuideLoader, additions, can_have
from tcgan.models.gan import projected
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.gan.objective import GanObjective, build_generator
from tcgan.models.gan.sampler import GanSampler
from tcgan.models.sampling import sampling_options
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system import ranks
from tcgan.system.pixels import Extra

_SMALLEST_ANCHORED = 64
_ANCHORED_ON_A_LAPTOP = 128
_KEYS_OF_OTHER_KINDS = {
    "generator": ("generator.", "transition.", "loss.path_length_", "loss.style_mixing"),
    "discriminator": (
        *("model.kind", "model.conditioning", "discriminator."),
        *("loss.r1_", "loss.generator_every", "ada.", "optimizer.frozen"),
    ),
}


class GanFamily(Family):
    """A generator, trained against a discriminator."""

    DEFAULT_KIMG = 200, 2000
    MODEL_KEY = "generator"
    SAMPLE_COST = 0.4

    def default_settings(self, circumstances: Circumstances) -> Table:
        resolution = circumstances.shape.mean_side
        scale = circumstances.scale
        chosen = nested(
            {
                "model.channel_max": 64 * scale,
                "model.channel_base": 16 * scale * max(resolution, 32),
                "optimizer.lr": 0.006 / scale,
                "loss.r1_gamma": resolution / 64,
                "train.batch_size": 16 if circumstances.is_slow or resolution > 128 else 32,
                "train.micro_batch_size": max(2**22 // resolution**2, 4) if resolution > 256 else None,
            }
        )
        if not _wants_projection(circumstances):
            return chosen
        chosen = merge(chosen, additions("projected"), {"optimizer": {"lr": 0.004}})
        if _wants_anchors(circumstances):
            chosen = merge(chosen, additions("anchored"))
        elif "transition.variety_target" not in circumstances.asked:  # whose steering needs room for λ
            chosen = merge(chosen, additions("variety-floor"))
        return merge(chosen, {"optimizer": {"lr": chosen["optimizer"]["lr"] / scale**0.5}})

    def larger_sides(self, asked: Mapping[str, Any], is_slow: bool) -> list[int]:
        may_anchor = _allows(asked, "discriminator", "projected") and _allows(asked, "generator", "anchored")
        return [_ANCHORED_ON_A_LAPTOP] if is_slow and may_anchor else []

    def learns_quickly(self, shape: ImageShape, extra: Extra | None) -> bool:
        return _anchors_suit(shape, extra) and _has_backbone()

    def reason_to_prefer(self, shape: ImageShape, extra: Extra | None) -> str:
        return "a GAN, which learns far sooner than diffusion in pixels"

    def objective(self, info: ModelInfo) -> GanObjective:
        return GanObjective(cast(GanRecipe, info.recipe), space_of(info).shape, info.class_sizes, info.extra == "alpha")

    def network(self, info: ModelInfo) -> BaseGenerator:
        return build_generator(cast(GanRecipe, info.recipe), space_of(info).shape, len(info.classes))

    def pretrained_credits(self, info: ModelInfo) -> list[str]:
        return [projected.CREDIT] if cast(GanRecipe, info.recipe).is_projected else []

    def sampler(
        self, network: Any, info: ModelInfo, options: Mapping[str, Any], load_guide: GuideLoader | None = None
    ) -> GanSampler:
        return GanSampler(network, info, sampling_options(GanSampling, options, info))


def _allows(asked: Mapping[str, Any], role: str, kind: str) -> bool:
    """Whether the user's settings leave room for the default kind of generator or discriminator."""
    if f"model.{role}" in asked:
        return asked[f"model.{role}"] == kind
    return not any(key.startswith(_KEYS_OF_OTHER_KINDS[role]) for key in asked)


def _wants_projection(circumstances: Circumstances) -> bool:
    asked = circumstances.asked
    inherited = circumstances.inherited
    if inherited or "model.discriminator" in asked:
        kind = asked.get("model.discriminator", inherited.get("model", {}).get("discriminator"))
        return kind == "projected" and "discriminator" not in inherited
    return _allows(asked, "discriminator", "projected") and _has_backbone()


def _has_backbone() -> bool:
    if_so = f"Using {projected.CREDIT}. --set model.discriminator=pixels needs no outside weights."
    if_not = "The discriminator will look at pixels instead, which learns more slowly."
    return ranks.on_main(lambda: can_have(projected.backbone, if_so, if_not))


def _wants_anchors(circumstances: Circumstances) -> bool:
    asked = circumstances.asked
    if kind := asked.get("model.generator", circumstances.inherited.get("model", {}).get("generator")):
        return kind == "anchored"
    return _allows(asked, "generator", "anchored") and _anchors_suit(circumstances.shape, circumstances.extra)


def _anchors_suit(shape: ImageShape, extra: Extra | None) -> bool:
    return shape.short_side >= _SMALLEST_ANCHORED and not extra


FAMILY = GanFamily()
