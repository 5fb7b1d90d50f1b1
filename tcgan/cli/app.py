"""The command line. Commands import torch only once their arguments have been checked."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tcgan.cli import cluster, doctor, evaluate, interop, prepare, recipes, report, sample, train
from tcgan.cli.options import SpacedLists

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("prepare", cls=SpacedLists)(prepare.prepare)
app.command("cluster")(cluster.cluster)
app.command("train")(train.train_best)
app.command("train-gan", help="Train a StyleGAN2-ADA whose labels fade in. The same command resumes it.")(
    train.command_for("gan")
)
app.command("train-dm", help="Train a diffusion model on classes or clusters. The same command resumes it.")(
    train.command_for("diffusion")
)
app.command("resume")(train.resume)
app.command("sample", cls=SpacedLists)(sample.sample)
app.command("eval", cls=SpacedLists)(evaluate.evaluate)
app.command("report")(report.report)
app.command("recipes")(recipes.recipes)
app.command("import", cls=SpacedLists)(interop.import_model)
app.command("export")(interop.export)
app.command("doctor")(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tcgan {version('tcgan')}")
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train image generators where labels or images are scarce."""


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for a locale without λ
    app(prog_name="tcgan")
