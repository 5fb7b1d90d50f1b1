"""Walks between latents or between classes, as a strip and an animation."""

import io
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from tcgan.errors import InputError
from tcgan.models.sampling import Blend
from tcgan.system import progress
from tcgan.system.grids import grid, png_bytes
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.images import Samples
from tcgan.workflows.sample.model import Model

MOST_STOPS = 50
_FRAMES_A_LEG = 24
_STRIP_COLUMNS = 9
_MOST_LATENT_ROWS = 10
_LONGEST_SIDE = 256
_MILLISECONDS_A_FRAME = 50


def walk(
    between: Literal["latents", "classes"],
    model: Model,
    out: Path | None,
    classes: Sequence[str],
    count: int | None,
    seed: int,
    overwrite: bool,
) -> Samples:
    """Loop through `count` seeds in each class, or through the classes for each of `count` seeds."""
    sampler = model.sampler
    labels = model.labels_named(classes)
    names = [category.caption for category in model.info.categories]
    if not classes:
        labels = labels[:_MOST_LATENT_ROWS]
    seeds = range(seed, seed + (count or 4))
    tracks = [[(s, label) for s in seeds] for label in labels[:MOST_STOPS]] if len(seeds) <= MOST_STOPS else []
    if between == "classes":
        tracks = [list(stops) for stops in zip(*tracks, strict=True)]
    if not tracks or len(tracks[0]) < 2 or len(labels) > MOST_STOPS or seeds.stop > 2**32:
        raise InputError(
            f"A walk between {between} needs from 2 to {MOST_STOPS} of them, and seeds below {2**32:,}.",
            "Change --count, --class or --seed.",
        )

    shares = np.arange(_FRAMES_A_LEG) / _FRAMES_A_LEG
    walks = []
    with progress.task("Interpolating", len(tracks)) as update:
        for stops in tracks:
            legs = [(*start, *end, share) for start, end in pairwise([*stops, stops[0]]) for share in shares]
            from_seeds, from_labels, *rest = zip(*legs, strict=True)
            frames = np.concatenate(list(sampler.batches(from_seeds, from_labels, Blend(*rest))))
            walks.append(frames if max(frames.shape[1:3]) <= _LONGEST_SIDE else np.stack(list(map(_reduced, frames))))
            update(len(walks))
    captions = [names[stops[0][1]] if between == "latents" else f"seed {stops[0][0]}" for stops in tracks]
    # The strip shows the first leg of a walk between latents, and every leg of one between classes.
    last = _FRAMES_A_LEG * (1 if between == "latents" else len(tracks[0]) - 1)
    columns = np.arange(0, last + 1, _FRAMES_A_LEG // (_STRIP_COLUMNS - 1 if last == _FRAMES_A_LEG else 3))
    picture = grid(
        [(caption, frames[columns]) for caption, frames in zip(captions, walks, strict=True)], model.info.extra
    )
    first, *others = (grid([("", np.stack(moment))], model.info.extra) for moment in zip(*walks, strict=True))
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=others, duration=_MILLISECONDS_A_FRAME, loop=0, comment="tcgan")
    with sample_folder(model, out, overwrite) as folder:
        strip = folder.save_overview(png_bytes(picture), f"{between}-strip.png")
        animation = folder.save_overview(gif.getvalue(), f"{between}.gif")
    return Samples(folder.path, sum(map(len, walks)), strip, model.path, animation=animation)


def _reduced(frame: np.ndarray) -> np.ndarray:
    height, width = (side * _LONGEST_SIDE // max(frame.shape[:2]) for side in frame.shape[:2])
    planes = (Image.fromarray(plane) for plane in frame.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane.resize((width, height), Image.Resampling.LANCZOS)) for plane in planes])
