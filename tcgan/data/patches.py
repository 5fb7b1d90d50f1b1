"""Where to cut patches from a large image."""

import numpy as np

Size = tuple[int, int]  # width and height
Corner = tuple[int, int]  # left and top


def spread(size: Size, patch: Size, count: int, random: np.random.Generator) -> list[Corner]:
    """Place patches at random. They overlap only where the image has no room for them side by side."""
    cells = np.array([size[0] // patch[0], size[1] // patch[1]])
    if count > cells.prod():
        corners = random.integers([size[0] - patch[0] + 1, size[1] - patch[1] + 1], size=(count, 2))
    else:
        pitch = size // cells
        chosen = np.column_stack(np.unravel_index(random.permutation(cells.prod())[:count], cells.tolist()))
        corners = chosen * pitch + random.integers((pitch - patch + 1).tolist(), size=(count, 2))
    return list(dict.fromkeys((left, top) for left, top in corners.tolist()))


def around(is_marked: np.ndarray, patch: Size, count: int, random: np.random.Generator) -> list[Corner]:
    """Place patches over a mask's regions in turn, largest first: around all of one, or else across its edge."""
    from scipy import ndimage

    regions, _ = ndimage.label(is_marked, np.ones((3, 3)))
    boxes = ndimage.find_objects(regions)
    areas = np.bincount(regions[is_marked])[1:]
    # Specks, as from compression, would take the turns of what was meant.
    largest = [n for n in np.argsort(-areas, kind="stable")[:count] if areas[n] >= min(areas.max() / 10, 16)]
    edges = is_marked & ~ndimage.binary_erosion(is_marked, border_value=1)
    sides = np.array(patch[::-1])
    corners = []
    for number in np.resize(largest, count):
        box = boxes[number]
        start, stop = np.array([[part.start for part in box], [part.stop for part in box]])
        if (stop - start > sides).any():
            own = regions[box] == number + 1
            points = np.argwhere(own & edges[box] if (own & edges[box]).any() else own)
            start = stop = start + points[random.integers(len(points))]
        # Within the middle half of the places that hold it, so that it has surroundings.
        slack = sides - (stop - start)
        corner = start - random.integers(slack // 4, slack - slack // 4 + 1)
        top, left = corner.clip(0, is_marked.shape - sides).tolist()
        corners.append((left, top))
    return list(dict.fromkeys(corners))
