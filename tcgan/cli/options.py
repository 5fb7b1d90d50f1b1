"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from tcgan.config.sampling import TopUpMethod
from tcgan.config.schema.diffusion import Sampler as SamplerName
from tcgan.runs.run import is_run

Model = Annotated[
    Path | None,
    typer.Argument(
        metavar="[MODEL]", help="A run's folder or a .safetensors file. Default: the newest run under runs/."
    ),
]
Resolution = Annotated[
    str | None, typer.Option(metavar="SIDE|WxH", help="Such as 128 or 192x128: multiples of 16, up to 1024.")
]
Sampler = Annotated[SamplerName | None, typer.Option(help="A diffusion model's sampler.")]
Steps = Annotated[int | None, typer.Option(help="A diffusion sampler's calls of the network.")]
Guidance = Annotated[float | None, typer.Option(help="Above 1, a diffusion model follows its label more closely.")]
Autoguidance = Annotated[
    float | None, typer.Option(help="Above 1, a diffusion model is guided away from its early weights. Try 2.")
]
Decoder = Annotated[
    Literal["whole", "small"] | None, typer.Option(help="On latents, `small` is faster, and lacks the finest grain.")
]
Strength = Annotated[
    float | None, typer.Option(help="From 0, which keeps a picture, to 1. Default: 0.6, or 0.8 for --method blends.")
]
Method = Annotated[TopUpMethod | None, typer.Option(help="What to top up with. Default: samples.")]
Reject = Annotated[
    bool, typer.Option("--reject", help="In topping up, draw again what a classifier puts in another class.")
]
Kimg = Annotated[float | None, typer.Option(help="Budget in thousands of images; schedules scale with it.")]
Minutes = Annotated[float | None, typer.Option(help="Budget in minutes; schedules scale with it.")]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a recipe's key.")]
Data = Annotated[
    str | None, typer.Argument(metavar="[DATA]", help="A prepared dataset, a folder, an archive or a dataset's name.")
]
Processes = Annotated[
    int | None, typer.Option(min=1, max=64, help="Share the work among this many GPUs, or groups of cores.")
]
Training = Annotated[
    Path | None, typer.Option(help="The images that copies are looked for in. Default: the model's training set.")
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option("--plugin", metavar="FILE", help="Run this Python file, which defines networks or loss terms."),
]
Recipe = Annotated[str | None, typer.Option(help="A TOML file, or a name from `tcgan recipes`.")]


_LISTS = "--metric", "--class", "--seeds", "--like"


def _is_model(word: str, flag: str) -> bool:
    return is_run(Path(word)) or word.endswith((".safetensors", ".pkl", ".pt")) or ("/" in word and flag != "--like")


class SpacedLists(TyperCommand):
    """Lets `--metric fid kid` stand for `--metric fid --metric kid`. A model's path ends the list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in _LISTS and words[-1] != flag:
                if _is_model(word, flag):
                    flag = ""
                else:
                    words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)
