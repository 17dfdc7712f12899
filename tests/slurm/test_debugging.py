import pexpect
import pytest
from slurm_support import until_over
from support import ask, cli, in_terminal, wait_for

import regkit

pytestmark = pytest.mark.usefixtures("debugged")


def test_breakpoints_under_an_interactive_srun():
    stops = "hooks={first:{_name_:stops,how:argument},second:{_name_:stops,at:5}}"
    command = ["--nodes=2", "regkit", "run", "exp.yaml", stops]
    with pexpect.spawn("srun", command, encoding="utf-8", timeout=120) as terminal:
        terminal.expect(r"\(Pdb rank 1\) ")
        ask(terminal, "p 'own', own", "'own', 17")
        terminal.sendline("continue")
        # srun has sent rank 0 the same two lines, and it must not act on them.
        terminal.expect(r"\(Pdb rank 0\) ")
        ask(terminal, "p 'step', step.number", "'step', 5")
        terminal.sendline("continue")
        terminal.expect("Finished at step 20")
        terminal.expect(pexpect.EOF)


def test_attach_to_the_second_node_of_a_batch_job():
    settings = "launcher={_name_:slurm,nodes:2}", "hooks.stops.how=branch"
    cli("run", "exp.yaml", *settings, "--out", "out")
    terminal = in_terminal("attach", "out")
    terminal.expect(r"\(Pdb rank 1\) ")
    wait_for(lambda: "regkit attach" in cli("logs", "out"))
    ask(terminal, "p __import__('os').environ['SLURMD_NODENAME']", "127.0.0.2")
    terminal.sendline("continue")
    terminal.finish()
    until_over("out")
    assert regkit.Run("out").status == "finished"
