"""What the rest of tcgan needs from a family of models."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

from torch import nn

from tcgan.config.recipe import SHIPPED, Table, read
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError, UnavailableError
from tcgan.metrics.networks import Extractor
from tcgan.models.sampling import ImageSampler
from tcgan.runs.model_file import ModelInfo
from tcgan.system.pixels import Extra
from tcgan.training.objective import Objective

log = logging.getLogger(__name__)

GUIDE = "guide"  # the auxiliary network by which a model file may guide its sampling
GuideLoader = Callable[[], nn.Module]


@dataclass(frozen=True)
class Circumstances:
    """What a run without a recipe chooses its settings from."""

    shape: ImageShape
    extra: Extra | None
    images: int
    kimg: float  # the run's length, to which the settings that end in _kimg will be scaled
    is_slow: bool  # as a CPU or a laptop's GPU is
    scale: int  # 1, 2 or 4: how much wider than the narrowest a network the device and the budget can afford
    asked: Mapping[str, Any]  # the user's settings, by dotted key
    inherited: Table  # from the model that the run starts from


class Family:
    """A family's parts and defaults. Each family's folder has one, and `families.py` picks it by the recipe."""

    DEFAULT_KIMG: ClassVar[tuple[float, float]]  # on a slow device, and on a fast one
    MODEL_KEY: ClassVar[str]  # the name that a checkpoint gives the network of a model file, before averaging
    SAMPLE_COST: ClassVar[float] = 0.0  # of drawing and checking one image, in training images

    def default_settings(self, circumstances: Circumstances) -> Table:
        """What a run without a recipe lays over the family's base/auto-* recipe."""
        raise NotImplementedError

    def larger_sides(self, asked: Mapping[str, Any], is_slow: bool) -> list[int]:
        """Sizes beyond the usual ones at which to prepare raw images, so long as it `learns_quickly` from them."""
        return []

    def learns_quickly(self, shape: ImageShape, extra: Extra | None) -> bool:
        """Whether its method for larger images suits these, and the weights that it needs can be had."""
        return False

    def reason_to_prefer(self, shape: ImageShape, extra: Extra | None) -> str | None:
        """Why `tcgan train` should choose this family for such images, or None if it should not."""
        return None

    def reason_to_give_way(self, shape: ImageShape, images: int, minutes: float | None) -> str | None:
        """Why `tcgan train` should choose another family after all, for so many images and this budget."""
        return None

    def objective(self, info: ModelInfo) -> Objective:
        raise NotImplementedError

    def network(self, info: ModelInfo) -> nn.Module:
        """The network that a model file holds, with fresh weights."""
        return self.objective(info).model()

    def pretrained_credits(self, info: ModelInfo) -> list[str]:
        """The outside weights that training needs, with their licences."""
        return []

    def sampler(
        self, network: Any, info: ModelInfo, options: Mapping[str, Any], load_guide: GuideLoader | None = None
    ) -> ImageSampler:
        """A sampler of `network`. `load_guide` gives its guide, should the options call for one."""
        raise InputError(
            f"That model is an {info.recipe.NOUN}, which draws no images.", "Name a run of train-gan or train-dm."
        )

    def extractor(self, network: nn.Module, info: ModelInfo) -> Extractor:
        raise InputError(f"That is a {info.recipe.NOUN}, not an encoder.", "Train one with --encoder moco.")


def additions(name: str) -> Table:
    """The settings of a shipped base recipe, to lay over a family's defaults."""
    return {key: value for key, value in read(SHIPPED / "base" / f"{name}.toml")[""].items() if key != "description"}


@cache
def can_have(get_weights: Callable[[], object], if_so: str, if_not: str) -> bool:
    """Try once to get outside weights that a default would use, and say what follows."""
    try:
        get_weights()
    except UnavailableError as error:
        log.warning("%s %s", error.cause, if_not)
        return False
    log.info(if_so)
    return True
