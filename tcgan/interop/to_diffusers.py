"""A diffusion model as a folder that diffusers loads and samples from."""

import json
import shutil
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tcgan.config.schema.diffusion import DiffusionRecipe
from tcgan.errors import InputError
from tcgan.interop.diffusers_layout import TARGETS, WEIGHTS, their_names
from tcgan.models.diffusion.process import betas_of, vp_level
from tcgan.models.diffusion.unet import Attention, Norm, UNet
from tcgan.runs.model_file import ModelInfo
from tcgan.system.storage import replacing

INDEX = "model_index.json"


def _network_config(network: UNet, info: ModelInfo) -> dict[str, Any]:
    unet = network.config
    groups = {layer.num_groups for layer in network.modules() if isinstance(layer, Norm)}
    if len(groups) > 1:
        raise InputError(
            "diffusers needs the same number of norm groups in every layer.",
            "Train with a model.norm_groups that divides model.width.",
        )
    side = info.resolution // unet.patch
    is_residual = unet.resampling == "residual"
    attends = [side >> level in unet.attention for level in range(len(unet.multipliers))]

    def blocks(direction: str) -> list[str]:
        plain = f"Resnet{direction}sampleBlock2D" if is_residual else f"{direction}Block2D"
        return [f"Attn{direction}Block2D" if flag else plain for flag in attends]

    return {
        "_class_name": "UNet2DModel",
        "sample_size": side,
        **dict.fromkeys(("in_channels", "out_channels"), info.channels * unet.patch**2),
        "block_out_channels": [unet.width * multiplier for multiplier in unet.multipliers],
        "down_block_types": blocks("Down"),
        "up_block_types": blocks("Up")[::-1],
        **dict.fromkeys(("downsample_type", "upsample_type"), "resnet" if is_residual else "conv"),
        "downsample_padding": unet.halving_padding,
        "layers_per_block": unet.blocks,
        "attention_head_dim": _head_widths(network).pop() if len(_head_widths(network)) == 1 else None,
        **dict.fromkeys(("norm_num_groups", "attn_norm_num_groups"), groups.pop()),
        "norm_eps": unet.norm_eps,
        "resnet_time_scale_shift": "default" if unet.modulation == "added" else "scale_shift",
        "freq_shift": unet.frequency_shift,
        "dropout": unet.dropout,
        "num_class_embeds": len(info.classes) + 1 if info.classes else None,
    }


def _head_widths(network: UNet) -> set[int]:
    return {layer.out.in_features // layer.heads for layer in network.modules() if isinstance(layer, Attention)}


def _scheduler_config(recipe: DiffusionRecipe) -> dict[str, Any]:
    # Thresholding up to 1 is plain clipping.
    shared = {"thresholding": recipe.sampling.clip, "sample_max_value": 1.0}
    if recipe.diffusion.process == "edm":
        return {"_class_name": "EDMDPMSolverMultistepScheduler", **shared}
    schedule = recipe.diffusion.schedule
    if recipe.diffusion.process == "vp":  # step i is the time i / 999
        signal = 1 / (1 + vp_level(torch.linspace(0, 1, 1000, dtype=torch.float64).clamp(min=1e-4)) ** 2)
        betas = 1 - signal / F.pad(signal[:-1], (1, 0), value=1)
        target = "epsilon"
    else:
        betas = betas_of(schedule)
        target = TARGETS[schedule.target]
    return {
        "_class_name": "DPMSolverMultistepScheduler",
        "num_train_timesteps": len(betas),
        "trained_betas": betas.tolist(),
        "prediction_type": target,
        "lambda_min_clipped": -5.1,
        **shared,
    }


def _own_settings(network: UNet, info: ModelInfo, recipe: DiffusionRecipe) -> dict[str, Any] | None:
    """What tcgan's pipeline needs to know; None if diffusers' own will do."""
    process = recipe.diffusion.process
    unet = network.config
    time_scale = recipe.diffusion.schedule.time_scale if process == "discrete" else 1
    heads = unet.heads if len(_head_widths(network)) > 1 and unet.heads > 1 else None
    if not (info.classes or heads or unet.patch > 1 or time_scale != 1 or process == "edm"):
        return None
    guidance = recipe.sampling.guidance if info.classes else 1.0
    labels = {"classes": info.classes, "class_sizes": info.class_sizes, "guidance": guidance}
    return {"patch": unet.patch, "time_scale": time_scale, "heads": heads, **labels}


def write(network: UNet, info: ModelInfo, folder: Path, name: str) -> str:
    """Fill the folder, and return the lines that use it."""
    recipe = cast(DiffusionRecipe, info.recipe)
    configs = {"unet/config.json": _network_config(network, info)}
    configs["scheduler/scheduler_config.json"] = scheduler = _scheduler_config(recipe)
    configs[INDEX] = {
        "_class_name": "DDPMPipeline",
        "_diffusers_version": "0.35.0",
        "unet": ["diffusers", "UNet2DModel"],
        "scheduler": ["diffusers", scheduler["_class_name"]],
    }
    if settings := _own_settings(network, info, recipe):
        configs[INDEX] |= {"_class_name": ["pipeline", "TcganPipeline"], "settings": settings}
        shutil.copyfile(Path(__file__).with_name("diffusers_pipeline.py"), folder / "pipeline.py")
    for file, config in configs.items():
        with replacing(folder / file) as draft:
            draft.write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
    ours = network.state_dict()
    if info.classes:
        ours["labels.weight"] = F.pad(ours["labels.weight"], (0, 0, 0, 1))
    weights = {
        key: part.cpu().clone(memory_format=torch.contiguous_format)
        for own, keys in their_names(network).items()
        for key, part in zip(keys, ours[own].chunk(len(keys)), strict=True)
    }
    with replacing(folder / "unet" / f"{WEIGHTS}.safetensors") as draft:
        save_file(weights, draft, {"format": "pt"})
    trust = ", trust_remote_code=True)  # runs the folder's short pipeline.py" if settings else ")"
    wanted = f"class_labels={info.classes[:1]!r}" if info.classes else "batch_size=1"
    return f"""
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained({name!r}{trust}
images = pipeline({wanted}, num_inference_steps=20).images
"""
