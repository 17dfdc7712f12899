"""Two hosts: network namespaces with names of their own, joined by a link that can be cut."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from support import call, wait_for, write

ADDRESSES = {"node0": "192.0.2.1", "node1": "192.0.2.2"}


class Host:
    def __init__(self, name, stack):
        self.name, self._stack = name, stack
        # As on Debian, a host knows its own name as a loopback address.
        names = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}
        table = write(f"hosts-{name}", "".join(f"{at} {each}\n" for each, at in names.items()))
        setup = f"hostname {name} && mount --bind {table} /etc/hosts && ip link set lo up"
        script = f"{setup} && touch up-{name} && exec sleep infinity"
        self.holder = self._start(["unshare", "--net", "--uts", "--mount", "sh", "-c", script])
        wait_for(lambda: Path(f"up-{name}").exists() or self.holder.poll() is not None)
        assert self.holder.poll() is None, "These tests need root, or `unshare --map-root-user`."
        self._enter = ["nsenter", f"--target={self.holder.pid}", "-n", "-u", "-m", "--wd"]

    def _start(self, command, **options):
        process = self._stack.enter_context(subprocess.Popen(list(map(str, command)), **options))
        self._stack.callback(_kill_with_children, process)
        return process

    def ip(self, words):
        call([*self._enter, "ip", *words.split()])

    def start(self, *command, **variables):
        path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        usual = {name: value for name, value in os.environ.items() if "IFNAME" not in name}
        with open(f"{self.name}.log", "a") as log:
            options = {"env": usual | path | variables, "stdout": log, "stderr": log}
            return self._start([*self._enter, *command], **options)

    @property
    def output(self):
        return Path(f"{self.name}.log").read_text()


def _kill_with_children(process):
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.send_signal(signal.SIGKILL)
        process.kill()


@pytest.fixture
def hosts(project):
    with ExitStack() as stack:
        first, second = (Host(name, stack) for name in ADDRESSES)
        first.ip(f"link add name eth0 type veth peer name eth0 netns {second.holder.pid}")
        for host in (first, second):
            host.ip(f"address add {ADDRESSES[host.name]}/24 dev eth0")
            host.ip("link set eth0 up")
        yield first, second
        print(*(host.output for host in (first, second)), sep="\n====\n")
