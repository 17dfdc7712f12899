import re
import sys
from pathlib import Path

import pytest
from support import REGKIT, call, cli, spawn, train, wait_for, write

import regkit
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("project")


def test_runs_shows_each_folder_even_beside_a_damaged_one():
    run = train(out="runs/a [red]")
    write("runs/deep/b/run.json", "{")
    output = call([sys.executable, "-X", "importtime", *REGKIT[1:], "runs"])
    assert re.search(
        rf"runs/a \[red\] +finished +20/20 +- +{run.summary['val/loss']:.4g} .* \d+s", output
    )
    assert re.search(r"runs/deep/b +damaged", output)
    assert not re.search(r"\| +torch$", output, re.MULTILINE)


@pytest.mark.parametrize("processes", [1, 2])
def test_logs_follow_until_a_cancel(processes):
    endless = "trainer={steps:1000000,checkpoint_every:null}", f"launcher.processes={processes}"
    launcher = spawn("run", "exp.yaml", *endless, "--out", "out")
    wait_for(lambda: "step 3/" in launcher.output)
    reader = spawn("logs", "out", "-f")
    wait_for(lambda: "Parameters" in reader.output)
    assert "out is stopped" in cli("cancel", "out")
    launcher.finish(143)
    run = regkit.Run("out")
    assert run.read_record()["checkpoint"] == run.step
    assert reader.finish() == run.log_file(0).read_text()
    assert "Nothing is queued or running" in cli("cancel", "out")
    assert "no rank 2" in cli("logs", "out", "--rank", "2", expect=2)
    assert not Path("out/.cancel").exists()


def test_runs_shows_losses_that_a_job_has_named():
    with RunJson(train(out="runs/a").dir).editing_as_stored() as record:
        record["summary"] = {"train/critic/loss": 1.5} | {f"val/{n}": n for n in range(5)}
    header, row = (line.split()[4:-1] for line in cli("runs").splitlines())
    assert header == ["val/0", "val/1", "val/2", "train/critic/loss"]
    assert row == ["0", "1", "2", "1.5"]
