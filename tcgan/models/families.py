"""Picks a recipe's family. Outside their own folders and schemas, nothing else tells the families apart."""

from collections.abc import Mapping
from importlib import import_module

from torch import nn

from tcgan.models.family import GUIDE, Family
from tcgan.models.sampling import ImageSampler
from tcgan.runs.model_file import ModelInfo
from tcgan.training.objective import Objective


def family_named(name: str) -> Family:
    """The family of a validated recipe's `family`. Only that one is imported, since the encoders' takes a second."""
    return import_module(f"tcgan.models.{name}.family").FAMILY


def family_of(info: ModelInfo) -> Family:
    return family_named(info.recipe.family)


def make_objective(info: ModelInfo) -> Objective:
    info.recipe.check_fit(info.shape)
    return family_of(info).objective(info)


def make_sampler(network: nn.Module, info: ModelInfo, auxiliary_networks: Mapping[str, nn.Module]) -> ImageSampler:
    """The default sampler of networks that are still in training."""
    return family_of(info).sampler(network, info, {}, lambda: auxiliary_networks[GUIDE])
