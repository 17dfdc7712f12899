"""What the commands cost, from start to exit."""

import shutil
import sys
from pathlib import Path

from steps import PEERS, WORK
from timing import HERE, compare, wall_time

REGKIT = sys.executable, "-m", "regkit"
BARE = sys.executable, HERE / "loops.py", "bare", 3


def start(peers: str) -> None:
    contestants = {"the bare script": wall_time(*BARE), "regkit": wall_time(*REGKIT, "run", WORK)}
    contestants |= {name: wall_time(peers, HERE / "loops.py", name, 3) for name in PEERS}
    compare("three steps", 5, contestants)


def looking(peers: str) -> None:
    wall_time(*REGKIT, "run", WORK, "--out", "many/0")()
    for number in range(1, 1000):
        shutil.copytree("many/0", f"many/{number}")
    contestants = {
        "import torch": wall_time(sys.executable, "-c", "import torch"),
        "regkit --help": wall_time(*REGKIT, "--help"),
        "regkit runs, over 1,000": wall_time(*REGKIT, "runs", Path("many")),
    }
    compare("start to exit", 5, contestants)


def sweeps(peers: str) -> None:
    ours = wall_time(*REGKIT, "sweep", WORK, "seed=range(20)")
    compare(
        "20 points",
        2,
        {"the bare script, times 20": wall_time(*BARE, times=20), "regkit sweep": ours},
    )
    checks = {
        f"{n} points": wall_time(*REGKIT, "sweep", WORK, f"seed=range({n})", "--dry-run")
        for n in (1, 1000)
    }
    compare("checking", 2, checks)
