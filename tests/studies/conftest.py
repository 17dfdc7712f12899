import pytest
from study_support import write_project


@pytest.fixture(autouse=True)
def _project(tmp_path):
    write_project()
