"""The program of one point: `python -m regkit.sweeps.point SWEEP NUMBER PAUSE`.

PAUSE is the fraction of its steps up to which a trial runs, or 0 for all of them.
"""

import functools
import sys
import time
from pathlib import Path

from regkit.debug.installing import install_builtins
from regkit.launchers import attempt, forkserver
from regkit.lifecycle import start
from regkit.registry.errors import UserError, describe
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation
from regkit.runs.folder import RunFolder, active_job
from regkit.runs.own_files import RUN_NAMES
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import RECORD, SweepFolder
from regkit.runtime import cancel, signals
from regkit.runtime.captured_output import redacted
from regkit.sweeps.creating import check_trial, create_point


def main(sweep: SweepFolder, number: int, pause: float | None) -> int:
    signals.listener.owns_process = True
    folder, code = sweep.folder_of(number), Snapshot.open(sweep.code_dir)
    is_trial = bool(sweep.record["trials"])
    with forkserver.forked_early(), signals.listening(), code_from(code), install_builtins():
        if is_trial and not (folder / "run.json").exists():
            plan = check_trial(sweep, sweep.record["points"][number]["overrides"])
            fill = functools.partial(create_point, sweep, plan)
            # The pool has made logs/, for what this process prints.
            creation.create_atomically(folder, fill, [name for name in RUN_NAMES if name != "logs"])
        run, status = RunFolder(folder), 0
        if not (is_trial and active_job(run)):  # which outlives a search that is killed
            if is_trial:
                RunJson(folder).set_pause(sweep.record["metric"], pause)
            status = attempt.report(start.resume(folder, (), "loaded"))
        while is_trial and run.is_active():  # on a cluster; the search needs its result
            if signals.listener.received:
                cancel.cancel(folder, timeout=60)
            time.sleep(0.5)
    return status


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with redacted([root / sys.argv[2] / "config.yaml", root / RECORD, *root.glob("templates/*")]):
        try:
            with signals.bounded_exit():
                sys.exit(main(SweepFolder(root), int(sys.argv[2]), float(sys.argv[3]) or None))
        except UserError as error:
            print(describe(error), file=sys.stderr)
            sys.exit(2)
