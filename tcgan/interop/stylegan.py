"""The network pickles of StyleGAN2-ADA and transitional-cGAN, read without running the source code in them."""

import io
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tcgan.errors import InputError
from tcgan.interop.foreign import ForeignModel, Renames, renamed
from tcgan.runs.model_file import AUXILIARY
from tcgan.system.torch_file import TENSOR_BUILDERS, Builders, allowed_builder, read_old_format

_MOST_MODULES = 10_000
_UNUSED = re.compile(r"resample_filter|w_avg|^transition")


class _Table(dict[str, Any]):
    """Stands in for their EasyDict."""


def _dtype(code: Any, *flags: Any) -> np.dtype:
    if not isinstance(code, str) or np.dtype(code).kind not in "biuf":
        raise pickle.UnpicklingError(f"it asks for NumPy's type {code!r}")
    return np.dtype(code, *flags)


_ALLOWED: Builders = {
    **TENSOR_BUILDERS,
    ("torch_utils.persistence", "_reconstruct_persistent_obj"): lambda record: _Table(record["state"]),
    ("builtins", "set"): set,
    # The original unpickles these bytes without any limit.
    ("torch.storage", "_load_from_bytes"): lambda data: read_old_format(io.BytesIO(data)),
    ("numpy", "dtype"): _dtype,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: np.frombuffer(data, dtype.str).item(),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("dnnlib.tflib"):
            raise pickle.UnpicklingError("it is from the TensorFlow version; convert it with the authors' legacy.py")
        if (module, name) == ("dnnlib.util", "EasyDict"):
            return _Table
        return allowed_builder(_ALLOWED, module.replace("numpy._core", "numpy.core"), name)


def _modules(network: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    pending = [("", network)]
    for _ in range(_MOST_MODULES):
        if not pending:
            return
        prefix, module = pending.pop()
        yield prefix, module
        pending += [(f"{prefix}{name}.", child) for name, child in module["_modules"].items() if child is not None]
    raise ValueError("too many modules")


def _tensors(network: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        prefix + name: tensor
        for prefix, module in _modules(network)
        for name, tensor in [*module["_parameters"].items(), *module["_buffers"].items()]
        if tensor is not None
    }


def _level(match: re.Match[str]) -> int:
    return int(match[1]).bit_length() - 3


def generator_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renames: Renames = [
        (r"embed\.", "embedding."),
        (r"proj_embedd", "projection"),
        (r"fc0", "first"),
        (r"fc(\d+)", lambda match: f"rest.{int(match[1]) - 1}"),
        (r"b4\.const", "start"),
        (r"b(\d+)\.conv(\d)", lambda match: f"convs.{2 * _level(match) - 1 + int(match[2])}"),
        (r"b(\d+)\.torgb", lambda match: f"to_images.{_level(match)}"),
        (r"affine", "style"),
        (r"noise_const", "noise"),
    ]
    return {
        renamed(name, renames): tensor.flatten(1) if name.endswith("torgb.weight") else tensor
        for name, tensor in tensors.items()
        if not _UNUSED.search(name)
    }


def discriminator_weights(tensors: Mapping[str, Tensor], resolution: int, has_classes: bool) -> dict[str, Tensor]:
    renames: Renames = [
        (rf"b{resolution}\.fromrgb", "from_image"),
        (r"b4\.conv", "last_conv"),
        (r"b4\.fc", "features"),
        (r"b4\.out_uc", "plain_head"),
        (r"b4\.out(_c)?", "class_head" if has_classes else "plain_head"),
        (r"^b(\d+)\.", lambda match: f"blocks.{resolution.bit_length() - 3 - _level(match)}."),
        (r"conv0", "conv"),
        (r"conv1", "down"),
        (r"skip", "shortcut"),
        (r"mapping\.embed", "embedding"),
        (r"mapping\.fc", "label_mapping."),
    ]
    return {renamed(name, renames): tensor for name, tensor in tensors.items() if not _UNUSED.search(name)}


def read(path: Path) -> ForeignModel:
    remedy = "tcgan reads the network pickles of stylegan2-ada-pytorch and transitional-cGAN."
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return _converted(_Unpickler(file).load(), path)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is refused: {error}.", remedy) from None
    except OSError:
        raise
    except Exception as error:  # any pickle of allowed parts gets this far
        raise InputError(f"{path} does not hold a whole StyleGAN2 generator ({error!r}).", remedy) from None


def _converted(contents: Mapping[str, Any], path: Path) -> ForeignModel:
    generator = contents["G_ema"]
    parts = dict(_modules(generator))
    weights = generator_weights(_tensors(generator))
    resolution = int(generator["img_resolution"])
    classes = int(generator["c_dim"])
    top = parts[f"synthesis.b{resolution}.conv1."]
    is_stock = classes > 0 and "mapping.projection.weight" not in weights
    if top["activation"] != "lrelu" or not top["use_noise"]:
        raise ValueError("its layers are not the standard ones")
    model = {
        "conditioning": "stock" if is_stock else "transitional",
        "channel_base": resolution * len(top["_parameters"]["bias"]),
        "channel_max": len(weights["synthesis.start"]),
        "latent_dim": int(generator["w_dim"]),
        "mapping_layers": int(parts["mapping."]["num_layers"]),
        "mapping_lr_scale": float(parts["mapping.fc0."]["bias_gain"]),
        "clamp": float(top["conv_clamp"] or 0),
    }
    transition = weights.pop("mapping.transition", torch.ones(()))
    if classes and not is_stock:
        weights["mapping.transition"] = transition
    if critic := contents.get("D"):
        own = discriminator_weights(_tensors(critic), resolution, classes > 0)
        weights |= {f"discriminator{AUXILIARY}{name}": tensor for name, tensor in own.items()}
        if layers := sum(bool(re.fullmatch(r"label_mapping\.\d+\.bias", name)) for name in own):
            model["label_layers"] = layers
    recipe = {
        "family": "gan",
        "model": model,
        "transition": {"start_kimg": 0, "end_kimg": 0, "clip": float(transition)},
    }
    credit = f"{path.name} (its own terms apply; NVIDIA's published models are for non-commercial use)"
    return ForeignModel(recipe, resolution, int(generator["img_channels"]), classes, weights, credit)
