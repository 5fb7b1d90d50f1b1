import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tcgan.config.schema.common import Selection
from tcgan.data.prepare import prepare
from tcgan.metrics.classes import Probe, variety
from tcgan.system.pixels import to_image
from tests.conftest import SHARED


def test_variety_is_a_share_of_variance():
    real = torch.randn(50, 4)
    assert variety(real, real / 2 + 3) == pytest.approx(0.25)
    assert math.isnan(variety(real, real[:1]))


def test_the_probe_reports_its_honest_accuracy():
    labels = np.arange(90) % 3
    noise = torch.randn(90, 200)  # more features than images, so that it could memorise anything
    assert Probe(noise, labels).accuracy < 0.5
    signal = 12 * torch.eye(3, 200)[labels]
    probe = Probe(noise + signal, labels)
    assert probe.accuracy == 1
    assert (probe.predict(torch.randn(90, 200) + signal) == labels).all()


def disguised(pixels, shift=(0, 0), quality=75):
    """Mirrored, shifted over a black edge, and saved as a JPEG."""
    file, image = io.BytesIO(), to_image(pixels).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    image.rotate(0, translate=shift).save(file, "JPEG", quality=quality)
    return np.atleast_3d(np.asarray(Image.open(file)))


@pytest.mark.parametrize("source", ["demo", "cifar100_20"])
def test_fresh_copied_and_collapsed_sets_of_real_images_are_told_apart(cli, source):
    if source != "demo":
        if not (archive := SHARED / "data" / f"{source}.tar.gz").exists():
            pytest.skip("../shared/data, which holds real photographs, is absent")
        source = Path(archive)
    real = prepare(source, Selection(classes=10, per_class=50))
    classes = list(real.manifest.classes)

    def scores(name, split, change):
        labels = real.classes(split)
        for label, folder in enumerate(classes):
            Path(name, folder).mkdir(parents=True)
            for index, pixels in enumerate(change(real.pixels(split)[labels == label][:50])):
                to_image(pixels).save(f"{name}/{folder}/{index}.png")
        metrics = ["--metric", "pr", "copies", "variety", "accuracy"]
        return cli.json("eval", "--real", real.path, "--fake", name, "--features", "pixels", *metrics)["scores"]

    fresh = scores("fresh", "heldout", list)
    copied = scores("copied", "train", lambda images: map(disguised, images))
    collapsed = scores("collapsed", "heldout", lambda images: [images[0]] * 50)
    assert fresh["copy_rate"] < 0.1 < 0.8 < copied["copy_rate"]
    assert collapsed["recall"] < 0.1 < 0.5 < fresh["recall"]
    assert (fresh["variety"], collapsed["variety"]) == pytest.approx((1, 0), abs=0.1)
    assert fresh["accuracy"] == pytest.approx(fresh["accuracy_of_real"], abs=0.1)
