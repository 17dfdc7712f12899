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


def compare(title: str, rounds: int, contestants: Mapping[str, Measure], turns: int = 1) -> None:
    """Prints each one's ratio to the first. A round that is not counted comes before the rest.

    A round is the mean of `turns` short turns each, so that it takes in rare work too.
    """

    def one_round() -> list[float]:
        rows = [[measure() for measure in contestants.values()] for _ in range(turns)]
        return [statistics.fmean(column) for column in zip(*rows, strict=True)]

    table = [one_round() for _ in range(rounds + 1)][1:]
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
    for process in processes:
        stack.callback(process.kill)

    def measure() -> float:
        print(file=processes[0].stdin)  # the other ranks wait for this one
        answer = processes[0].stdout.readline()
        assert answer, Path("contestants.log").read_text()[-3000:]
        return float(answer)

    return measure
