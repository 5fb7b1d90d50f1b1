"""The options and output of `tcgan prepare`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.system.text import listing


def prepare(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A folder, a zip, a tar, or one of demo, food101, cub, animalface, carnivores, carnivores-all, "
            "cifar10, cifar100, celeba, bedroom and imagenet.",
        ),
    ],
    copy: Annotated[
        Path | None, typer.Option("--from", help="A named dataset's archive or folder, instead of a download.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where to put it. Default: a folder under data/.")] = None,
    resolution: options.Resolution = None,
    classes: Annotated[int | None, typer.Option(min=1, help="Keep this many classes.")] = None,
    per_class: Annotated[int | None, typer.Option(min=1, help="Keep at most this many images a class.")] = None,
    labels: Annotated[
        str,
        typer.Option(
            metavar="FILE|none",
            help="A CSV file of files and labels, a dataset.json, or `none`. Default: the folders.",
            show_default=False,
        ),
    ] = "classes",
    fit: Annotated[Literal["crop", "pad"], typer.Option(help="How an image is made square.")] = "crop",
    holdout: Annotated[float | None, typer.Option(help="Share of each class to set aside for scoring.")] = None,
    groups: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN|FILE|none",
            help="Keep these groups on one side of the holdout, as twins are: a regular expression, or a CSV file.",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seed of the subset. Default: 0.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the dataset that is there.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if any file would be skipped or altered.")] = False,
    as_json: terminal.Json = False,
) -> None:
    """Turn images into a dataset that is ready to train on."""
    with terminal.reporting():
        dataset = api.prepare(
            source,
            out=out,
            copy=copy,
            resolution=resolution,
            classes=classes,
            per_class=per_class,
            labels=labels,
            fit=fit,
            holdout=holdout,
            groups=groups,
            seed=seed,
            overwrite=overwrite,
            strict=strict,
        )
    manifest = dataset.manifest
    sheet = dataset.sheet
    if as_json:
        contents = manifest.model_dump(exclude={"format_version", "origin", "created", "held_out_overlap"})
        contents["held_out_overlap"] = len(manifest.held_out_overlap)
        terminal.print_json({"path": dataset.path, "sheet": sheet, **contents})
        return
    terminal.print_lines(
        f"{manifest.images:,} {'grey' if manifest.channels == 1 else 'colour'} images of {manifest.resolution} px; "
        f"{manifest.held_out:,} held out, {len(manifest.skipped):,} skipped.",
        f"Classes: {listing((f'{name} ({size:,})' for name, size in manifest.classes.items()), 40) or 'none'}",
        f"Dataset: {dataset.path}",
        f"Contact sheet: {sheet}",
    )
