import pytest

from tests.training.helpers import write_colours


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"))
