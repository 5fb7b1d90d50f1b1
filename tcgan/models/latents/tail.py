"""A small network in place of the decoder's last level, which takes two fifths of its time.

`python -m benchmarks.distil` fits it to the decoder's own output. Its weights suit that one autoencoder.
"""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from tcgan.system.device import own_random_state

WEIGHTS = Path(__file__).with_name("tail.safetensors")
TEACHER = "teacher_sha256"  # in that file's metadata
_FEATURES = 256
_WIDTH = 64


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        self.conv2 = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1)
        nn.init.zeros_(self.conv2.weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv2(F.silu(self.conv1(F.silu(x))))


class Tail(nn.Sequential):
    """From the decoder's normalised features at half size to the image."""

    def __init__(self) -> None:
        last = nn.Conv2d(_WIDTH, 12, 3, padding=1)
        super().__init__(
            nn.Conv2d(_FEATURES, _WIDTH, 1), _Residual(), _Residual(), _Residual(), last, nn.PixelShuffle(2)
        )


class Trunk(nn.Module):
    """The decoder up to half size."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        decoder = autoencoder.decoder
        self.first = nn.Sequential(
            autoencoder.post_quant_conv, decoder.conv_in, decoder.mid_block, *decoder.up_blocks[:2]
        )
        self.residuals = decoder.up_blocks[2].resnets

    def forward(self, latents: Tensor) -> Tensor:
        x = self.first(latents)
        for residual in self.residuals:
            x = residual(x, None)
        return F.group_norm(x, 32)


def fitted_tail(teacher_digest: str) -> Tail | None:
    """The shipped tail, if it was fitted to the autoencoder whose weights have this digest."""
    with safe_open(WEIGHTS, "pt") as file:
        if file.metadata()[TEACHER] != teacher_digest:
            return None
    with own_random_state():
        tail = Tail()
    tail.load_state_dict(load_file(WEIGHTS))
    return tail.requires_grad_(False)
