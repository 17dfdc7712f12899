"""The program that calls `torch_xla.launch`. To the supervisor it looks like one rank."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import resource_tracker
from typing import Any

import psutil

from regkit.launchers import worker
from regkit.registry.errors import UserError
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.folder import RunFolder
from regkit.runtime import signals

_listening: list[Any] = []


def _listen() -> None:
    signals.listener.owns_process = True
    _listening.append(signals.listening())
    _listening[-1].__enter__()
    signals.die_with_parent(os.getppid())


class _OnMainThread:
    """Installs signal handlers as a child's main thread unpickles it. The rank's thread cannot."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _listen, ()


def _as_rank(ordinal: int, folder: str, _: None) -> None:
    from torch_xla import runtime

    threads, processes = runtime.addressable_device_count(), runtime.local_process_count()
    if threads > 1:
        raise UserError(
            f"torch_xla would run {threads} devices as threads of one process, which share their "
            "random generators. Use launcher.spmd=true, or launcher.processes=1."
        )
    if runtime.world_size() != processes:
        raise UserError("launcher=xla runs one host. For a pod, see launch/tpu-vm.sh.")
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(ordinal)
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    if worker.main(folder):
        os._exit(1)  # which makes torch_xla end the other ranks, where an exception would not


def _forward_signals() -> None:
    """Forward a stop signal to each child. It stays blocked there until the child listens."""
    number = signal.sigwait(signals.STOP_SIGNALS)
    told: set[psutil.Process] = set()
    while True:  # some may not have been started yet
        for child in set(psutil.Process().children()) - told:
            told.add(child)
            with suppress(psutil.Error):
                if "resource_tracker" not in " ".join(child.cmdline()):
                    child.send_signal(number)
        time.sleep(0.1)


def main(folder: str) -> int:
    import torch_xla

    # With this variable, torch_xla assumes that torchrun started it, and starts no ranks.
    os.environ.pop("TORCHELASTIC_RUN_ID", None)
    resource_tracker.ensure_running()  # now, because starting it unblocks two of the signals
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    threading.Thread(target=_forward_signals, daemon=True).start()
    try:
        torch_xla.launch(_as_rank, args=(folder, _OnMainThread()))
    except Exception as error:
        how = "refused" if isinstance(error, UserError) else "killed"
        attempts.end(RunFolder(folder), Ending(how, str(error)))
        return 1
    return 0


if __name__ == "__main__":
    from regkit.launchers import xla_host  # under the name by which the children import it

    sys.exit(xla_host.main(sys.argv[1]))
