"""Stable Diffusion's autoencoder, loaded once and run in the fastest arithmetic that the device has."""

import os
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tcgan.config.schema.diffusion import LATENT_CHANNELS, PIXELS_A_LATENT
from tcgan.config.shape import colours_among
from tcgan.errors import InputError, UnavailableError
from tcgan.models.latents.kernels import fold_upsampling, has_fast_int8, quantise, use_winograd
from tcgan.models.latents.tail import Trunk, fitted_tail
from tcgan.system.device import device, own_random_state, resolve_precision
from tcgan.system.memory_format import laid_out, placed
from tcgan.system.storage import file_digest
from tcgan.system.text import first_line

NAME = "stabilityai/sd-vae-ft-mse"
CREDIT = f"{NAME} (MIT), as the autoencoder"
CONFIG = "config.json"
WEIGHTS = "diffusion_pytorch_model.safetensors"
SCALE = 0.18215 / 2  # gives photographs' latents the deviation of 0.5 that EDM assumes


def autoencoder_folder() -> Path:
    """The folder of the autoencoder's two files, which are downloaded unless TCGAN_AUTOENCODER names a copy."""
    if copy := os.environ.get("TCGAN_AUTOENCODER"):
        folder = Path(copy).expanduser()
        if not all((folder / file).is_file() for file in (CONFIG, WEIGHTS)):
            raise InputError(f"TCGAN_AUTOENCODER is {copy}, which lacks {CONFIG} or {WEIGHTS}.", f"Put {NAME} there.")
        return folder
    import huggingface_hub as hub

    # Left to itself, the hub's client asks even for a file that it has, and retries for a minute when offline.
    cached = [hub.try_to_load_from_cache(NAME, file) for file in (CONFIG, WEIGHTS)]
    if all(isinstance(file, str) for file in cached):
        return Path(str(cached[0])).parent
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(NAME, CONFIG))
        hub.hf_hub_download(NAME, CONFIG)
        return Path(hub.hf_hub_download(NAME, WEIGHTS)).parent
    except Exception as error:  # the hub's client raises many kinds
        reason = first_line(error).rstrip(".")
        raise UnavailableError(
            f"Could not get the autoencoder {NAME} from huggingface.co: {reason}.",
            "Check the connection, or name a folder that holds it with TCGAN_AUTOENCODER.",
        ) from None


class Autoencoder:
    """Encodes and decodes images one at a time, so that no image's result depends on its neighbours."""

    def __init__(self, folder: Path, arithmetic: str) -> None:
        self.folder = folder
        self.arithmetic = arithmetic  # int8, bf16 or fp32

    @cached_property
    def digest(self) -> str:
        return file_digest(self.folder / WEIGHTS)

    @cached_property
    def protocol(self) -> str:
        """All that an image's latents depend on, besides the image."""
        return f"{self.digest} {device().type} {self.arithmetic}"

    @cached_property
    def network(self) -> Any:
        from diffusers import AutoencoderKL

        try:
            with own_random_state():
                network = AutoencoderKL.from_pretrained(self.folder, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise InputError(f"The autoencoder in {self.folder} is damaged: {error}", "Get it again.") from None
        factor = 2 ** (len(network.config.block_out_channels) - 1)
        if (network.config.latent_channels, factor) != (LATENT_CHANNELS, PIXELS_A_LATENT):
            raise InputError(f"{self.folder} holds another kind of autoencoder.", f"Put {NAME} there.")
        fold_upsampling(network)
        return network.requires_grad_(False)

    def _prepared(self, *layers: nn.Module) -> nn.Module:
        half = placed(nn.Sequential(*layers), device()).to(self._dtype)
        if self.arithmetic == "int8":
            quantise(half)
        elif self.arithmetic == "fp32" and device().type == "cpu":
            use_winograd(half)
        return half

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.arithmetic == "bf16" else torch.float32

    @cached_property
    def _encoder(self) -> nn.Module:
        return self._prepared(self.network.encoder, self.network.quant_conv)

    @cached_property
    def whole_decoder(self) -> nn.Module:
        return self._prepared(self.network.post_quant_conv, self.network.decoder)

    @cached_property
    def _small_decoder(self) -> nn.Module:
        if (tail := fitted_tail(self.digest)) is None:
            return self.whole_decoder
        placed(tail, device()).to(self._dtype)
        return nn.Sequential(self._prepared(Trunk(self.network)), tail)

    @torch.no_grad()
    def _each(self, half: nn.Module, batch: Tensor) -> Tensor:
        rows = laid_out(batch.to(device(), self._dtype)).split(1)
        return torch.cat([half(row) for row in rows]).float()

    def encode(self, images: Tensor) -> Tensor:
        """The mean latents of images (N, C, H, W) in [-1, 1]: those of the colours, then those of any further plane."""
        pictures = (part.expand(-1, 3, -1, -1) for part in images.split(colours_among(images.shape[1]), dim=1))
        return torch.cat([self._each(self._encoder, part)[:, :LATENT_CHANNELS] for part in pictures], dim=1) * SCALE

    def decode(self, latents: Tensor, is_grey: bool = False, is_quick: bool = False) -> Tensor:
        """The images that latents stand for."""
        decoder = self._small_decoder if is_quick else self.whole_decoder
        colours, *planes = (self._each(decoder, part / SCALE) for part in latents.split(LATENT_CHANNELS, dim=1))
        colours = colours.mean(dim=1, keepdim=True) if is_grey else colours
        return torch.cat([colours, *(plane.mean(dim=1, keepdim=True) for plane in planes)], dim=1)


def load_autoencoder() -> Autoencoder:
    # It overflows in fp16.
    arithmetic = (
        "int8" if device().type == "cpu" and has_fast_int8() else resolve_precision("auto").replace("fp16", "fp32")
    )
    return _shared(autoencoder_folder(), arithmetic)


_shared = cache(Autoencoder)
