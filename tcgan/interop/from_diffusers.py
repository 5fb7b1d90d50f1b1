"""diffusers' DDPM models, from a folder or from the Hugging Face hub."""

import re
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, Field, ValidationError

from tcgan.config.recipe import validate
from tcgan.config.schema.diffusion import UNetConfig
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError, UnavailableError
from tcgan.interop.diffusers_layout import TARGETS, WEIGHTS, their_names
from tcgan.interop.foreign import ForeignModel, Renames, read_weights, renamed
from tcgan.models.diffusion.unet import UNet
from tcgan.system.text import first_line

_REMEDY = "tcgan imports a UNet2DModel that works on pixels, with a DDPM, DDIM or DPM-Solver scheduler."
_OLD_NAMES: Renames = [
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
]
_BETAS = {"linear": "linear", "scaled_linear": "scaled-linear", "squaredcos_cap_v2": "cosine"}


class _Pipeline(BaseModel):
    kind: Literal["DDPMPipeline", "DDIMPipeline", "PNDMPipeline"] = Field(alias="_class_name")


class _Network(BaseModel):
    """A U-Net's config.json, with diffusers' defaults. A key with one allowed value is one that tcgan lacks."""

    kind: Literal["UNet2DModel"] = Field(alias="_class_name")
    sample_size: int | tuple[int, int]
    in_channels: Literal[1, 3] = 3
    block_out_channels: list[int] = Field(default=[224, 448, 672, 896], min_length=1)
    down_block_types: list[Literal["DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"]] = Field(
        default=["DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D"]
    )
    layers_per_block: int = 2
    attention_head_dim: int | None = 8
    norm_num_groups: int = 32
    attn_norm_num_groups: int | None = None
    norm_eps: float = 1e-5
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    downsample_type: Literal["conv", "resnet"] = "conv"
    downsample_padding: int = 1
    flip_sin_to_cos: bool = True
    freq_shift: int = 0
    dropout: float = 0.0
    num_class_embeds: int | None = None
    act_fn: Literal["silu", "swish"] = "silu"
    center_input_sample: Literal[False] = False
    time_embedding_type: Literal["positional"] = "positional"
    class_embed_type: None = None
    mid_block_scale_factor: float = Field(default=1, ge=1, le=1)


class _Scheduler(BaseModel):
    kind: str = Field(alias="_class_name", pattern=r"^(DDPM|DDIM|PNDM|DPMSolver\w+)Scheduler$")
    num_train_timesteps: int = 1000
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    beta_start: float = 1e-4
    beta_end: float = 0.02
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"
    trained_betas: None = None
    rescale_betas_zero_snr: Literal[False] = False


def download(name: str) -> Path:
    """Download a model's configuration, card and weights, and never any code."""
    from huggingface_hub import snapshot_download

    try:
        for weights in (f"*{WEIGHTS}.safetensors", f"*{WEIGHTS}.bin"):
            folder = Path(snapshot_download(name, allow_patterns=["*.json", weights, "README.md"]))
            if any(folder.rglob(weights)):
                break
    except Exception as error:  # the hub's client raises many kinds
        reason = first_line(error)
        raise UnavailableError(
            f"{name} is not a path here, and could not be had from huggingface.co: {reason}", "Check the name."
        ) from None
    return folder


def _find(folder: Path, part: str, *names: str) -> Path:
    """Older models keep every file at the top."""
    for path in (place / name for name in names for place in (folder / part, folder)):
        if path.is_file():
            return path
    raise InputError(f"{folder} has no {part}/{names[0]}.", _REMEDY)


def _config[Config: BaseModel](kind: type[Config], path: Path) -> Config:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.", _REMEDY) from None


def _licence(folder: Path) -> str:
    card = folder / "README.md"
    found = re.search(r"^license: *(\S+)", card.read_text("utf-8", "replace"), re.M) if card.is_file() else None
    return f"licence: {found[1]}" if found else "its own terms apply"


def read(folder: Path, name: str) -> ForeignModel:
    if (folder / "model_index.json").is_file():
        _config(_Pipeline, folder / "model_index.json")
    config = _config(_Network, _find(folder, "unet", "config.json"))
    scheduler = _config(_Scheduler, _find(folder, "scheduler", "scheduler_config.json"))
    sides = {config.sample_size} if isinstance(config.sample_size, int) else set(config.sample_size)
    if len(sides) > 1 or config.attn_norm_num_groups not in (None, config.norm_num_groups):
        raise InputError(f"{name} is not square, or its attention has other norms than its blocks.", _REMEDY)
    side = sides.pop()
    width = config.block_out_channels[0]
    model = {
        "width": width,
        "multipliers": [channels // max(width, 1) for channels in config.block_out_channels],
        "blocks": config.layers_per_block,
        "attention": [side >> level for level, kind in enumerate(config.down_block_types) if "Attn" in kind],
        "heads": 1,
        "head_width": config.attention_head_dim,
        "resampling": "convolution",
        "modulation": "added" if config.resnet_time_scale_shift == "default" else "scale-shift",
        "norm_groups": config.norm_num_groups,
        "norm_eps": config.norm_eps,
        "frequency_shift": config.freq_shift,
        "halving_padding": config.downsample_padding,
        "dropout": config.dropout,
    }
    if config.downsample_type == "resnet" or "ResnetDownsampleBlock2D" in config.down_block_types:
        model["resampling"] = "residual"
    classes = config.num_class_embeds or 0
    with torch.device("meta"):
        names = their_names(UNet(validate(UNetConfig, model, name), ImageShape.of(side, config.in_channels), classes))
    stored = read_weights(_find(folder, "unet", f"{WEIGHTS}.safetensors", f"{WEIGHTS}.bin"))
    stored = {renamed(key, _OLD_NAMES): tensor for key, tensor in stored.items()}
    if odd := sorted(stored.keys() ^ {key for keys in names.values() for key in keys}):
        raise InputError(f"The U-Net of {name} differs from tcgan's at {odd[0]}.", _REMEDY)
    weights = {ours: torch.cat([stored[key] for key in keys]) for ours, keys in names.items()}
    if not config.flip_sin_to_cos:
        weights["time.0.weight"] = weights["time.0.weight"].roll(width // 2, dims=1)
    for key in ("last_conv.weight", "last_conv.bias"):
        weights[key] = weights[key][: config.in_channels]  # the rest is a learned variance
    schedule = {
        "betas": _BETAS[scheduler.beta_schedule],
        "steps": scheduler.num_train_timesteps,
        "first_beta": scheduler.beta_start,
        "last_beta": scheduler.beta_end,
        "target": next(ours for ours, theirs in TARGETS.items() if theirs == scheduler.prediction_type),
    }
    recipe = {"family": "diffusion", "model": model, "diffusion": {"process": "discrete", "schedule": schedule}}
    return ForeignModel(recipe, side, config.in_channels, classes, weights, f"{name} ({_licence(folder)})")
