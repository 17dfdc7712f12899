"""A process that trains a round for each line that it reads, and answers with seconds per step.

python contestant.py STEPS LOOP                  one of loops.py
python contestant.py STEPS EXPERIMENT KEY=VALUE  regkit
"""

import os
import sys
import time
from collections.abc import Callable

import loops


def _with_regkit(experiment: str, overrides: list[str]) -> Callable[[int], float]:
    import regkit

    rows: list[tuple[int, float]] = []

    @regkit.Logger.register
    class Clock:
        def log(self, step: int, values: object) -> None:
            rows.append((step, time.perf_counter()))

    def one_round(steps: int) -> float:
        rows.clear()
        regkit.run(experiment, [*overrides, f"trainer.steps={steps + 10}", "loggers.clock=true"])
        if not rows:  # not the main rank
            return 0
        (first, start), (last, end) = rows[0], rows[-2]  # the last row waits for the export
        return (end - start) / (last - first)

    return one_round


def _with_loop(name: str) -> Callable[[int], float]:
    def one_round(steps: int) -> float:
        ticks: list[float] = []
        getattr(loops, name)(steps, lambda: ticks.append(time.perf_counter()))
        return (ticks[-1] - ticks[9]) / (len(ticks) - 10)

    return one_round


if __name__ == "__main__":
    steps, name, *overrides = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    one_round = _with_loop(name) if hasattr(loops, name) else _with_regkit(name, overrides)
    for _ in sys.stdin:
        print(one_round(int(steps)), file=answers)
