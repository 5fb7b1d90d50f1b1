"""How long each way of working with a model takes, through the command and through the library.

    python -m benchmarks.options RUN

The run needs classes, and its dataset at hand. Its own samples serve as the pictures.
"""

import argparse
import tempfile
import timeit
from pathlib import Path

from PIL import Image

import tcgan
from benchmarks.race import command


def jobs(run, folder):
    """Each job's name, and its options as the library takes them."""
    model = tcgan.load(run)
    pictures = [folder / f"{seed}.png" for seed in range(2)]
    for path, image in zip(pictures, model.generate(2, classes=model.classes[:1]), strict=True):
        image.save(path)
    mask = Image.new("L", image.size)
    mask.paste(255, (0, 0, image.width // 2, image.height))
    mask.save(folder / "mask.png")
    one_class = {"classes": model.classes[:1]}
    walk = one_class | {"interpolate": "latents", "seeds": [3, 7], "seconds": 1, "fps": 10}
    rarest = min(model.info.categories, key=lambda category: category.size)
    filling = {"classes": [rarest.name], "top_up": rarest.size + 10}
    found = {
        "10 seeds": one_class | {"seeds": list(range(10))},
        "the same, raw weights": one_class | {"seeds": list(range(10)), "raw_weights": True},
        "10 variations": {"like": pictures[:1]},
        "10 of a blend": {"like": pictures, "blend": True},
        "10 frames of MP4": walk | {"video": "mp4"},
        "10 frames of WebP": walk | {"video": "webp"},
        "10 to top up, with --reject": filling | {"reject": True},
    }
    if model.info.extra == "mask":
        found["10 painted to top up"] = filling | {"method": "painted"}
    if model.sampler.CAN_REDRAW_PARTS:
        return found | {
            "10 edits": {"like": pictures[:1], "mask": folder / "mask.png"},
            "10 variations to top up": filling | {"method": "variations"},
        }
    return found | {"25 mixed styles": {"mix_styles": True}}


def flags(options):
    for name, value in options.items():
        yield "--class" if name == "classes" else f"--{name.replace('_', '-')}"
        yield from [] if value is True else value if isinstance(value, list) else [value]


def compare(name, words, function, *arguments, **options):
    seconds = [
        timeit.timeit(work, number=1) for work in (lambda: command(*words), lambda: function(*arguments, **options))
    ]
    print(f"{name:30}{seconds[0]:8.2f} s{seconds[1]:8.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Time the options of tcgan sample, and the export of one file.")
    parser.add_argument("run", type=Path, metavar="RUN")
    run = parser.parse_args().run
    print(f"{'':30}{'command':>10}{'library':>10}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, (job, options) in enumerate(jobs(run, folder).items()):
            words = ["sample", run, "--out", folder / f"command{number}", *flags(options)]
            compare(job, words, tcgan.generate, run, out=folder / f"library{number}", **options)
        words = ["export", run, "--format", "tcgan", "--out", folder / "command.safetensors"]
        compare("export as one file", words, tcgan.export, run, "tcgan", folder / "library.safetensors")


if __name__ == "__main__":
    main()
