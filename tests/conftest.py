import gc
import os
import shutil
import sys
from pathlib import Path

import pytest

# The test processes share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite(
    "support", "sharding_checks", "slurm_support", "study_support", "lightning_support"
)

import torch  # noqa: E402
from support import FIXTURES, started  # noqa: E402

import regkit  # noqa: E402
from regkit.registry import table  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="for the tests marked on_device"
    )


def pytest_configure(config):
    if config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"--device is cuda, but torch {torch.__version__} in {sys.executable} finds no GPU."
        )


def pytest_collection_finish():
    # Collecting imports every library, whose objects each full collection would go through.
    gc.freeze()


def pytest_itemcollected(item):
    if item.get_closest_marker("on_device") and "device" not in item.fixturenames:
        item.fixturenames.append("device")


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
def device(project, pytestconfig):
    """Puts exp.yaml on --device, and afterwards checks that every attempt of every run used it."""
    kind, config = pytestconfig.getoption("device"), project / "exp.yaml"
    config.write_text(config.read_text().replace("device: cpu", f"device: {kind}"))
    yield kind
    records = [regkit.Run(file.parent).read_record() for file in project.rglob("run.json")]
    used = {each["hardware"].get("device") for record in records for each in record["attempts"]}
    assert used == {torch.cuda.get_device_name() if kind == "cuda" else "cpu"}


@pytest.fixture
def debugged(project):
    shutil.copy(FIXTURES / "debugged.py", project)
    config = Path("exp.yaml").read_text().replace("[parts.py]", "[parts.py, debugged.py]")
    Path("exp.yaml").write_text(f"{config}debug: {{debugger: pdb}}\n")
