from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from gcdm_fast.data import read_image
from tests.data.helpers import noise_image

WHITE = (255, 255, 255)


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.png", Image.new("L", (2, 2), 90), {}, (90, 90, 90)),
        ("bits.png", Image.new("1", (2, 2), 1), {}, WHITE),
        ("palette.png", palette_image(), {}, (10, 20, 30)),
        ("palette.gif", palette_image(), {}, (10, 20, 30)),
        ("clear palette.png", palette_image(), {"transparency": 1}, WHITE),
        ("half.png", Image.new("RGBA", (2, 2), (255, 0, 0, 128)), {}, (255, 127, 127)),
        ("clear.png", Image.new("LA", (2, 2), (0, 0)), {}, WHITE),
        ("keyed.png", Image.new("RGB", (2, 2), (1, 2, 3)), {"transparency": (1, 2, 3)}, WHITE),
        ("ink.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {"quality": 100}, (0, 255, 255)),
        ("deep.png", Image.new("I;16", (2, 2), 257 * 90), {}, (90, 90, 90)),
        ("deep.pgm", Image.new("I", (2, 2), 257 * 90), {}, (90, 90, 90)),
        ("deep clear.png", Image.new("I;16", (2, 2), 300), {"transparency": 300}, WHITE),
        ("float.tif", Image.new("F", (2, 2), 0.2), {}, (51, 51, 51)),
        ("bad exif.png", Image.new("L", (2, 2), 9), {"exif": b"not a TIFF header"}, (9, 9, 9)),
        ("wavelets.jp2", Image.new("RGB", (2, 2), (1, 2, 3)), {}, (1, 2, 3)),
        ("png.JPEG", Image.new("RGB", (2, 2), (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
    ],
)
def test_the_colour_is_what_a_viewer_shows(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    read = read_image(tmp_path / name)
    assert (read.mode, read.size, read.getpixel((0, 0))) == ("RGB", image.size, colour)


def test_exif_rotation_is_applied(tmp_path):
    upright = noise_image(6, 4)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "photo.png"), upright)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("length", [0, 30, 1000])
def test_a_damaged_file_is_named(tmp_path, suffix, length):
    path = tmp_path / f"broken.{suffix}"
    noise_image(64, 64).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=rf"cannot read the image .*broken\.{suffix}"):
        read_image(path)


def test_only_the_listed_formats_are_decoded(tmp_path):
    noise_image(4, 4).save(tmp_path / "other.png", format="PCX")
    with pytest.raises(ValueError, match="not in a supported format"):
        read_image(tmp_path / "other.png")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(ValueError, match=r"huge\.pgm: it has more than 80,000,000 pixels"):
        read_image(tmp_path / "huge.pgm")


@pytest.mark.skipif(not find_spec("pi_heif"), reason="a machine with no registry may lack it")
def test_heic_is_read():
    read = read_image(Path(__file__).parent / "orange.heic")
    np.testing.assert_allclose(read.getpixel((0, 0)), (255, 165, 0), atol=3)
