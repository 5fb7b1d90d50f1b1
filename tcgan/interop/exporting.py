"""Models and datasets in other tools' formats, each with a card."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tcgan.data.dataset import Dataset, is_dataset
from tcgan.errors import InputError
from tcgan.interop import to_diffusers, to_onnx
from tcgan.interop.cards import dataset_card, model_card
from tcgan.metrics.features import in_batches
from tcgan.models.family import GUIDE
from tcgan.models.gan.interfaces import BaseGenerator
from tcgan.models.loading import load_network
from tcgan.runs.model_file import ModelInfo, load_tensors, save_tensors
from tcgan.runs.run import find_model
from tcgan.system import progress
from tcgan.system.grids import png_bytes
from tcgan.system.pixels import to_image
from tcgan.system.storage import check_new, is_vacant, publishing, replacing
from tcgan.system.threads import in_threads

_CARD = "README.md"


@dataclass(frozen=True)
class Exported:
    """Where an export and its card are."""

    path: Path
    card: Path


def export(source: Path | None, kind: Literal["tcgan", "onnx", "diffusers", "stylegan"], out: Path) -> Exported:
    if kind == "stylegan":
        if not source or not is_dataset(source):
            raise InputError("--format stylegan takes a prepared dataset.", "Name one that tcgan prepare wrote.")
        return _dataset_zip(Dataset(source), out)
    path, run = find_model(source)
    network, info = load_network(path)
    name = run.name if run else path.stem
    if kind == "tcgan" and info.recipe.DRAWS_IMAGES:
        return _model_file(path, model_card(name, info, run, _usage(out.name, info)), out)
    if kind == "onnx" and isinstance(network, BaseGenerator):
        card = _card_beside(out)
        with replacing(out) as draft:
            to_onnx.write(network, info, draft)
        card.write_text(model_card(name, info, run, to_onnx.usage(network, info, out.name)), encoding="utf-8")
        return Exported(out, card)
    if kind == "diffusers" and isinstance(network, to_diffusers.Denoiser):
        if not is_vacant(out):
            check_new(out)
        guide = load_network(path, GUIDE)[0] if info.recipe.stores_guide else None
        with publishing(out, to_diffusers.INDEX) as draft:
            usage = to_diffusers.write(network, guide, info, draft, out.resolve().name)
            (draft / _CARD).write_text(model_card(name, info, run, usage), encoding="utf-8")
        return Exported(out, out / _CARD)
    raise InputError(
        f"This {info.recipe.NOUN} cannot be exported as {kind}.",
        "Use --format onnx for a GAN, and --format diffusers for a diffusion model with a built-in U-Net.",
    )


def _usage(file: str, info: ModelInfo) -> str:
    plugins = [f"tcgan.load_plugin({name!r})" for name in info.plugins]
    return "\n".join(["import tcgan", "", *plugins, f'tcgan.load({file!r}).generate(1)[0].save("sample.png")'])


def _model_file(path: Path, text: str, out: Path) -> Exported:
    """Copy a snapshot. Its card goes into its header, so that the two cannot be parted, and also beside it."""
    if out.suffix != ".safetensors":
        raise InputError("A model's file ends in .safetensors.", f"Use --out {out.with_suffix('.safetensors')}.")
    card = _card_beside(out)
    save_tensors(out, *load_tensors(path, ModelInfo, "model"), "model", {"tcgan.card": text})
    card.write_text(text, encoding="utf-8")
    return Exported(out, card)


def _card_beside(out: Path) -> Path:
    check_new(out, card := out.with_name(f"{out.name}.md"))
    return card


def _dataset_zip(dataset: Dataset, out: Path) -> Exported:
    card = _card_beside(out)
    manifest = dataset.manifest
    if manifest.extra == "mask":
        raise InputError("A StyleGAN zip has no place for masks.", "Prepare the images with --masks drop.")
    names = [f"{number // 1000:05}/img{number:08}.png" for number in range(manifest.images)]
    labels = list(zip(names, dataset.classes().tolist(), strict=True)) if manifest.classes else None
    images = (image for batch in in_batches(dataset.pixels()) for image in batch)
    with (
        replacing(out) as draft,
        zipfile.ZipFile(draft, "w") as archive,
        progress.task("Writing", len(names)) as update,
    ):
        for done, data in enumerate(in_threads(lambda image: png_bytes(to_image(image, manifest.extra)), images, 32)):
            archive.writestr(names[done], data)
            update(done + 1)
        archive.writestr("dataset.json", json.dumps({"labels": labels, "class_names": list(manifest.classes)}))
    card.write_text(dataset_card(manifest), encoding="utf-8")
    return Exported(out, card)
