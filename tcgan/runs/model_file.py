"""Models and checkpoints on disk: tensors with one JSON record, in safetensors. Nothing in them runs."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from tcgan.config.schema import Recipe
from tcgan.config.shape import Channels, ImageShape, Resolution
from tcgan.data.labels import Category, categories_of
from tcgan.errors import InputError, TcganError
from tcgan.system.pixels import Extra
from tcgan.system.storage import Record, replacing

AUXILIARY = "/"  # follows an auxiliary network's name, in the names of its tensors


class ModelInfo(Record):
    """All that a model file says of its weights."""

    VERSION = 2

    recipe: Recipe
    resolution: Resolution
    channels: Channels
    extra: Extra | None = None
    is_translucent: bool = False  # whether faint alpha belongs in its images, or is only haze
    window: tuple[float, float] | None = None  # the values that black and white stand for, if they had more bits
    label_set: str = "classes"
    classes: list[str]
    class_sizes: list[PositiveInt]
    kimg: Annotated[float, Field(ge=0)]
    dataset_fingerprint: str
    pretrained: list[str] = Field(default_factory=list)  # outside weights that took part, with their licences
    plugins: list[str] = Field(default_factory=list)  # the names of the plug-ins' files, which are never opened

    @property
    def shape(self) -> ImageShape:
        return ImageShape.of(self.resolution, self.channels)

    @property
    def categories(self) -> list[Category]:
        return categories_of(self.classes, self.class_sizes)

    @model_validator(mode="after")
    def _classes_have_sizes(self) -> Self:
        if len(self.classes) != len(self.class_sizes):
            raise ValueError("classes and class_sizes differ in length")
        return self


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], record: Record, kind: str, notes: Mapping[str, str] | None = None
) -> None:
    # Copied, because safetensors refuses the tied weights that a plug-in's network may have.
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    with replacing(path) as draft:
        try:
            save_file(plain, draft, {f"tcgan.{kind}": record.model_dump_json(), **(notes or {})})
        except SafetensorError as error:
            raise TcganError(f"Could not write {path}: {error}.", "Free some disk space, and run it again.") from None


def model_tensors(network: nn.Module, auxiliary_networks: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Gather the networks' tensors under the names that a model file gives them."""
    tensors = network.state_dict()
    for name, auxiliary in auxiliary_networks.items():
        tensors |= auxiliary.state_dict(prefix=f"{name}{AUXILIARY}")
    return tensors


def save_model(path: Path, network: nn.Module, info: ModelInfo, auxiliary_networks: Mapping[str, nn.Module]) -> None:
    save_tensors(path, model_tensors(network, auxiliary_networks), info, "model")


def model_info(path: Path) -> ModelInfo:
    return load_tensors(path, ModelInfo, "model", wanted=lambda name: False)[1]


def load_tensors[Info: Record](
    path: Path, record: type[Info], kind: str, wanted: Callable[[str], bool] = lambda name: True
) -> tuple[dict[str, Tensor], Info]:
    remedy = f"Give a {kind} that tcgan wrote; if this is one, copy it again."
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(f"tcgan.{kind}")
            if text is None:
                raise InputError(f"{path} is not a tcgan {kind}.", remedy)
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}, record.parse(text, path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}).", remedy) from None
