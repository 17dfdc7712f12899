import os
import shutil
from pathlib import Path

import pytest

# Two test processes share two cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("support", "sharding_checks", "slurm_support")

from support import FIXTURES, started  # noqa: E402

from regkit.registry import table  # noqa: E402


@pytest.fixture(autouse=True)
def _own_folder_and_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REGKIT_CACHE", str(tmp_path / "cache"))
    saved = {kind: dict(entries) for kind, entries in table.tables.items()}
    yield
    while started:
        started.pop().kill()
    table.tables.update({kind: saved.get(kind, {}) for kind in table.tables})


@pytest.fixture
def project(tmp_path):
    """exp.yaml and parts.py in the working directory."""
    for name in ("exp.yaml", "parts.py"):
        shutil.copy(FIXTURES / name, tmp_path)
    return tmp_path


@pytest.fixture
def debugged(project):
    shutil.copy(FIXTURES / "debugged.py", project)
    config = Path("exp.yaml").read_text().replace("[parts.py]", "[parts.py, debugged.py]")
    Path("exp.yaml").write_text(f"{config}debug: {{debugger: pdb}}\n")
