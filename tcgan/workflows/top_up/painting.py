"""Painting a drawn defect into a real image that has none."""

import numpy as np

_FEATHER = 1.5  # pixels
_SURROUNDINGS = 6


def painted(drawn: np.ndarray, ground: np.ndarray) -> np.ndarray:
    """Lay what a uint8 sample's mask marks over `ground`, lit as the ground is there. The result has that mask."""
    from scipy import ndimage  # which would delay every other command

    is_marked = drawn[:, :, -1] > 127
    if not is_marked.any():  # there is nothing to cut out, and the bare ground would be a good part
        return drawn
    distance = ndimage.distance_transform_edt(~is_marked)
    around = (distance > 0) & (distance <= _SURROUNDINGS) if distance.any() else is_marked
    defect = drawn[:, :, :-1].astype(np.float32)
    surface = ground[:, :, :-1].astype(np.float32)
    lit = defect * (surface[around].mean(axis=0) + 1) / (defect[around].mean(axis=0) + 1)
    weight = np.exp(-0.5 * (distance / _FEATHER) ** 2)[:, :, None]
    colours = (surface + weight * (lit - surface)).round().clip(0, 255).astype(np.uint8)
    return np.dstack([colours, drawn[:, :, -1]])
