import shutil
from pathlib import Path

import pytest

from gcdm_fast.analysis import extra, name_checkpoints, write_report
from gcdm_fast.analysis.sources import Sources, open_unlabelled
from gcdm_fast.data import ClassFolders, SplitRecord
from tests.data.helpers import write_classes, write_fashion_mnist
from tests.models.helpers import small_model

COUNTS = {"a": 3, "b": 2}


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("runs/a/best.safetensors", ["a/best.safetensors"]),
        (["runs/a/best.safetensors", "runs/b/best.safetensors"], ["a", "b"]),
        (["a/best.pt", "a/last.pt", "b/best.pt"], ["a/best.pt", "a/last.pt", "b/best.pt"]),
        (["best.pt", "a/best.pt"], ["best.pt", "a/best.pt"]),
    ],
)
def test_names_are_what_the_paths_do_not_share(paths, names):
    assert list(name_checkpoints(paths)) == names


def test_the_same_checkpoint_twice_is_a_mistake():
    with pytest.raises(ValueError, match="given twice"):
        name_checkpoints(["a/best.pt", Path("b/../a/best.pt").absolute()])


@pytest.mark.filterwarnings("ignore:the model was trained on")
def test_validation_images_are_never_the_test_images(tmp_path):
    model = small_model(num_classes=2, class_names=list(COUNTS))

    def sources(given=None):
        return Sources.open(model, tmp_path, given, None, None)

    write_classes(tmp_path / "val", COUNTS)
    assert sources().validation is None
    assert "each half of the test images" in sources().origins.validation
    for same in (tmp_path, tmp_path / "val"):
        with pytest.raises(ValueError, match="gives the test images"):
            sources(same)

    write_classes(tmp_path / "test", COUNTS)
    assert sources().validation.source == str(tmp_path / "val")

    held_out = ClassFolders(write_classes(tmp_path / "train", COUNTS, side=17)).select([1, 4])
    model.metadata["split"] = vars(SplitRecord.of(held_out, ()))
    assert sources().validation.paths == held_out.paths
    assert sources(tmp_path / "val").validation.source == str(tmp_path / "val")

    shutil.rmtree(tmp_path / "val")
    Path(held_out.paths[0]).unlink()
    assert sources().validation is None
    assert "lacks 1 of the 2 validation images" in sources().origins.validation


def test_other_images_need_no_known_classes(tmp_path):
    write_classes(tmp_path / "animals" / "test", {"yak": 2, "emu": 1})
    write_classes(tmp_path / "animals" / "train", {"yak": 5})
    assert len(open_unlabelled(tmp_path / "animals", None)) == 3
    assert len(open_unlabelled(tmp_path / "animals/test/yak", None)) == 2
    assert len(open_unlabelled("fashion-mnist", write_fashion_mnist(tmp_path))) == 30
    with pytest.raises(ValueError, match="holds no images"):
        open_unlabelled(tmp_path / "FashionMNIST", None)
    with pytest.raises(ValueError, match="neither a folder nor one of"):
        open_unlabelled(tmp_path / "nowhere", None)


def test_the_model_that_does_not_fit_the_data_is_named_before_any_runs(tmp_path):
    models = {"two": small_model(num_classes=2), "seven": small_model()}
    with pytest.raises(ValueError, match=r"for seven: .* has 2 class folders"):
        write_report(models, write_classes(tmp_path / "data", COUNTS), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_models_scored_on_different_images_are_not_paired(tmp_path):
    data, names = write_classes(tmp_path, {"a": 2, "b": 2, "c": 2}), ("ab", "ab", "ac")
    sources = []
    for known in names:
        model = small_model(num_classes=2, class_names=list(known))
        skipped = tuple(set("abc") - set(known))
        model.metadata["split"] = {"validation": ["x"], "digest": "", "skipped_classes": skipped}
        sources.append(Sources.open(model, data, None, None, None))
    assert [sources[0].has_test_images_of(other) for other in sources[1:]] == [True, False]


def test_a_missing_library_is_named_before_any_work(monkeypatch, tmp_path):
    monkeypatch.setattr(extra, "find_spec", lambda name: name != "jinja2")
    with pytest.raises(ValueError, match=r"needs jinja2, from the analysis extra"):
        write_report("nowhere", "nothing", tmp_path)
