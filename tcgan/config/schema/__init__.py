"""Every key of a recipe, with its type, range and default."""

from typing import Annotated

from pydantic import Field

from tcgan.config.schema.diffusion import DiffusionRecipe
from tcgan.config.schema.encoder import EncoderRecipe
from tcgan.config.schema.gan import GanRecipe

Recipe = Annotated[GanRecipe | DiffusionRecipe | EncoderRecipe, Field(discriminator="family")]
RECIPES: dict[str, type[Recipe]] = {"gan": GanRecipe, "diffusion": DiffusionRecipe, "encoder": EncoderRecipe}
