"""Walks between latents or between classes, as a strip and an animation."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from tcgan.config.sampling import Video
from tcgan.errors import InputError
from tcgan.models.sampling import Blend, ImageSampler
from tcgan.system import progress
from tcgan.system.grids import cell_size, grid, png_bytes
from tcgan.workflows.sample.folder import sample_folder
from tcgan.workflows.sample.images import Samples
from tcgan.workflows.sample.model import Model
from tcgan.workflows.sample.video import check_video, encoded

MOST_STOPS = 50
_SECONDS_A_LEG = 1.2
_STRIP_COLUMNS = 9
_MOST_LATENT_ROWS = 10

Track = Sequence[tuple[int, int]]  # the seed and the label of each stop


def walk(
    between: Literal["latents", "classes"],
    model: Model,
    classes: Sequence[str],
    seeds: Sequence[int],
    video: Video,
    out: Path | None,
    overwrite: bool,
) -> Samples:
    """Loop through the seeds in each class, or through the classes for each seed."""
    info = model.info
    labels = model.labels_named(classes)[: None if classes else _MOST_LATENT_ROWS]
    stops = len(seeds if between == "latents" else labels)
    if stops < 2 or max(len(seeds), len(labels)) > MOST_STOPS or seeds[-1] >= 2**32:
        raise InputError(
            f"A walk between {between} needs from 2 to {MOST_STOPS} of them, and seeds below {2**32:,}.",
            "Change --count, --class or the seeds.",
        )
    if between == "latents":
        tracks = [[(seed, label) for seed in seeds] for label in labels]
        captions = [info.categories[label].caption for label in labels]
        columns = np.linspace(0, 1, _STRIP_COLUMNS)  # the first leg
    else:
        tracks = [[(seed, label) for label in labels] for seed in seeds]
        captions = [f"seed {seed}" for seed in seeds]
        columns = np.linspace(0, stops - 1, _STRIP_COLUMNS if stops == 2 else 3 * stops - 2)
    count = max(round(video.fps * (video.seconds or _SECONDS_A_LEG * stops)), 2)
    across = next(n for n in range(math.ceil(len(tracks) ** 0.5), len(tracks) + 1) if len(tracks) % n == 0)
    width, height = cell_size(*info.shape[:2], video.size)
    check_video(video, count, across * width, len(tracks) // across * height)

    def frames() -> Iterator[Image.Image]:
        with progress.task("Interpolating", count) as update:
            for done, images in enumerate(_moments(model.sampler, tracks, np.arange(count) * stops / count)):
                yield grid([("", row) for row in np.split(images, len(images) // across)], info.extra, (), video.size)
                update(done + 1)

    animation = encoded(frames(), count, video)
    rows = np.stack(list(_moments(model.sampler, tracks, columns)), axis=1)
    picture = grid(list(zip(captions, rows, strict=True)), info.extra)
    with sample_folder(model, out, overwrite) as folder:
        strip = folder.save_overview(png_bytes(picture), f"{between}-strip.png")
        path = folder.save_overview(animation, f"{between}.{video.video}")
    return Samples(folder.path, count * len(tracks), strip, model.path, animation=path)


def _moments(sampler: ImageSampler, tracks: Sequence[Track], times: np.ndarray) -> Iterator[np.ndarray]:
    """Yield every track's image at each time, which counts the stops that have been passed."""
    legs = [
        (*track[int(time)], *track[(int(time) + 1) % len(track)], time % 1)
        for time in times.tolist()
        for track in tracks
    ]
    seeds, labels, *rest = zip(*legs, strict=True)
    images = chain.from_iterable(sampler.batches(seeds, labels, Blend(*rest)))
    return (np.stack(list(islice(images, len(tracks)))) for _ in times)
