"""`launcher=slurm`, against the real thing."""

import os
import re
import shutil
from pathlib import Path

import psutil
import pytest
from slurm_support import HELD, QUICK, facts, job_of, reach, restart_now, until_over
from support import (
    ROOT,
    add_parts,
    assert_same_run,
    call,
    cli,
    release,
    spawn,
    train,
    train_by_cli,
    wait_for,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
TWO_NODES = "launcher=slurm", "launcher.nodes=2", "launcher.tasks_per_node=1", "launcher.time=1h"


def test_requeued_twice_across_two_nodes_on_the_code_as_submitted():
    write("lab/__init__.py", "SCALE = 0.1")
    source = Path("parts.py").read_text()
    write(
        "parts.py",
        source.replace("0.1 *", "lab.SCALE *").replace("import json", "import json, lab"),
    )
    unbroken = train_by_cli("launcher.processes=2")
    output = cli(
        "run", "exp.yaml", *TWO_NODES, HELD, "hooks.fault.at={6:wait,13:wait}", "--out", "out"
    )
    job = job_of("out")
    assert f"Submitted job {job}.\nLog: out/logs/output.log" in output
    assert re.search(rf"out +queued +0 +{job}", cli("runs", "."))
    assert "is still active" in cli("resume", "out", expect=2)
    for file in ("lab/__init__.py", "parts.py", "exp.yaml"):
        write(file, "broken {")
    call(["scontrol", "release", job])
    for restarts, step in enumerate((6, 13), start=1):
        reach("out", step)
        call(["scancel", "--signal=USR1", job])
        release("out")
        restart_now(job, restarts, "out")
    until_over("out")
    assert_same_run("out", unbroken)
    attempts = regkit.Run("out").read_record()["attempts"]
    assert [(each["ended"]["how"], each["nodes"]) for each in attempts] == [
        ("signal", 2),
        ("signal", 2),
        ("finished", 2),
    ]
    assert cli("logs", "out").count("is requeued") == 2
    assert "has no log" not in cli("logs", "out", "--rank", "1")


def test_wait_follows_the_log_and_returns_the_status_in_any_folder():
    folder = 'a b \'"$(touch owned)" %j #;é'
    setup = "launcher.setup=['echo from set-up','test \"${oc.env:MY_TOKEN}\" = hunter2\"\"2']"
    comment = "launcher.options.comment='a \"b\" #c $d'"
    settings = *QUICK, setup, comment, "hooks.fault.at={6:raise}"
    settings += ("launcher.options.job-name=${oc.env:LABEL}",)
    add_parts('print("I know", os.environ["MY_TOKEN"])')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_TOKEN", "hunter22")
        patch.setenv("LABEL", "from-a-variable")
        patch.setenv("SBATCH_TIMELIMIT", "7")
        output = cli("run", "exp.yaml", *settings, "--wait", "--out", folder, expect=1)
        assert "from set-up" in output
        assert "ZeroDivisionError: planned fault" in output
        listing = call(["scontrol", "show", "job", job_of(folder)])
        assert 'Comment=a "b" #c $d' in listing
        assert "TimeLimit=01:00:00" in listing
        assert "JobName=from-a-variable" in listing
        output = cli("resume", folder, "--wait")
    assert "Finished at step 20" in output
    assert "planned fault" not in output
    assert "I know ${oc.env:MY_TOKEN}" in Path(folder, "logs/output.log").read_text()
    stored = b"".join(file.read_bytes() for file in Path(folder).rglob("*") if file.is_file())
    assert b"hunter22" not in stored
    assert b"from-a-variable" not in stored
    assert not Path("owned").exists()


def test_a_cancelled_job_saves_and_stays_cancelled_even_after_the_warning():
    cli("run", "exp.yaml", *TWO_NODES, "hooks.fault.at={6:wait}", "--out", "out")
    reach("out", 6)
    call(["scancel", "--signal=USR1", job_of("out")])
    call(["scancel", job_of("out")])
    wait_for(lambda: facts("out")["JobState"] != "RUNNING")
    release("out")
    until_over("out")
    record = regkit.Run("out").read_record()
    assert (record["status"], record["checkpoint"]) == ("stopped", 6)
    assert facts("out")["JobState"] == "CANCELLED"


def test_regkit_cancel_in_the_queue_and_on_the_nodes():
    cli("run", "exp.yaml", *QUICK, HELD, "trainer.steps=1000000", "--out", "out")
    assert "out is stopped, at step 0" in cli("cancel", "out")
    cli("resume", "out", "launcher.options.hold=false")
    wait_for(lambda: regkit.Run("out").step)
    assert "out is stopped" in cli("cancel", "out")
    run = regkit.Run("out")
    assert run.read_record()["checkpoint"] == run.step
    assert [each["ended"]["signal"] for each in run.read_record()["attempts"]] == [15]


@pytest.mark.parametrize("partition", ["debug", "scavenge"], ids=["by-slurm", "by-regkit"])
def test_a_preempted_job_is_requeued_up_to_the_limit(partition):
    faults = "hooks.fault.at={6:wait,9:wait}"
    limits = f"launcher.partition={partition}", "launcher.max_requeues=1"
    cli("run", "exp.yaml", *QUICK, *limits, faults, "--out", "out")
    job = job_of("out")
    reach("out", 6)
    everything = "--nodes=2", "--exclusive", "--partition=urgent", "--output=/dev/null"
    call(["sbatch", *everything, "--wrap=true"])
    wait_for(
        lambda: facts("out").get("PreemptTime", "None") != "None" or facts("out")["Restarts"] == "1"
    )
    release("out")
    restart_now(job, 1, "out")
    reach("out", 9)
    assert facts("out")["Requeue"] == "0"
    call(["scancel", "--signal=USR1", job])
    release("out")
    until_over("out")
    output = cli("logs", "out")
    assert "Resuming from step 6" in output
    assert "Not requeued" in output
    assert (regkit.Run("out").status, regkit.Run("out").step) == ("stopped", 9)


def test_a_site_with_gres_its_own_defaults_and_a_busy_controller(monkeypatch):
    busy = write(
        "bin/scontrol",
        f"""
        #!/bin/sh
        if [ "$1" = requeue ] && mkdir was-busy; then
            echo "Socket timed out on send/recv operation for job $2" >&2; exit 1
        fi
        exec {shutil.which("scontrol")} "$@"
        """,
    )
    busy.chmod(0o755)
    monkeypatch.setenv("PATH", f"{busy.parent.resolve()}:{os.environ['PATH']}")
    defaults = {"SBATCH_EXPORT": "NONE", "SBATCH_NO_REQUEUE": "1", "SBATCH_WAIT": "1"}
    for name, value in (defaults | {"WANDB_SERVICE": "here", "MINE": "kept"}).items():
        monkeypatch.setenv(name, value)
    resources = "launcher.options.gres=gpu:2", "launcher.cpus_per_task=3"
    settings = *resources, "launcher.setup='env > seen'", "hooks.fault.at={6:wait}"
    cli("run", "exp.yaml", *QUICK, *settings, "--out", "out")
    reach("out", 6)
    assert re.findall(r"(?m)^(?:MINE|WANDB_SERVICE)=(.*)", Path("seen").read_text()) == ["kept"]
    assert " CPUs=6 Tasks=2 " in call(["scontrol", "show", "step", f"{job_of('out')}.0"])
    call(["scancel", "--signal=USR1", job_of("out")])
    release("out")
    restart_now(job_of("out"), 1, "out")
    assert Path("was-busy").exists()


def test_a_sweep_that_is_too_large_for_an_array():
    output = cli("sweep", "exp.yaml", *QUICK, "seed=range(5)", "--out", "out", expect=2)
    assert "needs a MaxArraySize of 5" in output


def test_a_job_that_died_does_not_show_as_running():
    output = cli(
        "run",
        "exp.yaml",
        *QUICK,
        "launcher.setup=no-such-module",
        "--out",
        "early",
        "--wait",
        expect=1,
    )
    assert "A set-up line failed: no-such-module" in output
    cli("run", "exp.yaml", *QUICK, HELD, "--out", "dropped")
    call(["scancel", job_of("dropped")])
    cli(
        "run",
        "exp.yaml",
        *QUICK,
        "hooks.fault.at={6:SIGKILL}",
        "--out",
        "killed",
        "--wait",
        expect=1,
    )
    dead = re.findall(r"(?m)^(\w+) +dead", cli("runs", "."))
    assert sorted(dead) == ["dropped", "early", "killed"]


def test_sbatchs_refusal_comes_in_its_own_words():
    output = cli("run", "exp.yaml", *QUICK, "launcher.partition=nowhere", "--out", "out", expect=2)
    assert "sbatch: error: invalid partition specified: nowhere" in output
    assert regkit.Run("out").status == "failed"
    assert "Submitted" in cli("run", "exp.yaml", *QUICK, HELD, "--out", "out")


def test_a_sweep_is_one_array_whose_last_element_is_requeued_alone():
    sweep = "seed=range(3)", "hooks.own.at=6", "hooks.own._name_=wait-in-last"
    add_parts(
        """
        @regkit.Hook.register
        class WaitInLast(Fault):
            def __init__(self, at: int):
                super().__init__({at: "wait"} if os.environ["SLURM_ARRAY_TASK_ID"] == "2" else {})
        """
    )
    assert "3 points are submitted" in cli(
        "sweep", "exp.yaml", *QUICK, *sweep, "--jobs=2", "--out", "out"
    )
    assert "#SBATCH --array=0-2%2" in Path("out/job-1.sbatch").read_text()
    reach("out/2", 6)
    call(["scancel", "--signal=USR1", job_of("out/2")])
    release("out/2")
    restart_now(job_of("out/2"), 1, "out/2")
    output = cli("resume", "out", "--wait")
    assert len(re.findall(r"(?m)^\d +\d +finished +20 ", output)) == 3
    attempts = [regkit.Run(f"out/{n}").read_record()["attempts"] for n in range(3)]
    assert list(map(len, attempts)) == [1, 1, 2]
    assert_same_run("out/2", train("seed=2"))


def test_a_search_submits_each_trial():
    output = cli(
        "sweep",
        "exp.yaml",
        *QUICK,
        "optimizer.lr=interval(0.01,0.1)",
        "--trials=4",
        "--jobs=2",
        "--out",
        "out",
    )
    assert len(re.findall(r"(?m)^\d +0\.\d+ +finished +20 ", output)) == 2
    assert len(re.findall(r"(?m)^\d +0\.\d+ +pruned +10 ", output)) == 2
    assert job_of("out/0") != job_of("out/1")


def test_a_search_whose_command_was_killed_waits_for_the_trial_that_goes_on():
    space = "optimizer.lr=interval(0.01,0.1)", "hooks.fault.at={6:wait}", "--trials=1"
    search = spawn("sweep", "exp.yaml", *QUICK, *space, "--out", "out")
    reach("out/0", 6)
    search.kill()
    search = spawn("resume", "out")
    wait_for(lambda: "A search of" in search.output)
    wait_for(lambda: len(psutil.Process(search.pid).children(recursive=True)) > 1)  # the trial's
    Path("out/0/go").touch()
    assert re.search(r"(?m)^0 +0\.\d+ +finished +20 ", search.finish())
    assert len(regkit.Run("out/0").read_record()["attempts"]) == 1


def test_cancel_from_a_host_that_cannot_ask_slurm():
    cli("run", "exp.yaml", *QUICK, "trainer.steps=1000000", "--out", "out")
    wait_for(lambda: regkit.Run("out").step)
    output = spawn("cancel", "out", "--timeout=20", variables={"PATH": ""}).finish()
    assert "out is stopped" in output
    until_over("out")
    assert facts("out")["Restarts"] == "0"


def test_the_real_time_limit_sends_the_warning():
    endless = "launcher.time=1m", "launcher.warning=30s", "trainer={steps:100000000,log_every:500}"
    add_parts(
        """
        @regkit.Hook.register
        class Slow:
            def before_update(self, step):
                time.sleep(0.2)
        """
    )
    cli("run", "exp.yaml", "launcher=slurm", *endless, "hooks.slow=true", "--out", "out")
    wait_for(lambda: regkit.Run("out").read_record().get("requeued"), 120)
    assert regkit.Run("out").read_record()["attempts"][0]["ended"]["signal"] == 10


def test_a_save_that_outlasts_the_time_limit_is_requeued_anyway():
    add_parts(
        """
        from regkit.weights import packing

        def slow(tensors, metadata, path, *rest, save=packing.write_gathering):
            if not os.environ.get("SLURM_RESTART_COUNT") and "state" in path.name:
                time.sleep({"00000004": 2, "00000006": 600}.get(str(path.parent)[-16:-8], 0))
            save(tensors, metadata, path, *rest)

        packing.write_gathering = slow
        """
    )
    limits = "launcher.time=1m", "launcher.warning=3s"
    cli("run", "exp.yaml", *TWO_NODES, *limits, "hooks.fault.at={6:wait}", "--out", "out")
    reach("out", 6)
    call(["scancel", "--signal=USR1", job_of("out")])
    release("out")
    call(["scontrol", "update", f"JobId={job_of('out')}", "EndTime=now+1"])
    wait_for(lambda: facts("out")["JobState"] != "RUNNING", 120)
    restart_now(job_of("out"), 1, "out")
    until_over("out")
    output = cli("logs", "out")
    assert "Resuming from step 5" in output
    assert output.count("SLURM warns 3 s before the time limit") == 1
    assert_same_run("out", train_by_cli("launcher.processes=2"))


def test_tasks_get_cores_for_their_workers_and_see_all_of_the_nodes_gpus():
    add_parts(
        """
        @regkit.Job.register
        def seen():
            from regkit.runtime.devices import index_among
            try:
                index_among(8, "cuda")
            except regkit.UserError as error:
                Path("unconfined").write_text(str(error))
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")  # SLURM 22.05 unsets it
            own = [os.environ["SLURM_CPUS_PER_TASK"], visible, index_among(2, "cuda")]
            return {"seen": regkit.dist.gather(own)}
        """
    )
    gpus = "launcher.options={gpus:2,ntasks-per-gpu:1}"
    keys = *QUICK, gpus, "job=seen", "trainer.workers=2"
    cli("run", "exp.yaml", *keys, "--wait", "--out", "out")
    assert regkit.Run("out").summary["seen"] == [["3", "0,1", 0], ["3", "0,1", 1]]
    assert "does not say which 2 are the job's" in Path("unconfined").read_text()
    refused = cli("run", "exp.yaml", *keys, "trainer.device=auto", "--wait", expect=2)
    assert "though SLURM has given the job GPUs" in refused


def test_regkit_alone_requeues_a_lightning_run_across_two_nodes():
    shutil.copy(ROOT / "tests/lightning/lit.py", ".")
    shutil.copy(ROOT / "tests/lightning/lit.yaml", "exp.yaml")
    unbroken = train_by_cli("launcher.processes=2")
    waiting = "plugins=[parts.py]", "hooks.fault.at={5:wait}"
    cli("run", "exp.yaml", *TWO_NODES, *waiting, "--out", "out")
    reach("out", 5)
    call(["scancel", "--signal=USR1", job := job_of("out")])
    release("out")
    restart_now(job, 1, "out")
    until_over("out")
    assert_same_run("out", unbroken)
    assert len(regkit.Run("out").read_record()["attempts"]) == 2
    assert not list(Path().rglob("*.ckpt"))  # which Lightning's own handler would write


def test_a_mirror_is_whole_before_a_requeue_and_at_the_end():
    mirror = f"mirror=file://{Path.cwd()}/copy"
    cli("run", "exp.yaml", *TWO_NODES, mirror, "hooks.fault.at={6:wait}", "--out", "out")
    reach("out", 6)
    call(["scancel", "--signal=USR1", job := job_of("out")])
    release("out")
    wait_for(lambda: regkit.Run("out").read_record().get("requeued"))
    assert regkit.Run("copy").read_record()["checkpoint"] == 6
    restart_now(job, 1, "out")
    wait_for(lambda: regkit.Run("out").status != "queued")
    until_over("out")
    assert_same_run("out", "copy")
