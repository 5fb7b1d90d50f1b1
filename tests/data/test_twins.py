import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from benchmarks.copies import DISGUISES, burst, moved, zoomed
from tcgan.data import twins
from tcgan.data.prepare import prepare
from tcgan.data.twins import SIGNATURE_SIZE, group_twins, has_twin, signature
from tests.photographs import photographs, scenes, signatures, twin_groups


def same_group(groups):
    return groups[:, None] == groups


def test_a_signature_is_small_and_the_same_for_grey_in_one_or_three_channels():
    grey = scenes(1, (50, 70))[0, :, :, :1]
    assert (signature(grey).shape, signature(grey).dtype) == ((SIGNATURE_SIZE,), np.int8)
    assert np.array_equal(signature(grey), signature(grey.repeat(3, axis=2)))


@pytest.mark.parametrize(
    "change",
    [np.copy, DISGUISES["darker"], DISGUISES["tinted"], lambda x: moved(x[:, ::-1]), lambda x: zoomed(x, 1.12)],
    ids=["duplicate", "darker", "tinted", "shifted JPEG", "zoomed"],
)
def test_an_image_is_grouped_with_its_twin_alone(change):
    images = scenes(40)
    groups = twin_groups([*images, *map(change, images[:10])])
    assert sorted(groups[:40]) == list(range(40))
    assert groups[40:].tolist() == groups[:10].tolist()


@pytest.mark.parametrize("size", [10, 40])
def test_each_burst_is_one_group(size):
    groups = twin_groups(np.concatenate([burst(pixels, size) for pixels in scenes(8)]))
    assert np.array_equal(same_group(groups), same_group(np.arange(8).repeat(size)))


def test_twins_of_twins_join():
    panorama = np.hstack(scenes(2))
    frames = [panorama[:, left : left + 64] for left in range(0, 65, 4)]
    others = scenes(40)[2:]
    assert len(set(twin_groups([*frames, *others])[: len(frames)])) == 1
    assert len(set(twin_groups([frames[0], frames[-1], *others])[:2])) == 2


def test_a_set_too_large_for_all_pairs_is_grouped_alike_in_any_order(monkeypatch):
    monkeypatch.setattr(twins, "_LEAF", 256)
    found = signatures(np.concatenate([burst(pixels, 3) for pixels in scenes(200, (32, 32))]))
    groups = group_twins(found)
    assert len(set(groups)) == pytest.approx(200, abs=4)
    assert not (same_group(groups) & ~same_group(np.arange(600) // 3)).any()
    order = np.random.default_rng(0).permutation(600)
    assert np.array_equal(same_group(group_twins(found[order])), same_group(groups[order]))


@pytest.mark.filterwarnings("error")
def test_blank_images_are_twins_only_of_their_own_colour():
    blanks = [np.full((16, 16, 3), colour, np.uint8) for colour in (0, 0, 255, (255, 0, 0))]
    for others in ([], scenes(20)):
        groups = twin_groups([*blanks, *others])
        assert groups[0] == groups[1]
        assert len(set(groups)) == 3 + len(others)


def test_has_twin_marks_the_images_that_overlap():
    images = scenes(40)
    training = signatures(images[:30])
    held_out = signatures([images[3], DISGUISES["darker"](images[7]), images[35], images[35], images[36]])
    assert has_twin(held_out, training).tolist() == [True, True, False, False, False]


def test_sets_of_none_or_one_are_accepted():
    one = signatures(scenes(1))
    assert group_twins(one).tolist() == [0]
    assert group_twins(one[:0]).tolist() == []
    assert has_twin(one, one[:0]).tolist() == [False]
    assert has_twin(one[:0], one).tolist() == []


def test_torch_is_not_imported():
    code = "import sys, tcgan.data.twins; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_garments_that_are_much_alike_are_rarely_joined():
    demo = prepare("demo")
    sizes = np.bincount(twin_groups([*demo.pixels(), *demo.pixels("heldout")]))
    assert sizes[sizes > 1].sum() / sizes.sum() < 0.05
    assert sizes.max() < 10


def tiles_by_name(paths):
    """Number each image's tile. In `exp<E>_num_<N>`, a tile's exposures E rise over nearby numbers N."""
    shots = sorted((path.parent, int(path.stem.split("_")[2]), int(path.stem[3]), path) for path in paths)
    tiles = {shots[0][-1]: 0}
    for (last_folder, last_number, last_exposure, last), (folder, number, exposure, path) in pairwise(shots):
        is_sibling = folder == last_folder and exposure > last_exposure and number - last_number < 250
        tiles[path] = tiles[last] + (not is_sibling)
    return np.array([tiles[path] for path in paths])


@pytest.mark.parametrize("resolution", [32, 64, 128])
def test_a_holdout_of_whole_groups_keeps_a_tiles_exposures_together(resolution):
    paths, images = photographs("tiles", resolution)
    tiles = tiles_by_name(paths)
    groups = twin_groups(images)
    for fifth in range(5):
        is_held_out = groups % 5 == fifth
        assert np.isin(tiles[is_held_out], tiles[~is_held_out]).mean() <= 0.05
    assert np.bincount(groups).max() == 15  # one tile was filed several times over
