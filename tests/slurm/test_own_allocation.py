"""Inside a job that the user has made."""

import re
import sys
from pathlib import Path

import pexpect
import pytest
from slurm_support import reach, restart_now, until_over
from support import ROOT, assert_same_run, call, release, train, train_by_cli, wait_for, write

import regkit
from regkit.runs import slurm_jobs

pytestmark = pytest.mark.usefixtures("project")
SMALL = "--ntasks-per-node=1", "--gpus-per-node=1", "--cpus-per-task=1"


@pytest.mark.parametrize("script", ["srun.sbatch", "torchrun.sbatch", "plain"])
def test_the_warning_requeues_the_script_into_the_same_folder(script, monkeypatch):
    monkeypatch.setenv("PROCESSES", "1")
    plain = write("plain", '#!/bin/bash\nexec regkit run "$@"\n')
    file, is_plain = (plain, True) if script == "plain" else (ROOT / "launch" / script, False)
    unbroken = train(out="unbroken") if is_plain else train_by_cli("launcher.processes=2")
    settings = "name=at-${now:%f}", "hooks.fault.at={6:wait}"
    job = call(["sbatch", "--parsable", *SMALL, file, "exp.yaml", *settings]).strip()
    wait_for(lambda: list(Path("runs").glob("*/[!.]*/run.json")))
    (folder,) = Path("runs").glob("*/*")
    reach(folder, 6)
    write("parts.py", "broken {")
    call(["scancel", "--signal=USR1", *["--batch"] * is_plain, job])
    release(folder)
    restart_now(job, 1, folder)
    wait_for(lambda: regkit.Run(folder).status != "queued")
    until_over(folder)
    assert list(Path("runs").glob("*/*")) == [folder]
    assert_same_run(folder, unbroken)


def test_an_interactive_shell_is_no_rank_and_the_tasks_of_an_srun_in_it_are():
    program = "from regkit.runtime.world import current; print('world', current().size)"
    ask = f'{sys.executable} -c "{program}"'
    script = write("script", f"{ask} < /dev/null\necho | {ask}\nsrun --overlap {ask}\n")
    output = pexpect.run(f"srun --nodes=2 --pty bash {script}", encoding="utf-8", timeout=120)
    assert re.findall(r"world (\d)", output) == ["1", "1", "2", "2"]


def test_a_heterogeneous_job_is_one_world_and_is_found_in_the_queue():
    parts = "#SBATCH --nodelist=127.0.0.1\n#SBATCH hetjob\n#SBATCH --nodelist=127.0.0.2"
    command = "srun --het-group=0,1 regkit run exp.yaml 'hooks.fault.at={6:wait}' --out out"
    job = call(["sbatch", "--parsable", write("job", f"#!/bin/bash\n{parts}\n{command}\n")]).strip()
    reach("out", 6)
    assert slurm_jobs.state(job, Path("out/run.json")) == "RUNNING"
    Path("out/go").touch()
    until_over("out")
    run = regkit.Run("out")
    assert (run.status, run.read_record()["attempts"][0]["processes"]) == ("finished", 2)


def test_contradictory_variables_are_refused_with_both_numbers(monkeypatch):
    run = ["regkit", "run", "exp.yaml"]
    output = call(["srun", "--ntasks=2", "env", "WORLD_SIZE=4", *run], expect=2)
    assert "WORLD_SIZE is 4, but srun says tasks=2" in output
    alone = [
        "torchrun",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    output = call(["srun", "--nodes=2", *alone, "-m", *run], expect=1)
    assert "srun started 2 tasks, but torchrun in them counts 1 node" in output


@pytest.mark.parametrize(
    ("binding", "expected"),
    [("--gpus-per-task=1", ["0 0 0", "1 1 0"]), ("--gpus-per-node=2", ["0 0,1 0", "1 0,1 1"])],
)
def test_each_task_picks_its_own_gpu(binding, expected):
    program = """
import os
from regkit.runtime import devices, world
visible = os.environ["CUDA_VISIBLE_DEVICES"]
print(world.current().rank, visible, devices.index_among(len(visible.split(",")), "cuda"))
"""
    output = call(["srun", "--nodes=1", "--ntasks=2", binding, sys.executable, "-c", program])
    assert sorted(output.splitlines()) == expected


def test_a_hydra_app_under_submitit():
    app = write(
        "app.py",
        """
        import hydra, regkit

        @hydra.main(config_path=".", config_name="exp", version_base=None)
        def main(cfg):
            return regkit.run(cfg).summary["val/loss"]

        if __name__ == "__main__":
            main()
        """,
    )
    launcher = "hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=60"
    call([sys.executable, app, "-m", *launcher, "+seed=1,2"])
    runs = {run.config["seed"]: run for run in map(regkit.Run, Path("runs").glob("*/*"))}
    assert sorted(runs) == [1, 2]
    assert runs[2].read_record()["attempts"][0]["job_id"].endswith("_1")
    assert_same_run(runs[2], train("seed=2"))


def test_selftest_runs_on_all_tasks_of_srun_and_prints_one_table():
    output = call(["srun", "--nodes=2", "regkit", "selftest"])
    rows = [line for line in output.splitlines() if " x cpu" in line]
    assert [row.split()[0] for row in rows] == ["held"] * 11
    assert sum("2 x cpu" in row for row in rows) == 5
    assert sum(row.endswith("from step 3") for row in rows) == 4
    assert not list(Path().glob("regkit-selftest-*"))
