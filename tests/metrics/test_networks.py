import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from cleanfid import inception_pytorch
from scipy import ndimage

from tcgan.errors import UnavailableError
from tcgan.metrics.features import cached_features
from tcgan.metrics.networks import load_extractor, resize

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", [7, 37])
def test_tf1_resizing_aligns_the_first_pixels(size):
    image = torch.rand(1, 1, 16, 16)
    points = np.meshgrid(*[np.arange(size) * 16 / size] * 2, indexing="ij")
    expected = ndimage.map_coordinates(image[0, 0], points, order=1, mode="nearest")
    np.testing.assert_allclose(resize(image, size, "tf1-bilinear")[0, 0], expected, atol=1e-5)


def test_features_are_cached_by_content_and_protocol():
    calls, plain = [], load_extractor("pixels")
    counted = replace(plain, network=lambda images: calls.append(1) or plain.network(images))
    first = cached_features(counted, PIXELS, "")
    assert torch.equal(cached_features(counted, PIXELS.copy(), ""), first)
    assert len(calls) == 1
    assert not torch.equal(cached_features(counted, 255 - PIXELS, ""), first)
    assert cached_features(replace(counted, size=8), PIXELS, "").shape == (4, 192)


@pytest.fixture
def inception_weights(mirror, monkeypatch):
    """Random weights of the standard network's shapes, served under a name that carries their hash."""
    network = torchvision.models.inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    torch.save(network.state_dict(), mirror / "weights", _use_new_zipfile_serialization=False)  # like the real one
    name = f"pt_inception-2015-12-05-{hashlib.sha256((mirror / 'weights').read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(inception_pytorch, "FID_WEIGHTS_URL", f"http://127.0.0.1/{name}")
    return (mirror / "weights").rename(mirror / name)


def test_the_standard_network_comes_through_clean_fid_and_names_the_score_fid(inception_weights, cli, trained):
    result = cli.json("eval", "--metric", "fid", "kid", "is", "--samples", 4)
    assert set(result["scores"]) == {"fid", "kid", "kid_stderr", "is", "is_std"}
    assert result["protocol"]["resizing"] == "tf1-bilinear to 299 px"
    direct = inception_pytorch.InceptionV3(resize_input=False, normalize_input=False).eval()
    expected = direct(torch.full((1, 3, 299, 299), 0.5))[0].flatten(1)
    grey = torch.full((1, 16, 16, 1), 192, dtype=torch.uint8)
    torch.testing.assert_close(load_extractor("inception")(grey), expected, rtol=1e-3, atol=1e-6)


def test_standard_weights_with_the_wrong_hash_are_not_kept(inception_weights):
    inception_weights.write_bytes(b"something else")
    with pytest.raises(UnavailableError, match="wrong checksum"):
        load_extractor("inception")
    assert not any(path.is_file() for path in Path(".torch").rglob("*"))
