"""The options and output of `tcgan train`, `tcgan train-gan`, `tcgan train-dm` and `tcgan resume`."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.config.recipe import Table, as_table, as_toml, given, parse_setting
from tcgan.config.request import Request
from tcgan.config.schema import Recipe
from tcgan.errors import InputError
from tcgan.report.tables import tables_of

if TYPE_CHECKING:
    from tcgan.workflows.train.one_run import Trained

Out = Annotated[Path | None, typer.Option(help="The run's folder. Default: one under runs/.")]
Labels = Annotated[str | None, typer.Option(help="`classes`, `none`, `clusters`, a label set's name, or a CSV file.")]
Seed = Annotated[int | None, typer.Option(help="Seed of the weights and of training.")]
Mirror = Annotated[bool | None, typer.Option("--mirror/--no-mirror", help="Also train on left-right flips.")]
Init = Annotated[Path | None, typer.Option(metavar="MODEL", help="Start from this run or model file.")]


def _common_settings(labels: str | None, resolution: str | None, mirror: bool | None, seed: int | None) -> Table:
    return given(**{"data.labels": labels, "data.resolution": resolution, "data.mirror": mirror, "seed": seed})


def train_best(
    data: options.Data = None,
    minutes: Annotated[float | None, typer.Option(help="Budget in minutes. Default: 10.")] = None,
    out: Out = None,
    labels: Labels = None,
    resolution: options.Resolution = None,
    seed: Seed = None,
    mirror: Mirror = None,
    init: Init = None,
    processes: options.Processes = None,
    as_json: terminal.Json = False,
) -> None:
    """Train the kind of model that suits the images, at a size that suits the device. The same command resumes it."""
    with terminal.reporting(processes):
        settings = _common_settings(labels, resolution, mirror, seed)
        result = api.train(data, family="auto", out=out, minutes=minutes, init=init, settings=settings)
    _print_result(result, as_json)


def command_for(family: str) -> Callable[..., None]:
    def train(
        data: options.Data = None,
        recipe: options.Recipe = None,
        variant: Annotated[
            str | None, typer.Option(help="Only this variant of the recipe, or this row or column.")
        ] = None,
        out: Out = None,
        kimg: options.Kimg = None,
        minutes: options.Minutes = None,
        labels: Labels = None,
        resolution: options.Resolution = None,
        seed: Seed = None,
        mirror: Mirror = None,
        init: Init = None,
        freeze: Annotated[
            int | None, typer.Option(min=0, metavar="N", help="With --init, keep the discriminator's first N blocks.")
        ] = None,
        processes: options.Processes = None,
        track: Annotated[
            list[str] | None, typer.Option(metavar="NAME", help="Also log to tensorboard, wandb or mlflow.")
        ] = None,
        settings: options.Settings = None,
        plugins: options.Plugins = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the resolved recipe, and stop.")] = False,
        as_json: terminal.Json = False,
    ) -> None:
        with terminal.reporting(processes, plugins):
            flags = _common_settings(labels, resolution, mirror, seed)
            flags |= {"train.trackers": track, "optimizer.frozen_blocks": freeze}
            if freeze is not None and not init:
                raise InputError("--freeze is for a GAN that starts from --init.", "Leave it out.")
            asked = given(**flags) | dict(map(parse_setting, settings or []))
            what: dict[str, Any] = {"family": family, "recipe": recipe, "variant": variant, "init": init}
            run = api.dry_run if dry_run else api.train
            result = run(data, **what, out=out, kimg=kimg, minutes=minutes, settings=asked)
        if isinstance(result, list):
            _print_recipes(result, as_json)
        else:
            _print_result(result, as_json)

    return train


def resume(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run's folder. Default: the newest run under runs/.")
    ] = None,
    kimg: Annotated[float | None, typer.Option(help="Add this many thousands of images to its length.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Add this many minutes to its length.")] = None,
    processes: options.Processes = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change how it is computed or scored, such as train.precision."
        ),
    ] = None,
    plugins: options.Plugins = None,
    as_json: terminal.Json = False,
) -> None:
    """Go on with a run: to its end, or further. Its schedules stay as they are."""
    with terminal.reporting(processes, plugins):
        result = api.resume(run, kimg=kimg, minutes=minutes, settings=dict(map(parse_setting, settings or [])))
    _print_result(result, as_json)


def _print_result(result: Trained, as_json: bool) -> None:
    if as_json:
        terminal.print_json(asdict(result))
    elif result.study:
        terminal.print_tables(tables_of(result.study))
        terminal.print_lines(f"Runs: {result.study}", f"Report: {result.report}")
    else:
        terminal.print_lines(f"Trained for {result.kimg:g} kimg, at {result.images_per_second or 0:,.1f} images/s.")
        terminal.print_verdict(result.verdict.warnings.values(), result.verdict.remarks)
        terminal.print_lines(
            f"Run: {result.run}",
            f"Best snapshot: {result.best}",
            f"Report: {result.report}",
            "Next: tcgan sample, and tcgan eval",
        )


def _print_recipes(runs: list[tuple[Request, Recipe]], as_json: bool) -> None:
    if as_json:
        terminal.print_json({"runs": [as_table(recipe) | given(variant=run.variant) for run, recipe in runs]})
        return
    for run, recipe in runs:
        terminal.print_lines(*([f"# {run.out}"] if len(runs) > 1 else []), as_toml(recipe))
