"""regkit starts the ranks and handles their signals, and Lightning joins them."""

import pytest
from lightning_support import fault
from support import ask, assert_same_run, cli, in_terminal, torchrun, train_by_cli

import regkit
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("lit_project")
TWO = "launcher.processes=2"


def test_devices_and_torchrun_start_the_same_two_ranks():
    local = train_by_cli("job.trainer.devices=2")
    assert local.step == 12
    torchrun(2, "-m", "regkit", "run", "exp.yaml", "--out", "torchrun")
    assert_same_run(local, "torchrun")


def test_three_ranks_resume_to_the_same_bits_after_a_signal_to_one():
    keys = "launcher.processes=3", "job.datamodule.batch_size=3"
    stopped = train_by_cli(*keys, fault(6, "SIGTERM", rank=2), expect=143)
    assert (stopped.status, stopped.step) == ("stopped", 6)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(*keys))


def test_a_resume_on_another_number_says_what_that_changes():
    run = train_by_cli(TWO, "job.datamodule.batch_size=3", fault(9, "SIGTERM"), expect=143)
    said = cli("resume", run.dir, "launcher.processes=1")
    assert "1/2 as many samples" in said and "repeats or misses samples" in said
    assert (run.status, run.step) == ("finished", 9 + 6 + 12 + 12)


def test_an_error_on_one_rank_has_one_traceback():
    said = cli("run", "exp.yaml", TWO, fault(3, "raise", rank=1), "--out", "out", expect=1)
    assert said.count("Traceback") == 1 and "planned fault" in said and "rank 1" in said.lower()
    assert regkit.Run("out").status == "failed"


def test_the_watchdog_names_the_rank_that_hangs():
    keys = TWO, fault(3, "hang", rank=1), "hooks.watchdog.timeout=3"
    said = cli("run", "exp.yaml", *keys, expect=1)
    assert "rank 1" in said.lower() and "on_train_batch_start" in said


def test_a_breakpoint_on_another_rank_gets_the_terminal():
    keys = TWO, fault(3, "breakpoint", rank=1), "debug.debugger=pdb"
    terminal = in_terminal("run", "exp.yaml", *keys)
    terminal.expect(r"\(Pdb rank 1\) ")
    ask(terminal, "p trainer.global_step * 111", "222")
    terminal.sendline("continue")
    terminal.finish()


def test_a_search_pauses_two_ranks_and_they_go_on_to_the_same_bits():
    run = train_by_cli(TWO, fault(1, "SIGTERM"), expect=143)
    RunJson(run.dir).set_pause("train/loss", 1 / 9)  # in an epoch
    assert "Paused by its search at step 2;" in cli("resume", run.dir)
    RunJson(run.dir).set_pause("val/loss", 1 / 3)  # at the end of one
    assert "Paused by its search at step 6;" in cli("resume", run.dir)
    cli("resume", run.dir)
    assert_same_run(run, train_by_cli(TWO))
