"""fixtures/format-1 was written by the first release. Never write it again: migrate it in code.

`stopped` is a run of two processes that SIGTERM ended at step 7 of 14, and `finished` is how the
same run ends without that: stopped early, at step 12. `sweep` has one point of each sort.
Another CPU rounds differently, hence the tolerances.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, assert_same_weights, cli, resume

import regkit

STORED = FIXTURES / "format-1"
UNBROKEN = STORED / "finished"
ROWS = [json.loads(line) for line in (UNBROKEN / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def run():
    return regkit.Run(shutil.copytree(STORED / "stopped", "run"))


def assert_ends_as_if_unbroken(run):
    assert (run.status, run.step) == ("finished", 12)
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
    assert "are the same" in cli("diff", "run", STORED / "stopped")
    assert cli("report", "run").startswith("Wrote report.html: 1 run")
    assert "data:image/png" in Path("report.html").read_text()
    assert "without a failure" in cli("replay", "run", "--step=2")


def test_it_resumes(run):
    cli("resume", "run")
    assert_ends_as_if_unbroken(run)


def test_the_first_command_continues_it(run):
    shutil.copy(STORED / "exp.yaml", ".")
    shutil.copy(run.code_dir / "parts.py", ".")
    for file in (run.config_file, run.code_dir / "snapshot.json"):  # as if it had begun here
        file.write_text(file.read_text().replace("/home/user/project", str(Path.cwd())))
    assert "Resuming from step 7" in cli("run", "exp.yaml", "--out", "run")
    assert_ends_as_if_unbroken(run)


def test_a_finished_run_gives_its_model():
    run = regkit.Run(shutil.copytree(UNBROKEN, "run"))
    torch.testing.assert_close(dict(run.load_model().state_dict()), load_file(run.weights_file))
    assert "Already finished at step 12" in cli("resume", "run")


def test_a_sweep_reads_and_resumes():
    shutil.copytree(STORED / "sweep", "sweep")
    assert "stopped" in cli("runs", "sweep")
    cli("resume", "sweep")
    ends = [(each["status"], each["step"]) for each in regkit.load_runs("sweep")]
    assert ends == [("finished", 2), ("finished", 8)]


def test_it_resumes_from_the_earlier_checkpoint(run):
    shutil.rmtree(run.checkpoints_dir / "step-00000007")
    cli("resume", "run")
    assert_ends_as_if_unbroken(run)


def test_it_resumes_on_another_number_of_processes(run):
    resume(run, "launcher.processes=1")
    # The tally and BatchNorm's running statistics are per rank, and do not enter this loss.
    losses = [row["train/loss"] for row in ROWS]
    assert [row["train/loss"] for row in run.metrics] == pytest.approx(losses, abs=1e-4)
