import json
import math

import pytest
import torch

from gcdm_fast.data import Preprocessing
from gcdm_fast.models import count_macs, create_model, list_models, load_model
from gcdm_fast.models.presets import PRESETS
from tests.models.helpers import (
    DATA,
    FAMILIES,
    images_for,
    normal_draws,
    small_model,
    write_authors_checkpoint,
)

GOLDEN = json.loads((DATA / "golden.json").read_text())


def test_every_preset_has_golden_values():
    assert list_models() == list(GOLDEN)


@pytest.mark.parametrize("preset", GOLDEN)
def test_preset_equals_the_authors_model(preset, tmp_path):
    path = write_authors_checkpoint(tmp_path / "model.pth.tar", preset)
    model = load_model(path)
    path.unlink()  # The largest take 600 MB.
    golden = GOLDEN[preset]
    assert model.config == PRESETS[preset]
    assert sum(parameter.numel() for parameter in model.parameters()) == golden["parameters"]
    assert count_macs(model) == golden["macs_per_exit"]
    with torch.no_grad():
        logits = model(normal_draws("images", [2, *model.input_shape]))
    expected = torch.tensor(golden["first_logits"])
    torch.testing.assert_close(logits[..., :4], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", [1, 28, 33, 64, (32, 48)])
def test_any_image_size_and_one_channel(family, size):
    model = small_model(family, image_size=size, in_channels=1)
    assert model(images_for(model)).shape == (model.num_exits, 2, 7)
    assert model.preprocessing.channels == 1


def test_initialisation_is_the_authors():
    torch.manual_seed(0)
    head = create_model("msdnet_cifar_tiny").stages[0].head
    first = head.pool.first
    assert first.conv.weight.std().item() == pytest.approx(math.sqrt(2 / (9 * 128)), rel=0.02)
    assert (first.norm.weight == 1).all()
    assert not first.norm.bias.any()
    assert not head.linear.bias.any()


def test_class_names_set_the_class_count():
    model = create_model("msdnet_cifar_tiny", class_names=["b", "a"])
    assert (model.num_classes, model.class_names) == (2, ("b", "a"))


def test_an_unknown_preset_gets_suggestions():
    with pytest.raises(ValueError, match=r"unknown preset 'ranet_c1'; try .*ranet_c1_lg"):
        create_model("ranet_c1")


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("msdnet", {"classes": 3}, "no field 'classes'; it has num_classes"),
        ("msdnet", {"num_classes": 0}, "num_classes must be an integer from 1"),
        ("msdnet", {"num_classes": 10**12}, "num_classes must be an integer from 1"),
        ("msdnet", {"channels": 2.5}, "channels must be an integer"),
        ("msdnet", {"head_channels": True}, "head_channels must be an integer"),
        ("msdnet", {"image_size": (3, 32, 32)}, r"one side or \(height, width\)"),
        ("msdnet", {"layers_per_block": []}, "layers_per_block must be a list"),
        ("msdnet", {"layers_per_block": [1, 0]}, "each of layers_per_block"),
        ("msdnet", {"stem": "mnist"}, "stem must be one of cifar, imagenet"),
        ("msdnet", {"growth": 1, "width_factors": [1, 1]}, "must be at least 2"),
        ("msdnet", {"class_names": ["a", "b"]}, "2 class names for 7 classes"),
        ("msdnet", {"class_names": ["a"] * 7}, "holds 'a' twice"),
        (
            "msdnet",
            {"preprocessing": Preprocessing(image_size=8, mean=[0], std=[1])},
            r"shape \(1, 8, 8\), but the model takes \(3, 16, 16\)",
        ),
        ("ranet", {"scales": [1, 3, 4]}, "rise by 0 or 1"),
        ("ranet", {"scales": [1, 2]}, "2 scales need 2 width_factors and 4 layers_per_block"),
        ("ranet", {"growth": 3}, "must be at least 4"),
    ],
)
def test_a_bad_configuration_names_its_field(family, overrides, message):
    with pytest.raises(ValueError, match=message):
        small_model(family, **overrides)
