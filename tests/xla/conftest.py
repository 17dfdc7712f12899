import importlib.util
import os

import pytest

# The last two keep torch_xla from asking a cloud's metadata server.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
if importlib.util.find_spec("torch_xla") is None:
    pytest.exit("These tests need torch_xla. Run: make test-xla", returncode=1)
