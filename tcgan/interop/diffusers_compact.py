"""The compact U-Net as a model that diffusers loads.

tcgan copies this file into an export, after the files that it imports. It never imports it itself.
"""

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput

from tcgan.models.diffusion.compact import CompactUNet


class CompactUNetModel(ModelMixin, ConfigMixin):
    """Takes the arguments of diffusers' UNet2DModel."""

    @register_to_config
    def __init__(
        self, sample_size: int | list[int], in_channels: int, num_class_embeds: int, widths: list[int], blocks: int
    ) -> None:
        super().__init__()
        self.network = CompactUNet(in_channels, num_class_embeds, widths, blocks, 0.0)

    def forward(
        self, sample: torch.Tensor, timestep: torch.Tensor, class_labels: torch.Tensor | None = None
    ) -> UNet2DOutput:
        return UNet2DOutput(self.network(sample, timestep.expand(len(sample)), class_labels).to(sample.dtype))
