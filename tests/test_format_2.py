"""fixtures/format-2 is a run with sharded checkpoints. Never write it again: migrate it in code.

`stopped` is a run of two FSDP ranks that SIGTERM ended at step 7 of 12. `unbroken` has the metrics
and weights with which it ends without that. Another CPU rounds differently, hence the tolerances.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, cli, resume

import regkit

STORED = FIXTURES / "format-2"
LINES = (STORED / "unbroken" / "metrics.jsonl").read_text().splitlines()


@pytest.fixture
def run():
    return regkit.Run(shutil.copytree(STORED / "stopped", "run"))


def test_it_reads(run):
    assert (run.read_record()["format"], run.status, run.step) == (2, "stopped", 7)
    for checkpoint, folder in (("best", "00000004/evaluated"), (7, "00000007/model")):
        files = sorted((run.checkpoints_dir / f"step-{folder}").glob("*.safetensors"))
        first, second = map(load_file, files)
        stored = {name: torch.cat([first[name], second[name]]) for name in first}
        torch.testing.assert_close(dict(run.load_model(checkpoint).state_dict()), stored)
    assert "are the same" in cli("diff", "run", STORED / "stopped")


@pytest.mark.parametrize("overrides", [(), ("launcher.processes=1", "trainer.strategy=ddp")])
def test_it_resumes(run, overrides):
    resume(run, *overrides)
    unbroken = load_file(STORED / "unbroken" / "model.safetensors")
    torch.testing.assert_close(load_file(run.weights_file), unbroken, atol=1e-4, rtol=0)
    for row, expected in zip(run.metrics, map(json.loads, LINES), strict=True):
        if overrides:  # the tally is per rank
            del row["tally"], expected["tally"]
        assert row == pytest.approx(expected, abs=1e-4)
