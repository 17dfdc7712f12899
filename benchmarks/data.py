"""What data of a real size costs to read."""

import json
import os
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path

import numpy
from timing import HERE, Measure, compare

WITH_TORCHVISION = HERE.parent / ".venv-ecosystem/bin/python"
AS_A_USER = {name: each for name, each in os.environ.items() if name != "OMP_NUM_THREADS"}
"""pyarrow would take that for its own threads."""


def _reading(
    *arguments: object, python: object = sys.executable, peaks: list[int] | None = None
) -> Measure:
    def measure() -> float:
        command = [*map(str, (python, HERE / "reading.py", *arguments))]
        done = subprocess.run(command, capture_output=True, text=True, env=AS_A_USER)
        assert done.returncode == 0, done.stderr
        seconds, peak = done.stdout.split()[-2:]
        if peaks is not None:
            peaks.append(int(peak))
        return float(seconds)

    return measure


def table(peers: str) -> None:
    import pyarrow.csv

    draws, file, peaks = numpy.random.default_rng(0), Path("table.csv"), []
    columns = {f"x{n}": draws.normal(size=10**6).round(4) for n in range(49)}
    pyarrow.csv.write_csv(pyarrow.table(columns | {"y": draws.integers(3, size=10**6)}), file)
    ours = _reading("dataset", file, "csv", '{"target": "y", "split": "train"}', peaks=peaks)
    size = file.stat().st_size
    title = f"a CSV of 1,000,000 x 50, {size / 1e6:.0f} MB"
    compare(title, 3, {"pandas.read_csv": _reading("pandas", file), "csv": ours})
    print(f"  its peak: {max(peaks) / size:.2f} times the file")


def text(peers: str) -> None:
    prose, peaks = "".join(pydoc_data.topics.topics.values()).encode(), []
    size = Path("text.txt").write_bytes(prose * (500_000_000 // len(prose) + 1))
    seconds = _reading("dataset", "text.txt", "text", peaks=peaks)()
    print(f"{size / 1e6:.0f} MB of text: {seconds:.1f} s, and {peaks[0] / size:.2f} times the file")


def tokens(peers: str) -> None:
    """The files are holes, which a start does not read anyway."""
    contestants, peaks = {}, {1: [], 100: []}
    for size in peaks:
        for number in range(10):
            with open(f"{size}-{number}.bin", "wb") as file:
                file.truncate(size * 10**8)
        arguments = "dataset", f"{size}-*.bin", "tokens", json.dumps({"vocab_size": 50257})
        contestants[f"{size} GB"] = _reading(*arguments, peaks=peaks[size])
    compare("the first window of ten shards", 3, contestants)
    print("  memory:", " and ".join(f"{max(each) / 1e6:.1f} MB" for each in peaks.values()))


def images(peers: str) -> None:
    from PIL import Image

    draws = numpy.random.default_rng(0)
    for number in range(1024):
        file = Path("images", str(number % 8), f"{number}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(draws.integers(256, size=(47, 62, 3), dtype="u1"))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(file, quality=90)
    ways = {
        "DataLoader over ImageFolder": ("dataloader", "images"),
        "image-folder": ("image_folder", "images", "torchvision"),
        "image-folder with its own transforms": ("image_folder", "images", "own"),
    }
    contestants = {name: _reading(*each, python=WITH_TORCHVISION) for name, each in ways.items()}
    compare("an epoch of 1,024 JPEGs with two workers", 4, contestants)
