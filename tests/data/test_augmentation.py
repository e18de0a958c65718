import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gcdm_fast.data.augmentation import Augmentation

SIDES = st.integers(4, 9)


def noise(count, height, width, channels=3):
    return np.random.default_rng(0).integers(1, 128, (count, height, width, channels), np.uint8)


@given(SIDES, SIDES, st.sampled_from([1, 3]), st.integers(0, 3), st.integers(0, 99))
def test_each_result_is_a_shift_of_its_own_image(height, width, channels, shift, seed):
    pixels, mirrored = noise(4, height, width, channels), np.array([True, False, False, True])
    augmentation = Augmentation(shift=shift, flip=True)
    results = augmentation.apply(pixels.copy(), mirrored, np.random.default_rng(seed))
    for source, is_mirrored, result in zip(pixels, mirrored, results, strict=True):
        padded = np.pad(source[:, ::-1] if is_mirrored else source, [(shift,) * 2] * 2 + [(0, 0)])
        places = np.ndindex(2 * shift + 1, 2 * shift + 1)
        assert any((padded[y : y + height, x : x + width] == result).all() for y, x in places)


def test_every_shift_occurs_within_one_batch():
    pixels = noise(1, 5, 5).repeat(200, axis=0)
    results = Augmentation(shift=1).apply(pixels, np.ones(200, bool), np.random.default_rng(0))
    assert len(np.unique(results, axis=0)) == 9


def test_erasing_covers_a_quarter_of_some_images():
    pixels = noise(100, 8, 6)
    erased = Augmentation(erase=0.5).apply(pixels.copy(), None, np.random.default_rng(0))
    changed = (erased != pixels).mean(axis=(1, 2, 3))
    assert set(changed) == {0, 0.25}
    assert 35 < np.count_nonzero(changed) < 65


@given(st.integers(1, 5000), st.integers(1, 5000), st.floats(0.05, 0.99), st.integers(0, 99))
def test_a_crop_lies_in_the_image_and_keeps_its_share(width, height, least, seed):
    box = Augmentation(min_crop_area=least).crop_box(width, height, np.random.default_rng(seed))
    left, top, right, bottom = box or (0, 0, width, height)
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert (right - left) * (bottom - top) >= 0.999 * least * width * height
    assert box is None or 0.749 < (right - left) / (bottom - top) < 1.334
