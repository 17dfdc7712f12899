"""Helpers for running regkit as a user does."""

import contextlib
import functools
import io
import os
import pty
import random
import socket
import subprocess
import sys
import tempfile
import termios
import textwrap
import time
from pathlib import Path
from unittest import mock

import pexpect
import psutil
import pytest
import torch
from pexpect import fdpexpect
from safetensors.torch import load_file

import regkit
from regkit.kinds.plan import check_experiment
from regkit.launchers import forkserver
from regkit.lifecycle import start

FIXTURES = Path(__file__).parent / "fixtures"
ROOT = Path(__file__).parents[1]
REGKIT = [sys.executable, "-m", "regkit"]


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def add_parts(text, plugin="parts.py"):
    with open(plugin, "a") as file:
        file.write("\n\n" + textwrap.dedent(text))


def call(command, expect=0, **options):
    """Returns stdout and stderr as they were interleaved."""
    done = subprocess.run(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=200,
        **options,
    )
    assert done.returncode == expect, done.stdout
    return done.stdout


@functools.cache
def _forkserver():
    paths = filter(None, [str(FIXTURES / "importable"), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        return forkserver.ForkServer()


class Spawned:
    """`python -m module` in a process of its own, forked from one that has imported torch."""

    def __init__(self, module, arguments, variables=None):
        self.log = Path(tempfile.mkdtemp(dir=Path.cwd().parent), "output")
        self.child = _forkserver().start(
            module, arguments, variables=variables or {}, output=self.log
        )
        self.pid, self.poll, self.kill = self.child.pid, self.child.poll, self.child.kill
        started.append(self)

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8") if self.log.exists() else ""

    def finish(self, expect=0, seconds=200):
        status = self.poll(seconds)
        assert status == expect, self.output
        return self.output


started = []


def spawn(*arguments, variables=None):
    return Spawned("regkit", arguments, variables)


def spawn_script(script, *arguments, variables=None):
    return Spawned("run_script", [script, *arguments], variables)


def finish_all(processes, expect=0):
    """Does not wait for the others once one has failed."""
    wait_for(
        lambda: (
            None not in (statuses := {each.poll() for each in processes})
            or statuses - {None, expect}
        ),
        200,
    )
    assert {each.poll() for each in processes} == {expect}, "\n".join(p.output for p in processes)
    return [each.output for each in processes]


def in_terminal(*arguments, variables=None):
    """regkit in a real pseudo-terminal, as a pexpect object."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 160))
    variables = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": 1} | (variables or {})
    process = Spawned("in_terminal", [os.ttyname(theirs), *arguments], variables)
    terminal = fdpexpect.fdspawn(ours, encoding="utf-8", timeout=60, use_poll=True)
    terminal.logfile_read = terminal.transcript = io.StringIO()

    def finish(expect=0):
        """Returns all that was shown."""
        deadline = time.monotonic() + 60
        while True:
            has_ended = process.poll() is not None
            terminal.expect(pexpect.TIMEOUT, timeout=0.1)
            if has_ended or time.monotonic() > deadline:
                break
        os.close(theirs)
        assert process.poll() == expect, terminal.transcript.getvalue()
        return terminal.transcript.getvalue()

    terminal.finish = finish
    return terminal


def ask(terminal, line, answer, prompt=r"\(Pdb rank \d\) "):
    terminal.sendline(line)
    terminal.expect(answer)
    terminal.expect(prompt)


def free_port():
    """Below the range from which other tests' outgoing connections take theirs."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def cli(*arguments, expect=0, **options):
    """With options for `subprocess.run`, it pays for a new interpreter."""
    return (
        call([*REGKIT, *arguments], expect, **options)
        if options
        else spawn(*arguments).finish(expect)
    )


def fake_gpus(count):
    """The environment of a process that has so many GPUs of the stand-in for CUDA.

    Give it to `cli` as `env`. Under `make test-fake-cuda` it also serves as `spawn`'s `variables`.
    """
    paths = filter(None, [str(ROOT / "tests/fake_cuda/stand_in"), os.environ.get("PYTHONPATH")])
    return os.environ | {"FAKE_GPUS": str(count), "PYTHONPATH": os.pathsep.join(paths)}


def torchrun(processes, *arguments, expect=0):
    return call(torchrun_command(processes, *arguments), expect)


def torchrun_command(processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*launcher, *loopback, *arguments]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def release(folder):
    """Lets a step that the hook `fault` holds open end, once its rank has got a stop signal."""
    wait_for(Path(folder, "signalled").exists)
    Path(folder, "go").touch()


def assert_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, processes)), 15)


def train(*overrides, out=None):
    return regkit.run("exp.yaml", overrides, out)


def train_by_cli(*overrides, expect=0):
    """For several processes, where it saves importing torch again."""
    out = tempfile.mkdtemp(dir=".")
    cli("run", "exp.yaml", *overrides, "--out", out, expect=expect)
    return regkit.Run(out)


def resume(run, *overrides, current_code=False):
    """`regkit resume`, without the cost of a new process."""
    outcome = start.resume(
        Path(getattr(run, "dir", run)), overrides, "current" if current_code else "stored"
    )
    if outcome.error:
        raise outcome.error
    return outcome.run


def check(*overrides, source="exp.yaml"):
    return check_experiment(source, overrides).config


def mistakes(*overrides, source="exp.yaml"):
    """Each problem's text, by its dotted key."""
    with pytest.raises(regkit.ConfigError) as caught:
        check_experiment(source, overrides)
    return {".".join(map(str, each.key)): str(each) for each in caught.value.problems}


def weights(run):
    return load_file(Path(getattr(run, "dir", run)) / "model.safetensors")


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def assert_same_run(one, other):
    one, other = (regkit.Run(getattr(each, "dir", each)) for each in (one, other))
    assert one.status == other.status == "finished"
    assert_same_weights(one, other)
    assert one.metrics == other.metrics
    assert one.summary == other.summary


def column(run, name):
    return [row[name] for row in run.metrics if name in row]
