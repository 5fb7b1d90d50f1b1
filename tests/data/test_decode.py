import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from tcgan.data import formats
from tcgan.data.decode import Treatment, decode
from tcgan.data.sources import UnreadableError
from tests.helpers import picture


def decoded(image, kind="PNG", background=None, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return decode("image", io.BytesIO(file.getvalue()), Treatment((16, 16), background=background)).pixels[0]


def test_the_centre_is_cropped_and_resized_with_lanczos():
    image = picture(0, (90, 50))
    assert (decoded(image) == image.crop((20, 0, 70, 50)).resize((16, 16), Image.Resampling.LANCZOS)).all()


def test_a_large_jpeg_decoded_at_a_fraction_stays_close_to_the_full_decode():
    image = picture(0, (1000, 700))
    assert np.abs(decoded(image, "JPEG", quality=95).astype(int) - decoded(image)).mean() < 1.5


def test_exif_rotation_comes_before_the_crop():
    upright, exif = picture(0, (20, 30)), Image.Exif()
    exif[0x0112] = 6
    assert (decoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif) == decoded(upright)).all()


def test_transparent_pixels_take_the_background_whatever_they_hide():
    image = picture(0).convert("RGBA")
    image.putalpha(0)
    assert (decoded(image, background="white") == 255).all()
    assert (decoded(Image.new("P", (16, 16), 0), background="white", transparency=0) == 255).all()


@pytest.mark.parametrize(("mode", "kind"), [("CMYK", "TIFF"), ("RGBA", "PNG"), ("RGB", "BMP")])
def test_other_modes_give_the_same_colours(mode, kind):
    assert (decoded(picture(0).convert(mode), kind) == picture(0)).all()


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    red = Image.new("RGB", (16, 16), (255, 0, 0))
    assert decoded(red, icc_profile=swapped)[0, 0].tolist() == pytest.approx([0, 0, 255], abs=2)
    assert (decoded(red, icc_profile=b"nonsense") == red).all()


def test_an_enormous_image_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(formats, "MOST_PIXELS", 255)
    with pytest.raises(UnreadableError, match="more than 255 pixels"):
        decoded(picture(0))
