"""A diffusers pipeline for a U-Net with classes, folded pixels, EDM's noise levels, a guide or latents.

tcgan copies this file into an export, after the file that it imports. It never imports it itself.
"""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch.nn import functional as F

from tcgan.models.planes import for_other_tools


@dataclass
class TcganOutput(BaseOutput):
    """The images, and their masks if the model draws those."""

    images: Any
    masks: Any = None


class TcganPipeline(DiffusionPipeline):
    """Samples as tcgan does, with a stock scheduler."""

    unet: Any
    scheduler: Any
    guide: Any
    vae: Any
    _optional_components = ["guide", "vae"]  # noqa: RUF012

    def __init__(self, unet: Any, scheduler: Any, guide: Any = None, vae: Any = None, settings: Any = None) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, guide=guide, vae=vae)
        self.register_to_config(settings=settings)
        self.settings = settings
        for layer in torch.nn.ModuleList([unet, guide]).modules() if settings["heads"] else ():
            if hasattr(layer, "to_q"):  # the U-Net's configuration can state only a head's width
                layer.heads = settings["heads"]
                layer.scale = (layer.inner_dim / layer.heads) ** -0.5

    def predict(self, network: Any, x: torch.Tensor, time: torch.Tensor, labels: torch.Tensor | None) -> torch.Tensor:
        patch = self.settings["patch"]
        time = time * self.settings["time_scale"]
        return F.pixel_shuffle(network(F.pixel_unshuffle(x, patch), time, class_labels=labels).sample, patch)

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        """The first four channels stand for the colours, and any others for the alpha or the mask."""
        colours, *others = (self.vae.decode(x / self.settings["latent_scale"]).sample for x in latents.split(4, dim=1))
        colours = colours.mean(dim=1, keepdim=True) if self.settings["is_grey"] else colours
        return torch.cat([colours, *(plane.mean(dim=1, keepdim=True) for plane in others)], dim=1)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        class_labels: list[int | str] | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        generator: torch.Generator | None = None,
        latents: torch.Tensor | None = None,
        output_type: str = "pil",
    ) -> TcganOutput:
        """`class_labels` are names or numbers, one an image. Left out, they follow the training frequencies."""
        names = self.settings["classes"]
        patch = self.settings["patch"]
        labels = None
        guidance = self.settings["guidance"] if guidance_scale is None else guidance_scale
        if class_labels is not None:
            labels = torch.tensor([names.index(c) if isinstance(c, str) else c for c in class_labels])
        elif names:
            sizes = torch.tensor(self.settings["class_sizes"], device=generator.device if generator else None)
            labels = torch.multinomial(sizes.float(), batch_size, replacement=True, generator=generator)
        if labels is not None:
            labels, batch_size = labels.to(self.device), len(labels)
        no_labels = None if labels is None else torch.full_like(labels, len(names))  # the last embedding
        size = self.unet.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        shape = batch_size, self.unet.config.in_channels // patch**2, height * patch, width * patch
        self.scheduler.set_timesteps(num_inference_steps or self.settings["steps"], device=self.device)
        noise = randn_tensor(shape, generator, self.device, self.unet.dtype) if latents is None else latents
        x = noise * self.scheduler.init_noise_sigma
        for time in self.progress_bar(self.scheduler.timesteps):
            scaled = self.scheduler.scale_model_input(x, time)
            output = self.predict(self.unet, scaled, time, labels)
            if self.guide is not None:
                weak = self.predict(self.guide, scaled, time, no_labels if self.settings["guide_is_blind"] else labels)
                output = weak.lerp(output, self.settings["autoguidance"])
            if labels is not None and guidance != 1:
                output = self.predict(self.unet, scaled, time, no_labels).lerp(output, guidance)
            x = self.scheduler.step(output, time, x).prev_sample
        x = x if self.vae is None else self.decode(x)
        x = for_other_tools(x, self.settings["extra"], self.settings["is_translucent"])
        pixels = (x / 2 + 0.5).permute(0, 2, 3, 1).float().cpu().numpy()
        parts = (pixels[..., :-1], pixels[..., -1:]) if self.settings["extra"] == "mask" else (pixels,)
        return TcganOutput(*(self.numpy_to_pil(part) if output_type == "pil" else part for part in parts))
