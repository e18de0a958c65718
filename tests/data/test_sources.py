import json
import shutil
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from torchvision import datasets

from gcdm_fast.data import (
    ImageLoader,
    Preprocessing,
    SplitRecord,
    has_test_set,
    hold_out,
    open_calibration_set,
    open_test_set,
    open_training_set,
    open_validation_set,
)
from tests.data.helpers import noise_image, write_classes, write_fashion_mnist


def trained_on(data, classes=None, root=None, format_version=2):
    images, skipped = open_training_set(data, classes, root=root)
    training, validation = hold_out(images, 0.4)
    record = SplitRecord.of(validation, skipped, training if format_version > 1 else None)
    names = images.class_names
    metadata = json.loads(json.dumps({"split": asdict(record)}))
    return SimpleNamespace(num_classes=len(names), class_names=names, metadata=metadata)


@pytest.fixture
def data(tmp_path):
    write_classes(tmp_path / "data/train", {"ant": 5, "[red]": 5, "émeu": 5})
    write_classes(tmp_path / "data/val", {"ant": 1, "[red]": 2, "émeu": 3}, side=12)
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


def names_of(images):
    return [images.name(index) for index in range(len(images))]


@pytest.mark.parametrize("format_version", [1, 2])
def test_of_the_training_folder_only_the_held_out_images_are_scored(data, format_version):
    model = trained_on(data / "train", format_version=format_version)
    assert len(open_test_set(data / "val", model)) == 6
    assert names_of(open_test_set(data / "train", model)) == model.metadata["split"]["validation"]


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("all_images", [False, True])
def test_calibration_never_gets_a_training_image(data, format_version, all_images):
    folder = data / "train"
    model = trained_on(folder, format_version=format_version)
    held_out = model.metadata["split"]["validation"]
    trained = sorted(set(names_of(open_training_set(folder)[0])) - set(held_out))
    noise_image(16, 16, seed=98).save(folder / trained[0])
    noise_image(16, 16, seed=99).save(folder / held_out[0])
    (folder / held_out[-1]).unlink()
    assert names_of(open_calibration_set(folder, model, all_images=all_images)) == held_out[:-1]


def test_training_images_are_known_under_any_name(data):
    model = trained_on(data)
    held_out = [(data / "train" / n).read_bytes() for n in model.metadata["split"]["validation"]]
    for file in list(data.glob("train/*/*.png")):
        file.rename(file.with_stem(f"renamed {file.stem}"))
    found = open_calibration_set(data, model)
    assert [Path(path).read_bytes() for path in found.paths] == held_out


def test_with_no_record_the_test_set_is_used_only_when_asked(data):
    model = SimpleNamespace(num_classes=3, class_names=None, metadata={})
    assert open_calibration_set(data, model).root == data / "val"
    (data / "val").rename(data / "test")
    for given in (data, data / "test"):
        with pytest.raises(ValueError, match="pass `all_images` to use the test images"):
            open_calibration_set(given, model)
        assert open_calibration_set(given, model, all_images=True).root == data / "test"


@pytest.mark.parametrize("numbers", [range(12), [0, 2, 10]])
def test_numbered_folders_are_the_labels_of_a_model_without_names(tmp_path, numbers):
    write_classes(tmp_path, {str(number): 1 for number in numbers})
    images = open_test_set(tmp_path, SimpleNamespace(num_classes=12, class_names=None, metadata={}))
    assert images.labels == [int(Path(path).parent.name) for path in images.paths]
