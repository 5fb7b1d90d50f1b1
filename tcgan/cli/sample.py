"""The options and output of `tcgan sample`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.config.recipe import given
from tcgan.config.sampling import VideoFormat


def _in(panel: str) -> Any:
    return partial(typer.Option, rich_help_panel=panel)


_from_pictures = _in("From pictures")
_overview = _in("Mixing and animation")
_filling = _in("For a classifier")


def sample(
    model: options.Model = None,
    out: Annotated[Path | None, typer.Option(help="Where to write. Default: a new folder under samples/.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Images in all, at the classes' frequencies.")] = None,
    per_class: Annotated[int | None, typer.Option(min=1, help="Images of each class. Default: 10.")] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME…", help="Only these classes or clusters.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="The first seed. Only --per-class gives the classes the same seeds.")
    ] = 0,
    seeds: Annotated[list[int] | None, typer.Option(metavar="N…", help="Just these seeds, in each class.")] = None,
    like: Annotated[
        list[Path] | None, _from_pictures(metavar="IMAGE…", help="Draw variations of these; --count is then for each.")
    ] = None,
    strength: options.Strength = None,
    mask: Annotated[Path | None, _from_pictures(help="Redraw only where this is white. For diffusion models.")] = None,
    blend: Annotated[bool, _from_pictures("--blend", help="Vary the pictures' blend, rather than each.")] = False,
    mix_styles: Annotated[
        bool, _overview("--mix-styles", help="Instead, a GAN's grid of each seed's layout in each other's colours.")
    ] = False,
    crossover: Annotated[
        float | None, _overview(help="The share of the layers that follow a row's seed. Default: 0.5.")
    ] = None,
    interpolate: Annotated[
        Literal["latents", "classes"] | None, _overview(help="Instead, walk through the seeds, or through the classes.")
    ] = None,
    video: Annotated[VideoFormat | None, _overview(help="The walk's format. Default: gif.")] = None,
    seconds: Annotated[float | None, _overview(help="Its length. Default: 1.2 for each stop.")] = None,
    fps: Annotated[int | None, _overview(help="Its frames a second. Default: 20.")] = None,
    size: Annotated[int | None, _overview(metavar="PX", help="The longer side of each picture in it.")] = None,
    top_up: Annotated[
        int | None, _filling(min=1, metavar="N", help="Fill each class up to N images, leaving out copies.")
    ] = None,
    method: options.Method = None,
    reject: options.Reject = False,
    real: Annotated[Path | None, _filling(help="The images to top up. Default: the model's own dataset.")] = None,
    boxes: Annotated[
        Literal["yolo", "coco"] | None, _filling(help="For a model with masks, also write their boxes in this form.")
    ] = None,
    training: options.Training = None,
    keep_copies: Annotated[
        bool, typer.Option("--keep-copies", help="Do not pass over seeds that give copies of training images.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace samples of another model, or other options.")
    ] = False,
    raw_weights: Annotated[
        bool, typer.Option("--raw-weights", help="Draw with a run's newest weights, rather than with their average.")
    ] = False,
    noise: Annotated[
        Literal["random", "const"] | None, typer.Option(help="A GAN's per-pixel noise. Default: random.")
    ] = None,
    truncation: Annotated[
        float | None, typer.Option(metavar="PSI", help="Below 1, trade a GAN's variety for typicality.")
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
    # Every other option has its name in the API.
    asked = {name: value for name, value in locals().items() if name not in ("processes", "plugins", "as_json")}
    with terminal.reporting(processes, plugins):
        result = api.generate(**given(**asked))
    if as_json:
        terminal.print_json(asdict(result))
    elif interpolate:
        terminal.print_lines(f"Strip: {result.grid}", f"Animation: {result.animation}")
    elif mix_styles:
        terminal.print_lines(f"Grid: {result.grid}")
    else:
        terminal.print_lines(f"{result.images:,} images: {result.path}", f"Grid: {result.grid}")
        if variations := result.variations_of_training_images:
            terminal.print_lines(
                f"{variations:,} are variations of training images, so share them only as you would those."
            )
