"""A launcher that submits, with a dry run and arrays, written on the public contract alone."""

import json
from pathlib import Path

import pytest
from support import Spawned, add_parts, assert_same_run, cli, finish_all, train

import regkit

SPOOL = "launcher=spool", "trainer.steps=4"


@pytest.fixture(autouse=True)
def _spool(project):
    add_parts(
        """
        @regkit.Launcher.register
        class Spool:
            def __init__(self, queue: str = "short", forgets_ids: bool = False):
                self.queue, self.forgets_ids = queue, forgets_ids

            def preview_launch(self, run):
                if " " in run.dir.parent.name + run.dir.name:
                    raise regkit.UserError("The spool takes no spaces.")
                return f"{self.queue}: {run.config['name']} {run.command[-1]} > {run.output_file}"

            def launch(self, run):
                return self.launch_array([run], None)[0]

            def launch_array(self, runs, at_a_time):
                assert all(run.output_file.parent.is_dir() for run in runs)
                with open("spool", "a") as file:
                    job = [self.queue, at_a_time, [run.command for run in runs]]
                    print(json.dumps(job), file=file)
                return None if self.forgets_ids else [f"{run.dir.name}.spool" for run in runs]
        """
    )


def work_off():
    jobs = [json.loads(line) for line in Path("spool").read_text().splitlines()]
    commands = [command for _, _, each in jobs for command in each]
    finish_all([Spawned(*command[-2:-1], command[-1:]) for command in commands])
    return [(queue, at_a_time, len(each)) for queue, at_a_time, each in jobs]


def test_a_dry_run_and_a_refusal_create_nothing():
    out = Path("out").resolve()
    shown = cli("run", "exp.yaml", *SPOOL, "--out", out, "--dry-run")
    assert shown == f"short: exp {out} > {out}/logs/output.log\n"
    assert "takes no spaces" in cli("run", "exp.yaml", *SPOOL, "--out", "o t", expect=2)
    assert "takes no spaces" in cli(
        "sweep", "exp.yaml", *SPOOL, "seed=0,1", "--out", "o t", expect=2
    )
    assert not (out.exists() or Path("o t").exists() or Path("spool").exists())


def test_a_submitted_run_waits_and_then_finishes():
    assert "Submitted: out.spool" in cli("run", "exp.yaml", *SPOOL, "--out", "out")
    assert [(each["status"], each["job"]) for each in regkit.load_runs("out")] == [
        ("queued", "out.spool")
    ]
    assert work_off() == [("short", None, 1)]
    assert_same_run("out", train("trainer.steps=4"))


def test_a_sweep_is_one_array_for_each_launcher():
    axes = "launcher.queue=short,long", "seed=0,1"
    output = cli("sweep", "exp.yaml", *SPOOL, *axes, "--jobs=3", "--out", "sweep")
    assert "4 points are submitted" in output
    assert {each["status"] for each in regkit.load_runs("sweep")} == {"queued"}
    assert work_off() == [("short", 3, 2), ("long", 3, 2)]
    assert_same_run("sweep/3", train("trainer.steps=4", "seed=1"))


def test_an_array_without_ids_is_refused():
    settings = *SPOOL, "launcher.forgets_ids=true", "seed=0,1"
    assert "a job id for each of its 2 runs" in cli("sweep", "exp.yaml", *settings, expect=2)


def test_a_waiting_run_is_cancelled_at_once_and_not_submitted_again_unawares():
    cli("run", "exp.yaml", *SPOOL, "--out", "out")
    assert "was submitted as out.spool" in cli("resume", "out")
    assert "out is stopped" in cli("cancel", "out", "--timeout", "1")
    assert Path("out/.cancel").exists()  # for the job to find as it starts
