"""fixtures/format-1 was written by the first release. Never write it again: migrate it in code.

`stopped` is a run of two processes that SIGTERM ended at step 7 of 14, and `unbroken` is how the
same run ends without that. Another CPU rounds differently, hence the tolerances.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, assert_same_weights, cli, resume

import regkit

UNBROKEN = FIXTURES / "format-1/unbroken"
ROWS = [json.loads(line) for line in (UNBROKEN / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def run():
    return regkit.Run(shutil.copytree(FIXTURES / "format-1/stopped", "run"))


def assert_ends_as_if_unbroken(run):
    assert (run.status, run.step) == ("finished", 14)
    assert_same_weights(run, UNBROKEN, tolerance=1e-4)
    for row, expected in zip(run.metrics, ROWS, strict=True):
        assert row.pop("picture", None) == expected.get("picture")
        assert row == pytest.approx({n: v for n, v in expected.items() if n != "picture"}, abs=1e-4)


def test_it_reads(run):
    assert (run.status, run.step, run.config["seed"]) == ("stopped", 7, 7)
    assert run.metrics == ROWS[:3]
    assert run.summary["val/loss"] == ROWS[1]["val/loss"]
    (record,) = regkit.load_runs("run")
    assert (record["status"], record["config.model.classes"]) == ("stopped", 2)
    for checkpoint, file in (("best", "00000004/evaluated"), (7, "00000007/model")):
        stored = load_file(run.checkpoints_dir / f"step-{file}.safetensors")
        torch.testing.assert_close(dict(run.load_model(checkpoint).state_dict()), stored)


def test_the_commands_read_it(run):
    assert "stopped" in cli("runs", "run")
    assert "rank 1" in cli("logs", "run", "--rank=1")
    assert "are the same" in cli("diff", "run", FIXTURES / "format-1/stopped")
    assert cli("report", "run").startswith("Wrote report.html: 1 run")
    assert "data:image/png" in Path("report.html").read_text()
    assert "without a failure" in cli("replay", "run", "--step=6")


def test_it_resumes(run):
    cli("resume", "run")
    assert_ends_as_if_unbroken(run)


def test_it_resumes_from_the_earlier_checkpoint(run):
    shutil.rmtree(run.checkpoints_dir / "step-00000007")
    cli("resume", "run")
    assert_ends_as_if_unbroken(run)


def test_it_resumes_on_another_number_of_processes(run):
    resume(run, "launcher.processes=1")
    # BatchNorm's running statistics are per rank, and do not enter the training loss.
    losses = [row["train/loss"] for row in ROWS]
    assert [row["train/loss"] for row in run.metrics] == pytest.approx(losses, abs=1e-4)
