"""The space that a model is trained and sampled in, as against the images that people see."""

from typing import Protocol

import numpy as np
from torch import Tensor

from tcgan.config.shape import ImageShape
from tcgan.runs.model_file import ModelInfo
from tcgan.training.batches import IMAGE, PixelPlane, Plane


class Space(Protocol):
    """Objectives, networks and solvers see only values of this space; they never ask what those stand for."""

    shape: ImageShape  # of the networks' inputs and outputs
    bound: float | None  # on the size of any value, if there is one

    def planes(self, pixels: np.ndarray) -> dict[str, Plane]:
        """What training draws its batches from, given a dataset's uint8 images (N, H, W, C)."""

    def encode(self, images: Tensor) -> Tensor:
        """The values of images (N, C, H, W) in [-1, 1]."""

    def decode(self, values: Tensor) -> Tensor:
        """The images (N, C, H, W), in about [-1, 1], that values stand for."""


class PixelSpace:
    """The images themselves."""

    bound: float | None = 1.0

    def __init__(self, shape: ImageShape) -> None:
        self.shape = shape

    def planes(self, pixels: np.ndarray) -> dict[str, Plane]:
        return {IMAGE: PixelPlane(pixels)}

    def encode(self, images: Tensor) -> Tensor:
        return images

    def decode(self, values: Tensor) -> Tensor:
        return values


def space_of(info: ModelInfo) -> Space:
    return PixelSpace(info.shape)
