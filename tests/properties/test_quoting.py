import csv
import io
import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from property_support import awkward, for_all
from support import write

import regkit
from regkit.cli.tables import as_csv
from regkit.launchers.slurm import Slurm
from regkit.lifecycle.preparing import PlannedRun
from regkit.runs.creation import default_folder
from regkit.runs.text import show_path, table


def bash(script, **variables):
    """The arguments that `srun` or `regkit` gets."""
    echo = write("bin/srun", "#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    echo.chmod(0o755)
    variables["PATH"] = f"{echo.parent.resolve()}:{os.environ['PATH']}"
    Path("script").write_bytes(script.encode())
    done = subprocess.run(["bash", "script"], env=variables, capture_output=True, check=True)
    assert not Path("ran").exists()
    return done.stdout.decode().split("\0")[:-1]


@for_all(awkward, awkward, awkward, examples=60)
def test_an_sbatch_script_runs_its_folder_and_nothing_else(folder, name, comment):
    folder, comment = Path("/runs", folder), comment.replace("\n", "").replace("\r", "")
    plan = SimpleNamespace(config={"name": name, "trainer": {}})
    launcher = Slurm(options={"comment": comment})
    if set(str(folder)) & set("\\\n\r"):
        with pytest.raises(regkit.UserError, match="Choose another --out"):
            launcher.preview_launch(PlannedRun(folder, plan))
        return
    script = launcher._script(PlannedRun(folder / "0", plan), array="0-9")
    assert bash(script, SLURM_ARRAY_TASK_ID="7")[-1] == f"{folder}/7"
    lines = [
        shlex.split(line[8:], comments=True) for line in script.split("\n") if "#SBATCH" in line
    ]
    options = dict(word.partition("=")[::2] for (word,) in lines)
    assert options["--comment"] == comment
    assert options["--output"].replace("%a/logs", "logs") % () == f"{folder}/logs/output.log"


@for_all(awkward, examples=40)
def test_a_path_in_a_suggested_command_means_that_path(name):
    path = Path.cwd() / name.replace("/", "")
    (word,) = bash(f"srun {shlex.quote(show_path(path))}")
    assert not word.startswith("-")
    assert Path(word).expanduser().absolute() == path


@for_all(awkward | awkward.map(lambda text: text * 80))
def test_a_name_is_one_folder_below_runs(name):
    folder = default_folder(Path.cwd(), name)
    assert folder.parents[1] == Path("runs").resolve()
    assert all(each.isalnum() or each in "._-" for each in folder.parent.name)
    folder.mkdir(parents=True)


@for_all(awkward, awkward)
def test_a_cell_is_one_cell_and_no_formula(key, value):
    text = as_csv([{key: value, "number": -1.5}], None)
    header, row = csv.reader(io.StringIO(text, newline=""))
    assert row[1] == "-1.5"
    for cell, given in ((header[0], key), (row[0], value)):
        assert cell in (given, f"'{given}")
        assert not cell.lstrip().startswith(tuple("=+-@"))
    assert table([key], [[value]]).count("\n") == 1
