"""A look at some of a source's images, from which a size is chosen for them."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tcgan.config.shape import LONGEST_SIDE, SIDE_STEP, resolution_of
from tcgan.data import subset
from tcgan.data.deep import BOUNDS
from tcgan.data.formats import opened, upright_size
from tcgan.data.layout import Item
from tcgan.data.sources import Source, UnreadableError

_LOOKED_AT = 200
_SHARE_OF_ONE_SHAPE = 0.9
_MOST_ENLARGED = 8 / 7  # so that 28 px gives 32
_LONGEST_ASPECT = 4
_LARGEST_PATCH = 128
USUAL_PATCH = 64  # on any device, since a smaller one cuts through most defects


class Survey(NamedTuple):
    """What the images' headers say."""

    sizes: list[tuple[int, int]]
    are_plain: bool  # whether all have 8 bits, and no alpha


def survey(source: Source, items: list[Item]) -> Survey:
    chosen = {item.file for item in subset.ranked(items, seed=0)[:_LOOKED_AT]}
    sizes = []
    are_plain = True
    for name in (name for name in source.names if name in chosen):
        with suppress(UnreadableError), opened(name, source.fetch(name)) as image:
            sizes.append(upright_size(image))
            are_plain &= not image.has_transparency_data and BOUNDS not in image.info
    return Survey(sizes or [(1, 1)], are_plain)


def suited_resolution(found: Survey, sides: Sequence[int], keeps_shape: bool, is_patched: bool) -> int | str:
    """The largest of `sides` that hardly enlarges a typical image, as the shorter side of any shape that they share."""
    shorter = sorted(map(min, found.sizes))
    if is_patched:  # nearly every image should hold a patch at its own scale
        largest = min(shorter[len(shorter) // 10], _LARGEST_PATCH)
        return max((side for side in (*sides, USUAL_PATCH) if side <= largest), default=SIDE_STEP)
    side = max((side for side in sides if side <= statistics.median(shorter) * _MOST_ENLARGED), default=SIDE_STEP)
    aspect = statistics.median(width / height for width, height in found.sizes)
    alike = [size for size in found.sizes if abs(size[0] / size[1] / aspect - 1) < 0.02]
    if not keeps_shape or len(alike) < _SHARE_OF_ONE_SHAPE * len(found.sizes):
        return side
    width, height = usual = statistics.mode(alike)
    is_usable = (
        min(usual) < 2 * side
        and min(usual) <= max(sides)
        and max(usual) <= LONGEST_SIDE
        and not (width % SIDE_STEP or height % SIDE_STEP)
    )
    if is_usable and found.sizes.count(usual) >= _SHARE_OF_ONE_SHAPE * len(found.sizes):
        return resolution_of(width, height)
    step = SIDE_STEP * (2 if side >= 128 else 1)  # latents are then halved twice more
    longer = min(round(side * min(max(aspect, 1 / aspect), _LONGEST_ASPECT) / step) * step, LONGEST_SIDE)
    return resolution_of(longer, side) if aspect > 1 else resolution_of(side, longer)
