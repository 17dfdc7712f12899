"""Blanks secrets in what a process prints, where that goes into a run's log."""

import os
import select
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regkit.config import secrets

_DRAIN = b"\0regkit: drain\0\n"
_LONGEST_LINE = 2**20
_SECONDS_TO_DRAIN = 5
_real_stderr: list[os.stat_result] = []


def prints_to(file: Path) -> bool:
    stderr = _real_stderr[0] if _real_stderr else os.fstat(2)
    return file.exists() and os.path.samestat(file.stat(), stderr)


@contextmanager
def redacted(configs: Iterable[Path]) -> Iterator[None]:
    """Pass stdout and stderr through a filter, for good. The block's end waits for it to catch up.

    The filter is a process, so that it also gets what C code and child processes print, and the
    last output before a crash. It ends once they all have.
    """
    for file in configs:
        with suppress(OSError):
            for found in secrets.INTERPOLATION.finditer(os.fsdecode(file.read_bytes())):
                secrets.watch(found[1])
    _real_stderr.append(os.fstat(2))
    # One pipe for one file keeps the order of the lines.
    streams = [(1, 2)] if os.path.samestat(os.fstat(1), os.fstat(2)) else [(1,), (2,)]
    pipes, (drained, has_drained) = [os.pipe() for _ in streams], os.pipe()
    _flush()
    # The filter keeps all signals blocked, since SLURM sends them to each process of a task.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if not os.fork():
        try:
            os.setsid()  # out of reach of a kill of the group
            targets = {pipe[0]: each[0] for pipe, each in zip(pipes, streams, strict=True)}
            _close_all_but({*targets, *targets.values(), has_drained})
            _filter(targets, has_drained)
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for (reading, writing), descriptors in zip(pipes, streams, strict=True):
        for descriptor in descriptors:
            os.dup2(writing, descriptor)
        os.close(reading)
    os.close(has_drained)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        yield
    finally:
        _flush()
        with suppress(OSError):
            for _, writing in pipes:
                os.write(writing, _DRAIN)
                if select.select([drained], [], [], _SECONDS_TO_DRAIN)[0]:
                    os.read(drained, 1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def _close_all_but(kept: set[int]) -> None:
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - kept:
        with suppress(OSError):
            os.close(descriptor)


def _filter(targets: dict[int, int], has_drained: int) -> None:
    """Copy whole lines, since a secret may be split between two writes."""
    pending = dict.fromkeys(targets, b"")
    while pending:
        for pipe in select.select(list(pending), [], [])[0]:
            chunk = os.read(pipe, 2**16)
            text = pending.pop(pipe) + chunk
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            end = end if chunk and len(text) - end < _LONGEST_LINE else len(text)
            pending |= {pipe: text[end:]} if chunk else {}
            clean = os.fsencode(secrets.redact(os.fsdecode(text[:end].replace(_DRAIN, b""))))
            with suppress(OSError):  # a full disk is reported by a write that the run needs
                while clean:
                    clean = clean[os.write(targets[pipe], clean) :]
            with suppress(OSError):
                os.write(has_drained, b"." * text[:end].count(_DRAIN))
