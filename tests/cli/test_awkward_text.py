"""One run whose name, folder, values and metrics would do harm if they were not kept as text."""

import csv
import io
from pathlib import Path

import pytest
from report_support import data_of
from support import add_parts, call, cli, in_terminal, train

import regkit
from regkit.config.overrides import quoted

pytestmark = pytest.mark.usefixtures("project")
TEXT = "=[red]$(touch ran)`touch ran` 'a\"b %j%s\n<script>[/x]"
CLEAR_SCREEN = "\x1b[2J"


def as_bash_reads(command):
    """What it would hand to regkit."""
    words = call(["bash", "-c", f"regkit() {{ printf '%s\\0' \"$@\"; }}\n{command}"])
    return words.split("\0")[:-1]


def test_suggested_commands_can_be_pasted():
    folder = "-" + TEXT.replace("/", "")
    stopped = cli("run", "exp.yaml", "hooks.fault.at={2:SIGTERM}", f"--out=./{folder}", expect=143)
    for output in (stopped, cli("check", f"./{folder}", expect=2)):
        words = as_bash_reads(output[output.rindex("regkit resume") :])
        assert words == ["resume", f"./{folder}"]
    assert "Finished at step 20" in cli(*words)
    assert not Path("ran").exists()


def test_a_name_stays_text_in_folders_tables_csv_and_the_report():
    name = f"{TEXT}/../../../up{CLEAR_SCREEN}"
    run, _ = train(quoted(f"name={name}"), "trainer.steps=1"), train("trainer.steps=1")
    assert run.config["name"] == name
    assert run.dir.parents[1] == Path("runs").resolve()
    shown = cli("runs", "--differing")
    assert TEXT.replace("\n", "\\n") in shown and len(shown.splitlines()) == 3
    rows = csv.DictReader(io.StringIO(cli("runs", "--csv")))
    assert {row["config.name"] for row in rows} == {"exp", f"'{name}"}
    cli("report", "runs")
    assert {each["config"]["name"] for each in data_of("report.html")["runs"]} == {"exp", name}
    assert "<script>[/x]" not in Path("report.html").read_text(encoding="utf-8")
    refusal = cli("check", "exp.yaml", quoted(f"task={name}"), expect=2)
    assert "[red]$(touch ran)" in refusal and "\x1b" not in shown + refusal
    assert not Path("ran").exists()


def test_what_is_logged_stays_text_on_a_terminal():
    add_parts(f"""
        @regkit.Hook.register
        class Say:
            def before_update(self, step):
                regkit.log("[red]a[/x]{{0}}" + {CLEAR_SCREEN!r}, 1.0)
                regkit.log("said", {TEXT + CLEAR_SCREEN!r})
        """)
    out = f"--out=a{CLEAR_SCREEN}"
    shown = in_terminal("run", "exp.yaml", "hooks.say=true", "trainer.steps=5", out).finish()
    assert "[red]a[/x]{0}" in shown and "| <script>[/x]" in shown
    assert CLEAR_SCREEN not in shown


def test_a_sweeps_resume_shows_a_change_once():
    cli("sweep", "exp.yaml", "seed=0,1", "trainer.steps=1", "--out=s")
    assert cli("resume", "s", "trainer.steps=2").count("trainer.steps: 1 -> 2") == 1
    assert [regkit.Run(f"s/{point}").step for point in (0, 1)] == [2, 2]
