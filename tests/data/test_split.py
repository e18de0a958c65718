from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gcdm_fast.data import ClassFolders, hold_out


def sorted_by_class(root, counts):
    for label, count in enumerate(counts):
        (root / str(label)).mkdir()
        for index in range(count):
            (root / str(label) / f"{index}.png").touch()
    return ClassFolders(root)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 30), max_size=5), st.floats(0.01, 0.99), st.integers(0, 2**32))
def test_every_class_gives_its_share(tmp_path_factory, counts, fraction, seed):
    counts = [2, *counts]
    images = sorted_by_class(tmp_path_factory.mktemp("data"), counts)
    training, validation = hold_out(images, fraction, seed)
    assert sorted(training.paths + validation.paths) == sorted(images.paths)
    assert hold_out(images, fraction, seed)[1].paths == validation.paths
    held = Counter(validation.labels)
    for label, count in enumerate(counts):
        assert min(1, count - 1) <= held[label] < count
        assert abs(held[label] - fraction * count) < 1


def test_the_seed_picks_the_images(tmp_path):
    images = sorted_by_class(tmp_path, [50, 50])
    assert len(hold_out(images)[1]) == 10
    assert hold_out(images, seed=1)[1].paths != hold_out(images, seed=2)[1].paths


def test_too_little_data_and_a_bad_fraction_are_named(tmp_path):
    images = sorted_by_class(tmp_path, [1, 1])
    with pytest.raises(ValueError, match="one image in each class"):
        hold_out(images)
    with pytest.raises(ValueError, match="validation_fraction must be between 0 and 1"):
        hold_out(images, 1)
