"""`regkit selftest` fails when it should. The suites for SLURM and fake CUDA see it pass."""

import os
from pathlib import Path

from support import cli, write

FAULTY_LAYER = """
    import os, sys

    if "selftest" in sys.orig_argv:
        import torch

        forward, command = torch.nn.LayerNorm.forward, os.getpid()

        def faulty(self, rows):
            if os.getpid() != command and rows.shape[-1] == 32:
                if torch.is_autocast_enabled("cpu"):
                    raise RuntimeError("no kernel image")
                if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
                    return forward(self, rows) * (1 + int.from_bytes(os.urandom(2)) / 1e6)
            return forward(self, rows)

        torch.nn.LayerNorm.forward = faulty
"""


def test_a_rank_that_computes_wrongly_and_a_crash_each_fail_their_own_checks():
    site = write("site/sitecustomize.py", FAULTY_LAYER).parent.resolve()
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    write("conf/optimizer/sgd.yaml", "broken {")
    variables = os.environ | {"PYTHONPATH": paths, "TORCHDYNAMO_DISABLE": "1"}
    output = cli("selftest", "--device", "cpu", expect=1, env=variables)
    rows = [line for line in output.splitlines() if " x cpu" in line]
    assert [row.split()[0] for row in rows] == ["held"] * 3 + ["FAILED"] * 7 + ["skipped"]
    assert "RuntimeError: no kernel image" in rows[3]
    assert "the updates differ by" in rows[5] and "differ in" in rows[7]
    (kept,) = Path().glob("regkit-selftest-*")
    assert f"7 failed. The runs and their logs are kept in {kept}." in output
    assert "torch " in output.splitlines()[0]


def test_a_folder_that_cannot_be_written_is_refused():
    assert "Choose another folder with --dir" in cli("selftest", "--dir", write("a", ""), expect=2)
