"""The program that a launcher starts for each rank: `python -m regkit.launchers.worker RUN`."""

import sys
from contextlib import nullcontext
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runtime import signals, world
from regkit.runtime.captured_output import redacted


def main(folder: str) -> int:
    # Before the slow imports, so that an early signal stops the run cleanly too.
    signals.listener.owns_process = True
    with signals.listening():
        from regkit.experiment.run import Run
        from regkit.launchers.attempt import report, run_as_rank
        from regkit.registry.plugins import code_from
        from regkit.registry.snapshot import Snapshot
        from regkit.runtime.cancel import listening_for_cancel

        run = Run(folder)
        listens = world.current().rank == 0 and not signals.is_supervised()
        with (
            code_from(Snapshot.open(run.code_dir)),
            listening_for_cancel(run.dir) if listens else nullcontext(),
        ):
            outcome = run_as_rank(run)
    if not signals.is_supervised() and (outcome.is_mine_to_report or not outcome.is_agreed):
        return report(outcome)
    # An agent or srun takes any other status for a crash, and would kill the main rank.
    return 0 if outcome.is_agreed else 1


if __name__ == "__main__":
    is_captured = not (signals.is_supervised() or sys.stdout.isatty())
    with redacted([Path(sys.argv[1], "config.yaml")]) if is_captured else nullcontext():
        try:
            with signals.bounded_exit():
                sys.exit(main(sys.argv[1]))
        except UserError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
