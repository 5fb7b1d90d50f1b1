from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tcgan.cli import options, terminal
from tcgan.schema.common import Metric


def evaluate(
    model: options.Model = None,
    metrics: Annotated[list[Metric] | None, typer.Option("--metric", help="One or more. Default: fid kid.")] = None,
    features: Annotated[
        str | None,
        typer.Option(help="inception, inception-tv, vgg16, dinov2, resnet18, a timm model, or pixels (no download)."),
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Default: 50,000, or 1,000 on a CPU.")] = None,
    real: Annotated[Path | None, typer.Option(help="Real images. Default: the model's training set.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the samples and of KID's subsets.")] = 0,
    sampler: options.Sampler = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    as_json: terminal.Json = False,
) -> None:
    """Score a model against real images."""
    with terminal.reporting():
        from tcgan.evaluate import evaluate as run

        sampling = options.given(sampler=sampler, steps=steps, guidance=guidance)
        result = run(
            model,
            metrics or [Metric.fid, Metric.kid],
            features=features,
            samples=samples,
            real=real,
            seed=seed,
            sampling=sampling,
        )
    if as_json:
        terminal.print_json(asdict(result))
        return
    rows = [(name, f"{value:.4g}", result.networks[name]) for name, value in result.scores.items()]
    terminal.print_table(["score", "value", "network"], rows)
    counts = result.protocol["counts"]
    terminal.print_lines(
        f"{counts['fake']:,} samples, {counts['real']:,} real images, seed {seed}. "
        "Compare only with scores of the same network and counts."
    )
