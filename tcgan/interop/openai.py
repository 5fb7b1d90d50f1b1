"""The checkpoints of OpenAI's improved-diffusion (IDDPM) and guided-diffusion (ADM)."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt
from torch import Tensor

from tcgan.config.recipe import validate
from tcgan.config.schema.diffusion import UNetConfig
from tcgan.errors import InputError
from tcgan.interop.foreign import ForeignModel, Renames, renamed

_IDDPM = "--diffusion_steps 4000 --noise_schedule cosine"
_ADM_256 = "--image_size 256 --num_head_channels 64"
_RELEASED = {
    r"cifar10_uncond_.*50M_500K": f"--image_size 32 {_IDDPM}",
    r"imagenet64_uncond_.*100M_1500K": f"--image_size 64 {_IDDPM}",
    r"imagenet64_cond_270M_250K": f"--image_size 64 {_IDDPM} --rescale_timesteps False",
    r"lsun_uncond_100M_.*": "--image_size 256 --num_heads 1",
    r"64x64_diffusion": "--image_size 64 --noise_schedule cosine --num_head_channels 64 --use_new_attention_order True",
    r"128x128_diffusion": "--image_size 128",
    r"256x256_diffusion(_uncond)?|lsun_(bedroom|cat|horse|horse_nodropout)": _ADM_256,
}
_RENAMES: Renames = [
    (r"time_embed", "time"),
    (r"label_emb", "labels"),
    (r"input_blocks\.0\.0", "stem"),
    (r"input_blocks\.(\d+)", lambda match: f"down.{int(match[1]) - 1}"),
    (r"middle_block", "middle"),
    (r"output_blocks", "up"),
    (r"in_layers\.0", "norm1"),
    (r"in_layers\.2", "conv1"),
    (r"emb_layers\.1", "modulation"),
    (r"out_layers\.0", "norm2"),
    (r"out_layers\.3", "conv2"),
    (r"skip_connection", "shortcut"),
    (r"\.op\.", ".conv."),
    (r"^out\.0", "last_norm"),
    (r"^out\.2", "last_conv"),
    (r"proj_out", "out"),
]


class _Flags(BaseModel):
    """OpenAI's flags that the weights do not reveal, with their defaults."""

    image_size: PositiveInt = 64
    num_heads: PositiveInt = 4
    num_heads_upsample: Literal[-1, "-1"] = -1
    num_head_channels: int = -1
    use_new_attention_order: bool = False
    diffusion_steps: PositiveInt = 1000
    noise_schedule: Literal["linear", "cosine"] = "linear"
    rescale_timesteps: bool | None = None
    predict_xstart: bool = False
    dropout: float = 0.0


_REVEALED = {
    *("num_channels", "num_res_blocks", "channel_mult", "attention_resolutions", "class_cond", "learn_sigma"),
    *("resblock_updown", "use_scale_shift_norm", "use_fp16", "use_checkpoint", "use_kl", "rescale_learned_sigmas"),
    *("sigma_small", "timestep_respacing"),
}


def _flags(path: Path, written: str | None) -> _Flags:
    remedy = 'Give its model and diffusion flags, such as --flags "--image_size 32 --noise_schedule cosine".'
    if written is None:
        written = next((flags for name, flags in _RELEASED.items() if re.fullmatch(name, path.stem)), None)
    if written is None:
        raise InputError(f"{path} does not say its image size, attention heads or noise schedule.", remedy)
    try:
        words = shlex.split(written.replace("=", " "))
        pairs = {name.lstrip("-"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    except ValueError:
        raise InputError("--flags must hold pairs of a flag and its value.", remedy) from None
    if unknown := sorted(pairs.keys() - _Flags.model_fields.keys() - _REVEALED):
        raise InputError(f"--{unknown[0]} is not one of their model or diffusion flags.", remedy)
    return validate(_Flags, pairs, "--flags")


def _shape(weights: Mapping[str, Tensor], flags: _Flags) -> dict[str, Any]:
    def stages(side: str) -> int:
        return len({name.split(".")[1] for name in weights if name.startswith(f"{side}.")})

    # An ascending stage ends a level if its last layer, after a block and any attention, resamples.
    levels = 1 + sum(bool(re.fullmatch(r"up\.\d+\.[12]\.conv1?\.bias", name)) for name in weights)
    width = len(weights["stem.bias"])
    blocks = stages("up") // levels - 1
    firsts = [f"down.{level * (blocks + 1)}" for level in range(levels)]
    adds = len(weights["down.0.0.modulation.bias"]) == len(weights["down.0.0.conv2.bias"])
    return {
        "width": width,
        "blocks": blocks,
        "multipliers": [len(weights[f"{first}.0.conv2.bias"]) // width for first in firsts],
        "attention": [flags.image_size >> n for n, first in enumerate(firsts) if f"{first}.1.qkv.bias" in weights],
        "heads": flags.num_heads,
        "head_width": flags.num_head_channels if flags.num_head_channels > 0 else None,
        "resampling": "convolution" if any(".conv." in name for name in weights) else "residual",
        "modulation": "added" if adds else "scale-shift",
        "dropout": flags.dropout,
    }


def convert(tensors: Mapping[str, Tensor], path: Path, written_flags: str | None) -> ForeignModel:
    flags = _flags(path, written_flags)
    weights = {renamed(name, _RENAMES): t[:, :, 0] if t.ndim == 3 else t for name, t in tensors.items()}
    try:
        model = _shape(weights, flags)
        channels = weights["stem.weight"].shape[1]
        unet = validate(UNetConfig, model, str(path))
        for name, tensor in weights.items():
            if name.startswith("last_conv."):
                weights[name] = tensor[:channels]  # the rest is a learned variance, which these samplers do not use
            elif ".qkv." in name and not flags.use_new_attention_order:
                heads = unet.heads_for(len(tensor) // 3)
                weights[name] = tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    except (LookupError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole U-Net with these flags ({error!r}).", "Check --flags.") from None
    # Their two programs' defaults differ, and only ADM's has residual resampling.
    rescales = unet.resampling == "convolution" if flags.rescale_timesteps is None else flags.rescale_timesteps
    stretch = 1000 / flags.diffusion_steps
    schedule = {
        "betas": flags.noise_schedule,
        "steps": flags.diffusion_steps,
        "time_scale": stretch if rescales else 1.0,
        "target": "clean" if flags.predict_xstart else "noise",
    }
    if flags.noise_schedule == "linear":
        schedule |= {"first_beta": 1e-4 * stretch, "last_beta": 0.02 * stretch}
    recipe = {"family": "diffusion", "model": model, "diffusion": {"process": "discrete", "schedule": schedule}}
    credit = f"{path.name} (its own terms apply; OpenAI's repositories are under the MIT licence)"
    return ForeignModel(recipe, flags.image_size, channels, len(weights.get("labels.weight", [])), weights, credit)
