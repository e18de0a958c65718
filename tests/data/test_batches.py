import pytest
import torch

from gcdm_fast.data import ClassFolders, ImageLoader, Preprocessing, cache
from gcdm_fast.data.augmentation import Augmentation
from gcdm_fast.data.batches import TrainingBatches
from tests.data.helpers import write_classes

PREPROCESSING = Preprocessing(image_size=(8, 12), mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
STRONG = Augmentation(shift=2, flip=True, erase=0.5)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Thirteen images, each its own class."""
    return ClassFolders(
        write_classes(tmp_path_factory.mktemp("data"), dict.fromkeys("abcdefghijklm", 1))
    )


def epoch_of(images, augmentation=STRONG, *, epoch=0, first_step=0, batch_size=4, **options):
    batches = TrainingBatches(images, PREPROCESSING, augmentation, batch_size, **options)
    batches.load()
    return [torch.cat(part) for part in zip(*batches.epoch(epoch, first_step), strict=True)]


def test_without_augmentation_images_are_those_of_evaluation(images):
    ((expected, _),) = ImageLoader(images, PREPROCESSING)
    pixels, labels = epoch_of(images, Augmentation())
    assert torch.equal(pixels, expected[labels])
    assert len(set(labels.tolist())) == len(labels) == 12


def test_two_epochs_show_both_sides_of_every_image(images):
    epochs = [epoch_of(images, Augmentation(flip=True), epoch=e, batch_size=99) for e in (0, 1)]
    first, second = (pixels[labels.argsort()] for pixels, labels in epochs)
    assert torch.equal(first, second.flip(-1))
    assert not torch.equal(epochs[0][1], epochs[1][1])


@pytest.mark.parametrize("augmentation", [STRONG, Augmentation(min_crop_area=0.1)])
def test_batches_do_not_depend_on_the_start_the_cache_or_threads(images, augmentation, monkeypatch):
    whole, _ = epoch_of(images, augmentation, workers=0)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    assert torch.equal(epoch_of(images, augmentation, first_step=1, workers=3)[0], whole[4:])
    assert not torch.equal(epoch_of(images, augmentation, seed=1)[0], whole)


def test_processes_share_out_each_batch(images):
    alone = epoch_of(images, batch_size=6)[1]
    shares = [epoch_of(images, batch_size=7, share=(rank, 2))[1] for rank in range(2)]
    assert torch.equal(torch.stack(shares, dim=1).flatten(), alone)


def test_cached_images_are_decoded_once(tmp_path):
    loader = ImageLoader(
        ClassFolders(write_classes(tmp_path, {"a": 5})), PREPROCESSING, batch_size=2
    )
    expected, cached = list(loader), cache.cached_if_small(loader)
    (tmp_path / "a/00.png").unlink()
    torch.testing.assert_close(list(cached), expected, rtol=0, atol=0)


def test_impossible_batches_are_refused(images):
    with pytest.raises(ValueError, match="at least 4 images, two for each process"):
        epoch_of(images, batch_size=3, share=(0, 2))
    with pytest.raises(ValueError, match="shift must be below the image size"):
        epoch_of(images, Augmentation(shift=8))
