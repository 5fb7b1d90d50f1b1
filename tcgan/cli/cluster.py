"""The options and output of `tcgan cluster`."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.config.recipe import parse_setting
from tcgan.system.text import listing


def cluster(
    data: options.Data = None,
    k: Annotated[str | None, typer.Option(metavar="N|auto", help="Number of clusters. Default: auto.")] = None,
    encoder: Annotated[
        str | None,
        typer.Option(help="dinov2 (the default), a timm model, moco, simclr, moco-v3, pixels, or an encoder's run."),
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(help="The file of moco-v3's weights.")] = None,
    recipe: options.Recipe = None,
    name: Annotated[str | None, typer.Option(help="The label set's name. Default: such as dinov2-k10.")] = None,
    resolution: options.Resolution = None,
    seed: Annotated[int | None, typer.Option(help="Seed of k-means, and of an encoder's training.")] = None,
    kimg: options.Kimg = None,
    minutes: options.Minutes = None,
    settings: options.Settings = None,
    processes: options.Processes = None,
    plugins: options.Plugins = None,
    as_json: terminal.Json = False,
) -> None:
    """Label a dataset's images by clustering their features. The budget and --set are for moco and simclr."""
    with terminal.reporting(processes, plugins):
        result = api.cluster(
            data,
            k=int(k) if k and k.isdecimal() else k,
            encoder=encoder,
            checkpoint=checkpoint,
            recipe=recipe,
            name=name,
            resolution=resolution,
            seed=seed,
            kimg=kimg,
            minutes=minutes,
            settings=dict(map(parse_setting, settings or [])),
        )
    if as_json:
        terminal.print_json(asdict(result))
        return
    if result.trials:
        rows = [(t["k"], t["smallest"], f"{t['agreement']:.2f}", "yes" if t["passes"] else "no") for t in result.trials]
        terminal.print_table(["k", "smallest cluster", "two seeds agree", "passes"], rows)
        terminal.print_lines("The largest k that passes is taken, or else 1.")
    terminal.print_lines(f"{len(result.sizes)} clusters, of sizes {listing(map(str, result.sizes), 20)}.")
    if result.scores:
        scores = ", ".join(f"{score} {value:.3f}" for score, value in result.scores.items())
        terminal.print_lines(f"Against the true classes: {scores}.")
    terminal.print_lines(
        f"Assignments: {result.assignments}",
        f"Contact sheet: {result.sheet}, and one for each cluster beside it",
        f"Next: tcgan train-dm {shlex.quote(str(result.dataset))} --labels {shlex.quote(result.name)}",
    )
