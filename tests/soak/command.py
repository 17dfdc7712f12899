"""One regkit command, forked from this process, which has imported torch.

The tests' forkserver kills a command's process group, which would hide what was left.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import time
import traceback
from collections import defaultdict
from types import SimpleNamespace

import psutil
from probe import Probe

from regkit.cli import program
from regkit.launchers import forkserver

PATIENCE_SECONDS = 120
_PR_SET_CHILD_SUBREAPER = 36


def get_ready():
    """Imports what every command would, and adopts the orphans so that none goes unseen."""
    program()
    for name in ("torch._dynamo", "hydra._internal.hydra"):
        importlib.import_module(name)
    gc.freeze()
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1) == 0


class Command:
    def __init__(self, arguments, aim=None, counts_lines=False):
        self.arguments, self.started = list(map(str, arguments)), time.monotonic()
        self.status, self.step, self.place, self.lines = None, 0, None, defaultdict(list)
        self._phases, self._heard = {"main": "start-up", "background": ""}, b""
        self._printed, self.has_begun, self.has_relayed = b"", False, False
        (self._output, output), (self._news, news), (go, self._go) = (os.pipe() for _ in range(3))
        self.pid = os.fork()
        if not self.pid:
            self._become_regkit(output, Probe(news, go, aim, counts_lines))
        self._open = [self._output, self._news, self._go, output, news, go]

    def _become_regkit(self, output, probe):
        status = 1
        try:
            os.setsid()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            probe.install()
            probe.tell("phase", "main", "start-up")
            status = forkserver._run(SimpleNamespace(module="regkit", arguments=self.arguments))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @property
    def output(self):
        return self._printed.decode(errors="replace")

    @property
    def phase(self):
        return self._phases["background"] or self._phases["main"]

    def listen(self, seconds=0.0):
        """Takes in what it has printed and told, and whether it has ended."""
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        while ready := select.select([self._output, self._news], [], [], seconds)[0]:
            seconds = 0
            if self._output in ready:
                self._printed += os.read(self._output, 2**16)
            if self._news in ready:
                *lines, self._heard = (self._heard + os.read(self._news, 2**16)).split(b"\n")
                for line in lines:
                    self._hear(*line.decode().split(" "))

    def _hear(self, what, first, second=None):
        if what == "phase":
            self._phases[first] = second or ("" if first == "background" else self._phases[first])
            self.has_begun = True
        elif what == "step":
            self.step = int(first)
        elif what == "relayed":
            self.has_relayed = True
        elif what == "lines":
            self.lines[first].append(int(second))
        else:
            self.place = second

    def wait_until(self, condition=lambda: False):
        """False if it ended first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.status is None and not condition():
            assert time.monotonic() < deadline, f"it hangs:\n{self.output}"
            self.listen(0.01)
        return self.status is None

    def go_on(self):
        """From the line at which it waits; and from now on, as a restarted rank comes there too."""
        os.write(self._go, b"." * 64)

    def finish(self):
        self.go_on()
        self.wait_until()
        self.listen()
        while self._open:
            os.close(self._open.pop())
        self.seconds = time.monotonic() - self.started
        return self

    def family(self):
        """Its live processes, by generation: itself, its children, and so on."""
        generations = [[psutil.Process(self.pid)]]
        while generations[-1]:
            children = []
            for parent in generations[-1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    children += filter(_is_alive, parent.children())
            generations.append(sorted(children, key=lambda each: each.pid))
        return generations + [[]] * 3


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def left_behind(seconds=10):
    """Once every command has been finished: the processes that stay. These are then killed."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.005)
        except ChildProcessError:
            return []
    left = psutil.Process().children(recursive=True)
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return left
