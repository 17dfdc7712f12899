"""In a real pseudo-terminal."""

import builtins
import os
import re
import stat
import sys
from pathlib import Path

import pexpect
import psutil
import pytest
from support import (
    ask,
    assert_gone,
    assert_same_run,
    cli,
    in_terminal,
    spawn,
    torchrun_command,
    train,
    wait_for,
    write,
)

import regkit
from regkit.debug import install_builtins

pytestmark = pytest.mark.usefixtures("debugged")
RUN = "run", "exp.yaml", "--out", "out"
TWO = "launcher.processes=2"


def prompt(rank):
    return re.escape(f"(Pdb rank {rank}) ")


def test_one_process_with_a_progress_bar():
    terminal = in_terminal(*RUN, "hooks.stops.at=8", "hooks.watchdog.timeout=2")
    terminal.expect(r"Breakpoint in step 8.*debugged.py\(\d+\)before_update.*" + prompt(0))
    terminal.expect(pexpect.TIMEOUT, timeout=3)
    assert terminal.before == "", "something drew over the prompt"
    ask(terminal, "[own + each for each in range(2)]", r"\[7, 8\]")
    ask(terminal, "p (lambda: own * 3)()", "21")
    ask(terminal, "next", "--Return--")
    terminal.sendline("continue")
    assert "Finished at step 20" in terminal.finish()
    assert_same_run("out", train())


@pytest.mark.parametrize("how", ["argument", "branch"])
def test_one_of_two_ranks_while_the_other_waits(how):
    terminal = in_terminal(*RUN, TWO, f"hooks.stops.how={how}", "hooks.watchdog.timeout=2")
    terminal.expect(prompt(1))
    terminal.expect(pexpect.TIMEOUT, timeout=3)
    assert terminal.before == ""
    ask(terminal, "p own", "17")
    terminal.sendline("c")
    assert "rank 0)" not in terminal.finish()


def test_all_ranks_share_one_prompt_and_one_continue():
    terminal = in_terminal(*RUN, TWO, "hooks.stops=true")
    terminal.expect(prompt(0))
    wait_for(lambda: len(list(Path("out/.debug").glob("at-*"))) == 2)
    ask(terminal, "rank 1", "Breakpoint", prompt(1))
    ask(terminal, "p own", "17", prompt(1))
    ask(terminal, "rank 5", "wait here: 0, 1")
    terminal.sendline("continue")
    assert "Finished" in terminal.finish()


def test_quit_ends_every_rank_without_a_restart():
    terminal = in_terminal(*RUN, TWO, "launcher.max_restarts=2", "hooks.stops.how=branch")
    terminal.expect(prompt(1))
    rank = psutil.Process(regkit.Run("out").read_record()["attempts"][0]["pid"])
    terminal.sendline("quit")
    output = terminal.finish(130)
    assert "Quit in the debugger on rank 1" in output
    assert "Traceback" not in output
    assert len(regkit.Run("out").read_record()["attempts"]) == 1
    assert_gone([rank])


@pytest.mark.parametrize(("processes", "last", "status"), [(1, "quit", 130), (2, "continue", 0)])
def test_in_a_loader_worker(processes, last, status):
    settings = (
        "data.train=stopping",
        "trainer={workers:2,steps:6}",
        f"launcher.processes={processes}",
    )
    terminal = in_terminal(*RUN, *settings)
    terminal.expect(r"in a loader worker.*\(Pdb rank \d\) ")
    ask(terminal, "p index + 100", "111")
    terminal.sendline(last)
    assert "Traceback" not in terminal.finish(status)


def test_ipdb_is_used_if_it_is_installed():
    terminal = in_terminal(
        *RUN,
        TWO,
        "hooks.stops.how=argument",
        "debug.debugger=auto",
        variables={"IPYTHONDIR": "ipython"},
    )
    terminal.expect(r"\(Pdb rank 1\)")
    terminal.send("pinfo own\r")
    terminal.expect("String form:.*17")
    terminal.expect(r"\(Pdb rank 1\)")
    terminal.send("continue\r")
    terminal.finish()


@pytest.mark.parametrize("rank_stops_first", [False, True])
def test_ipdb_in_a_loader_worker(rank_stops_first):
    keys = "data.val={_name_:stopping,size:12}", "trainer={workers:1,steps:3}"
    keys += "debug.debugger=auto", f"hooks.stops.at={3 if rank_stops_first else 9}"
    terminal = in_terminal(*RUN, *keys, variables={"IPYTHONDIR": "ipython"})
    if rank_stops_first:  # so the worker is forked from a process that has used IPython
        terminal.expect(r"\(Pdb rank 0\)")
        terminal.send("continue\r")
    terminal.expect(r"in a loader worker.*\(Pdb rank 0\)")
    terminal.send("pinfo index\r")
    terminal.expect(r"String form:.*11.*\(Pdb rank 0\)")
    terminal.send("quit\r")
    assert "Traceback" not in terminal.finish(130)


def test_ctrl_c_at_the_prompt_drops_the_line_and_not_the_run():
    # Spawned by pexpect, so that the terminal is the launcher's own and signals it.
    command = ["-m", "regkit", *RUN, TWO, "hooks.stops.how=argument"]
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120) as terminal:
        terminal.expect(prompt(1))
        terminal.send("quit\x03\x03")
        ask(terminal, "p own", "17")
        terminal.sendline("continue")
        terminal.expect("Finished at step 20")
        terminal.expect(pexpect.EOF)


def test_under_torchrun():
    command = torchrun_command(2, "-m", "regkit", *RUN, "hooks.stops.how=argument")
    with pexpect.spawn(command[0], command[1:], encoding="utf-8", timeout=120) as terminal:
        terminal.expect(prompt(1))
        ask(terminal, "p own", "17")
        terminal.sendline("continue")
        terminal.expect("Finished at step 20")
        terminal.expect(pexpect.EOF)


@pytest.mark.parametrize(
    ("overrides", "variable", "value"),
    [
        (["hooks.stops.how=raise"], "own", "17"),
        (["data.val.bad_index=6", "trainer.workers=1"], "index", "6"),
    ],
)
def test_post_mortem_opens_the_users_frame_on_the_failing_rank(overrides, variable, value):
    terminal = in_terminal(*RUN, TWO, *overrides, "debug.post_mortem=true")
    terminal.expect(r"Error: .*" + prompt(1))
    ask(terminal, f"p 'is', {variable}", f"'is', {value}")
    terminal.sendline("continue")
    assert "rank 1 failed at step" in terminal.finish(1)


def test_attach_without_a_terminal():
    launcher = spawn(*RUN, TWO, "hooks.stops.how=branch", "debug.wait=1h")
    wait_for(lambda: f"regkit attach {Path('out').resolve()}" in launcher.output)
    assert stat.S_IMODE(Path("out/.debug").stat().st_mode) == 0o700
    first = in_terminal("attach", "out")
    first.expect(prompt(1))
    ask(first, "kept = own + 1", "")
    assert "Another terminal" in cli("attach", "out", expect=2)
    first.send("\x04")
    assert "still waits" in first.finish()
    second = in_terminal("attach", "out")
    second.expect(prompt(1))
    ask(second, "p [kept for _ in 'ab']", r"\[18, 18\]")
    second.sendline("continue")
    assert "The run has ended" in second.finish()
    launcher.finish()
    assert "Nothing is running" in cli("attach", "out", expect=2)


def test_only_the_owner_can_attach(monkeypatch):
    from regkit.debug.remote import attach
    from regkit.debug.shared_folder import SharedFolder

    monkeypatch.setattr(os, "getuid", lambda: 12345)
    for action in (
        lambda: attach(SharedFolder(Path.cwd()), lambda: True),
        SharedFolder(Path.cwd()).open,
    ):
        with pytest.raises(regkit.UserError, match="another user"):
            action()


def test_unattended_it_goes_on_and_does_not_wait_there_again():
    output = cli(*RUN, TWO, "hooks.stops.how=always", "debug.wait=1s")
    assert output.count("regkit attach") == output.count("Nobody came") == 1


def test_a_stop_signal_ends_the_wait():
    launcher = spawn(*RUN, "hooks.stops=true")
    wait_for(lambda: "regkit attach" in launcher.output)
    os.kill(launcher.pid, 15)
    assert "the last checkpoint is step 3" in launcher.finish(143)


def test_it_can_be_turned_off_and_leaves_another_debugger_alone(monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert "attach" not in cli(*RUN, TWO, "hooks.stops.how=argument")
    monkeypatch.delenv("PYTHONBREAKPOINT")
    callers = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: callers.append(sys._getframe(1).f_code.co_name)
    )
    train("hooks.stops=true")
    assert callers == ["before_update"]


def test_builtins_for_any_script_can_be_undone():
    before = dict(vars(builtins)), sys.breakpointhook
    assert "st" not in before[0]
    with install_builtins():
        assert (builtins.exists(0), builtins.exists(None)) == (True, False)
        with pytest.raises(regkit.UserError, match="from 0 to 0"):
            builtins.st(rank=3)
    assert (vars(builtins), sys.breakpointhook) == before
    script = write(
        "script.py",
        """
        import sys, regkit.debug
        regkit.debug.install_builtins()
        x = 41
        st()
        print(sys.modules["__main__"].x + 2, sys.excepthook is sys.__excepthook__)
        """,
    )
    with pexpect.spawn(
        sys.executable,
        [str(script)],
        encoding="utf-8",
        env=os.environ | {"TERM": "dumb", "IPYTHONDIR": "ipython"},
    ) as terminal:
        terminal.expect(r"Pdb rank 0")
        terminal.send("p x + 1\r")
        terminal.expect("42")
        terminal.send("continue\r")
        terminal.expect("43 True")
