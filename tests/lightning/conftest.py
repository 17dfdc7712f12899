import functools
import os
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
