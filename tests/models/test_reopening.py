"""A checkpoint opens as the model that was saved, or not at all."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

from gcdm_fast.models import create_model, load_model, save_model
from tests.models.helpers import images_for, small_model


def swap_activation(model):
    model.stages[0].head.pool.first.relu = nn.LeakyReLU(0.3)


def widen_epsilon(model):
    model.stages[1].head.pool.first.norm.eps = 0.5


def add_layers(model):
    model.stages[2].head.linear = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 7))


def tie_weights(model):
    model.stages[1].head.linear.weight = model.stages[0].head.linear.weight


@pytest.mark.parametrize("change", [swap_activation, widen_epsilon, add_layers, tie_weights])
def test_a_changed_preset_opens_as_itself(change, tmp_path):
    model = small_model()
    change(model)
    save_model(model, tmp_path / "model.safetensors")
    images = images_for(model)
    assert load_model(tmp_path / "model.safetensors")(images).equal(model(images))


def test_a_hook_that_changes_the_answer_is_not_lost_silently(tmp_path):
    model = small_model()
    model.stages[0].head.register_forward_hook(lambda _, __, logits: -logits)
    save_model(model, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"a hook changes .*into=model"):
        load_model(tmp_path / "model.safetensors")


@pytest.mark.parametrize("seed", range(8))
def test_any_damaged_weight_is_noticed(seed, tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(small_model(), path)
    content = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    generator = torch.Generator().manual_seed(seed)
    content[torch.randint(start, len(content), (), generator=generator)] ^= 1 << seed
    path.write_bytes(content)
    with pytest.raises(ValueError, match="no longer match their checksum"):
        load_model(path)


def test_a_small_file_cannot_ask_for_a_large_model(tmp_path):
    config = {
        "num_classes": 10**6,
        "image_size": [32, 32],
        "exits": ["features.4"],
        "frozen": False,
    }
    config |= {"backbone": "torchvision/vgg19", "backbone_options": {"num_classes": 10**6}}
    description = {"format_version": 1, "family": "attached", "config": config, "metadata": {}}
    description |= {"class_names": None, "preprocessing": None}
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"w": torch.ones(1)}, path, {"gcdm_fast": json.dumps(description)})
    with pytest.raises(ValueError, match="absent in the file"):
        load_model(path)


def test_the_default_device_is_honoured(tmp_path):
    save_model(small_model(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        made = create_model("msdnet_cifar_tiny"), load_model(tmp_path / "model.safetensors")
        named = load_model(tmp_path / "model.safetensors", device="cpu")
    assert all(parameter.is_meta for model in made for parameter in model.parameters())
    assert named(images_for(named)).equal(small_model()(images_for(named)))
