import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gcdm_fast as gf
from gcdm_fast.inference import fingerprint
from tests.models.helpers import images_for, small_model

VERSION_1 = Path(__file__).parent / "data" / "version1_policy.json"
ITS_MODEL = Path(__file__).parents[1] / "models" / "data" / "version1_msdnet.safetensors"


def test_a_version_1_policy_opens_whole_and_fits_its_model(tmp_path):
    policy, model = gf.load_policy(VERSION_1), gf.load_model(ITS_MODEL)
    assert gf.EarlyExit(model, policy)(images_for(model)).exit.shape == (2,)
    gf.save_policy(policy, tmp_path / "again.json")
    added = {
        "format_version": 2,
        "preprocessing": None,
        "image_sizes": None,
        "plan": None,
        "plan_thresholds": None,
        "rule": "fused",
        "rule_weights": [],
        "alone_from": None,
    }
    expected = json.loads(VERSION_1.read_text()) | added
    expected["calibration"]["min_agreement"] = None
    assert json.loads((tmp_path / "again.json").read_text()) == expected


@given(st.lists(st.floats(allow_nan=False), max_size=5), st.sampled_from(["margin", "softmax"]))
def test_round_trip_through_strict_json(tmp_path_factory, thresholds, score):
    policy = gf.ExitPolicy(thresholds=thresholds, score=score, model="x")
    path = tmp_path_factory.getbasetemp() / "policy.json"
    gf.save_policy(policy, path)
    assert "Infinity" not in path.read_text()
    assert gf.load_policy(path) == policy


def test_the_fingerprint_follows_the_weights_alone(tmp_path):
    model = small_model()
    gf.save_model(model, tmp_path / "model.safetensors")
    same = gf.load_model(tmp_path / "model.safetensors").to(memory_format=torch.channels_last)
    assert fingerprint(same.train()) == fingerprint(model)
    same.stages[-1].head.linear.bias.data[0] += 1e-3
    assert fingerprint(same) != fingerprint(model)


def test_a_file_that_an_editor_saved_again(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "policy.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
        assert gf.load_policy(tmp_path / "policy.json") == gf.load_policy(VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "format version 3.*upgrade"),
        ({"format": "other"}, "not an exit policy"),
        ({"thresholds": ["high"]}, "damaged.*thresholds"),
        ({"thresholds": [math.nan]}, "damaged.*thresholds"),
        ({"score": "entropy"}, "damaged.*score"),
        ({"calibration": 3}, "damaged"),
        ({"extra": 1}, "damaged.*extra"),
    ],
)
def test_wrong_files(tmp_path, change, message):
    (tmp_path / "policy.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        gf.load_policy(tmp_path / "policy.json")


def test_a_checkpoint_is_not_a_policy():
    with pytest.raises(ValueError, match="not an exit policy: it is not JSON"):
        gf.load_policy(ITS_MODEL)
