"""Agents on loopback stand for nodes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    ROOT,
    assert_gone,
    assert_same_run,
    assert_same_weights,
    call,
    cli,
    finish_all,
    free_port,
    mistakes,
    spawn,
    train,
    wait_for,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
SETTINGS = "trainer.micro_batch_size=4", "hooks.journal=true"


def elastic(**more):
    # torch renews a heartbeat at every other tick, so one of 1s runs out on a busy machine.
    quick = {"endpoint": f"'127.0.0.1:{free_port()}'", "processes": 1, "heartbeat": "2s"}
    return ["launcher=elastic", *(f"launcher.{k}={v}" for k, v in (quick | more).items())]


def start_two(*arguments):
    host = spawn("run", "exp.yaml", *arguments)
    wait_for(lambda: "Waiting for" in host.output or host.poll() is not None)
    return host, spawn("run", "exp.yaml", *arguments)


def attempts_of(run):
    return [(each["nodes"], each["ended"]["how"]) for each in run.read_record()["attempts"]]


def assert_same_samples_and_weights(run):
    unbroken = train(*SETTINGS, out="unbroken")
    assert (run.dir / "samples.json").read_text() == (unbroken.dir / "samples.json").read_text()
    assert_same_weights(run, unbroken, 1e-6)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
@pytest.mark.slow
def test_a_worker_and_then_a_whole_agent_are_lost(how):
    faults = "hooks.fault={rank:1,at:{6:SIGKILL,14:hang}}", "name=at-${now:%f}"
    host, guest = start_two(*SETTINGS, *faults, *elastic(nodes=2, min_nodes=1, last_call="6s"))
    wait_for(lambda: list(Path("runs").glob("*/*/fault-14")))
    family = [psutil.Process(guest.pid), *psutil.Process(guest.pid).children(recursive=True)]
    for process in family[:1] if how == signal.SIGKILL else family:
        process.send_signal(how)
    output = host.finish()
    guest.kill()
    assert_gone(family)
    (run,) = map(regkit.Run, Path("runs").glob("*/*"))
    assert [nodes for nodes, _ in attempts_of(run)] == [2, 2, 1]
    assert "Restarting (2 of 3)" in output
    assert "rank 1 was killed by SIGKILL" in guest.output
    assert "Traceback" not in output
    assert_same_samples_and_weights(run)


def test_a_node_joins_and_leaves_without_a_lost_step():
    waits = "hooks.fault.at={3:wait,9:wait}"
    arguments = *SETTINGS, waits, *elastic(nodes=2, min_nodes=1, last_call="3s"), "--out", "out"

    def release_once_asked():
        wait_for(lambda: regkit.Run("out").read_record()["attempts"][-1].get("regroups"))
        Path("out/go").touch()
        wait_for(lambda: regkit.Run("out").status != "running")
        Path("out/go").unlink()

    host = spawn("run", "exp.yaml", *arguments)
    wait_for(Path("out/fault-3").exists)
    other = cli("run", "exp.yaml", "seed=1", *arguments, expect=2)
    assert "is running something else" in other
    guest = spawn("run", "exp.yaml", *arguments)
    release_once_asked()
    wait_for(Path("out/fault-9").exists)
    os.kill(guest.pid, signal.SIGTERM)
    release_once_asked()
    assert "The other nodes go on" in guest.finish(143)
    assert "Restarting" not in host.finish()
    assert attempts_of(regkit.Run("out")) == [(1, "signal"), (2, "signal"), (1, "finished")]
    assert_same_samples_and_weights(regkit.Run("out"))


def test_an_exact_run_goes_on_to_the_same_bits_with_the_nodes_that_are_left():
    exact = "trainer={exact:true,batch_size:10,micro_batch_size:2}", "model.norm=true"
    nodes = elastic(nodes=2, min_nodes=1, last_call="6s", processes=2)
    host, guest = start_two(*exact, "hooks.fault={rank:2,at:{10:hang}}", *nodes, "--out", "out")
    wait_for(Path("out/fault-10").exists)
    guest.kill()
    host.finish()
    assert [each["processes"] for each in regkit.Run("out").read_record()["attempts"]] == [4, 2]
    assert_same_run(regkit.Run("out"), train(*exact))


def test_without_the_endpoint_the_rest_say_so_and_the_same_command_goes_on():
    arguments = *SETTINGS, "hooks.fault.at={6:hang}", *elastic(nodes=2), "--out", "out"
    host, guest = start_two(*arguments)
    wait_for(Path("out/fault-6").exists)
    host.kill()
    assert "has gone. To go on, start the same command again" in guest.finish(1)
    for output in finish_all(start_two(*arguments)):
        assert "Finished at step 20" in output
    assert_same_samples_and_weights(regkit.Run("out"))


def test_every_count_in_the_range_has_to_fit_the_batch():
    text = mistakes(*elastic(nodes=4, min_nodes=2))["trainer.batch_size"]
    assert "evenly to 3 processes" in text
    assert "may use 2, 3, 4 processes" in text
    assert "host:port" in mistakes(*elastic(nodes=2, endpoint="node1"))["launcher"]


@pytest.mark.slow
def test_the_torchrun_scripts_with_a_restart_across_nodes(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PROCESSES", "1")
    call([ROOT / "launch/torchrun-one-node.sh", "exp.yaml", *SETTINGS, "--out", "unbroken"])
    world = {"HEAD": "127.0.0.1", "PORT": str(free_port()), "NODES": "2"}
    fault = "hooks.fault={rank:1,at:{6:SIGKILL}}"
    command = [ROOT / "launch/torchrun-nodes.sh", "exp.yaml", *SETTINGS, fault, "--out", "out"]
    nodes = [subprocess.Popen(command, env=os.environ | world | {"NODE_RANK": n}) for n in "01"]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert [nodes for nodes, _ in attempts_of(regkit.Run("out"))] == [2, 2]
    assert_same_weights("out", "unbroken")
