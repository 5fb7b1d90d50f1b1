"""The sections of a self-supervised encoder's recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from tcgan.config.schema.common import BaseRecipe, Decay, Rate, Settings
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError


class ResNetConfig(Settings):
    kind: Literal["resnet"] = "resnet"
    """The architecture."""
    depth: Literal[18, 34, 50] = 18
    """ResNet-18, -34 or -50."""
    width: Annotated[int, Field(ge=1, le=256)] = 64
    """Channels at the first stage."""
    size: Annotated[int, Field(ge=16, le=256)] = 32
    """Side in pixels at which the encoder sees images."""

    def operations_per_image(self, shape: ImageShape) -> float:
        """Training takes at least four passes, in which every 3×3 convolution costs about the same."""
        return 4 * 2 * 9 * (self.width * self.size) ** 2 * (14 if self.depth == 18 else 30)


class Contrast(Settings):
    method: Literal["moco", "simclr"] = "moco"
    """MoCo-v2 or SimCLR."""
    temperature: PositiveFloat = 0.1
    """Similarities are divided by this."""
    least_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    """The smallest share of an image that a view shows."""
    flip: bool = True
    """Views may be flipped left to right. No flipped image reaches a generator through this."""
    head_norm: bool = False
    """Batch norm inside the projection head, as in SimCLR."""
    queue: Annotated[int, Field(ge=1, le=2**20)] = 12_800
    """MoCo: keys kept as negatives. Keep it below the number of images."""
    key_momentum: Decay = 0.999
    """MoCo: the share of the key encoder that survives a step."""
    norm_groups: PositiveInt = 8
    """MoCo: groups of a batch that have their own batch statistics."""


class Sgd(Rate):
    momentum: Decay = 0.9
    """SGD's momentum."""


class EncoderRecipe(BaseRecipe):
    COMMAND = "cluster"
    NOUN = "encoder"
    NEEDS_WHOLE_BATCH = True

    family: Literal["encoder"] = "encoder"
    """Which command trains it."""
    model: ResNetConfig = ResNetConfig()
    contrast: Contrast = Contrast()
    optimizer: Sgd = Sgd()

    def cluster_settings(self, path: str | None = None) -> dict[str, Any]:
        return {"encoder": self.contrast.method, "encoder_recipe": path}

    def check_fit(self, shape: ImageShape) -> None:
        if self.train.batch_size < 2 or (self.train.micro_batch_size or self.train.batch_size) < self.train.batch_size:
            raise InputError(
                "A contrastive loss compares the images of a whole batch, at least two, in one pass.",
                "Leave out train.micro_batch_size; lower train.batch_size to save memory.",
            )
