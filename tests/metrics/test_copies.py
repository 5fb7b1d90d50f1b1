import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.copies import DISGUISES, blurred, burst, rates
from tcgan.data.prepare import prepare
from tcgan.metrics import copies
from tcgan.metrics.copies import CopyFinder
from tests.photographs import photographs, scenes, twin_groups

NOT_COPIES = ("unseen", "unseen, 30", "smears", "noise")


@pytest.fixture(scope="module")
def images():
    return scenes(100)


@pytest.fixture(scope="module")
def finder(images):
    return CopyFinder(images[:60])


def assert_traced(finder, samples):
    """The samples copy the first training images, in order."""
    matches = finder.match(np.stack(samples))
    assert matches.nearest.tolist() == list(range(len(samples)))
    assert matches.is_copy.all()
    return matches


def test_an_exact_copy_has_a_likeness_of_one(images, finder):
    assert assert_traced(finder, images[:40]).likeness == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("name", DISGUISES)
def test_disguised_copies_are_traced_to_their_sources(images, finder, name):
    assert_traced(finder, [DISGUISES[name](pixels) for pixels in images[:20]])


def test_a_layout_with_other_detail_is_a_copy_of_lower_likeness(images, finder):
    def detail(pixels):
        return pixels.astype(float) - blurred(pixels, 1 / 48)

    redrawn = [own - detail(own) + detail(other) for own, other in zip(images[:20], images[80:], strict=True)]
    likeness = assert_traced(finder, np.clip(redrawn, 0, 255).astype(np.uint8)).likeness
    assert likeness.max() < 0.95


def test_unseen_images_smears_blanks_and_noise_are_not_copies(images, finder):
    smears = [blurred(pixels, 1 / 4) for pixels in images[:10]]
    noise = np.random.default_rng(0).integers(0, 256, images[:10].shape, np.uint8)
    blanks = [np.full_like(images[0], level) for level in (0, 77, 255)]
    matches = finder.match(np.concatenate([images[60:], smears, noise, blanks]))
    assert not matches.is_copy.any()
    assert (matches.margin < 0).all()
    assert matches.likeness[-3:] == pytest.approx(0, abs=0.01)


def test_blank_training_images_are_nobodys_source(images):
    blanks = np.full_like(images[:20], 200)
    finder = CopyFinder(np.concatenate([images[:2], blanks]))
    assert_traced(finder, images[:2])
    assert not finder.match(blanks[:1]).is_copy.any()


@pytest.mark.parametrize("size", [10, 30])
def test_twins_in_the_training_set_do_not_hide_copies(images, size):
    finder = CopyFinder(np.concatenate([burst(pixels, size) for pixels in images[:10]]))
    matches = finder.match(np.stack([blurred(pixels) for pixels in images[:10]]))
    assert (matches.nearest // size).tolist() == list(range(10))
    assert matches.is_copy.all()


@pytest.mark.parametrize(("width", "height"), [(16, 16), (96, 48), (40, 120), (1024, 1024)])
def test_any_size_and_shape_is_searched(width, height):
    images = scenes(6, (width, height))
    finder = CopyFinder(images[:4])
    assert_traced(finder, [DISGUISES["turned"](pixels) for pixels in images[:2]])
    assert not finder.match(images[4:]).is_copy.any()


def test_grey_and_colour_images_are_matched_either_way(images, finder):
    grey = np.stack([np.atleast_3d(Image.fromarray(pixels).convert("L")) for pixels in images[:5]])
    assert_traced(finder, grey)
    assert_traced(CopyFinder(grey), images[:5])


def test_one_training_image_is_enough_and_none_is_refused(images):
    finder = CopyFinder(images[:1])
    assert finder.match(images[:4]).is_copy.tolist() == [True, False, False, False]
    assert [len(values) for values in finder.match(images[:0])] == [0, 0, 0, 0]
    with pytest.raises(ValueError, match="at least one"):
        CopyFinder(images[:0])


def test_a_mapped_set_beyond_the_cap_is_searched_evenly(images, monkeypatch):
    monkeypatch.setattr(copies, "MOST_TRAINING_IMAGES", 600)
    training = np.random.default_rng(0).integers(0, 256, (1200, *images.shape[1:]), np.uint8)
    training[[2, 1198, 601]] = images[:3]
    np.save("train.npy", training)
    matches = CopyFinder(np.load("train.npy", mmap_mode="r")).match(images[:3])
    assert matches.nearest[:2].tolist() == [2, 1198]
    assert matches.is_copy.tolist() == [True, True, False]


def test_matches_repeat_and_do_not_depend_on_the_batch(images, finder):
    together = finder.match(images[40:80])
    assert np.array_equal(together.margin, CopyFinder(images[:60]).match(images[40:80]).margin)
    assert finder.match(images[75:76]).margin == pytest.approx(together.margin[35], abs=1e-3)


def test_the_protocol_can_be_stored(finder):
    stored = json.loads(json.dumps(finder.protocol))
    assert stored == finder.protocol
    assert stored["method"] == copies.METHOD


def test_garments_that_are_much_alike_are_not_copies():
    demo = prepare("demo")
    pixels = np.concatenate([demo.pixels(), demo.pixels("heldout")])
    training, unseen = pixels[::2], pixels[1::6]
    for count in (len(training), 30):
        assert CopyFinder(training[:: len(training) // count]).match(unseen).is_copy.mean() <= 0.03
    darker = np.stack([DISGUISES["darker"](image) for image in training[::10]])
    assert CopyFinder(training).match(darker).is_copy.all()


@pytest.mark.parametrize(
    ("name", "resolution", "stride"), [("flowers5", 128, 4), ("tiles", 64, 1), ("cifar100_20", 32, 25)]
)
def test_copies_of_real_photographs_are_found_and_other_objects_are_not(name, resolution, stride, monkeypatch):
    monkeypatch.setattr("benchmarks.copies.MOST_SAMPLES", 70)
    images = photographs(name, resolution, stride)[1]
    for kind, share in rates(images, twin_groups(images)).items():
        assert share <= 0.03 if kind in NOT_COPIES else share >= 0.9, kind
