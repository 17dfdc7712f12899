"""The launcher for this machine."""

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
        self.is_in_process = self.processes == 1 and not max_restarts

    @staticmethod
    def planned_processes(processes: int | str) -> int:
        return processes if isinstance(processes, int) else devices.count()

    def launch(self, run: Run) -> Ending:
        from regkit.launchers.rendezvous import Rendezvous
        from regkit.launchers.supervisor import supervise

        return supervise(run, Rendezvous(), self.processes, self.max_restarts)
