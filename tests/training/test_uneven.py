import numpy as np
import pytest
import torch

import gcdm_fast as gf
from gcdm_fast.data import ClassFolders, Preprocessing
from gcdm_fast.data.augmentation import Augmentation
from gcdm_fast.data.batches import TrainingBatches
from gcdm_fast.inference.tally import Tally
from gcdm_fast.training.recipes import recipe_for
from gcdm_fast.training.run_folder import Epoch
from tests.data.helpers import write_classes
from tests.models.helpers import small_model


def epoch_of(folder, **options):
    plain = Preprocessing(image_size=4, mean=(0, 0, 0), std=(1, 1, 1))
    batches = TrainingBatches(ClassFolders(folder), plain, Augmentation(), 4, **options)
    return [torch.cat(part) for part in zip(*batches.epoch(0), strict=True)]


def test_uneven_classes_are_drawn_equally_often(tmp_path):
    write_classes(tmp_path, {"a": 20, "b": 3, "c": 1})
    images, labels = epoch_of(tmp_path, balance=True, least_images=60)
    assert labels.bincount().tolist() == [20, 20, 20]
    assert len(images[labels == 0].unique(dim=0)) == 20


def test_even_classes_are_drawn_as_without_balancing(tmp_path):
    write_classes(tmp_path, {"a": 7, "b": 5})
    assert torch.equal(epoch_of(tmp_path, balance=True)[0], epoch_of(tmp_path)[0])


def test_only_a_run_of_the_default_length_is_lengthened():
    assert recipe_for(small_model()).min_epoch_images > 1000
    assert recipe_for(small_model(), epochs=3).min_epoch_images == 0


def tally_of(labels, answers, classes):
    tally = Tally(1, classes, torch.device("cpu"))
    tally.add(torch.eye(classes)[answers][None], torch.as_tensor(labels))
    return tally


def test_an_epoch_that_never_predicts_the_small_class_is_not_the_best():
    labels = [0] * 40 + [1] * 2
    blind, seeing = (
        Epoch(1, 0, 0, 0, 0, 0, tally_of(labels, answers, 2).evaluation())
        for answers in ([0] * 42, [0] * 36 + [1] * 6)
    )
    assert blind.validation.fused > seeing.validation.fused
    assert (blind.score, seeing.score) == (50, 95)


@pytest.mark.parametrize("seed", range(5))
def test_recall_and_confusion_equal_a_direct_count(seed):
    labels, answers = np.random.default_rng(seed).integers([[5], [6]], size=(2, 80))
    result = tally_of(labels, answers, 6).by_class()
    matrix = np.zeros((6, 6), int)
    np.add.at(matrix, (labels, answers), 1)
    assert result.confusion == [
        (*cell, matrix[cell]) for cell in zip(*matrix.nonzero(), strict=True)
    ]
    recall = 100 * matrix.diagonal()[:5] / matrix.sum(1)[:5]
    assert result.recall == pytest.approx([*recall, None])
    assert result.balanced == pytest.approx([recall.mean()])


def test_evaluate_gives_each_classs_recall():
    model = small_model()
    result = gf.evaluate(model, [(torch.zeros(3, *model.input_shape), torch.tensor([0, 1, 1]))])
    assert sum(count for *_, count in result.confusion) == 3
    assert result.recall[2:] == [None] * (model.num_classes - 2)
