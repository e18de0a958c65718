import random

import pytest

from gcdm_fast.data import has_test_set, open_test_set, open_training_set
from tests.data.helpers import noise_image
from tests.models.helpers import small_model

LABELS = {"a.png": "cat", "b.png": "dog", "é c.png": "cat"}
CLEAN = "file,label\na.png,cat\nb.png,dog\né c.png,cat\n"


def pictures(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        noise_image(8, 8, seed).save(folder / name, "PNG")


def labelled(images):
    return {images.name(i): images.class_names[label] for i, label in enumerate(images.labels)}


def read(folder, text, name="labels.csv"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return labelled(open_training_set(folder / name)[0])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My pets, 2026\n\n" + CLEAN.replace(",", "\t") + "\t\n",
        CLEAN.removeprefix("file,label\n"),
        CLEAN.replace("file,label", "Bild,Klasse"),
        CLEAN.replace(".png", "").replace("file", "id"),
        CLEAN.replace("é", "e\u0301") + CLEAN,
        'id,Class,File Name\n1, cat ,a.png\n2,dog, "b.png"\n3,cat,.\\é c.png\n',
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    pictures(tmp_path, *LABELS)
    assert read(tmp_path, text) == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "d.png,cat", "'d.png', on line 5 .* is not in"),
        (CLEAN + "a.png,", "line 5 .* has no label"),
        (CLEAN + "a.png,dog", "lines 2 and 5 .* different labels"),
        (CLEAN + "b.png,Dog", "'Dog', and an earlier one 'dog'"),
        (CLEAN.encode("utf-16"), "not a table in UTF-8"),
        ("a.png,cat,old", "several columns"),
        ("file,label,split\na.png,cat,train\nb.png,dog,test", "mixes several splits"),
        ("file,label", "lists no images"),
        ("hello", "not a table of images"),
    ],
)
def test_mistakes(text, message, tmp_path):
    pictures(tmp_path, *LABELS)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_bare_names_are_found_in_the_tables_own_split(tmp_path):
    pictures(tmp_path, "train/1.png", "test/1.png")
    assert read(tmp_path, "id,label\n1,3.0", "train.csv") == {"train/1.png": "3"}
    with pytest.raises(ValueError, match=r"may be .*test.* or .*train"):
        read(tmp_path, "id,label\n1,3")


def test_the_order_of_the_rows_changes_nothing(tmp_path):
    rows = [f"{index}.png,{index % 11}" for index in range(30)]
    pictures(tmp_path, *(row.partition(",")[0] for row in rows))
    expected = list(read(tmp_path, "\n".join(rows)).items())
    for seed in range(5):
        random.Random(seed).shuffle(rows)
        assert list(read(tmp_path, "\n".join(rows)).items()) == expected


@pytest.mark.parametrize(
    ("inside", "table", "text"),
    [
        ("images/", "val/val_annotations.txt", "x.png\tn2\t0\t0\t9\t9\ny.png\tn1\t0\t0\t9\t9"),
        (
            "",
            "LOC_val_solution.csv",
            "ImageId,PredictionString\nx,n2 1 1 2 2 n2 1 1 3 3\ny,n1 1 1 2 2",
        ),
    ],
)
def test_imagenets_flat_validation_folders(inside, table, text, tmp_path):
    training = [f"train/{name}/{inside}1.png" for name in ("n1", "n2")]
    pictures(tmp_path, *training, f"val/{inside}x.png", f"val/{inside}y.png", f"test/{inside}z.png")
    (tmp_path / table).write_text(text)
    model = small_model(num_classes=2, class_names=["n1", "n2"])
    assert has_test_set(tmp_path)
    assert open_training_set(tmp_path)[0].class_names == ("n1", "n2")
    for data in (tmp_path, tmp_path / "val"):
        assert labelled(open_test_set(data, model)) == {
            f"{inside}x.png": "n2",
            f"{inside}y.png": "n1",
        }
