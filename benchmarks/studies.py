"""How long a finished study takes to find that it has nothing to do."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from steps import WORK

from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs.run_json import RunJson
from regkit.studies import point, start
from regkit.studies.work import remaining

STUDY = """
stages:
  grid:
    experiment: %s
    sweep: {seed: range(100), optimizer.lr: "range(1, 21)"}
tables:
  main: {stage: grid, rows: optimizer.lr, metric: train/loss}
"""


def study(peers: str) -> None:
    """Its 2,000 runs are made as the study makes them, and marked as finished without training."""
    (file := Path("paper.yaml")).write_text(STUDY % WORK)
    with start.planned(file, Path("out")) as plan:
        plan.dir.mkdir()
        folder = start.store(plan, None, None)
    with ExitStack() as stack:
        stack.enter_context(code_from(Snapshot.open(folder.launch_dir / "code")))
        for number, work in enumerate(remaining(folder)):
            with point.prepared(folder, work) as run:
                assert run
                with RunJson(run.dir).editing_as_stored() as stored:
                    stored |= {"status": "finished", "summary": {"train/loss": number / 2000}}
    command, seconds = [sys.executable, "-m", "regkit", "study", file, "--out", "out"], []
    for _ in range(5):
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds.append(time.perf_counter() - began)
        assert "grid: 2000 done" in done.stderr
    low, _, middle, _, high = sorted(seconds)
    print(f"a finished study of 2,000 points: {middle:.1f} s ({low:.1f} to {high:.1f})")
