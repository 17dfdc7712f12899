"""The cost of a regkit step beside a bare PyTorch loop: python benchmarks/step_cost.py"""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
from torch import nn

import regkit

STEPS, ROUNDS, BATCH = 1000, 21, 32
torch.set_num_threads(1)
INPUTS, LABELS = torch.randn(8192, 64), torch.randint(10, (8192,))


@regkit.Dataset.register
class Pairs(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return len(INPUTS)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return INPUTS[index], LABELS[index]


@regkit.Model.register
def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


@regkit.Logger.register
class Clock:
    """Times from the first row to the one before the last, which leaves out start and export."""

    seconds_per_step = 0.0

    def open(self, run: regkit.Run) -> None:
        self.rows: list[tuple[int, float]] = []

    def log(self, step: int, values: object) -> None:
        self.rows.append((step, time.perf_counter()))

    def close(self, status: str) -> None:
        (first, start), (last, end) = self.rows[0], self.rows[-2]
        Clock.seconds_per_step = (end - start) / (last - first)


def bare() -> float:
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = torch.utils.data.DataLoader(Pairs(), BATCH, shuffle=True)

    def batches() -> Iterator[list[torch.Tensor]]:
        while True:
            yield from loader

    start = time.perf_counter()
    for _, (inputs, labels) in zip(range(STEPS), batches(), strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return (time.perf_counter() - start) / STEPS


def with_regkit(dataset: object) -> float:
    config = {
        "data": {"train": dataset},
        "model": "network",
        "task": "classification",
        "optimizer": {"_name_": "sgd", "lr": 0.01, "momentum": 0.9},
        "trainer": {"steps": STEPS, "batch_size": BATCH, "device": "cpu"},
        "loggers": {"clock": True},
    }
    with (
        open(os.devnull, "w") as sink,
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
    ):
        regkit.run(config)
    return Clock.seconds_per_step


def main() -> None:
    numpy.savez("pairs.npz", x=INPUTS.numpy(), y=LABELS.numpy())
    datasets = {
        "a user's dataset": "pairs",
        "`arrays`": {"_name_": "arrays", "path": Path("pairs.npz")},
    }
    # Interleaved, because the machine's speed drifts by more than the difference.
    rounds = [(bare(), *map(with_regkit, datasets.values())) for _ in range(ROUNDS)]
    print(f"bare loop: {statistics.median(each[0] for each in rounds) * 1e6:.0f} µs a step")
    for column, name in enumerate(datasets, start=1):
        low, median, high = statistics.quantiles([each[column] / each[0] for each in rounds])
        print(f"regkit with {name}: {median:.2f} of that (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
