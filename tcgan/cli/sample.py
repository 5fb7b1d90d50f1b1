"""The options and output of `tcgan sample`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal


def sample(
    model: options.Model = None,
    out: Annotated[Path | None, typer.Option(help="Where to write. Default: a new folder under samples/.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Images in all, at the classes' frequencies.")] = None,
    per_class: Annotated[int | None, typer.Option(min=1, help="Images of each class. Default: 10.")] = None,
    top_up: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Fill each class up to N images, leaving out copies.")
    ] = None,
    real: Annotated[Path | None, typer.Option(help="The images to top up. Default: the model's own dataset.")] = None,
    training: options.Training = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME…", help="Only these classes or clusters.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="The first seed. Only --per-class gives the classes the same seeds.")
    ] = 0,
    noise: Annotated[
        Literal["random", "const"] | None, typer.Option(help="A GAN's per-pixel noise. Default: random.")
    ] = None,
    truncation: Annotated[
        float | None, typer.Option(metavar="PSI", help="Below 1, trade a GAN's variety for typicality.")
    ] = None,
    between: Annotated[
        Literal["latents", "classes"] | None,
        typer.Option("--interpolate", help="Instead, walk through --count seeds, or through the classes."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace samples of another model, or other options.")
    ] = False,
    keep_copies: Annotated[
        bool, typer.Option("--keep-copies", help="Do not pass over seeds that give copies of training images.")
    ] = False,
    boxes: Annotated[
        Literal["yolo", "coco"] | None,
        typer.Option(help="For a model with masks, also write their boxes in this form."),
    ] = None,
    sampler: options.Sampler = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    autoguidance: options.Autoguidance = None,
    decoder: options.Decoder = None,
    processes: options.Processes = None,
    plugins: options.Plugins = None,
    as_json: terminal.Json = False,
) -> None:
    """Draw images from a model, as PNG files and a grid."""
    with terminal.reporting(processes, plugins):
        result = api.generate(
            model,
            out=out,
            count=count,
            per_class=per_class,
            top_up=top_up,
            real=real,
            training=training,
            overwrite=overwrite,
            keep_copies=keep_copies,
            boxes=boxes,
            classes=classes or (),
            seed=seed,
            interpolate=between,
            noise=noise,
            truncation=truncation,
            sampler=sampler,
            steps=steps,
            guidance=guidance,
            autoguidance=autoguidance,
            decoder=decoder,
        )
    if as_json:
        terminal.print_json(asdict(result))
    elif between:
        terminal.print_lines(f"Strip: {result.grid}", f"Animation: {result.animation}")
    else:
        terminal.print_lines(f"{result.images:,} images: {result.path}", f"Grid: {result.grid}")
