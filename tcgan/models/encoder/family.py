"""The encoders as a family: their parts, and their settings for a run without a recipe."""

from typing import cast

from torch import Tensor, nn

from tcgan.config.recipe import Table, nested
from tcgan.config.schema.encoder import EncoderRecipe
from tcgan.metrics.networks import Extractor
from tcgan.models.encoder.objective import Moco, SimClr
from tcgan.models.family import Circumstances, Family
from tcgan.runs.model_file import ModelInfo
from tcgan.training.objective import Objective


class EncoderFamily(Family):
    """A ResNet that learns without labels, and gives features rather than images."""

    DEFAULT_KIMG = 300, 5000

    def default_settings(self, circumstances: Circumstances) -> Table:
        is_simclr = circumstances.asked.get("contrast.method") == "simclr"
        is_narrow = circumstances.scale == 1
        # An image that meets itself among the negatives teaches the wrong thing.
        negatives = circumstances.images // 2
        return nested(
            {
                "model.width": 32 if is_narrow else 64,
                "model.size": 16 if is_narrow else 32,
                "train.batch_size": max(min(128 if circumstances.is_slow else 256, negatives), 4),
                "contrast.queue": max(min(4096, negatives), 1),
                "contrast.temperature": 0.5 if is_simclr else 0.2,
            }
        )

    def objective(self, info: ModelInfo) -> Objective:
        recipe = cast(EncoderRecipe, info.recipe)
        return (Moco if recipe.contrast.method == "moco" else SimClr)(recipe, info.shape.colours)

    def extractor(self, network: nn.Module, info: ModelInfo) -> Extractor:
        recipe = cast(EncoderRecipe, info.recipe)

        def features(images: Tensor) -> Tensor:
            return network(images.expand(-1, info.shape.colours, -1, -1) / 127.5 - 1)

        return Extractor(recipe.contrast.method, "", recipe.model.size, "bilinear", features)


FAMILY = EncoderFamily()
