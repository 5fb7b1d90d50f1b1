"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tcgan.runs import is_run

Model = Annotated[
    Path | None,
    typer.Argument(
        metavar="[MODEL]", help="A run's folder or a .safetensors file. Default: the newest run under runs/."
    ),
]
Resolution = Annotated[int | None, typer.Option(help="Side in pixels: a power of two from 16 to 1024.")]


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class SpacedLists(TyperCommand):
    """Lets `--metric fid kid` stand for `--metric fid --metric kid`. A model's path ends the list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in ("--metric", "--class") and words[-1] != flag:
                if is_run(Path(word)) or word.endswith(".safetensors") or "/" in word:
                    flag = None
                else:
                    words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)
