"""A real two-node SLURM cluster on this host, for the length of the session."""

import getpass
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
from support import call, free_port, wait_for

NODES = "127.0.0.1", "127.0.0.2"  # addresses, so that a node's name can be MASTER_ADDR
CONFIG = """
ClusterName=regkit
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[2]}
SlurmUser={user}
SlurmdUser={user}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.sock,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/controller.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
FirstJobId={first_job}
KillWait=15
MaxArraySize=4
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=16 RealMemory=8000 Gres=gpu:2
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[0]}
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]}
PartitionName=debug Nodes=ALL Default=YES
PartitionName=scavenge Nodes=ALL PreemptMode=CANCEL GraceTime=30
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def _is_empty():
    return not call(["squeue", "--noheader"]).strip()


@pytest.fixture(scope="session", autouse=True)
def cluster():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if not shutil.which("slurmctld", path=path):
        pytest.fail("These tests need SLURM: apt-get install slurm-wlm munge", pytrace=False)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        home.chmod(0o755)
        for name in ("state", *(f"spool-{node}" for node in NODES)):
            (home / name).mkdir()
        ports = [free_port() for _ in range(3)]
        # Ranks take their port from the job's id, and two test processes have a cluster each.
        first_job = 1 + 300 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        settings = {"home": home, "ports": ports, "user": getpass.getuser(), "first_job": first_job}
        (home / "slurm.conf").write_text(CONFIG.format(**settings))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
        variables = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": path}
        stack.enter_context(mock.patch.dict(os.environ, variables))

        def start(*command):
            daemon = subprocess.Popen(command)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        call(["mungekey", "--create", f"--keyfile={home}/munge.key"])
        files = (f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "log", "seed"))
        start("munged", "--foreground", "--force", f"--socket={home}/munge.sock", *files)
        wait_for((home / "munge.sock").exists)
        start("slurmctld", "-D", "-c")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--partition=debug", "--states=idle", "--format=%D %t"]
        wait_for(lambda: subprocess.run(idle, capture_output=True).stdout.strip() == b"2 idle", 15)
        yield


@pytest.fixture(autouse=True)
def _no_job_is_left(cluster):
    yield
    call(["scancel", "--me", "--signal=KILL"])
    wait_for(_is_empty)
