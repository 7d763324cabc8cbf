import pytest

from tests.support.combinations.checks import Checker
from tests.support.combinations.workspace import Workspace


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("combinations"))


@pytest.fixture(scope="session")
def checker(bare, workspace):
    return Checker(bare, workspace)
