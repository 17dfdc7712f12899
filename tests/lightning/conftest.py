import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import support

from regkit.launchers import forkserver


@functools.cache
def _server():
    folders = [Path(__file__).with_name("preloaded"), support.FIXTURES / "importable"]
    paths = filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        return forkserver.ForkServer()


@pytest.fixture(autouse=True)
def _with_lightning_imported(monkeypatch):
    monkeypatch.setattr(support, "_forkserver", _server)


@pytest.fixture
def lit_project(project):
    shutil.copy(Path(__file__).with_name("lit.py"), project)
    shutil.copy(Path(__file__).with_name("lit.yaml"), project / "exp.yaml")
    with mock.patch.dict(os.environ):  # which seed_everything writes to
        yield
