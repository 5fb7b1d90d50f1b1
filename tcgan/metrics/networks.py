"""The networks that turn images into features, each with the resizing that belongs to it."""

import hashlib
import logging
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from tcgan.config import registry
from tcgan.config.recipe import validate
from tcgan.config.shape import colours_among
from tcgan.errors import InputError, UnavailableError
from tcgan.system.device import device, seeded
from tcgan.system.download import Remote, fetch
from tcgan.system.memory import in_halves
from tcgan.system.memory_format import laid_out, placed
from tcgan.system.storage import digest
from tcgan.system.text import first_line, suggest
from tcgan.system.torch_file import read_torch_file

log = logging.getLogger(__name__)

STANDARD = "inception"
_TF1 = "tf1-bilinear"
_CLEAN = "clean-bicubic"
_TIMM_PRESETS = {
    "inception-tv": ("inception_v3.tv_in1k", 299, _TF1),
    "vgg16": ("vgg16.tv_in1k", 224, "bilinear"),
    "dinov2": ("vit_small_patch14_dinov2.lvd142m", 224, "bicubic"),
    "resnet18": ("resnet18.a1_in1k", 96, "bicubic"),
}
NAMES = [STANDARD, *_TIMM_PRESETS, "pixels"]


@dataclass(frozen=True)
class Extractor:
    """A feature network, with the resizing that belongs to it."""

    name: str
    weights: str
    size: int
    method: str
    network: Callable[[Tensor], Tensor]  # of float images (N, C, size, size) from 0 to 255
    classifier: Tensor | None = field(default=None, compare=False)  # from features to class scores
    credit: str = ""  # of pretrained weights

    @property
    def protocol(self) -> dict[str, str]:
        return {"network": self.name, "weights": self.weights, "resizing": f"{self.method} to {self.size} px"}

    def with_clean_resizing(self) -> Extractor:
        return replace(self, method=_CLEAN)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Compute float32 features (N, D), on the CPU, of uint8 images (N, H, W, C)."""
        return in_halves(self._features, images[..., : colours_among(images.shape[3])])

    def _features(self, colours: Tensor) -> Tensor:
        images = resize(colours.to(device()).permute(0, 3, 1, 2).float(), self.size, self.method)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return self.network(laid_out(images)).flatten(1).cpu()


def resize(images: Tensor, size: int, method: str) -> Tensor:
    if method == "area":
        return F.adaptive_avg_pool2d(images, size)
    if method == _CLEAN:  # with antialiasing torch uses Pillow's filter, as clean-fid does
        return F.interpolate(images, size, mode="bicubic", antialias=True).clamp_(0, 255)
    if method != _TF1:
        return F.interpolate(images, size, mode=method, antialias=max(images.shape[2:]) > size).clamp_(0, 255)
    down, across = (_tf1_weights(side, size).to(images) for side in images.shape[2:])
    return down @ images.contiguous() @ across.t()


def _tf1_weights(side: int, size: int) -> Tensor:
    """TensorFlow 1 aligns the first pixels, not the pixels' centres or corners, and never smooths."""
    positions = (torch.arange(size, dtype=torch.float64) * side / size).clamp(max=side - 1)
    return (1 - (positions[:, None] - torch.arange(side)).abs()).clamp(min=0)


def load_extractor(name: str, size: int | None = None, settings: Mapping[str, Any] | None = None) -> Extractor:
    """The feature network of this name. `settings` are for one from a plug-in."""
    if entry := registry.find("features", name):
        return _from_plugin(name, entry, settings or {})
    if name == "pixels":
        # Grey counts as three equal channels, so grey and colour sets can be compared.
        return Extractor(name, "none", 16, "area", lambda images: images.expand(-1, 3, -1, -1) / 255)
    with warnings.catch_warnings(action="ignore"):
        return _standard_inception() if name == STANDARD else _from_timm(name, size)


def _from_plugin(name: str, entry: registry.Entry, table: Mapping[str, Any]) -> Extractor:
    if name in NAMES:
        raise InputError(f"{entry.source} names its features {name}, like tcgan's own.", "Rename them.")
    settings = validate(entry.settings, table, "The recipe", f"features.{name}.")
    with seeded("features"):
        network = entry.factory(settings).eval().requires_grad_(False)
    if not isinstance(getattr(network, "size", None), int):
        raise InputError(f"The feature network {name} has no size.", "Set self.size to the side of its input.")
    # Features are cached, and scores compared, under this; so it changes with the code, the settings and the weights.
    state = safetensors.torch.save({key: value.contiguous().clone() for key, value in network.state_dict().items()})
    identity = digest([entry.source_digest, settings.model_dump(mode="json"), hashlib.sha256(state).hexdigest()])
    network.to(device())
    return Extractor(
        name,
        f"plug-in {identity[:16]}",
        network.size,
        "bicubic",
        lambda images: network(images.expand(-1, 3, -1, -1).contiguous() / 127.5 - 1).float(),
    )


def standard_or_nearest() -> Extractor:
    """Load the standard Inception, or torchvision's where that cannot be had."""
    try:
        return load_extractor(STANDARD)
    except UnavailableError as error:
        log.warning("Without the standard Inception weights, this uses inception-tv, whose fd is not FID.\n%s", error)
        return load_extractor("inception-tv")


def _for_inference(network: nn.Module) -> nn.Module:
    return placed(network.eval().requires_grad_(False), device())


def fold_norms(network: nn.Module) -> nn.Module:
    """Merge each batch norm into the convolution that is declared, and in these networks applied, just before it."""
    for module in list(network.eval().modules()):
        for (first, convolution), (second, norm) in pairwise(list(module.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, fuse_conv_bn_eval(convolution, norm))
                setattr(module, second, getattr(norm, "act", nn.Identity()))
    return network


def _standard_inception() -> Extractor:
    from cleanfid.inception_pytorch import FID_WEIGHTS_URL, InceptionV3

    # clean-fid reads this file from torch's hub folder without any check, so it is checked here first.
    checksum = "sha256:" + Path(FID_WEIGHTS_URL).stem.rpartition("-")[2]
    path = fetch(Remote(FID_WEIGHTS_URL, checksum), Path(torch.hub.get_dir()) / "checkpoints")
    try:
        classifier = read_torch_file(path)["fc.weight"]
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than weights.", "Delete it, so that it is downloaded again.") from None
    network = _for_inference(fold_norms(InceptionV3(resize_input=False, normalize_input=False)))
    return Extractor(
        STANDARD,
        path.stem,
        299,
        _TF1,
        lambda images: network((images.expand(-1, 3, -1, -1) - 128) / 128)[0],
        classifier,
    )


def _from_timm(name: str, size: int | None) -> Extractor:
    import timm

    weights, usual_size, method = _TIMM_PRESETS.get(name, (name.removeprefix("timm/"), None, "bicubic"))
    size = size or usual_size
    known = timm.list_pretrained()
    if not any(weights in (other, other.partition(".")[0]) for other in known):
        raise InputError(
            f"{name!r} is neither one of {', '.join(NAMES)} nor a timm model.",
            f"{suggest(name, NAMES + known)} If a plug-in defines it, add --plugin FILE.",
        )
    options: dict[str, Any] = {"img_size": size} if name == "dinov2" else {}
    network: Any = pretrained_timm(weights, **options)
    head = network.get_classifier()
    classifier = head.weight.detach() if isinstance(head, nn.Linear) else None
    network.reset_classifier(0)
    if name in _TIMM_PRESETS:
        fold_norms(network)
    return replace(timm_extractor(name, network, size, method), classifier=classifier)


def pretrained_timm(weights: str, **options: Any) -> nn.Module:
    import huggingface_hub as hub
    import timm

    config = timm.models.get_pretrained_cfg(weights)
    try:
        # Left to itself, the hub's client asks even for a file that it has, and retries for a minute when offline.
        if config and config.hf_hub_id and not config.hf_hub_filename and not config.custom_load:
            if isinstance(file := hub.try_to_load_from_cache(config.hf_hub_id, "model.safetensors"), str):
                options["pretrained_cfg_overlay"] = {"file": file}
            else:
                hub.get_hf_file_metadata(hub.hf_hub_url(config.hf_hub_id, "config.json"))
        return timm.create_model(weights, pretrained=True, **options)
    except Exception as error:  # the hub's client raises many kinds, none of them documented by timm
        reason = first_line(error).rstrip(".")
        raise UnavailableError(
            f"Could not get the weights of {weights} from huggingface.co: {reason}.",
            "Check the connection, or copy a filled Hugging Face cache here. `pixels` needs no download.",
        ) from None


def timm_extractor(name: str, network: nn.Module, size: int | None, method: str) -> Extractor:
    config: Any = network.pretrained_cfg
    mean, deviation = (255 * torch.tensor(config[key], device=device()).view(-1, 1, 1) for key in ("mean", "std"))
    network = _for_inference(network)
    weights = f"timm/{config['architecture']}.{config['tag']}"
    size = size or config["input_size"][-1]
    credit = f"{weights} (licence: {config.get('license') or 'see its page'})"
    return Extractor(name, weights, size, method, lambda x: network((x - mean) / deviation), credit=credit)
