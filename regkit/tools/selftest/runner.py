"""Starts the runs of a selftest, each in new processes.

Under srun or torchrun every task does the same here, and starts its own rank of each run.
"""

import os
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regkit.config.yaml_files import to_yaml
from regkit.launchers import forkserver, requeue
from regkit.runs.folder import RunFolder
from regkit.runtime import collectives, world
from regkit.runtime.patching import environment
from regkit.tools.selftest import experiment

_PATIENCE_SECONDS, _GRACE_SECONDS = 600, 30
_RANK_VARIABLES = (
    "SLURM_",
    "TORCHELASTIC_",
    "PMI_",
    "OMPI_",
    "MASTER_",
    "LOCAL_",
    "GROUP_",
    "RANK",
    "WORLD_SIZE",
)


class CheckError(Exception):
    """Says why a check has failed."""


@dataclass
class Runner:
    folder: Path
    server: forkserver.ForkServer

    def train(
        self,
        name: str,
        config: dict[str, Any],
        keys: Sequence[str],
        processes: int,
        is_killed: bool,
    ) -> RunFolder:
        """Run to the end. A run that `is_killed` gets a SIGKILL on the way, and is resumed."""
        out, file = self.folder / name, self.folder / f"{name}.yaml"
        if world.current().rank == 0:
            hooks = {"kill": {"_name_": f"{experiment.__name__}:Kill"}} if is_killed else {}
            file.write_text(to_yaml(config | {"hooks": hooks}), encoding="utf-8")
        is_spread = processes == world.current().size > 1
        launch = [] if is_spread else [f"launcher.processes={processes}"]
        statuses = self._call(name, ["run", file, *keys, *launch, "--out", out], is_spread)
        if collectives.broadcast((out / experiment.KILLED).exists()) and all(statuses):
            statuses = self._call(name, ["resume", out], is_spread)
        elif is_killed and not any(statuses):
            raise CheckError(f"{name} has finished, though it should have been killed")
        if any(statuses):
            raise CheckError(self._cause(name, statuses))
        return RunFolder(out)

    def _call(self, name: str, arguments: Sequence[object], is_spread: bool) -> list[int]:
        """Run a regkit command, and return its exit status on each task that runs it."""
        rank, port = world.current().rank, collectives.broadcast(_free_port())
        child, log = None, self._log(name, rank)
        # In the folder, so that a project's own conf/ is not read.
        with environment(**{requeue.OFF_VARIABLE: "1"}), chdir(self.folder):
            if is_spread:
                os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="False")
            else:
                for variable in [each for each in os.environ if each.startswith(_RANK_VARIABLES)]:
                    del os.environ[variable]
            if is_spread or rank == 0:
                child = self.server.start("regkit", arguments, output=log)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while None in (statuses := collectives.gather(child.poll(0.1) if child else 0)):
            if any(statuses):  # the other ranks may wait for this one for good
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            if child and time.monotonic() > deadline:
                child.kill()
        return statuses if is_spread else statuses[:1]  # type: ignore[return-value]

    def _log(self, name: str, rank: int) -> Path:
        return self.folder / f"{name}.task{rank}.log"

    def _cause(self, name: str, statuses: list[int]) -> str:
        """Return the last line of the first rank that failed by itself."""
        failed = [rank for rank, status in enumerate(statuses) if status]
        rank = min(failed, key=lambda rank: statuses[rank] < 0)
        log = self._log(name, rank)
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        if statuses[rank] == -signal.SIGKILL:
            lines = [f"killed from outside, or for taking over {_PATIENCE_SECONDS} s"]
        return f"{''.join(lines[-1:])} (see {log.name})"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))  # which accepts no connection
        return int(probe.getsockname()[1])
