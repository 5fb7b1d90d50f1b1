"""The space that a model is trained and sampled in, as against the images that people see."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from tcgan.config.schema.diffusion import LATENT_CHANNELS
from tcgan.config.shape import ImageShape
from tcgan.models.latents.autoencoder import CREDIT, load_autoencoder
from tcgan.models.latents.store import latent_planes
from tcgan.runs.model_file import ModelInfo
from tcgan.training.batches import IMAGE, PixelPlane, Plane

_DECODING_OPERATIONS_A_PIXEL = 8e6


class Space(Protocol):
    """Objectives, networks and solvers see only values of this space; they never ask what those stand for."""

    shape: ImageShape  # of the networks' inputs and outputs
    bound: float | None  # on the size of any value, if there is one
    credits: Sequence[str]  # the outside weights that it needs, with their licences
    operations: float  # that decoding one image takes

    def planes(self, pixels: np.ndarray, mirror: bool, reframings: int) -> Mapping[str, Plane]:
        """What training draws its batches from, given a dataset's uint8 images (N, H, W, C)."""

    def encode(self, images: Tensor) -> Tensor:
        """The values of images (N, C, H, W) in [-1, 1]."""

    def decode(self, values: Tensor, is_quick: bool = False) -> Tensor:
        """The images (N, C, H, W), in about [-1, 1], that values stand for. Quick ones lack the finest grain."""


class PixelSpace:
    """The images themselves."""

    bound: float | None = 1.0
    credits: Sequence[str] = ()
    operations = 0.0

    def __init__(self, shape: ImageShape) -> None:
        self.shape = shape

    def planes(self, pixels: np.ndarray, mirror: bool, reframings: int) -> Mapping[str, Plane]:
        return {IMAGE: PixelPlane(pixels)}

    def encode(self, images: Tensor) -> Tensor:
        return images

    def decode(self, values: Tensor, is_quick: bool = False) -> Tensor:
        return values


class LatentSpace:
    """The latents of a pretrained autoencoder, which is loaded only once it is needed."""

    bound: float | None = None
    credits: Sequence[str] = (CREDIT,)

    def __init__(self, shape: ImageShape, image_shape: ImageShape, has_alpha: bool) -> None:
        self.shape = shape
        self.has_alpha = has_alpha
        self.is_grey = image_shape.colours == 1
        self.operations = _DECODING_OPERATIONS_A_PIXEL * image_shape.area * shape.channels / LATENT_CHANNELS

    def planes(self, pixels: np.ndarray, mirror: bool, reframings: int) -> Mapping[str, Plane]:
        return latent_planes(load_autoencoder(), pixels, self.shape, mirror, reframings, self.has_alpha)

    def encode(self, images: Tensor) -> Tensor:
        return load_autoencoder().encode(images)

    def decode(self, values: Tensor, is_quick: bool = False) -> Tensor:
        return load_autoencoder().decode(values, self.is_grey, is_quick)


def space_of(info: ModelInfo) -> Space:
    if info.recipe.is_on_latents:
        return LatentSpace(info.recipe.space_shape(info.shape), info.shape, info.extra == "alpha")
    return PixelSpace(info.shape)
