"""Where diffusers' UNet2DModel keeps each of a U-Net's weights. Reading and writing it need no diffusers."""

from collections.abc import Iterator
from typing import cast

from torch import nn

from tcgan.models.diffusion.layers import Stage
from tcgan.models.diffusion.unet import Attention, Residual, UNet

WEIGHTS = "diffusion_pytorch_model"
TARGETS = {"noise": "epsilon", "velocity": "v_prediction", "clean": "sample"}
_OUTER = {
    "time.0": "time_embedding.linear_1",
    "time.2": "time_embedding.linear_2",
    "labels": "class_embedding",
    "stem": "conv_in",
    "last_norm": "conv_norm_out",
    "last_conv": "conv_out",
}
_INNER = {
    "modulation": ["time_emb_proj"],
    "shortcut": ["conv_shortcut"],
    "norm": ["group_norm"],
    "qkv": ["to_q", "to_k", "to_v"],
    "out": ["to_out.0"],
}


def _layers(network: UNet) -> Iterator[tuple[str, str]]:
    yield from {"middle.0": "mid_block.resnets.0", "middle.1": "mid_block.attentions.0"}.items()
    yield "middle.2", "mid_block.resnets.1"
    blocks = network.config.blocks
    for side in ("down", "up"):
        for number, stage in enumerate(cast(nn.ModuleList, getattr(network, side))):
            level, index = divmod(number, blocks + 1)
            for place, layer in enumerate(cast(Stage, stage)):
                if isinstance(layer, Attention):
                    theirs = f"attentions.{index}"
                elif isinstance(layer, Residual) and layer.resample is None:
                    theirs = f"resnets.{index}"
                else:
                    theirs = f"{side}samplers.0"
                yield f"{side}.{number}.{place}", f"{side}_blocks.{level}.{theirs}"


def their_names(network: UNet) -> dict[str, list[str]]:
    """Map each of our tensors' names to diffusers'. There are several where ours stacks them."""
    layers = dict(_layers(network))
    names = {}
    for name in network.state_dict():
        owner, _, kind = name.rpartition(".")
        layer, _, part = owner.rpartition(".")
        theirs = [_OUTER[owner]] if owner in _OUTER else [f"{layers[layer]}.{p}" for p in _INNER.get(part, [part])]
        names[name] = [f"{other}.{kind}" for other in theirs]
    return names
