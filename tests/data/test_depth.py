import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gcdm_fast.data import ClassFolders, Preprocessing, read_image
from gcdm_fast.data.value_range import measure_value_range

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
LEVELS = np.arange(256).reshape(16, 16)


def write_tiff(path, values, photometric=1):
    """Pillow writes few of the kinds that it reads."""
    height, width, samples = np.atleast_3d(values).shape
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 1, 262: photometric, 273: 8}
    tags |= {277: samples, 278: height, 279: values.nbytes, 339: " uif".index(values.dtype.kind)}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(header + values.tobytes() + struct.pack("<H", len(tags)) + table + bytes(4))
    return path


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [
        ("f4", 0, 1),
        ("f4", 40, 220),
        ("f4", -3, 2),
        ("f4", 1e-6, 2e-6),
        ("i1", -128, 127),
        ("i2", -1000, 3000),
        ("i4", -(10**6), 10**9),
        ("u2", 0, 65535),
        ("u2", 0, 4095),
        ("u2", 30000, 30510),
        ("u4", 0, 2**32 - 1),
    ],
)
def test_a_deep_file_keeps_its_contrast(tmp_path, kind, black, white):
    values = (black + (white - black) * RAMP).astype(kind)
    shown = np.asarray(read_image(write_tiff(tmp_path / "a.tif", values)))
    np.testing.assert_allclose(shown[..., 0], LEVELS, atol=1)


@pytest.mark.parametrize(("kind", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_white_may_be_zero(tmp_path, kind, white):
    path = write_tiff(tmp_path / "a.tif", (white * RAMP).astype(kind), photometric=0)
    np.testing.assert_allclose(np.asarray(read_image(path))[..., 0], 255 - LEVELS, atol=1)


@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_keeps_its_low_bits(tmp_path, white):
    ramps = np.stack([RAMP, RAMP.T, 1 - RAMP], -1)
    path = write_tiff(tmp_path / "a.tif", (white * ramps).astype("u2"), photometric=2)
    np.testing.assert_allclose(read_image(path), 255 * ramps, atol=1)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -3.4e38, 1e9])
def test_one_wild_pixel_does_not_blank_the_rest(tmp_path, outlier):
    values = np.tile(100 * RAMP, (4, 4)).astype("f4")
    values[0, 0] = outlier
    shown = np.asarray(read_image(write_tiff(tmp_path / "a.tif", values)))
    np.testing.assert_allclose(shown[16:32, :16, 0], LEVELS, atol=1)


def test_a_data_set_has_one_range_in_which_a_dark_image_stays_dark(tmp_path):
    for name, white in {"bright": 4000, "dark": 1000}.items():
        write_tiff(tmp_path / name / "a.tif", (white * RAMP).astype("u2"))
    images = ClassFolders(tmp_path)
    assert measure_value_range(images) == (0, 4000)
    assert measure_value_range(images, (0, 4095)) == (0, 4095)
    alone = Preprocessing(image_size=16, mean=(0,), std=(1,))
    together = replace(alone, value_range=(0, 4000))
    assert [alone.pixels(images.read(i)).max() for i in (0, 1)] == [255, 255]
    assert [together.pixels(images.read(i)).max() for i in (0, 1)] == [255, 64]


@pytest.mark.parametrize(("ink", "paper"), [(255, 0), (240, 0), (0, 255), (128, 255)])
def test_a_drawing_on_transparency_shows(tmp_path, ink, paper):
    drawing = Image.new("LA", (4, 4), (ink, 0))
    drawing.putpixel((1, 1), (ink, 255))
    drawing.save(tmp_path / "a.png")
    shown = np.asarray(read_image(tmp_path / "a.png"))
    assert (shown[1, 1, 0], shown[0, 0, 0]) == (ink, paper)
