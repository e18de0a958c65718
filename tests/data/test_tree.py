import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gcdm_fast.data.tree import read_tree
from tests.data.helpers import touch


def classes_in(*folders, names=("cat", "dog")):
    return [f"{folder}/{name}/1.png" for folder in folders for name in names]


def found(root, classes=None):
    parts = read_tree(root, classes)._asdict().items()
    return {role: folder.relative_to(root).as_posix() for role, folder in parts if folder}


@settings(max_examples=30)
@given(
    st.sampled_from(["train", "Train", "TRAINING", "seg_train", "train2017", "Training Set"]),
    st.sampled_from(["val", "valid", "Validation", "seg_val", "devSet"]),
    st.sampled_from(["test", "Test", "testing", "seg_test", "TestData", "test-set"]),
    st.lists(st.sampled_from(["banner.png", "seg_pred/1.png", "docs/a.txt", "{}/x.png"])),
)
def test_splits_are_found_by_any_usual_name(tmp_path_factory, training, validation, test, clutter):
    files = [*classes_in(training, validation, test), *(c.format(training) for c in clutter)]
    root = touch(tmp_path_factory.mktemp("data"), *files)
    assert found(root) == {"training": training, "validation": validation, "test": test}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            classes_in("seg_train/seg_train", "seg_test/seg_test"),
            {"training": "seg_train/seg_train", "test": "seg_test/seg_test"},
        ),
        (classes_in("zip/train", "zip/test"), {"training": "zip/train", "test": "zip/test"}),
        (classes_in("PetImages"), {"whole": "PetImages"}),
        ([*classes_in("train"), "test/unknown/1.png"], {"training": "train"}),
        (classes_in("train", "train_augmented"), {"training": "train"}),
        (["train/1.png", "bus/1.png", "test tube/1.png"], {"whole": "."}),
        (["bullet train/images/1.png", "bus/images/1.png"], {"whole": "."}),
        (["cat/tabby/1.png", "cat/manx/1.png", "dog/pug/1.png"], {"whole": "."}),
    ],
)
def test_the_shape_of_the_tree_decides(tmp_path, files, expected):
    assert found(touch(tmp_path, *files)) == expected


@pytest.mark.parametrize(
    ("files", "message", "classes"),
    [
        (classes_in("fold1", "fold2"), "holds cat and dog, so the classes may be", ["fold1"]),
        (classes_in("cat", "dog", names=["train", "test"]), "holds test and train", ["cat", "dog"]),
        (["train/steam/1.png", "train/diesel/1.png", "bus/1.png"], "split, or a class", ["bus"]),
        (["train/1.png", "test/1.png"], "look like splits, but hold no class", ["train", "test"]),
    ],
)
def test_an_ambiguous_tree_is_explained_and_the_classes_settle_it(
    tmp_path, files, message, classes
):
    with pytest.raises(ValueError, match=message):
        read_tree(touch(tmp_path, *files))
    assert found(tmp_path, classes) == {"whole": "."}


def test_a_class_named_train_does_not_hide_the_split(tmp_path):
    names = ["bus", "train"]
    touch(tmp_path, *classes_in("train", "test", names=names))
    assert found(tmp_path, names) == {"training": "train", "test": "test"}
    assert found(tmp_path / "test", names) == {"whole": "."}


def test_two_test_splits_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"both .*test_a and .*test_b look like the test split"):
        read_tree(touch(tmp_path, *classes_in("train", "test_a", "test_b")))
