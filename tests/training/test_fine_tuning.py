import pytest
import timm
import torch

import gcdm_fast as gf
from gcdm_fast.data import open_validation_set
from gcdm_fast.models.relabelling import change_classes
from gcdm_fast.models.trained import trained_backbone
from tests.data.helpers import noise_image, write_classes
from tests.models.helpers import images_for, same_weights, small_model

QUICK = {"epochs": 1, "progress": False}


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


SAVED_AS = {
    "compiled": lambda own, _: prefixed("_orig_mod.", own),
    "lightning": lambda own, other: {
        "state_dict": prefixed("ema.module.", other)
        | prefixed("model._orig_mod.", own)
        | {"loss.weight": torch.ones(3)}
    },
    "script": lambda own, other: {"model_ema": other, "net": prefixed("module.", own), "epoch": 3},
    "only averaged": lambda own, _: {"state_dict_ema": own},
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_weights_as_training_scripts_save_them(form, tmp_path):
    own, other = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))
    torch.save(SAVED_AS[form](own, other), tmp_path / "w.pth")
    network = trained_backbone("timm/test_resnet", tmp_path / "w.pth", None)
    assert same_weights(network.state_dict(), own)


def test_two_networks_in_one_file_are_not_guessed_between(tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save({"teacher": state, "student": state}, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="'teacher' and 'student'"):
        trained_backbone("timm/test_resnet", tmp_path / "w.pth", None)
    with pytest.raises(ValueError, match="not those of timm/test_vit"):
        trained_backbone("timm/test_vit", tmp_path / "w.pth", None)


@pytest.mark.parametrize("saved_size", [160, 32])
def test_a_transformer_trains_offline_at_another_size(saved_size, data, tmp_path):
    torch.save(timm.create_model("test_vit", img_size=saved_size).state_dict(), tmp_path / "w.pth")
    options = {"weights": tmp_path / "w.pth", "image_size": 32, "freeze": True}
    result = gf.train("timm/test_vit", data, tmp_path / "run", **options, **QUICK)
    opened = gf.load_model(result.checkpoint)
    assert opened.input_shape == (3, 32, 32)
    torch.testing.assert_close(opened(images_for(opened)), result.model(images_for(opened)))


def test_a_checkpoint_trains_on_other_classes(data, tmp_path):
    gf.save_model(
        small_model(num_classes=5, class_names=list("vwxyz")), tmp_path / "old.safetensors"
    )
    result = gf.train(tmp_path / "old.safetensors", data, tmp_path / "run", **QUICK)
    names = tuple(sorted(folder.name for folder in (data / "train").iterdir()))
    assert gf.load_model(result.checkpoint).class_names == names


@torch.no_grad()
def test_a_class_that_stays_keeps_its_logits():
    model = small_model(num_classes=3, class_names=["a", "b", "c"])
    before = model(images_for(model))
    change_classes(model, ["c", "new", "a", "newer"])
    torch.testing.assert_close(model(images_for(model))[..., [2, 0]], before[..., [0, 2]])


def test_an_added_class_is_validated_too(tmp_path):
    write_classes(tmp_path / "data", {"a": 5, "b": 5})
    first = gf.train(small_model(num_classes=2), tmp_path / "data", tmp_path / "1", **QUICK)
    (tmp_path / "data/c").mkdir()
    for index in range(5):
        noise_image(16, 16, 100 + index).save(tmp_path / f"data/c/{index}.png")
    second = gf.train(
        first.checkpoint, tmp_path / "data", tmp_path / "2", new_classes=True, **QUICK
    )
    assert open_validation_set(tmp_path / "data", second.model).labels == [0, 1, 2]


def test_weights_from_a_file_keep_their_tags_preprocessing(tmp_path):
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "w.pth")
    for tag, filter_name in (("tv_in1k", "bilinear"), ("a1_in1k", "bicubic")):
        network = trained_backbone(f"timm/resnet18.{tag}", tmp_path / "w.pth", None)
        assert network.pretrained_cfg["interpolation"] == filter_name
