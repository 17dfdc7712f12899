"""The launcher for the XLA devices of this host. It imports nothing of torch_xla."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from regkit.experiment.run import Run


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
        from regkit.launchers.rendezvous import Rendezvous
        from regkit.launchers.supervisor import supervise

        is_one = self.planned_processes(self.processes, self.spmd) == 1
        program = "regkit.launchers.worker" if is_one else "regkit.launchers.xla_host"
        supervise(run, Rendezvous(), 1, self.max_restarts, program)
