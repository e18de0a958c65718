import pytest
import torch

from gcdm_fast.data import ClassFolders, ImageLoader, Preprocessing, read_image
from tests.data.helpers import write_classes

PREPROCESSING = Preprocessing(image_size=(8, 12), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))


@pytest.fixture
def dataset(tmp_path):
    return ClassFolders(write_classes(tmp_path, {"a": 4, "b": 7}))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_hold_every_image_in_order(dataset, workers):
    loader = ImageLoader(dataset, PREPROCESSING, batch_size=2, workers=workers)
    images, labels = zip(*loader, strict=True)
    expected = torch.stack([PREPROCESSING(read_image(path)) for path in dataset.paths])
    assert len(images) == len(loader) == len(list(loader)) == 6
    assert torch.equal(torch.cat(images), expected)
    assert torch.cat(labels).tolist() == [0] * 4 + [1] * 7
    assert images[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_image_is_named(dataset, workers):
    (dataset.root / "b" / "03.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"^cannot read the image .*03\.png"):
        list(ImageLoader(dataset, PREPROCESSING, batch_size=2, workers=workers))


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"workers": -1}, {"preprocessing": None}])
def test_bad_arguments_are_named(dataset, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ImageLoader(dataset, **({"preprocessing": PREPROCESSING} | options))
