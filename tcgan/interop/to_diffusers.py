"""A diffusion model as a folder that diffusers loads and samples from."""

import json
import re
import shutil
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from tcgan.config.schema.diffusion import CompactConfig, DiffusionRecipe
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError
from tcgan.interop.diffusers_layout import TARGETS, WEIGHTS, their_names
from tcgan.models import planes
from tcgan.models.diffusion import compact, layers
from tcgan.models.diffusion.process import betas_of, process_of, vp_level
from tcgan.models.diffusion.unet import Attention, Norm, UNet
from tcgan.models.latents import autoencoder
from tcgan.runs.model_file import ModelInfo
from tcgan.system import memory_format
from tcgan.system.storage import replacing

INDEX = "model_index.json"
_STEPS = 20

Denoiser = UNet | compact.CompactUNet


def _sample_size(shape: ImageShape) -> Any:
    return shape.height if shape.height == shape.width else [shape.height, shape.width]


def _network_config(network: UNet, info: ModelInfo) -> dict[str, Any]:
    unet = network.config
    groups = {layer.num_groups for layer in network.modules() if isinstance(layer, Norm)}
    if len(groups) > 1:
        raise InputError(
            "diffusers needs the same number of norm groups in every layer.",
            "Train with a model.norm_groups that divides model.width.",
        )
    shape = info.recipe.space_shape(info.shape)
    side = shape.short_side // unet.patch
    is_residual = unet.resampling == "residual"
    attends = [side >> level in unet.attention for level in range(len(unet.multipliers))]

    def blocks(direction: str) -> list[str]:
        plain = f"Resnet{direction}sampleBlock2D" if is_residual else f"{direction}Block2D"
        return [f"Attn{direction}Block2D" if flag else plain for flag in attends]

    return {
        "_class_name": "UNet2DModel",
        "sample_size": _sample_size(shape.reduced(unet.patch)),
        **dict.fromkeys(("in_channels", "out_channels"), shape.channels * unet.patch**2),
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
    shared = {"thresholding": recipe.sampling.clip and not recipe.is_on_latents, "sample_max_value": 1.0}
    if recipe.diffusion.process == "edm":
        process = process_of(recipe.diffusion)
        levels = {"sigma_min": process.lowest_level, "sigma_max": process.highest_level}
        return {"_class_name": "EDMDPMSolverMultistepScheduler", **levels, **shared}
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


def _own_settings(network: Denoiser, info: ModelInfo, recipe: DiffusionRecipe) -> dict[str, Any] | None:
    """What tcgan's pipeline needs to know; None if diffusers' own will do."""
    process = recipe.diffusion.process
    time_scale = recipe.diffusion.schedule.time_scale if process == "discrete" else 1
    patch = 1
    heads = None
    if isinstance(network, UNet):
        patch = network.config.patch
        heads = network.config.heads if len(_head_widths(network)) > 1 and network.config.heads > 1 else None
    needs_more = info.classes or info.extra or heads or recipe.is_on_latents or recipe.stores_guide
    if not (needs_more or patch > 1 or time_scale != 1 or process == "edm"):
        return None
    return {
        "patch": patch,
        "time_scale": time_scale,
        "heads": heads,
        "classes": info.classes,
        "class_sizes": info.class_sizes,
        "steps": recipe.sampling.steps if recipe.stores_guide else _STEPS,
        "guidance": recipe.sampling.guidance if info.classes else 1.0,
        "autoguidance": recipe.sampling.autoguidance,
        "guide_is_blind": recipe.guide_is_blind,
        "latent_scale": autoencoder.SCALE,
        "is_grey": info.shape.colours == 1,
        "extra": info.extra,
        "is_translucent": info.is_translucent,
    }


def _write_json(path: Path, config: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")


def _write_compact_code(info: ModelInfo, folder: Path) -> None:
    config = cast(CompactConfig, info.recipe.model)
    shape = info.recipe.space_shape(info.shape)
    sizes = {"sample_size": _sample_size(shape), "in_channels": shape.channels}
    sizes |= {"widths": config.widths, "blocks": config.blocks}
    classes = len(info.classes) + 1 if info.classes else 0
    _write_json(folder / "config.json", {"_class_name": "CompactUNetModel", "num_class_embeds": classes, **sizes})
    _write_code([memory_format, layers, compact], "diffusers_compact.py", folder / "compact_unet.py")


def _write_code(imported: list[ModuleType], name: str, path: Path) -> None:
    """Join a file of this folder to the modules that it imports, since diffusers follows imports only one step."""
    sources = [*(Path(str(module.__file__)) for module in imported), Path(__file__).with_name(name)]
    code = "\n\n".join(source.read_text(encoding="utf-8") for source in sources)
    path.write_text(re.sub(r"(?m)^from tcgan\..*\n", "", code), encoding="utf-8")


def _write_denoiser(network: Denoiser, info: ModelInfo, folder: Path) -> list[str]:
    """Write one network into its own folder, and return its entry for the index."""
    ours = network.state_dict()
    if info.classes:
        ours["labels.weight"] = F.pad(ours["labels.weight"], (0, 0, 0, 1))
    if isinstance(network, UNet):
        _write_json(folder / "config.json", _network_config(network, info))
        names = their_names(network)
    else:
        _write_compact_code(info, folder)
        names = {name: [f"network.{name}"] for name in ours}
    weights = {
        key: part.cpu().clone(memory_format=torch.contiguous_format)
        for own, keys in names.items()
        for key, part in zip(keys, ours[own].chunk(len(keys)), strict=True)
    }
    with replacing(folder / f"{WEIGHTS}.safetensors") as draft:
        save_file(weights, draft, {"format": "pt"})
    return ["diffusers", "UNet2DModel"] if isinstance(network, UNet) else ["compact_unet", "CompactUNetModel"]


def write(network: Denoiser, guide: Any, info: ModelInfo, folder: Path, name: str) -> str:
    """Fill the folder, and return the lines that use it. `guide` is the model file's own, or None."""
    recipe = cast(DiffusionRecipe, info.recipe)
    scheduler = _scheduler_config(recipe)
    _write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    index: dict[str, Any] = {
        "_class_name": "DDPMPipeline",
        "_diffusers_version": "0.35.0",
        "unet": _write_denoiser(network, info, folder / "unet"),
        "scheduler": ["diffusers", scheduler["_class_name"]],
    }
    if settings := _own_settings(network, info, recipe):
        index |= {"_class_name": ["pipeline", "TcganPipeline"], "settings": settings}
        _write_code([planes], "diffusers_pipeline.py", folder / "pipeline.py")
    if guide is not None:
        index["guide"] = _write_denoiser(guide, info, folder / "guide")
    if recipe.is_on_latents:
        (folder / "vae").mkdir()
        for file in (autoencoder.CONFIG, autoencoder.WEIGHTS):
            shutil.copyfile(autoencoder.autoencoder_folder() / file, folder / "vae" / file)
        index["vae"] = ["diffusers", "AutoencoderKL"]
    _write_json(folder / INDEX, index)
    trust = ", trust_remote_code=True)  # runs the folder's short Python files" if settings else ")"
    fields = "  # and .masks" if info.extra == "mask" else ""
    wanted = f"class_labels={info.classes[:1]!r}" if info.classes else "batch_size=1"
    return f"""
from diffusers import DiffusionPipeline

pipeline = DiffusionPipeline.from_pretrained({name!r}{trust}
images = pipeline({wanted}, num_inference_steps={settings["steps"] if settings else _STEPS}).images{fields}
"""
