"""What the tests of the loss and of held-out data add to a run."""

import os
import resource
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from steps import shakespeare_char

RUN = "trainer.steps=750", "trainer.micro_batch_size=4"


def checks(peers: str) -> None:
    experiment = [each for each in shakespeare_char() if each != "data.val=null"]
    command = sys.executable, os.path.abspath(__file__), *experiment, *RUN
    rows = [
        subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True).split()[-3:]
        for _ in range(3)
    ]
    loss, overlap, run = (statistics.median(map(float, each)) for each in zip(*rows, strict=True))
    print(f"CPU time of shakespeare_char: {run:.1f} s")
    print(
        f"  the loss {loss:.2f} s and held-out data {overlap:.2f} s: {(loss + overlap) / run:.2%}"
    )


def _cpu_seconds() -> float:
    """Count forks too, since one reads the samples."""
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def _timed(owner: Any, name: str, spent: Counter[Any]) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start, result = _cpu_seconds(), original(*arguments)
        spent[owner] += _cpu_seconds() - start
        return result

    setattr(owner, name, timed)


if __name__ == "__main__":
    import regkit
    from regkit.engine.split_check import SplitCheck
    from regkit.experiment import overlap

    spent = Counter[Any]()
    _timed(SplitCheck, "_find_refusal", spent)
    _timed(overlap, "refuse_overlap", spent)
    regkit.run(sys.argv[1], sys.argv[2:])
    print(spent[SplitCheck], spent[overlap], _cpu_seconds())
