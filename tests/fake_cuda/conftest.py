import shutil
import sys
from pathlib import Path

import pytest

if "fake_cuda" not in sys.modules:
    raise pytest.UsageError("These tests need the stand-in for CUDA. Run: make test-fake-cuda")


@pytest.fixture
def probed(device):
    """Puts exp.yaml on CUDA, with the hooks of probes.py at hand."""
    shutil.copy(Path(__file__).with_name("probes.py"), ".")
    config = Path("exp.yaml")
    config.write_text(config.read_text().replace("[parts.py]", "[parts.py, probes.py]"))
