"""Drawing images from a trained GAN."""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from tcgan.config.schema.gan import GanSampling
from tcgan.errors import InputError
from tcgan.models.gan import projector
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.sampling import ImageSampler, Inputs
from tcgan.runs.model_file import ModelInfo
from tcgan.system import progress

_LATENTS_FOR_A_MEAN = 4096


class GanSampler(ImageSampler):
    """Draws in one pass, with truncation toward each class's mean style."""

    sampling: GanSampling

    def __init__(self, network: BaseGenerator, info: ModelInfo, sampling: GanSampling) -> None:
        super().__init__(network, info, sampling)
        self._class_means: dict[int, Tensor] = {}

    def ignores_classes(self) -> bool:
        return bool(getattr(self.network.mapping, "transition", None) == 0)

    def class_mean(self, label: int) -> Tensor:
        """The mean w of one class. Truncating toward the mean of all classes would blur them together."""
        if label not in self._class_means:
            z = Inputs([0], [label]).normals(_LATENTS_FOR_A_MEAN, self.network.latent_dim)[0]
            labels = torch.full((len(z),), label, device=z.device)
            self._class_means[label] = self.network.mapping(z, labels).mean(dim=0)
        return self._class_means[label]

    def _styles(self, z: Tensor, labels: Tensor) -> Tensor:
        w = self.network.mapping(z, labels)
        if self.sampling.truncation == 1:
            return w
        return torch.stack([self.class_mean(label) for label in labels.tolist()]).lerp(w, self.sampling.truncation)

    def _style_of(self, inputs: Inputs) -> Tensor:
        return inputs.for_labels(partial(self._styles, inputs.normals(self.network.latent_dim)))

    def _as_maps(self, values: Tensor) -> list[Tensor]:
        """Split rows of values into a noise map for each layer."""
        planes = self.network.synthesis.constant_noise()
        parts = values.split([plane.numel() for plane in planes], dim=1) if planes else ()
        return [part.reshape(-1, 1, *plane.shape) for part, plane in zip(parts, planes, strict=True)]

    def _noise_of(self, inputs: Inputs) -> list[Tensor]:
        planes = self.network.synthesis.constant_noise()
        if self.sampling.noise == "random" and planes:
            return self._as_maps(inputs.normals(sum(plane.numel() for plane in planes)))
        return planes

    def draw(self, inputs: Inputs) -> Tensor:
        synthesis = self.network.synthesis
        return synthesis([self._style_of(inputs)] * synthesis.style_count, self._noise_of(inputs))

    def mix_styles(self, coarse: Inputs, fine: Inputs, crossover: float) -> Tensor:
        count = self.network.synthesis.style_count
        if count < 2:
            raise InputError("This generator takes one style for all of its layers.", "Leave out --mix-styles.")
        first = min(max(round(crossover * count), 1), count - 1)
        styles = [self._style_of(coarse)] * first + [self._style_of(fine)] * (count - first)
        return self.network.synthesis(styles, self._noise_of(coarse))

    def likeliest_labels(self, images: Tensor) -> Tensor:
        return projector.nearest_styles(self.network, images, range(len(self.info.categories)))[1]

    def embed(self, images: Tensor, labels: Tensor) -> Tensor:
        """A code is a style, followed by the values of every noise map."""
        parts = [rows for c in labels.unique() for rows in (labels == c).nonzero()[:, 0].split(self.batch_size)]
        codes = []
        steps = itertools.count(1)
        with progress.task("Projecting", len(parts) * projector.STEPS) as update:
            for rows in parts:
                label = int(labels[rows[0]])
                styles, noise = projector.project(self.network, images[rows], label, lambda: update(next(steps)))
                codes.append(torch.cat([styles, *(plane.flatten(1) for plane in noise)], dim=1))
        return torch.cat(codes)[torch.cat(parts).argsort()]

    def vary(self, inputs: Inputs, codes: Tensor, strength: float, redrawn: Tensor | None) -> Tensor:
        """Move the picture's style and noise a share `strength` of the way to the seed's."""
        style = self._style_of(inputs)
        own_style, own_noise = codes.tensor_split([style.shape[1]], dim=1)
        angle = strength * math.pi / 2  # along an arc, on which noise keeps its variance
        pairs = zip(self._as_maps(own_noise), self._noise_of(inputs), strict=True)
        noise = [math.cos(angle) * own + math.sin(angle) * fresh for own, fresh in pairs]
        synthesis = self.network.synthesis
        return synthesis([own_style.lerp(style, strength)] * synthesis.style_count, noise)
