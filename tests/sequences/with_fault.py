"""Runs a regkit command, and deals it a fault at one of its writes.

    with_fault.py FAULT PHASE WRITES RECORD ARGUMENT...

An audit hook sees each file or folder that the command's processes create, open for writing, rename
or remove. The fault comes after WRITES of those in PHASE. The hook
tells a phase from the path and from whether RECORD exists, so it needs none of regkit's functions.
The last line of the output says where the fault has landed.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import resource
import runpy
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36
_SIZE_LIMITS = {"no bytes": 0, "700 bytes": 700, "3000 bytes": 3000}


def written_path(event, arguments):
    """Return the path that an audit event is about to change, if any."""
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        path, folder = arguments[0], -1
    elif event in ("os.mkdir", "os.remove", "os.rmdir"):
        path, folder = arguments[0], arguments[-1]
    elif event == "os.rename":
        path, folder = arguments[0], arguments[2]
    else:
        return None
    if isinstance(path, int):
        return None
    start = os.getcwd() if folder in (-1, None) else os.readlink(f"/proc/self/fd/{folder}")
    return os.path.join(start, os.fsdecode(path))


class Fault:
    def __init__(self, kind, phase, writes, record):
        self.kind, self.phase, self.writes = kind, phase, int(writes)
        self.record, self.project = os.path.abspath(record), os.getcwd() + "/"
        # Shared with a sweep's points, which are forked from the command.
        self.counter, self.place = mmap.mmap(-1, 1), mmap.mmap(-1, 1000)
        self.command = None

    def phase_of(self, path):
        if not os.path.exists(self.record):
            return "creation"
        if "/checkpoints/" in path:
            return "save"
        return "export" if "export" in path or "model.safetensors" in path else "bookkeeping"

    def on_event(self, event, arguments):
        path = written_path(event, arguments)
        if not path or not path.startswith(self.project) or "__pycache__" in path:
            return
        name = path.removeprefix(self.project)
        if not self.place[0]:
            self.counter[0] += self.phase in ("anywhere", self.phase_of(name))
            if self.counter[0] <= self.writes:
                return
            self.place.write(f"{self.phase_of(name)}, before {event} of {name}".encode())
            if self.kind == "kill":
                os.kill(self.command, signal.SIGKILL)
            if self.kind in ("kill", "kill the writer"):
                os.kill(os.getpid(), signal.SIGKILL)
        # The disk stays full until the command ends.
        if self.kind in _SIZE_LIMITS:
            resource.setrlimit(resource.RLIMIT_FSIZE, (_SIZE_LIMITS[self.kind],) * 2)
        elif self.kind == "no inodes" and event in ("open", "os.mkdir"):
            is_new = not os.path.lexists(path) and os.path.exists(os.path.dirname(path))
            if is_new:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def main():
    fault = Fault(*sys.argv[1:5])
    del sys.argv[1:5]
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1) == 0
    output, terminal = os.pipe()  # which no limit on files reaches
    if not (child := os.fork()):
        for descriptor in (1, 2):
            os.dup2(terminal, descriptor)
        fault.command = os.getpid()
        sys.addaudithook(fault.on_event)
        runpy.run_module("regkit", run_name="__main__", alter_sys=True)
        return
    os.close(terminal)
    while printed := os.read(output, 2**16):
        os.write(1, printed)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:  # so that no orphan writes while the folders are checked
            os.wait()
    place = fault.place[:].rstrip(b"\0").decode()
    late = f"came too late, after {fault.counter[0]} writes"
    print(f"\nThe fault {f'landed in {place}' if place else late}.")
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
