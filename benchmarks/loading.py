"""Building 500 million parameters that are then loaded: python benchmarks/loading.py"""

import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import torch._dynamo
from safetensors.torch import load_file, save_file
from torch import nn

from regkit.weights import load_pretrained
from regkit.weights.lazy_init import init_unless_loaded


def build() -> nn.Module:
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(120)))


def measure(how: str, file: str) -> None:
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with init_unless_loaded() if how == "regkit" else contextlib.nullcontext():
        model = build()
        built = time.perf_counter() - start
        load_pretrained(model, file) if how == "regkit" else model.load_state_dict(load_file(file))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    print(built, time.perf_counter() - start, peak / sum(p.nbytes for p in model.parameters()))


def main() -> None:
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        subprocess.run([sys.executable, __file__, "save", file.name], check=True)
        for how in ("torch", "regkit"):
            command = [sys.executable, __file__, how, file.name]
            rounds = [map(float, subprocess.check_output(command).split()) for _ in range(3)]
            built, whole, peak = map(statistics.median, zip(*rounds, strict=True))
            print(f"{how}: built in {built:.2f} s, loaded by {whole:.2f} s, peak {peak:.2f} models")


if __name__ == "__main__":
    assert torch._dynamo  # which any run imports, so it is not counted
    if sys.argv[1:2] == ["save"]:
        save_file(build().state_dict(), sys.argv[2])
    else:
        measure(*sys.argv[1:]) if sys.argv[1:] else main()
