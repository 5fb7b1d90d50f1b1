"""The only place that tells the families of models apart: what trains, and what draws or encodes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tcgan.device import device
from tcgan.diffusion.objective import DiffusionObjective
from tcgan.diffusion.sampler import DiffusionSampler
from tcgan.diffusion.unet import UNet
from tcgan.errors import InputError
from tcgan.gan import projected
from tcgan.gan.objective import GanObjective, Generator, new_generator
from tcgan.gan.sampler import GanSampler
from tcgan.generator import ImageGenerator
from tcgan.metrics.networks import Extractor
from tcgan.model_file import COMPANION, ModelInfo, load_tensors
from tcgan.recipe import validate
from tcgan.runs import early_snapshot
from tcgan.schema import Recipe
from tcgan.schema.diffusion import DiffusionRecipe, DiffusionSampling
from tcgan.schema.encoder import EncoderRecipe
from tcgan.schema.gan import GanRecipe, GanSampling
from tcgan.training.objective import Objective

log = logging.getLogger(__name__)


def make_objective(info: ModelInfo) -> Objective:
    recipe = info.recipe
    recipe.check_fit(info.resolution)
    if isinstance(recipe, GanRecipe):
        return GanObjective(recipe, info.resolution, info.channels, info.class_sizes)
    if isinstance(recipe, DiffusionRecipe):
        return DiffusionObjective(recipe, info.resolution, info.channels, len(info.classes))
    from tcgan.encoder.objective import Moco, SimClr  # torchvision takes a second to import

    return (Moco if recipe.contrast.method == "moco" else SimClr)(recipe, info.channels)


def _make_network(info: ModelInfo) -> nn.Module:
    if isinstance(info.recipe, GanRecipe):  # without its discriminator
        return new_generator(info.recipe, info.resolution, info.channels, len(info.classes))
    if isinstance(info.recipe, DiffusionRecipe):
        info.recipe.check_fit(info.resolution)
        return UNet(info.recipe.model, info.resolution, info.channels, len(info.classes))
    return make_objective(info).model()


def fetch_backbone() -> str:
    projected.backbone()
    return projected.CREDIT


def pretrained_part(recipe: Recipe) -> str:
    """The outside weights that training needs, with their licence."""
    return projected.CREDIT if isinstance(recipe, GanRecipe) and recipe.is_projected else ""


def make_generator(network: nn.Module, info: ModelInfo, options: Mapping[str, Any]) -> ImageGenerator:
    """`options` are the fields of the family's sampling section."""
    known = GanSampling.model_fields if isinstance(network, Generator) else DiffusionSampling.model_fields
    if foreign := [name for name in options if name not in known]:
        raise InputError(f"--{foreign[0]} does not apply to a {info.recipe.family} model.", "Leave it out.")
    if isinstance(network, Generator):
        return GanSampler(network, info, validate(GanSampling, options, "The options"))
    if isinstance(network, UNet):
        return DiffusionSampler(network, info, validate(DiffusionSampling, options, "The options"))
    raise InputError("That model is an encoder, which draws no images.", "Name a run of train-gan or train-dm.")


def make_extractor(network: nn.Module, info: ModelInfo) -> Extractor:
    assert isinstance(info.recipe, EncoderRecipe)
    name, size = info.recipe.contrast.method, info.recipe.model.size
    return Extractor(name, "", size, "bilinear", lambda x: network(x.expand(-1, info.channels, -1, -1) / 127.5 - 1))


class _WithoutInitialising(torch.overrides.TorchFunctionMode):
    """On tensors without storage these functions import torch's compiler, which takes longer than torch itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.div, nn.init.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return (torch.empty if function is torch.randn else function)(*args, **(kwargs or {}))


def check_weights(tensors: Mapping[str, torch.Tensor], info: ModelInfo, origin: str | Path) -> nn.Module:
    """The network that the tensors fit, without storage, so that describing a huge one costs nothing."""
    with torch.device("meta"), _WithoutInitialising():
        network = _make_network(info)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if odd := shapes.items() ^ {(name, tensor.shape) for name, tensor in tensors.items() if COMPANION not in name}:
        raise InputError(
            f"The weights in {origin} do not fit the network that it describes, as at {min(odd)[0]}.",
            "Copy it again, or use a model of a kind that tcgan knows.",
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{origin} holds NaN or infinite weights.", "Use an earlier snapshot.")
    return network


def load_network(path: Path) -> tuple[nn.Module, ModelInfo]:
    tensors, info = load_tensors(path, ModelInfo, "model", wanted=lambda name: COMPANION not in name)
    network = check_weights(tensors, info, path)
    laid_out = {
        name: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=device()).copy_(tensors[name])
        for name, own in network.state_dict().items()
    }
    network.load_state_dict(laid_out, assign=True)
    return network.eval().requires_grad_(False), info


def load_generator(path: Path, options: Mapping[str, Any] | None = None, for_scoring: bool = False) -> ImageGenerator:
    """For scoring, a diffusion model starts from its recipe's sampler rather than from the fast one."""
    network, info = load_network(path)
    if network.state_dict().get("mapping.transition") == 0:
        log.warning("This snapshot is from before the transition, so it still ignores the classes.")
    pinned = info.recipe.sampling.model_dump() if for_scoring and isinstance(info.recipe, DiffusionRecipe) else {}
    generator = make_generator(network, info, {**pinned, **(options or {})})
    if isinstance(generator, DiffusionSampler) and generator.sampling.autoguidance != 1:
        generator.guide = load_network(early_snapshot(path, info.kimg))[0]
    return generator
