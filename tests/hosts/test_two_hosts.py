"""A cut link closes no connection. Both hosts keep the shared folder, as with separate storage."""

from pathlib import Path

from support import ROOT, assert_same_run, train, wait_for

import regkit

KEYS = "trainer={exact:true,micro_batch_size:2,checkpoint_format:sharded}", "model.norm=true"


def attempts():
    return regkit.Run("out").read_record()["attempts"]


def cut_at(step, host):
    wait_for(Path(f"out/fault-{step}").exists)
    wait_for(lambda: regkit.Run("out").read_record().get("checkpoint") == step - 1)
    host.ip("link set eth0 down")
    Path("out/go").touch()


def test_elastic_goes_on_alone_and_takes_the_other_host_back(hosts):
    with open("parts.py", "a") as file:
        file.write(
            """
@regkit.Hook.register
class Crawling:
    def before_update(self, step):
        from regkit.runtime.signals import listener

        while step.number == 12 and regkit.dist.world_size() == 1 and not listener.received:
            Path("alone").touch()
            time.sleep(0.05)
"""
        )
    launcher = (
        "launcher={_name_:elastic,endpoint:'node0:29400',nodes:2,min_nodes:1,processes:1,"
        "heartbeat:1s,last_call:8s}"
    )
    faults = "hooks={fault:{at:{9:wait}},crawling:true}"
    command = "regkit", "run", "exp.yaml", *KEYS, launcher, faults, "--out", "out"
    agents = [host.start(*command) for host in hosts]
    cut_at(9, hosts[1])
    wait_for(Path("alone").exists)
    hosts[1].ip("link set eth0 up")
    assert [agent.wait(150) for agent in agents] == [0, 0]
    ended = [(each["nodes"], each["ended"]["how"]) for each in attempts()]
    assert ended == [(2, "killed"), (1, "signal"), (2, "finished")]
    assert "A node has stopped answering" in hosts[0].output
    assert_same_run("out", train(*KEYS))


def test_under_torchrun_the_watchdog_ends_the_wait_and_the_restart_goes_on(hosts):
    faults = "hooks={fault:{at:{9:wait}},watchdog:{timeout:8}}"
    command = ROOT / "launch/torchrun-nodes.sh", "exp.yaml", *KEYS, faults, "--out", "out"
    world = {"HEAD": "node0", "NODES": "2", "PROCESSES": "1"}
    agents = [host.start(*command, **world, NODE_RANK=str(n)) for n, host in enumerate(hosts)]
    cut_at(9, hosts[1])
    wait_for(lambda: attempts()[0]["ended"])
    hosts[1].ip("link set eth0 up")
    assert [agent.wait(150) for agent in agents] == [0, 0]
    assert "step 9, waiting in a collective" in attempts()[0]["ended"]["message"]
    assert [(each["host"], each["nodes"]) for each in attempts()] == [("node0", 2)] * 2
    assert "node1" in regkit.Run("out").log_file(1).read_text()
    assert_same_run("out", train(*KEYS))
