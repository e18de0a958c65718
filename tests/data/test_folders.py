import unicodedata

import pytest

from gcdm_fast.data import ClassFolders, find_images, find_test_folder, read_class_names
from tests.data.helpers import touch


def test_junk_is_neither_an_image_nor_a_class(tmp_path):
    junk = [".DS_Store", "b/._x.jpg", "b/Thumbs.db", "b/notes.txt", "loose.jpg", "empty/a.txt"]
    junk += [".ipynb_checkpoints/a.png", "b/.ipynb_checkpoints/a.png", "__MACOSX/b/x.jpg"]
    images = ["b/deep/y.png", "b/x.JPG", "café au lait/a b.jpeg"]
    dataset = ClassFolders(touch(tmp_path, *junk, *images))
    assert dataset.class_names == ("b", "café au lait")
    assert dataset.paths == [str(tmp_path / name) for name in images]
    assert dataset.labels == [0, 0, 1]


def test_labels_follow_the_given_names_when_classes_are_missing(tmp_path):
    touch(tmp_path, "ant/1.png", unicodedata.normalize("NFD", "émeu/1.png"))
    assert ClassFolders(tmp_path, ["émeu", "bee", "ant"]).labels == [2, 0]


def test_an_unknown_class_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"folder 'wasp' in .* not one of the 2 known classes"):
        ClassFolders(touch(tmp_path, "wasp/1.png"), ["ant", "bee"])


def test_a_flat_folder_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="has no class folders"):
        ClassFolders(touch(tmp_path, "1.png"))


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    touch(tmp_path, "store/1.png", "data/ant/2.png")
    (tmp_path / "data/bee").symlink_to(tmp_path / "store")
    (tmp_path / "data/ant/again").symlink_to(tmp_path / "data/ant")
    assert ClassFolders(tmp_path / "data").labels == [0, 1]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train/a/1.png", "val/a/1.png", "test/a/1.png"], "test"),
        (["train/a/1.png", "val/a/1.png", "test/1.png"], "val"),
        (["exam/1.png", "test/1.png"], "."),
        (["a/1.png"], "."),
    ],
)
def test_the_test_folder_is_found(tmp_path, files, expected):
    assert find_test_folder(touch(tmp_path, *files)) == tmp_path / expected


def test_a_class_list_from_windows(tmp_path):
    (tmp_path / "classes.txt").write_bytes("b\r\n\r\ncafé au lait \r\n".encode("utf-8-sig"))
    assert read_class_names(tmp_path / "classes.txt") == ("b", "café au lait")


@pytest.mark.parametrize("target", ["..", "../..", "../bee", "../bee/deep", "link", "."])
@pytest.mark.parametrize("place", ["data/ant/link", "data/link"])
def test_no_link_gives_an_image_a_second_label(tmp_path, target, place):
    touch(tmp_path, "data/ant/1.png", "data/bee/deep/2.png", "other.png")
    (tmp_path / place).symlink_to(target if "ant" in place else target.removeprefix("../"))
    dataset = ClassFolders(tmp_path / "data")
    assert [dataset.name(i) for i in range(len(dataset))] == ["ant/1.png", "bee/deep/2.png"]
    assert len(list(find_images(tmp_path / "data"))) == 2


def test_numbers_are_classes_in_the_order_of_their_values(tmp_path):
    touch(tmp_path, "10/a.png", "9/a.png", "100/a.png")
    assert ClassFolders(tmp_path).class_names == ("9", "10", "100")


def test_pictures_that_cannot_be_read_are_counted(tmp_path):
    touch(tmp_path, "ant/1.HEIC", "ant/2.jp2", "ant/3.CR2", "bee/4.dcm", "bee/5.txt")
    with pytest.warns(UserWarning, match=r"left out 2 pictures .* such as .*3\.CR2"):
        assert len(ClassFolders(tmp_path)) == 2
