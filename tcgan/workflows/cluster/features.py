"""The features that are clustered: raw pixels, a pretrained network, or an encoder that tcgan trained."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tcgan.config.schema.common import Cluster
from tcgan.data.dataset import Manifest
from tcgan.errors import InputError
from tcgan.metrics.networks import Extractor, load_extractor, timm_extractor
from tcgan.models.families import family_of
from tcgan.models.loading import load_network
from tcgan.runs.run import find_model, is_run
from tcgan.system.storage import file_digest
from tcgan.system.torch_file import read_torch_file

TRAINABLE = ("moco", "simclr")

_MOCO_V3_PREFIX = "module.base_encoder."
_MOCO_V3_CREDIT = "MoCo-v3's ViT-B (licence: CC BY-NC 4.0)"
_LARGEST_PIXEL_FEATURES = 32
_DINOV2_FOR_SMALL_IMAGES = 112


def ready_made(config: Cluster, settings: Mapping[str, Any], manifest: Manifest) -> Extractor:
    """The extractor of an encoder that needs no training. `settings` are for one from a plug-in."""
    name = config.encoder
    if config.checkpoint:
        return moco_v3(Path(config.checkpoint))
    if is_run(Path(name)) or Path(name).is_file():
        return trained(find_model(Path(name))[0], manifest)
    if name == "pixels":
        size = min(manifest.shape.short_side, _LARGEST_PIXEL_FEATURES)
        return replace(load_extractor(name), weights="raw", size=size, network=lambda images: images / 255)
    # Enlarging small images further costs four times as much, and shows the network nothing more.
    is_small = name == "dinov2" and manifest.shape.short_side <= _DINOV2_FOR_SMALL_IMAGES
    return load_extractor(name, _DINOV2_FOR_SMALL_IMAGES if is_small else None, settings)


def trained(path: Path, manifest: Manifest) -> Extractor:
    network, info = load_network(path)
    extractor = family_of(info).extractor(network, info)
    if manifest.shape.colours > info.shape.colours:
        raise InputError(f"{path} was trained on grey images, and these have colour.", "Train an encoder on these.")
    return replace(extractor, weights=file_digest(path))


def moco_v3(path: Path) -> Extractor:
    import timm

    remedy = "Give vit-b-300ep.pth.tar, the pretrained ViT-B of facebookresearch/moco-v3."
    try:
        saved = read_torch_file(path)["state_dict"]
        weights = {
            name.removeprefix(_MOCO_V3_PREFIX): tensor
            for name, tensor in saved.items()
            if name.startswith(_MOCO_V3_PREFIX) and not name.startswith(f"{_MOCO_V3_PREFIX}head.")
        }
    except pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, AttributeError, ValueError:
        raise InputError(f"{path} is not a MoCo-v3 checkpoint of plain weights.", remedy) from None
    # This tag has ImageNet's normalisation, as MoCo-v3 does; its own weights are not loaded.
    network = timm.create_model("vit_base_patch16_224.dino", num_classes=0)
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        raise InputError(f"The weights in {path} are not those of a MoCo-v3 ViT-B/16.", remedy) from None
    return replace(
        timm_extractor("moco-v3", network, 224, "bicubic"), weights=file_digest(path), credit=_MOCO_V3_CREDIT
    )
