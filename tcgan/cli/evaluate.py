"""The options and output of `tcgan eval`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tcgan import api
from tcgan.cli import options, terminal
from tcgan.config.schema.common import Metric
from tcgan.runs.evaluation import Evaluation
from tcgan.runs.study import is_study
from tcgan.system.text import number

_COPIES_SHOWN = 5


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
    training: options.Training = None,
    split: Annotated[
        Literal["train", "heldout"] | None, typer.Option(help="Which of the real images. Default: train.")
    ] = None,
    resize: Annotated[Literal["paper", "clean"], typer.Option(help="The papers' resizing, or clean-fid's.")] = "paper",
    seed: Annotated[int, typer.Option(min=0, help="Seed of the samples and of KID's subsets.")] = 0,
    top_up: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Instead, say whether filling each class up to N helps a classifier."),
    ] = None,
    method: options.Method = None,
    strength: options.Strength = None,
    reject: options.Reject = False,
    sampler: options.Sampler = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    autoguidance: options.Autoguidance = None,
    decoder: options.Decoder = None,
    processes: options.Processes = None,
    plugins: options.Plugins = None,
    as_json: terminal.Json = False,
) -> None:
    """Score a model, or any images, against real images."""
    with terminal.reporting(processes, plugins):
        asked: dict[str, Any] = {
            "metrics": metrics,
            "features": features,
            "samples": samples,
            "per_class": per_class or None,
            "real": real,
            "fake": fake,
            "training": training,
            "split": split,
            "resize": resize,
            "seed": seed,
            "top_up": top_up,
            "method": method,
            "strength": strength,
            "reject": reject,
            "sampler": sampler,
            "steps": steps,
            "guidance": guidance,
            "autoguidance": autoguidance,
            "decoder": decoder,
        }
        result = api.evaluate_study(model, **asked) if model and is_study(model) else api.evaluate(model, **asked)
    if isinstance(result, Evaluation):
        terminal.print_json(_document(result)) if as_json else _print(result)
    elif as_json:
        terminal.print_json({"runs": list(map(_document, result.runs))})
    else:
        terminal.print_tables(result.tables)


def _document(result: Evaluation) -> dict[str, Any]:
    return result.model_dump(exclude={"format_version"})


def _print(result: Evaluation) -> None:
    if result.per_class:
        columns = [name for name in next(iter(result.per_class.values())) if name != "kid_stderr"]
        rows = [[name, *(number(row[column]) for column in columns)] for name, row in result.per_class.items()]
        terminal.print_table(["class", *columns], rows)
        terminal.print_lines("")
    scores = [(name, number(value, 4), result.networks[name]) for name, value in result.scores.items()]
    terminal.print_table(["score", "value", "network"], scores)
    terminal.print_lines(result.protocol_sentence(), "Compare only with scores that were measured the same way.")
    if result.copies:
        rows = [[copy.sample, copy.source, f"{copy.likeness:.2f}"] for copy in result.copies[:_COPIES_SHOWN]]
        terminal.print_lines("", f"{len(result.copies):,} copies, which --json lists. The closest:")
        terminal.print_table(["sample", "training image", "likeness"], rows)
    if result.copies_picture:
        terminal.print_lines(f"Beside their sources, so not for sharing: {result.copies_picture}")
    terminal.print_verdict(result.warnings, result.remarks)
