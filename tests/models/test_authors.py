import argparse
import os

import pytest
import torch

from gcdm_fast.models import create_model, load_model
from gcdm_fast.models.torch_files import read_torch_file
from tests.models.helpers import authors_state, same_weights, write_authors_checkpoint


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model_best.pth.tar"


def test_an_old_bare_state_dict_in_any_order_loads_the_same(path):
    expected = load_model(write_authors_checkpoint(path))
    state = authors_state("msdnet_cifar_tiny")
    old = {key: state[key] for key in sorted(state) if "num_batches" not in key}
    torch.save(old, path, _use_new_zipfile_serialization=False)
    model = load_model(path)
    assert same_weights(model.state_dict(), expected.state_dict())
    assert not model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("classes", "red_mean"), [(10, 0.4914), (100, 0.5071), (3, None)])
def test_the_class_count_picks_the_statistics(path, classes, red_mean):
    model = load_model(write_authors_checkpoint(path, classes=classes))
    assert (model.num_classes, model.class_names) == (classes, None)
    assert (model.preprocessing and model.preprocessing.mean[0]) == red_mean


def test_an_architecture_that_is_no_preset_loads_into_a_given_model(path):
    state = authors_state("msdnet_cifar_tiny")
    stem = "blocks.0.0.layers.0.net.0.weight"
    state[stem] = state[stem][:, :1]
    torch.save({"state_dict": state}, path)
    with pytest.raises(ValueError, match=r"fit no preset.*into=model"):
        load_model(path)
    with pytest.raises(ValueError, match="do not have the shapes of the given model"):
        load_model(path, into=create_model("msdnet_cifar_tiny"))
    model = load_model(path, into=create_model("msdnet_cifar_tiny", in_channels=1))
    assert torch.equal(model.stages[0].body.stem.scales[0].conv.weight, state[stem])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.randperm(50), "holds no model weights"),  # index.pth
        ([6.8e6, 1.4e7], "holds no model weights"),  # flops.pth
        ({"fc.weight": torch.ones(1)}, "not a checkpoint of the MSDNet or RANet authors' code"),
        ({"state_dict": {}, "args": argparse.Namespace()}, "pickled code, which is never run"),
    ],
)
def test_other_torch_files_are_refused(path, content, message):
    torch.save(content, path)
    with pytest.raises(ValueError, match=rf"model_best.pth.tar is .*{message}"):
        load_model(path)


@pytest.mark.parametrize("length", [0, 5, 100_000])
def test_a_cut_off_file_is_refused(path, length):
    path.write_bytes(write_authors_checkpoint(path).read_bytes()[:length])
    with pytest.raises(ValueError, match="is not a checkpoint: it is cut off"):
        load_model(path)


def test_the_old_format_keeps_views_runs_no_code_and_notices_a_cut(path, tmp_path):
    def save(content):
        torch.save(content, path, _use_new_zipfile_serialization=False)

    whole = torch.arange(24.0).view(4, 6)
    tensors = {"whole": whole, "part": whole.t()[1:, ::2], "empty": torch.ones(0).long()}
    save({"epoch": 3, "state_dict": tensors | {"half": torch.nn.Parameter(whole.half())}})
    content = read_torch_file(path)
    torch.testing.assert_close(content["state_dict"], tensors | {"half": whole.half()})
    assert content["epoch"] == 3

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(EOFError):
        read_torch_file(path)

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"state_dict": Code()})
    with pytest.raises(ValueError, match="pickled code"):
        load_model(path)
    assert not (tmp_path / "made").exists()
