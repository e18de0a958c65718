import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from gcdm_fast.data import Preprocessing
from tests.data.helpers import noise_image

STATISTICS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}
SIDES = st.integers(1, 150)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(SIDES, SIDES)
def test_it_equals_torchvision_within_two_grey_levels(width, height):
    image = noise_image(width, height)
    steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor()]
    expected = transforms.Compose([*steps, transforms.Normalize(**STATISTICS)])(image)
    actual = Preprocessing(image_size=28, crop_fraction=0.875, **STATISTICS)(image)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2.01 / 255 / 0.2)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(SIDES, SIDES, SIDES, SIDES, st.floats(0.1, 1), st.sampled_from(["cover", "squash"]))
def test_any_image_fills_any_size(width, height, rows, columns, fraction, resize):
    preprocessing = Preprocessing(
        image_size=(rows, columns), mean=[0], std=[1], crop_fraction=fraction, resize=resize
    )
    pixels = preprocessing.pixels(Image.new("RGB", (width, height), (70, 70, 70)))
    assert np.array_equal(pixels, np.full((rows, columns, 1), 70))


def test_an_image_of_the_right_size_is_not_resampled():
    image = noise_image(12, 8)
    assert np.array_equal(Preprocessing(image_size=(8, 12), **STATISTICS).pixels(image), image)


def test_a_long_thin_image_is_not_enlarged_whole():
    preprocessing = Preprocessing(image_size=224, **STATISTICS)
    assert preprocessing(Image.new("RGB", (1_000_000, 1))).shape == (3, 224, 224)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"std": (1, 1)}, "std must be 3 positive numbers"),
        ({"mean": (0, 0, float("nan"))}, "mean must be a list of finite numbers"),
        ({"crop_fraction": 1.5}, "crop_fraction must be in"),
        ({"interpolation": "smooth"}, "interpolation must be one of"),
        ({"mean": (0, 0), "std": (1, 1)}, "give 1 or 3 channels"),
    ],
)
def test_bad_settings_are_explained(change, message):
    with pytest.raises(ValueError, match=message):
        Preprocessing(image_size=8, **(STATISTICS | change))(noise_image(8, 8))
