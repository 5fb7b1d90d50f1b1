from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tcgan.cli import options, terminal
from tcgan.recipe import as_table, as_toml, parse_setting
from tcgan.request import Request


def command_for(family: str) -> Callable[..., None]:
    def train(
        data: options.Data = None,
        recipe: options.Recipe = None,
        out: Annotated[Path | None, typer.Option(help="The run's folder. Default: one under runs/.")] = None,
        kimg: options.Kimg = None,
        minutes: options.Minutes = None,
        labels: Annotated[
            str | None, typer.Option(help="`classes`, `none`, `clusters`, or a label set's name.")
        ] = None,
        resolution: options.Resolution = None,
        seed: Annotated[int | None, typer.Option(help="Seed of the weights and of training.")] = None,
        mirror: Annotated[
            bool | None, typer.Option("--mirror/--no-mirror", help="Also train on left-right flips.")
        ] = None,
        settings: options.Settings = None,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the resolved recipe, and stop.")] = False,
        as_json: terminal.Json = False,
    ) -> None:
        with terminal.reporting():
            flags = {"data.labels": labels, "data.resolution": resolution, "data.mirror": mirror, "seed": seed}
            asked = options.given(**flags) | dict(map(parse_setting, settings or []))
            request = Request(family, data, recipe, out, kimg, minutes, asked)
            _ = request.draft  # a mistake shows before torch is imported
            from tcgan import pipeline

            if dry_run:
                resolved = pipeline.dry_run(request)
                terminal.print_json({"runs": [as_table(resolved)]}) if as_json else terminal.print_lines(
                    as_toml(resolved)
                )
                return
            result = pipeline.train(request)
        if as_json:
            terminal.print_json(asdict(result))
        else:
            terminal.print_lines(
                f"Trained for {result.kimg:g} kimg, at {result.images_per_second or 0:,.1f} images/s.",
                f"Run: {result.run}",
                f"Best snapshot: {result.best}",
                f"Report: {result.report}",
                "Next: tcgan sample, and tcgan eval",
            )

    return train
