"""The launchers for this machine. They import nothing of torch_xla."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from regkit.experiment.run import Run
from regkit.runs.attempts import Ending
from regkit.runtime import devices


class Local:
    """Runs in the calling process; or, with more processes or with restarts, under torchelastic.

    `processes: auto` is one for each GPU. After a crash, all ranks restart from the newest
    checkpoint, up to `max_restarts` times.
    """

    def __init__(
        self, processes: PositiveInt | Literal["auto"] = 1, max_restarts: NonNegativeInt = 0
    ) -> None:
        self.processes, self.max_restarts = self.planned_processes(processes), max_restarts
        self.runs_in_process = self.processes == 1 and not max_restarts

    @staticmethod
    def planned_processes(processes: int | str) -> int:
        return processes if isinstance(processes, int) else devices.count()

    def launch(self, run: Run) -> Ending:
        from regkit.launchers.supervisor import Rendezvous, supervise

        return supervise(run, Rendezvous(), self.processes, self.max_restarts)


@dataclass
class Xla:
    """A process for each device, through `torch_xla.launch`. With `spmd`, one for all."""

    processes: PositiveInt | Literal["auto"] = "auto"
    spmd: bool = False
    max_restarts: NonNegativeInt = 0

    device = "xla"

    @staticmethod
    def check_arguments(processes: int | str) -> None:
        if processes not in (1, "auto"):
            raise ValueError(
                f"torch_xla starts one process, or one for each device, and not {processes}. "
                "Use processes=1 or processes=auto."
            )

    @staticmethod
    def planned_processes(processes: int | str, spmd: bool) -> int | None:
        return 1 if spmd or processes == 1 else None

    def launch(self, run: Run) -> None:
        from regkit.launchers.supervisor import Rendezvous, supervise

        is_one = self.planned_processes(self.processes, self.spmd) == 1
        program = "regkit.launchers.worker" if is_one else "regkit.launchers.xla_host"
        supervise(run, Rendezvous(), 1, self.max_restarts, program)
