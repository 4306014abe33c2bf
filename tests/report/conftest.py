import pytest

from tests.report.subjects import Subjects


@pytest.fixture(scope="session")
def subjects(tmp_path_factory):
    return Subjects(tmp_path_factory.mktemp("subjects"))
