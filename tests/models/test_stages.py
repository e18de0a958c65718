import copy
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gcdm_fast.models import count_macs
from tests.models.contract import check_stages, check_traced, with_export, with_fx
from tests.models.helpers import FAMILIES, images_for, same_weights, small_model


@st.composite
def architectures(draw):
    def integers(low, high, count):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    family, scales = draw(st.sampled_from(FAMILIES)), draw(st.integers(1, 4))
    blocks = 2 * scales if family == "ranet" else draw(st.integers(1, 4))
    fields = {
        "layers_per_block": integers(1, 2, blocks),
        "width_factors": integers(1, 3, scales),
        "channels": draw(st.integers(1, 5)),
        "growth": draw(st.integers(4, 7)),
        "stem": draw(st.sampled_from(["cifar", "imagenet"])),
        "head_channels": draw(st.sampled_from([None, 3])),
        "image_size": integers(1, 40, 2),
        "in_channels": draw(st.integers(1, 4)),
        "num_classes": draw(st.integers(1, 6)),
    }
    if family == "ranet":
        fields["scales"] = list(accumulate(integers(0, 1, scales - 1), initial=1))
    return family, fields


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(architectures())
def test_any_architecture_keeps_the_stage_contract(architecture):
    family, fields = architecture
    model = small_model(family, **fields)
    assert model.num_exits == len(fields["layers_per_block"])
    check_stages(model)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("trace", [with_fx, with_export])
def test_stages_can_be_traced(family, trace):
    check_traced(small_model(family), trace)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_feature_that_is_passed_on_is_read_later(family):
    model = small_model(family)
    features = (images_for(model),)
    for index, stage in enumerate(model.stages):
        later = inputs = tuple(feature.detach().requires_grad_() for feature in features)
        total = 0
        for later_stage in model.stages[index:]:
            later, logits = later_stage(later)
            total += logits.sum()
        assert None not in torch.autograd.grad(total, inputs, allow_unused=True)
        features, _ = stage(features)


@pytest.mark.parametrize("family", FAMILIES)
def test_training_reaches_every_parameter(family):
    model = small_model(family).train()
    model(images_for(model)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_an_empty_batch(family):
    model = small_model(family)
    assert model(images_for(model, batch=0)).shape == (model.num_exits, 0, 7)


@pytest.mark.parametrize(
    "images", [torch.ones(3, 16, 16), torch.ones(1, 16, 16, 3), torch.ones(1, 3, 16, 16).byte()]
)
def test_wrong_images_are_described(images):
    with pytest.raises(ValueError, match=r"floating point, \[batch, 3, height, width\]; got"):
        small_model()(images)


def test_counting_macs_leaves_the_model_alone():
    model = small_model().train()
    before = copy.deepcopy(model.state_dict())
    macs = count_macs(model)
    assert all(a < b for a, b in pairwise(macs))
    assert model.training
    assert same_weights(model.state_dict(), before)
    assert count_macs(model.bfloat16()) == macs
