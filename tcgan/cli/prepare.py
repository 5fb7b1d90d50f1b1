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
            help="A folder, a zip, a tar, arrays, a Parquet file, or one of demo, food101, cub, animalface, "
            "carnivores, carnivores-all, cifar10, cifar100, celeba, bedroom and imagenet.",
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
            help="A CSV or JSONL file of files and labels, a dataset.json, or `none`. Default: the folders.",
            show_default=False,
        ),
    ] = "classes",
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column, or the array, that holds the labels.")
    ] = None,
    class_names: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME…", help="Keep only these classes.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Keep only matching files or folders. Repeat it for more."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out matching files or folders. Repeat it for more."),
    ] = None,
    splits: Annotated[
        Literal["auto", "none"], typer.Option(help="`none` takes folders such as train/ and test/ for classes.")
    ] = "auto",
    masks: Annotated[
        str,
        typer.Option(
            metavar="auto|drop|none|FOLDER",
            help="Pair masks with their photographs, leave them out, see none, or find them in this folder.",
        ),
    ] = "auto",
    patches: Annotated[
        int | None,
        typer.Option(help="Cut this many patches from each image, at its own scale. Default: 1 with masks, or else 0."),
    ] = None,
    fit: Annotated[Literal["crop", "pad"], typer.Option(help="How an image is brought to the shape.")] = "crop",
    resample: Annotated[
        Literal["lanczos", "nearest"], typer.Option(help="How it is resized; `nearest` keeps pixel art sharp.")
    ] = "lanczos",
    background: Annotated[
        str | None, typer.Option(metavar="COLOUR", help="Put transparent images on this colour, and pad with it.")
    ] = None,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="BLACK WHITE", help="For images of more than 8 bits. Default: found from the set."),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="That of a zip's names, where they are not UTF-8.")] = None,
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
            label_column=label_column,
            class_names=class_names or (),
            include=include or (),
            exclude=exclude or (),
            splits=splits,
            masks=masks,
            patches=patches,
            fit=fit,
            resample=resample,
            background=background,
            window=window,
            encoding=encoding,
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
        f"{manifest.images:,} {manifest.shape.describe(manifest.extra)}; "
        f"{manifest.held_out:,} held out, {len(manifest.skipped):,} skipped.",
        f"Classes: {listing((f'{name} ({size:,})' for name, size in manifest.classes.items()), 40) or 'none'}",
        f"Dataset: {dataset.path}",
        f"Contact sheet: {sheet}",
    )
