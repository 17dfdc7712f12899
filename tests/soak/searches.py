"""Kills and stops a search at random times, until it ends. It has to end as if unbroken."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EXPERIMENT = Path(__file__).with_name("exp.yaml").resolve()
REGKIT = sys.executable, "-m", "regkit"
SEARCH = (
    *("sweep", EXPERIMENT, "optimizer.lr=tag(log,interval(1e-4,1))", "model.width=4,8,16"),
    *("trainer.eval_every=3", "--trials=16", "--seeds=2"),
)


def result(folder):
    files = [*Path(folder).glob("*/metrics.jsonl"), *Path(folder).glob("*/model.safetensors")]
    table = subprocess.run([*REGKIT, "runs", folder], capture_output=True, check=True).stdout
    return {"table": table} | {str(f.relative_to(folder)): f.read_bytes() for f in files}


def attempt(rng):
    """Run the command with one fault. Return the fault, or None if the search has ended."""
    words = *SEARCH, f"--jobs={rng.randint(1, 3)}", "--out=broken"
    with open("log", "w") as log:
        command = psutil.Popen([*REGKIT, *words], stdout=log, stderr=log, start_new_session=True)
    while command.poll() is None and "A search of" not in Path("log").read_text():
        time.sleep(0.05)
    time.sleep(rng.uniform(0, 4))
    if command.poll() is not None:
        assert command.returncode == 0, Path("log").read_text()
        return None
    family = [command, *command.children(recursive=True)]
    fault = rng.choice(["SIGKILL of all", "SIGKILL of the command", "SIGTERM"])
    with contextlib.suppress(ProcessLookupError):
        whom = -command.pid if fault.endswith("all") else command.pid
        os.kill(whom, signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
    command.wait()
    psutil.wait_procs(family, timeout=5)
    assert "Traceback" not in Path("log").read_text(), Path("log").read_text()
    return fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    rng, home = random.Random(parser.parse_args().seed), tempfile.mkdtemp(prefix="regkit-soak-")
    os.chdir(home)
    subprocess.run([*REGKIT, *SEARCH, "--out=whole"], capture_output=True, check=True)
    faults = list(iter(lambda: attempt(rng), None))
    whole, broken = result("whole"), result("broken")
    differing = [name for name in whole | broken if whole.get(name) != broken.get(name)]
    assert not differing, f"these differ in {home}: {', '.join(differing)}"
    shutil.rmtree(home)
    print(f"After {len(faults)} faults, the search ended as the unbroken one.")


if __name__ == "__main__":
    main()
