import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gcdm_fast.inference import evaluate, inference_copy
from gcdm_fast.models import Head, ModelConfig, MultiExitModel, Stage, save_model
from gcdm_fast.ops import decide, fuse
from tests.models.helpers import FAMILIES, images_for, same_weights, small_model


class Row(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index

    def forward(self, features):
        return features, features[0][:, 0, self.index]


def score(logits, labels, batch_size=4):
    """Evaluate a model whose images are its logits `[C, B, K]`."""
    exits, _, classes = logits.shape
    heads = [Head(nn.Identity(), nn.Linear(classes, classes, bias=False)) for _ in range(exits)]
    for head in heads:
        nn.init.eye_(head.linear.weight)
    config = ModelConfig(num_classes=classes, in_channels=1, image_size=(exits, classes))
    model = MultiExitModel([Stage(Row(i), head) for i, head in enumerate(heads)], config)
    # Keeps it in PyTorch. Other runtimes give no answer at any exit for an image with a NaN.
    model.stages[0].register_forward_hook(lambda *_: None)
    images = logits.transpose(0, 1)[:, None]
    return evaluate(model, zip(images.split(batch_size), labels.split(batch_size), strict=True))


def percent(hits):
    return pytest.approx((100 * hits.double().mean(dim=1)).tolist())


def test_fusion_overrules_a_hesitant_last_exit():
    result = score(torch.tensor([[[9.0, 0]], [[0, 0.1]]]), torch.tensor([0]))
    assert (result.images, result.plain, result.fused) == (1, [100, 0], [100, 100])
    assert result.plain_top5 == result.fused_top5 == [100, 100]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 4), st.integers(1, 30), st.integers(1, 12), st.integers(1, 32))
def test_scores_equal_a_stable_sort_at_any_batch_size(exits, images, classes, batch_size):
    generator = torch.Generator().manual_seed(images)
    logits = torch.randn(exits, images, classes, generator=generator) * 3
    logits[..., -1] = logits[..., 0]  # A tie at every exit.
    labels = torch.randint(classes, (images,), generator=generator)

    def top5(scores):
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :5]
        return percent((best == labels[:, None]).any(dim=-1))

    result = score(logits, labels, batch_size)
    assert result.plain == percent(logits.argmax(dim=-1) == labels)
    assert result.fused == percent(decide(logits).label == labels)
    assert result.plain_top5 == top5(logits)
    assert result.fused_top5 == top5(fuse(logits).evidence)


def test_nan_is_never_a_right_answer():
    logits = torch.tensor([[[1.0, 0], [torch.nan, 0]], [[1, 0], [1, 0]]])
    result = score(logits, torch.tensor([0, 0]))
    assert result.plain == result.plain_top5 == [50, 100]
    assert result.fused == result.fused_top5 == [50, 50]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_is_left_as_it_was(dtype):
    model = small_model().train().to(dtype)
    before = copy.deepcopy(model.state_dict())
    assert evaluate(model, [(images_for(model), torch.tensor([0, 6]))]).images == 2
    assert all(module.training for module in model.modules())
    assert all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    assert same_weights(model.state_dict(), before)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 7], "label 7, but the model has 7 classes"),
        ([-1, 0], "label -1"),
        ([0.0, 1.0], "must be 2 integers"),
        ([0], "must be 2 integers"),
    ],
)
def test_bad_labels_are_explained(labels, message):
    model = small_model()
    with pytest.raises(ValueError, match=message):
        evaluate(model, [(images_for(model), torch.tensor(labels))])


def test_an_empty_loader_is_an_error():
    with pytest.raises(ValueError, match="no images"):
        evaluate(small_model(), [])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_inference_copy_has_no_batch_norm_and_the_same_logits(family):
    model = small_model(family, stem="imagenet", image_size=40)
    folded = inference_copy(model)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    images = images_for(model)
    torch.testing.assert_close(folded(images), model(images), rtol=1e-4, atol=1e-4)


def test_the_inference_copy_is_not_saved_in_place_of_the_model(tmp_path):
    with pytest.raises(ValueError, match="save its original"):
        save_model(inference_copy(small_model()), tmp_path / "model.safetensors")
