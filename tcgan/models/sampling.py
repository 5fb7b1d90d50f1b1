"""What every trained model offers: images as a function of seed and class."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcgan.config.recipe import validate
from tcgan.config.schema.common import Settings
from tcgan.errors import InputError
from tcgan.models.planes import finished
from tcgan.models.space import space_of
from tcgan.runs.model_file import ModelInfo
from tcgan.system.device import device
from tcgan.system.memory import in_halves


class Blend(NamedTuple):
    """A second seed and label for each image, and how far toward them it lies."""

    seeds: Sequence[int]
    labels: Sequence[int]
    shares: Sequence[float]


class Like(NamedTuple):
    """The picture that each image starts from."""

    codes: Tensor  # a row a picture, from `ImageSampler.embed`
    rows: Sequence[int]  # of `codes`, for each image
    strength: float  # 0 keeps a picture, and 1 keeps nothing of it
    redrawn: Tensor | None = None  # (1, 1, H, W) at the model's size: 1 where a picture may change, and else 0

    def at(self, places: Iterable[int]) -> Like:
        return self._replace(rows=[self.rows[place] for place in places])


class Inputs:
    """The random numbers and labels of a batch. Each image has its own stream of numbers."""

    def __init__(self, seeds: Sequence[int], labels: Sequence[int], blend: Blend | None = None) -> None:
        self._streams = [np.random.RandomState(seed) for seed in seeds]
        self._labels = torch.tensor(labels, device=device())
        self._other = Inputs(blend.seeds, blend.labels) if blend else None
        if blend:
            self._shares = torch.tensor(blend.shares, dtype=torch.float32, device=device())
            self._moves = torch.tensor([a != b for a, b in zip(seeds, blend.seeds, strict=True)], device=device())

    def normals(self, *shape: int) -> Tensor:
        """The next standard normal values (N, *shape)."""
        values = torch.from_numpy(np.stack([stream.randn(*shape) for stream in self._streams])).float().to(device())
        if self._other is None:
            return values
        # Along an arc, on which the values keep their variance.
        angle = (self._shares * self._moves * torch.pi / 2).view(-1, *[1] * len(shape))
        return angle.cos() * values + angle.sin() * self._other.normals(*shape)

    def for_labels(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` of the labels, blended where an image lies between two."""
        result = function(self._labels)
        if self._other is None or torch.equal(self._labels, self._other._labels):
            return result
        return result.lerp(function(self._other._labels), self._shares.view(-1, *[1] * (result.ndim - 1)))


def as_images(pixels: np.ndarray) -> Tensor:
    """Put uint8 images (N, H, W, C) on the device, as (N, C, H, W) in [-1, 1]."""
    return torch.tensor(pixels, device=device()).permute(0, 3, 1, 2) / 127.5 - 1


def sampling_options[Options: Settings](schema: type[Options], options: Mapping[str, Any], info: ModelInfo) -> Options:
    """Validate a command's sampling options against those that the model's family has."""
    if foreign := [name for name in options if name not in schema.model_fields]:
        raise InputError(f"--{foreign[0]} does not apply to a {info.recipe.NOUN}.", "Leave it out.")
    return validate(schema, options, "The options")


class ImageSampler:
    """Draws a trained network's images. A family supplies `draw`, and the ways to start from a picture."""

    CAN_REDRAW_PARTS: ClassVar[bool] = False

    def __init__(self, network: Any, info: ModelInfo, sampling: Settings) -> None:
        self.network = network
        self.info = info
        self.sampling = sampling
        self.space = space_of(info)
        self.decodes_quickly = False
        # A short batch is filled up, so it is no larger than keeps the device busy.
        pixels, operations = (2**15, 2e11) if device().type == "cpu" else (2**20, 1e14)
        affordable = int(operations // info.recipe.operations_per_image(info.shape))
        values = max(self.space.shape.area, info.shape.area // 8)  # networks on latents are wider at full size
        self.batch_size = 1 << max(min(pixels // values, affordable, 64).bit_length() - 1, 0)

    def draw(self, inputs: Inputs) -> Tensor:
        """Draw a batch of values in the model's space."""
        raise NotImplementedError

    def embed(self, images: Tensor, labels: Tensor) -> Tensor:
        """The codes (N, …) from which `vary` redraws images (N, C, H, W) in [-1, 1]. A mean of codes is a blend."""
        raise NotImplementedError

    def likeliest_labels(self, images: Tensor) -> Tensor:
        """The class that the model would put each image in."""
        raise NotImplementedError

    def vary(self, inputs: Inputs, codes: Tensor, strength: float, redrawn: Tensor | None) -> Tensor:
        """Draw a batch that starts from `codes`. The arguments are as in `Like`."""
        raise NotImplementedError

    def mix_styles(self, coarse: Inputs, fine: Inputs, crossover: float) -> Tensor:
        """Draw a batch whose first layers, a share `crossover` of all, follow `coarse`, and the others `fine`."""
        raise InputError(f"A {self.info.recipe.NOUN} has no styles to mix.", "Blend pictures with --like A B --blend.")

    def ignores_classes(self) -> bool:
        """Whether the model has classes that do not yet reach its images."""
        return False

    def batches(
        self, seeds: Sequence[int], labels: Sequence[int], blend: Blend | None = None, like: Like | None = None
    ) -> Iterator[np.ndarray]:
        """Yield batches of uint8 images (N, H, W, C), in the order of the seeds."""

        def draw(places: np.ndarray) -> Tensor:
            own_seeds, own_labels, *rest = (
                [column[place] for place in places] for column in (seeds, labels, *(blend or ()))
            )
            inputs = Inputs(own_seeds, own_labels, Blend(*rest) if rest else None)
            if like is None:
                return self.draw(inputs)
            return self.vary(inputs, like.codes[list(like.at(places).rows)], like.strength, like.redrawn)

        return self.batches_of(len(seeds), draw)

    def batches_of(self, count: int, draw: Callable[[np.ndarray], Tensor]) -> Iterator[np.ndarray]:
        """Yield `count` uint8 images in batches, given what draws the values of those at some places."""
        for start in range(0, count, self.batch_size):
            # Kernels round differently at other batch sizes, so a short batch is filled up.
            places = np.minimum(np.arange(start, start + self.batch_size), count - 1)
            with torch.no_grad():
                values = in_halves(lambda part: draw(part.numpy()), torch.from_numpy(places))
                images = self.space.decode(values[: count - start], self.decodes_quickly)
                images = finished(images, self.info.extra, self.info.is_translucent)
            levels = (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)
            yield levels.permute(0, 2, 3, 1).cpu().numpy()

    def generate(self, seeds: Sequence[int], labels: Sequence[int]) -> np.ndarray:
        return np.concatenate(list(self.batches(seeds, labels)))

    @torch.no_grad()
    def seconds_an_image(self) -> float:
        """Time the drawing of one batch, and the decoding of one image."""
        started = time.perf_counter()
        values = self.draw(Inputs([0] * self.batch_size, [0] * self.batch_size)).cpu()
        drawing = (time.perf_counter() - started) / self.batch_size
        self.space.decode(values[:1], self.decodes_quickly).cpu()  # the first call prepares the decoder
        started = time.perf_counter()
        self.space.decode(values[:1], self.decodes_quickly).cpu()
        return drawing + time.perf_counter() - started

    def typical(self, count: int, seed: int) -> tuple[list[int], list[int]]:
        """Distinct seeds, and labels at the training set's frequencies."""
        sizes = apportion(count, [category.size for category in self.info.categories])
        seeds = np.random.default_rng(seed).choice(2**32, count, replace=False)
        return seeds.tolist(), np.repeat(np.arange(len(sizes)), sizes).tolist()


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Divide `count` into whole shares in proportion to the weights, by largest remainder."""
    shares, remainders = np.divmod(np.array(weights, dtype=np.int64) * count, sum(weights))
    shares[np.argsort(-remainders, kind="stable")[: count - shares.sum()]] += 1
    return shares.tolist()
