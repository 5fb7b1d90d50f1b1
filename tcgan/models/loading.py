"""From a model file to its network or its sampler."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tcgan.config import registry
from tcgan.errors import InputError
from tcgan.models.families import family_of
from tcgan.models.family import GUIDE
from tcgan.models.sampling import ImageSampler
from tcgan.runs.model_file import AUXILIARY, ModelInfo, load_tensors
from tcgan.runs.run import Run, early_snapshot
from tcgan.system.device import device, own_random_state, settled
from tcgan.training import checkpoint

log = logging.getLogger(__name__)


class _WithoutInitialising(torch.overrides.TorchFunctionMode):
    """Skips initialising tensors without storage, for which torch would import its compiler."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.div, nn.init.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return (torch.empty if function is torch.randn else function)(*args, **(kwargs or {}))


def _blank_network(info: ModelInfo, origin: str | Path) -> nn.Module:
    """The network that `info` describes. A built-in one has no storage, so describing a huge one costs nothing."""
    plugins = {role: network for role, network in info.recipe.plugin_networks().items() if role != "discriminator"}
    for role, network in plugins.items():
        registry.require((role,), network.kind, str(origin), info.plugins)
    if plugins:
        # A user's network may keep tensors outside its state, which loading would not fill.
        with own_random_state():
            return family_of(info).network(info).to(device())
    family = family_of(info)
    with torch.device("meta"), _WithoutInitialising():
        return family.network(info)


def check_weights(tensors: Mapping[str, torch.Tensor], info: ModelInfo, origin: str | Path) -> nn.Module:
    """Refuse tensors that are not finite or do not fit the network described, and return that network, unfilled."""
    network = _blank_network(info, origin)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if odd := shapes.items() ^ {(name, tensor.shape) for name, tensor in tensors.items() if AUXILIARY not in name}:
        raise InputError(
            f"The weights in {origin} do not fit the network that it describes, as at {min(odd)[0]}.",
            "Use the plug-in as it was then." if info.plugins else "Copy it again, or use a model that tcgan knows.",
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{origin} holds NaN or infinite weights.", "Use an earlier snapshot.")
    return network


def load_network(path: Path, auxiliary: str | None = None) -> tuple[nn.Module, ModelInfo]:
    """Load a model file's network, or the `auxiliary` one of the same architecture."""
    prefix = f"{auxiliary}{AUXILIARY}" if auxiliary else ""
    stored, info = load_tensors(
        path, ModelInfo, "model", wanted=lambda name: name.startswith(prefix) and AUXILIARY not in name[len(prefix) :]
    )
    tensors = {name.removeprefix(prefix): tensor for name, tensor in stored.items()}
    network = check_weights(tensors, info, path)
    laid_out = {
        name: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=device()).copy_(tensors[name])
        for name, own in network.state_dict().items()
    }
    network.load_state_dict(laid_out, assign=True)
    return settled(network).eval().requires_grad_(False), info


def load_raw_weights(sampler: ImageSampler, run: Run) -> None:
    """Give a sampler's network the unaveraged weights of a run's newest checkpoint."""
    state = checkpoint.load_newest(run.checkpoints, expected=True) or {}
    prefix = f"objective.{family_of(sampler.info).MODEL_KEY}."
    sampler.network.load_state_dict({name: state[prefix + name] for name in sampler.network.state_dict()})


def sampler_for(path: Path, network: nn.Module, info: ModelInfo, options: Mapping[str, Any]) -> ImageSampler:
    """A sampler of the network that was loaded from `path`. Its guide is in that file, or else in its run."""

    def load_guide() -> nn.Module:
        if info.recipe.stores_guide:
            return load_network(path, GUIDE)[0]
        return load_network(early_snapshot(path, info.kimg))[0]

    return family_of(info).sampler(network, info, options, load_guide)


def load_sampler(path: Path, options: Mapping[str, Any] | None = None, for_scoring: bool = False) -> ImageSampler:
    """Load a model file's sampler. For scoring it starts from its recipe's options, rather than from the fast ones."""
    network, info = load_network(path)
    pinned = info.recipe.scoring_options() if for_scoring else {}
    sampler = sampler_for(path, network, info, {**pinned, **(options or {})})
    if sampler.ignores_classes():
        log.warning("This snapshot is from before the transition, so it still ignores the classes.")
    return sampler
