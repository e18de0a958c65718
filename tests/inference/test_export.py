import json

import onnx
import pytest
import torch

import gcdm_fast as gf
from tests.examples import python_examples
from tests.inference.helpers import assert_same_answers, simulate, spreading_policy, transformer
from tests.models.helpers import images_for, small_model


def documented_loop():
    (source,) = (code for code in python_examples("docs/export.md") if "def load" in code)
    assert "torch" not in source
    assert "gcdm_fast" not in source
    namespace = {}
    exec(source, namespace)
    return namespace["load"]


@pytest.mark.parametrize(
    ("make_model", "score"),
    [(small_model, "margin"), (lambda: small_model("ranet"), "softmax"), (transformer, "margin")],
    ids=["msdnet", "ranet", "transformer"],
)
def test_the_documented_loop_gives_the_engines_answers(tmp_path, make_model, score):
    model = make_model()
    images = images_for(model, 17)
    policy = spreading_policy(model, images, score)
    gf.export_onnx(model, tmp_path, policy)

    classify, expected = documented_loop()(tmp_path), simulate(model, images, policy)
    for part in (slice(None), slice(0, 1)):
        answers = map(torch.from_numpy, classify(images[part].numpy()))
        assert_same_answers(answers, (field[part] for field in expected))
    assert gf.load_policy(tmp_path / "policy.json") == policy
    for name in json.loads((tmp_path / "model.json").read_text())["stages"]:
        graph = onnx.load(tmp_path / name).graph
        assert {node.domain for node in graph.node} == {""}
        # The exporter's notes would name the files of whoever exported.
        assert b".py" not in b"".join(
            p.value.encode() for n in graph.node for p in n.metadata_props
        )


def test_nothing_is_overwritten_or_left_half_done(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        gf.export_onnx(small_model(), tmp_path)
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gf.export_onnx(small_model(), tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_existing_folder_is_filled_in_place_as_a_mount_point_must_be(tmp_path):
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    gf.export_onnx(small_model(layers_per_block=[1]), tmp_path)
    assert tmp_path.stat().st_ino == inode
    names = {"lost+found", "model.json", "policy.json", "stage_0.onnx"}
    assert {path.name for path in tmp_path.iterdir()} == names
