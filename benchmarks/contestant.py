"""A process that trains a turn for each line that it reads, and answers with seconds per step.

python contestant.py STEPS LOOP                  one of loops.py
python contestant.py STEPS EXPERIMENT KEY=VALUE  regkit
"""

import itertools
import os
import sys
import time

import loops
import torch
from work import DEVICE

ENDLESS = 10**6


class Turns:
    """Holds the loop that calls `reach` between turns, so that all turns are of one run."""

    def __init__(self, steps: int) -> None:
        self.steps, self.start = steps, 0.0
        self.answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)

    def reach(self, step: int) -> None:
        if step % self.steps or os.environ.get("RANK", "0") != "0":
            return
        if DEVICE == "cuda":  # queued kernels belong to this turn, not to the next contestant's
            torch.cuda.synchronize()
        if self.start:
            print((time.perf_counter() - self.start) / self.steps, file=self.answers)
        if not sys.stdin.readline():
            os._exit(0)
        self.start = time.perf_counter()


def _with_regkit(turns: Turns, experiment: str, overrides: list[str]) -> None:
    import regkit

    @regkit.Logger.register
    class Clock:
        def log(self, step: int, values: object) -> None:
            turns.reach(step)

    regkit.run(experiment, [*overrides, f"trainer.steps={ENDLESS}", "loggers.clock=true"])


if __name__ == "__main__":
    steps, name, *overrides = sys.argv[1:]
    turns, numbers = Turns(int(steps)), itertools.count(1)
    if hasattr(loops, name):
        getattr(loops, name)(ENDLESS, lambda: turns.reach(next(numbers)))
    else:
        _with_regkit(turns, name, overrides)
