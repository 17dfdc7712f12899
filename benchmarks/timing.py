"""Measures contestants in turn, because a machine's speed drifts by more than their difference."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
Measure = Callable[[], float]


def compare(title: str, rounds: int, contestants: Mapping[str, Measure]) -> None:
    """Prints each one's ratio to the first. A round that is not counted comes before the rest."""
    table = [[measure() for measure in contestants.values()] for _ in range(rounds + 1)][1:]
    first, *others = contestants
    print(f"{title}: {first} takes {statistics.median(row[0] for row in table) * 1e3:.4g} ms")
    for column, name in enumerate(others, start=1):
        low, median, high = statistics.quantiles(
            [row[column] / row[0] for row in table], method="inclusive"
        )
        print(f"  {name}: {median:.3f} ({low:.3f} to {high:.3f})", flush=True)


def wall_time(*command: object, times: int = 1) -> Measure:
    def measure() -> float:
        start = time.perf_counter()
        done = subprocess.run([*map(str, command)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return (time.perf_counter() - start) * times

    return measure


def steps_of(
    stack: ExitStack, python: object, *arguments: object, ranks: Sequence[Mapping[str, str]] = ({},)
) -> Measure:
    command = [*map(str, (python, HERE / "contestant.py", *arguments))]
    log = stack.enter_context(open("contestants.log", "a"))  # noqa: SIM115
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
    processes = [
        stack.enter_context(subprocess.Popen(command, env=os.environ | each, bufsize=1, **pipes))
        for each in ranks
    ]

    def measure() -> float:
        for process in processes:
            print(file=process.stdin)
        answers = [process.stdout.readline() for process in processes]
        assert all(answers), Path("contestants.log").read_text()[-3000:]
        return float(answers[0])

    return measure
