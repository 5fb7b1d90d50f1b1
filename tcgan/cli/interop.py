"""The options and output of `tcgan import` and `tcgan export`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal


def import_model(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A StyleGAN2 .pkl, one of OpenAI's .pt files, or a diffusers folder or hub name."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The .safetensors file to write.")],
    flags: Annotated[
        str | None, typer.Option(help="An OpenAI checkpoint's model and diffusion flags, unless they released it.")
    ] = None,
    names: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME…", help="The classes' names, in order.")
    ] = None,
    as_json: terminal.Json = False,
) -> None:
    """Convert another tool's model, without running any code in it."""
    with terminal.reporting():
        result = api.import_model(source, out, flags=flags, class_names=names or ())
    if as_json:
        terminal.print_json(asdict(result))
    else:
        terminal.print_lines(
            f"A {result.family} model of {result.resolution} px, with {len(result.classes) or 'no'} classes.",
            f"Next: tcgan sample {shlex.quote(str(result.path))}",
        )


def export(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[MODEL]", help="A run, a model file or a prepared dataset. Default: the newest run."),
    ] = None,
    *,
    kind: Annotated[
        Literal["tcgan", "onnx", "diffusers", "stylegan"],
        typer.Option(
            "--format",
            help="tcgan for any model, onnx for a GAN, diffusers for a diffusion model, stylegan for a dataset.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The file or folder to write.")],
    plugins: options.Plugins = None,
    as_json: terminal.Json = False,
) -> None:
    """Write a model or a dataset to hand to someone or to another tool, with a card that describes it."""
    with terminal.reporting(plugins=plugins):
        result = api.export(source, kind, out)
    if as_json:
        terminal.print_json(asdict(result))
    else:
        terminal.print_lines(f"Export: {result.path}", f"Card, with how to use it: {result.card}")
