"""The only place that tells the families of models apart: what trains, and what draws."""

import logging
from pathlib import Path

import torch
from torch import nn

from tcgan.device import device
from tcgan.errors import InputError
from tcgan.gan.objective import GanObjective
from tcgan.gan.sampler import GanSampler
from tcgan.gan.stylegan2 import Generator
from tcgan.generator import ImageGenerator
from tcgan.model_file import ModelInfo, load_tensors
from tcgan.schema import Sampling
from tcgan.training.objective import Objective

log = logging.getLogger(__name__)


def make_objective(info: ModelInfo) -> Objective:
    return GanObjective(info.recipe, info.resolution, info.channels, info.class_sizes)


def make_generator(network: nn.Module, info: ModelInfo, sampling: Sampling) -> ImageGenerator:
    assert isinstance(network, Generator)
    return GanSampler(network, info, sampling)


def load_network(path: Path) -> tuple[nn.Module, ModelInfo]:
    tensors, info = load_tensors(path, ModelInfo, "model")
    # Without storage, so a record that describes a huge network costs nothing before it is refused.
    with torch.device("meta"):
        network = make_objective(info).model()
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    if shapes != {name: tensor.shape for name, tensor in tensors.items()}:
        raise InputError(f"The weights in {path} do not fit the network that it describes.", "Copy it again.")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} holds NaN or infinite weights.", "Use an earlier snapshot.")
    network.to_empty(device=device()).load_state_dict(tensors)
    return network.eval().requires_grad_(False), info


def load_generator(path: Path, sampling: Sampling | None = None) -> ImageGenerator:
    network, info = load_network(path)
    if isinstance(network, Generator) and network.mapping.projection is not None and not network.mapping.transition:
        log.warning("This snapshot is from before the transition, so it still ignores the classes.")
    return make_generator(network, info, sampling or Sampling())
