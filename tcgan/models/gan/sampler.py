"""Drawing images from a trained GAN."""

from functools import partial

import torch
from torch import Tensor

from tcgan.config.schema.gan import GanSampling
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.sampling import ImageSampler, Inputs
from tcgan.runs.model_file import ModelInfo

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

    def draw(self, inputs: Inputs) -> Tensor:
        w = inputs.for_labels(partial(self._styles, inputs.normals(self.network.latent_dim)))
        synthesis = self.network.synthesis
        noise = synthesis.constant_noise()
        if self.sampling.noise == "random" and noise:
            sizes = [plane.numel() for plane in noise]
            drawn = inputs.normals(sum(sizes)).split(sizes, dim=1)
            noise = [values.view(-1, 1, *plane.shape) for values, plane in zip(drawn, noise, strict=True)]
        return synthesis([w] * synthesis.style_count, noise)
