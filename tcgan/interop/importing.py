"""Another tool's model as a tcgan model file."""

import re
from dataclasses import dataclass
from pathlib import Path

from tcgan.config import recipe as recipes
from tcgan.errors import InputError
from tcgan.interop import from_diffusers, openai, stylegan
from tcgan.interop.foreign import ForeignModel, read_weights
from tcgan.models.loading import check_weights
from tcgan.runs.model_file import ModelInfo, save_tensors
from tcgan.system.storage import check_new
from tcgan.system.text import printable


@dataclass(frozen=True)
class Imported:
    """The model file that an import wrote."""

    path: Path
    family: str
    resolution: int | str
    classes: list[str]


def _read(source: str, flags: str | None) -> ForeignModel:
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() != ".pkl":
        if "time_embed.0.weight" in (weights := read_weights(path)):
            return openai.convert(weights, path, flags)
        raise InputError(f"{path} is not one of OpenAI's U-Nets.", "For a diffusers model, name its whole folder.")
    if flags is not None:
        raise InputError("--flags is for OpenAI's checkpoints.", "Leave it out.")
    if path.is_file():
        return stylegan.read(path)
    if path.is_dir():
        return from_diffusers.read(path, path.resolve().name)
    # A mistyped path must not be sent to the hub.
    is_a_name = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", source) and path.suffix not in (".pkl", ".pt", ".safetensors")
    if not is_a_name or path.parent.exists():
        raise InputError(
            f"{path} does not exist.", "Name a file, a folder, or a hub model such as google/ddpm-cat-256."
        )
    return from_diffusers.read(from_diffusers.download(source), source)


def import_model(source: str, out: Path, flags: str | None, class_names: list[str] | None) -> Imported:
    out = out if out.suffix == ".safetensors" else out.with_name(f"{out.name}.safetensors")
    check_new(out)
    foreign = _read(source, flags)
    classes = list(map(printable, class_names)) if class_names else list(map(str, range(foreign.classes)))
    if len(set(classes)) != len(classes) or len(classes) != foreign.classes:
        raise InputError(f"The model has {foreign.classes} classes.", "Give as many different names, in its order.")
    data = {"resolution": foreign.resolution, "labels": "classes" if classes else "none"}
    description = {
        "recipe": recipes.build(foreign.recipe | {"data": data}, source),
        "resolution": foreign.resolution,
        "channels": foreign.channels,
        "classes": classes,
        "class_sizes": [1] * len(classes),  # unknown, so they are drawn equally often
        "kimg": 0,
        "dataset_fingerprint": "",
        "pretrained": [printable(foreign.credit)],
    }
    info = recipes.validate(ModelInfo, description, source)
    check_weights(foreign.weights, info, source)
    save_tensors(out, {name: tensor.float().clone() for name, tensor in foreign.weights.items()}, info, "model")
    return Imported(out, info.recipe.family, info.resolution, classes)
