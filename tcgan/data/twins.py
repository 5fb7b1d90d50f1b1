"""Finding twins among real images: duplicates, other exposures, recompressions, bursts and video frames.

Two images are compared by phase correlation of their contrast-normalised grey thumbnails, at the best of a range
of shifts and scales. They are twins when that is high, and also twice what either reaches with its look-alikes.
The second test keeps apart objects that are all much alike, such as trousers.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from PIL import Image

from tcgan.system.pixels import to_image

LOWEST_CORRELATION = 0.45  # below this, two images are never twins
CERTAIN_CORRELATION = 0.92  # from this on, they always are
LEAD_OVER_LOOKALIKES = 2.0
# An image's look-alikes are taken to begin at this rank, so bursts up to this size do not hide themselves.
LOOKALIKE_RANK = 16

_SIDE = 32
_HIGHEST_FREQUENCY = 10  # cycles an image
_FURTHEST_SHIFT = 7  # pixels of the thumbnail
_LAYOUT_FREQUENCY = 4  # up to this, a small shift hardly changes a phase
_ZOOM = 1.12
_SHORTLIST = 64
_FIRST_LOOK = 16  # how many of a shortlist are compared for every image
_ZOOMED_LOOK = 4  # how many are also compared at other scales
_LEAF = 2048  # the most images among which all pairs are ranked
_TREES = 4
_IMAGES_AT_ONCE = 32


def _frequencies() -> tuple[np.ndarray, np.ndarray]:
    """The vertical and horizontal frequencies that are kept: half of a disc, since the other half mirrors it."""
    down, across = np.mgrid[-_HIGHEST_FREQUENCY : _HIGHEST_FREQUENCY + 1, : _HIGHEST_FREQUENCY + 1]
    is_kept = (np.hypot(down, across) <= _HIGHEST_FREQUENCY) & ((across > 0) | (down > 0))
    return down[is_kept], across[is_kept]


_DOWN, _ACROSS = _frequencies()
_COLOUR = 3
SIGNATURE_SIZE = 2 * len(_DOWN) + _COLOUR


def signature(pixels: np.ndarray) -> np.ndarray:
    """Summarise a uint8 image (H, W, C) as int8 (SIGNATURE_SIZE,): its whitened spectrum and its mean colour."""
    colours = np.broadcast_to(_thumbnail(pixels), (_SIDE, _SIDE, _COLOUR))
    grey = colours.mean(axis=2)
    grey -= grey.mean()
    detail = _blurred(grey, 0.6) - _blurred(grey, 1.5)
    # Faint texture counts as much as strong edges, down to about the rounding of grey levels.
    detail /= np.sqrt(_blurred(detail**2, 2.0) + 0.05)
    spectrum = np.fft.rfft2(detail * _taper())[_DOWN, _ACROSS]
    strength = np.abs(spectrum)
    # Weak frequencies are mostly noise, so they are not raised all the way.
    spectrum /= strength + 0.3 * strength.mean() + 1e-3
    # The colour only tells blank images apart, whose spectra are all zero.
    values = np.concatenate([127 * spectrum.view(np.float64), colours.mean(axis=(0, 1)) - 128])
    return np.rint(values).astype(np.int8)


def signatures_of(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.stack([signature(image) for image in images])


def group_twins(signatures: np.ndarray) -> np.ndarray:
    """Give each of N signatures a group number, from 0 without gaps. Twins of twins share a group."""
    distinct, places = _distinct(signatures)
    return components(len(distinct), *_twin_pairs(distinct))[places]


def has_twin(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Say for each of N signatures whether it would share a group with any of `others`, as bool (N,)."""
    first, second = (np.reshape(part, (-1, SIGNATURE_SIZE)) for part in (signatures, others))
    groups = group_twins(np.concatenate([first, second]))
    return np.isin(groups[: len(first)], groups[len(first) :])


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.atleast_3d(np.asarray(to_image(pixels).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)))


@cache
def _gaussian(sigma: float) -> np.ndarray:
    places = np.arange(_SIDE)
    weights = np.exp(-0.5 * ((places[:, None] - places) / sigma) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


def _blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    return _gaussian(sigma) @ image @ _gaussian(sigma).T


@cache
def _taper() -> np.ndarray:
    """A window that fades the border, which would otherwise be an edge that all images share."""
    centres = np.arange(_SIDE) + 0.5
    ramp = np.minimum(np.minimum(centres, _SIDE - centres) / 3, 1)
    return np.outer(ramp, ramp)


def _distinct(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different signatures, and each input's place among them. They are sorted, so input order has no effect."""
    rows = np.ascontiguousarray(signatures, np.int8).reshape(-1, SIGNATURE_SIZE)
    distinct, places = np.unique(rows.view(f"V{SIGNATURE_SIZE}")[:, 0], return_inverse=True)
    return distinct.view(np.int8).reshape(-1, SIGNATURE_SIZE), places


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-12)[..., None]


def _spectra(signatures: np.ndarray) -> np.ndarray:
    """Complex spectra (..., frequencies) of length 1, or 0 for a blank image."""
    return _unit(signatures[..., :-_COLOUR].astype(np.float32)).view(np.complex64)


def _twin_pairs(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of each link between twins, as places in `signatures`."""
    if len(signatures) < 2:
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    neighbours = _shortlists(signatures)
    correlations = np.zeros(neighbours.shape, np.float32)

    def compare(images: np.ndarray, ranks: slice, zoom: float = 1) -> None:
        for start in range(0, len(images), _IMAGES_AT_ONCE):
            part = images[start : start + _IMAGES_AT_ONCE]
            spectra = _zoomed(_spectra(signatures[part]), zoom)
            found = _phase_correlations(spectra, _spectra(signatures[neighbours[part, ranks]]))
            correlations[part, ranks] = np.maximum(correlations[part, ranks], found)

    everything = np.arange(len(signatures))
    compare(everything, slice(_FIRST_LOOK))
    for zoom in (_ZOOM, 1 / _ZOOM):
        compare(everything, slice(_ZOOMED_LOOK), zoom)
    # Most images have no possible twin, and need no closer measure of their look-alikes.
    images, ranks = np.nonzero(correlations >= LOWEST_CORRELATION)
    compare(np.union1d(images, neighbours[images, ranks]), slice(_FIRST_LOOK, None))

    lookalike = np.sort(correlations, axis=1)[:, -min(LOOKALIKE_RANK, neighbours.shape[1])]
    needed = np.clip(LEAD_OVER_LOOKALIKES * lookalike, LOWEST_CORRELATION, CERTAIN_CORRELATION)
    images, ranks = np.nonzero(correlations >= np.maximum(needed[:, None], needed[neighbours]))
    return images, neighbours[images, ranks]


def _waves(places: np.ndarray) -> np.ndarray:
    """The Fourier transform on the square grid `places` × `places`, as a real matrix (2 × frequencies, points)."""
    down, across = np.meshgrid(places, places, indexing="ij")
    angles = 2 * np.pi / _SIDE * (np.outer(_DOWN, down) + np.outer(_ACROSS, across))
    return np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(-1, down.size).astype(np.float32)


@cache
def _shift_waves() -> np.ndarray:
    return _waves(np.arange(-_FURTHEST_SHIFT, _FURTHEST_SHIFT + 1))


@cache
def _zoom_matrix(zoom: float) -> np.ndarray:
    """Going back to pixels, zooming about the centre and transforming again are together one linear map."""
    places = np.arange(_SIDE)
    centre = places.mean()
    return _waves(centre + (places - centre) / zoom) * _taper().astype(np.float32).ravel() @ _waves(places).T


def _zoomed(spectra: np.ndarray, zoom: float) -> np.ndarray:
    return spectra if zoom == 1 else _unit(spectra.view(np.float32) @ _zoom_matrix(zoom)).view(np.complex64)


def _phase_correlations(spectra: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The peak correlation (N, K), up to about 1, of N spectra with K candidates each."""
    products = (spectra.conj()[:, None] * candidates).reshape(-1, len(_DOWN))
    surfaces = products.view(np.float32) @ _shift_waves()
    pairs = np.arange(len(surfaces))
    best = surfaces.argmax(axis=1)
    peaks = surfaces[pairs, best]
    # The true peak lies between whole shifts. A parabola along each axis gives the rest of its height.
    heights = peaks.copy()
    for stride in (1, 2 * _FURTHEST_SHIFT + 1):
        before = surfaces[pairs, (best - stride) % surfaces.shape[1]]
        after = surfaces[pairs, (best + stride) % surfaces.shape[1]]
        heights += (after - before) ** 2 / (8 * (2 * peaks - before - after) + 1e-6)
    return heights.reshape(candidates.shape[:2])


def _descriptors(signatures: np.ndarray) -> np.ndarray:
    """Unit vectors (N, D) that small shifts hardly change: a spectrum's magnitudes, and its lowest frequencies."""
    is_layout = np.hypot(_DOWN, _ACROSS) <= _LAYOUT_FREQUENCY

    def parts(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        spectra = _spectra(signatures[rows])
        return np.abs(spectra), np.ascontiguousarray(spectra[:, is_layout]).view(np.float32)

    # What all images share says nothing about which are twins.
    sample = slice(None, None, len(signatures) // _LEAF + 1)
    usual_magnitudes, usual_layout = (part.mean(axis=0) for part in parts(sample))
    descriptors = np.empty((len(signatures), len(usual_magnitudes) + len(usual_layout)), np.float32)
    for start in range(0, len(signatures), _LEAF):
        rows = slice(start, start + _LEAF)
        magnitudes, layout = parts(rows)
        weighted = _unit(magnitudes - usual_magnitudes), 0.7 * _unit(layout - usual_layout)
        descriptors[rows] = _unit(np.concatenate(weighted, axis=1))
    return descriptors


def _leaves(descriptors: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve `members` along random directions until all pairs within a part can be compared."""
    if len(members) <= _LEAF:
        yield members
        return
    # Power iteration on a sample turns the direction to where images differ most and twins least.
    sample = descriptors[rng.choice(members, 256, replace=False)]
    sample -= sample.mean(axis=0)
    direction = rng.standard_normal(sample.shape[1], np.float32)
    for _ in range(3):
        direction = _unit(sample @ direction @ sample)
    order = np.argsort(descriptors[members] @ direction, kind="stable")
    for half in np.array_split(members[order], 2):
        yield from _leaves(descriptors, half, rng)


def _shortlists(signatures: np.ndarray) -> np.ndarray:
    """Each image's likeliest twins (N, K), best first, from a forest of random projection trees."""
    descriptors = _descriptors(signatures)
    count = min(_SHORTLIST, len(signatures) - 1)
    neighbours = np.full((len(signatures), count), -1, np.int32)
    similarities = np.full(neighbours.shape, -np.inf, np.float32)
    rng = np.random.default_rng(0)
    for _ in range(_TREES if len(signatures) > _LEAF else 1):
        for members in _leaves(descriptors, np.arange(len(signatures)), rng):
            within = descriptors[members] @ descriptors[members].T
            np.fill_diagonal(within, -np.inf)
            best = np.argpartition(within, -count, axis=1)[:, -count:]
            found = members[best]
            scores = np.take_along_axis(within, best, axis=1)
            # A neighbour that an earlier tree found must not be listed twice.
            is_known = (found[:, :, None] == neighbours[members, None]).any(axis=2)
            scores[is_known] = -np.inf
            found = np.concatenate([neighbours[members], found], axis=1)
            scores = np.concatenate([similarities[members], scores], axis=1)
            best = np.argsort(-scores, axis=1)[:, :count]
            neighbours[members] = np.take_along_axis(found, best, axis=1)
            similarities[members] = np.take_along_axis(scores, best, axis=1)
    return neighbours


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the connected components of a graph of `count` nodes, by union-find."""
    parents = list(range(count))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for one, other in zip(first.tolist(), second.tolist(), strict=True):
        parents[root(one)] = root(other)
    return np.unique([root(node) for node in range(count)], return_inverse=True)[1]
