from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.report.tables import tables_of
from tcgan.runs import Evaluation, all_runs
from tcgan.schema.common import Metric
from tcgan.study import is_study
from tcgan.text import number


def evaluate(
    model: options.Model = None,
    metrics: Annotated[
        list[Metric] | None, typer.Option("--metric", help="One or more. Default: fid kid variety accuracy copies.")
    ] = None,
    features: Annotated[
        str | None,
        typer.Option(help="inception, inception-tv, vgg16, dinov2, resnet18, a timm model, or pixels (no download)."),
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Default: 50,000, or 1,000 on a CPU; all of --fake.")] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Also score each class by itself.")] = False,
    real: Annotated[Path | None, typer.Option(help="Real images. Default: the model's own dataset.")] = None,
    fake: Annotated[Path | None, typer.Option(help="Score these images instead of a model.")] = None,
    split: Annotated[
        Literal["train", "heldout"] | None, typer.Option(help="Which of the real images. Default: train.")
    ] = None,
    resize: Annotated[Literal["paper", "clean"], typer.Option(help="The papers' resizing, or clean-fid's.")] = "paper",
    seed: Annotated[int, typer.Option(min=0, help="Seed of the samples and of KID's subsets.")] = 0,
    top_up: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Instead, say whether filling each class up to N helps a classifier."),
    ] = None,
    sampler: options.Sampler = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    autoguidance: options.Autoguidance = None,
    processes: options.Processes = None,
    as_json: terminal.Json = False,
) -> None:
    """Score a model, or any images, against real images."""
    with terminal.reporting(processes):
        score = partial(
            api.evaluate,
            metrics=metrics,
            features=features,
            samples=samples,
            per_class=per_class or None,
            real=real,
            fake=fake,
            split=split,
            resize=resize,
            seed=seed,
            top_up=top_up,
            sampler=sampler,
            steps=steps,
            guidance=guidance,
            autoguidance=autoguidance,
        )
        study = model if model and is_study(model) else None
        results = [score(run.path) for run in all_runs(study) if run.is_finished] if study else [score(model)]
    documents = [result.model_dump(exclude={"format_version"}) for result in results]
    if as_json:
        terminal.print_json({"runs": documents} if study else documents[0])
    elif study:
        terminal.print_tables(tables_of(study))
    else:
        _print(results[0])


def _print(result: Evaluation) -> None:
    if result.per_class:
        columns = [name for name in next(iter(result.per_class.values())) if name != "kid_stderr"]
        rows = [[name, *(number(row[column]) for column in columns)] for name, row in result.per_class.items()]
        terminal.print_table(["class", *columns], rows)
        terminal.print_lines("")
    scores = [(name, number(value, 4), result.networks[name]) for name, value in result.scores.items()]
    terminal.print_table(["score", "value", "network"], scores)
    protocol = result.protocol
    terminal.print_lines(
        f"{protocol['counts']['fake']:,} samples, {protocol['counts']['real']:,} real images ({protocol['split']}), "
        f"seed {protocol['seed']}. Compare only with scores of the same network, resizing and counts."
    )
