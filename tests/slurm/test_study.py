"""A study as arrays that wait for each other."""

from pathlib import Path

from study_support import (
    FINETUNE,
    PRETRAIN,
    SEARCH,
    all_tables,
    edit,
    study,
    table,
    versions,
    write_project,
    write_study,
)
from support import cli, wait_for

import regkit
from regkit.runs.studies import StudyFolder

TABLES = {name: {"stage": name, "metric": "test/loss"} for name in ("finetune", "search")}


def on_slurm():
    edit("exp.yaml", "seed: 0\n", "seed: 0\nlauncher: {_name_: slurm, time: 1h}\n")


def test_the_command_exits_at_once_and_the_tables_equal_those_of_a_local_run():
    write_project()
    write_study(TABLES, pretrain=PRETRAIN, finetune=FINETUNE, search=SEARCH | {"trials": 4})
    study(out="local")
    on_slurm()
    assert "--dependency=afterany:JOB1" in study("--dry-run") and not Path("out").exists()
    Path("fail-1-5").touch()
    assert "in SLURM's queue" in study()
    wait_for(lambda: not StudyFolder(Path("out")).active_jobs(), 200)
    assert [table("finetune")[0][name] for name in ("n", "problem")] == ["1", "1 missing"]
    Path("fail-1-5").unlink()
    study("--wait")
    assert all_tables("out") == all_tables("local")


def test_a_repeat_leaves_a_running_point_alone_and_cancel_empties_the_queue():
    write_project()
    on_slurm()
    write_study(pretrain=PRETRAIN | {"sweep": {"seed": [0]}}, finetune=FINETUNE)
    Path("wait-0-5").touch()
    study()
    wait_for(Path("waiting").exists)
    assert "Nothing has changed" in study()
    write_study(pretrain=PRETRAIN, finetune=FINETUNE)
    study()
    wait_for(lambda: Path("out/pretrain/seed=1/model.safetensors").exists())
    assert regkit.Run("out/pretrain/seed=0").status == "running"
    cli("cancel", "out", "--timeout=0", expect=1)
    Path("wait-0-5").unlink()
    wait_for(lambda: not StudyFolder(Path("out")).active_jobs())
    assert regkit.Run("out/pretrain/seed=0").status == "stopped" and len(versions()) == 2
