import json
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from torchvision import datasets

from gcdm_fast.data import (
    ImageLoader,
    Preprocessing,
    SplitRecord,
    has_test_set,
    hold_out,
    open_test_set,
    open_training_set,
    open_validation_set,
)
from tests.data.helpers import noise_image, write_classes, write_fashion_mnist


def trained_on(data, classes=None, root=None):
    images, skipped = open_training_set(data, classes, root=root)
    record = SplitRecord.of(hold_out(images, 0.4)[1], skipped)
    names = images.class_names
    metadata = json.loads(json.dumps({"split": asdict(record)}))
    return SimpleNamespace(num_classes=len(names), class_names=names, metadata=metadata)


@pytest.fixture
def data(tmp_path):
    write_classes(tmp_path / "data/train", {"ant": 5, "[red]": 5, "émeu": 5})
    write_classes(tmp_path / "data/val", {"ant": 1, "[red]": 2, "émeu": 3})
    return tmp_path / "data"


def test_a_subset_skips_the_other_classes_but_not_a_new_one(data):
    model = trained_on(data, ["émeu", "ant"])
    assert open_test_set(data, model).labels == [1, 0, 0, 0]
    assert open_validation_set(data, model).labels == [1, 1, 0, 0]
    write_classes(data / "val", {"wasp": 1})
    with pytest.raises(ValueError, match="folder 'wasp'"):
        open_test_set(data, model)


def test_validation_images_are_found_after_the_data_moves_and_grows(data, tmp_path):
    model = trained_on(data)
    moved = data.rename(tmp_path / "moved")
    noise_image(8, 8).save(moved / "train/ant/0.png")
    write_classes(moved / "train", {"bee": 2})
    found = open_validation_set(moved, model)
    assert found.paths == [str(moved / "train" / n) for n in model.metadata["split"]["validation"]]


def test_the_current_folder_is_data_too(data, monkeypatch):
    model = trained_on(data)
    monkeypatch.chdir(data / "train")
    assert len(open_validation_set(".", model)) == 6


def test_other_data_is_refused(data):
    model = trained_on(data)
    first = data / "train" / model.metadata["split"]["validation"][0]
    noise_image(16, 16, seed=99).save(first)
    with pytest.raises(ValueError, match="other contents or classes"):
        open_validation_set(data, model)
    first.unlink()
    with pytest.raises(ValueError, match=r"lacks 1 of the 6 validation images, such as \[red\]/"):
        open_validation_set(data, model)
    model.metadata = {}
    with pytest.raises(ValueError, match="does not record a validation split"):
        open_validation_set(data, model)


def test_a_named_data_set_with_a_subset(tmp_path):
    root = write_fashion_mnist(tmp_path)
    model = trained_on("fashion-mnist", ["Bag", "T-shirt/top"], root)
    test = open_test_set("fashion-mnist", model, root=root)
    as_stored = Preprocessing(image_size=28, mean=(0,), std=(1 / 255,))
    ((images, labels),) = ImageLoader(test, as_stored)
    stored = datasets.FashionMNIST(root, train=False).data[[0, 8, 10, 18, 20, 28]]
    assert labels.tolist() == [1, 0] * 3
    assert images[:, 0].round().byte().equal(stored)
    assert sorted(open_validation_set("fashion-mnist", model, root=root).labels) == [0, 1]


def test_a_failed_download_says_where_the_data_should_be(tmp_path, monkeypatch):
    def offline(_):
        raise OSError("no route")

    monkeypatch.setattr(datasets.CIFAR10, "download", offline)
    with pytest.raises(ValueError, match=r"cifar10 is not in .* cannot be downloaded.*no route"):
        open_training_set("cifar10", root=tmp_path)


def test_a_folder_wins_over_a_name(data, monkeypatch):
    monkeypatch.chdir(data.rename(data.with_name("cifar10")).parent)
    assert len(open_training_set("cifar10")[0]) == 15


def test_mistakes_are_named(data):
    with pytest.raises(ValueError, match="class 'ants', nor of 1 more; did you mean 'ant'"):
        open_training_set(data, ["ants", "bees"])
    with pytest.raises(ValueError, match=r"nor a named data set \(cifar10, "):
        open_training_set("cifar-100")
    with pytest.raises(ValueError, match="a root goes with a named data set"):
        open_training_set(data, root=data)
    assert has_test_set(data)
    assert not has_test_set(data / "train")
    shutil.rmtree(data / "train")
    with pytest.raises(ValueError, match="has a val folder, but no train folder"):
        open_training_set(data)


def test_scoring_the_training_images_gives_a_warning(data, recwarn):
    model = trained_on(data / "train")
    open_test_set(data / "val", model)
    assert not recwarn
    with pytest.warns(UserWarning, match="was trained on"):
        open_test_set(data / "train", model)
