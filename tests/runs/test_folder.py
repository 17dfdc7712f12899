import errno
import json
import sys
from pathlib import Path

import pytest
from support import call, train

import regkit
from regkit.cli.launching import _conclude_sweep
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.durable import writing
from regkit.runs.metrics import drop_rows_from, format_row, read_rows
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import SweepFolder


def test_the_layout(project):
    call(["git", "init", "-q"])
    run = train("name='../my run'")
    assert run.dir.parent == project / "runs" / "my-run"
    assert sorted(path.name for path in run.dir.glob("[!.]*")) == [
        *("checkpoints", "code", "config.yaml", "logs"),
        *("metrics.jsonl", "model.safetensors", "run.json", "trained-on.npz"),
    ]
    record = json.loads((run.dir / "run.json").read_text())
    assert [record[key] for key in ("format", "name", "status", "step")] == [
        1,
        "../my run",
        "finished",
        20,
    ]
    (attempt,) = record["attempts"]
    assert {"host", "hardware", "job_id", "versions"} < attempt.keys()
    assert (attempt["ended"]["how"], attempt["git"]["dirty"]) == ("finished", False)
    assert (run.dir / "code/parts.py").read_text() == Path("parts.py").read_text()
    assert record["summary"]["val/loss"] == run.metrics[-1]["val/loss"]


def test_looking_at_a_run_imports_no_torch(project):
    program = """
import sys, regkit
run = regkit.Run("out")
print(run.status, run.config["seed"], len(run.metrics), bool(run.summary), "torch" in sys.modules)
"""
    train(out="out")
    assert call([sys.executable, "-c", program]).split() == ["finished", "0", "9", "True", "False"]


def test_what_is_no_run_or_a_newer_one_is_refused():
    with pytest.raises(regkit.UserError, match="not a run folder"):
        regkit.Run(".")
    Path("run.json").write_text('{"format": 3}')
    with pytest.raises(regkit.UserError, match="has format 3"):
        regkit.Run(".")


def test_a_snapshot_over_the_limit_is_refused(project, monkeypatch):
    monkeypatch.setenv("REGKIT_MAX_SNAPSHOT_MIB", "0")
    with pytest.raises(regkit.UserError, match="over the limit of 0 MiB"):
        train()
    assert not Path("runs").exists()


@pytest.mark.parametrize("step", [0, 1, 2, 4000, 9999, 20_000])
def test_dropping_rows(step):
    file = Path("metrics.jsonl")
    file.write_bytes(b"".join(format_row(n, {"loss": n}) for n in range(1, 10_000)) + b'{"step": 1')
    drop_rows_from(file, step)
    assert [row["step"] for row in read_rows(file)] == list(range(1, min(step, 10_000)))
    assert file.read_bytes()[-1:] in (b"", b"\n")


def test_a_full_disk_says_resume_only_where_there_is_a_run():
    for fix in ("repeat the command", "resume the run"):
        with pytest.raises(regkit.UserError, match=fix), writing(Path("code").resolve()):
            raise OSError(errno.ENOSPC, "No space left on device")
        Path("run.json").touch()


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (None, 143),
        (Ending("signal", signal=10), 138),
        (Ending("max_time"), 0),
        (Ending("error"), 1),
    ],
)
def test_a_sweeps_exit_status_tells_of_a_stopped_point(ending, status):
    Path("0").mkdir()
    RunJson(Path("0")).create("a", {"status": "stopped"})
    if ending:
        attempts.end(regkit.Run("0"), ending)
    record = {"trials": None, "metric": "val/loss", "mode": "min", "axes": [{"key": "seed"}]}
    sweep = SweepFolder(Path(), record | {"points": [{"overrides": ["seed=0"]}]})
    assert _conclude_sweep(sweep, 0, wait=True) == status
