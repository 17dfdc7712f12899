"""The small experiment that `regkit selftest` trains, and the same training written by hand."""

import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regkit.experiment.run import Run
from regkit.kinds.records import Step

# Rows are long, as attention on a GPU is nondeterministic only over several blocks of keys.
_LENGTH, _WIDTH, _CLASSES = 384, 32, 4
_STEPS, _RATE, _MOMENTUM = 6, 0.05, 0.9
_MICRO_BATCH = 2
KILLED = "killed"
"""A file in the run folder, which tells the kill from a crash."""


class Signals:
    """Samples are random signals. With `noise`, each read adds a new draw."""

    def __init__(self, size: int, noise: float = 0.0) -> None:
        self.size, self.noise = size, noise

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        values = torch.randn(_WIDTH, _LENGTH, generator=torch.Generator().manual_seed(index))
        values[label := index % _CLASSES] += 1  # or a large batch would hardly move the weights
        return values + self.noise * torch.randn_like(values), label


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(_WIDTH), nn.Dropout(dropout)
        self.attend, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, inputs: Tensor) -> Tensor:
        query, key, value = self.attend(self.norm(inputs))[:, None].chunk(3, dim=-1)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return inputs + self.dropout(self.out(mixed[:, 0]))  # type: ignore[no-any-return]


class Network(nn.Module):
    """A convolution and attention, whose kernels decide whether a GPU repeats."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.stem = nn.Conv1d(_WIDTH, _WIDTH, 3, padding=1)
        self.blocks = nn.Sequential(Block(dropout), Block(dropout))
        self.head = nn.Linear(_WIDTH, _CLASSES)
        draws = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for each in self.parameters():
                each.copy_(0.2 * torch.randn(each.shape, generator=draws))

    def forward(self, signals: Tensor) -> Tensor:
        # Out of bf16, in which the CPU's LayerNorm would sum its gradients.
        rows = self.stem(signals).mT.to(signals.dtype)
        return self.head(self.blocks(rows).mean(1))  # type: ignore[no-any-return]


class Kill:
    """Kills each rank of the first attempt within a step, once there is a checkpoint."""

    def around_run(self, run: Run) -> Iterator[None]:
        self.run = run
        yield

    def before_update(self, step: Step) -> None:
        if step.number == _STEPS - 1 and len(self.run.read_record()["attempts"]) == 1:
            while not self.run.read_record().get("checkpoint"):
                time.sleep(0.05)
            (self.run.dir / KILLED).touch()
            os.kill(os.getpid(), signal.SIGKILL)


def config(processes: int, is_random: bool) -> dict[str, Any]:
    """Return the experiment for up to that many processes. `by_hand` repeats it if not random."""
    batch = _batch_size(processes)
    plain = {
        "model": f"{__name__}:Network",
        "data": {"train": {"_name_": f"{__name__}:Signals", "size": batch}},
        "task": "classification",
        "optimizer": {"_name_": "sgd", "lr": _RATE, "momentum": _MOMENTUM},
        "loggers": {"console": False},
        "trainer": {"steps": _STEPS, "batch_size": batch, "micro_batch_size": _MICRO_BATCH}
        | {"threads": 1, "log_every": 2, "checkpoint_every": _STEPS // 2},
    }
    random = {
        "model": {"_name_": f"{__name__}:Network", "dropout": 0.1},
        "data": {"train": {"_name_": f"{__name__}:Signals", "size": 2 * batch + 1, "noise": 0.5}},
        "optimizer": {"_name_": "adamw", "lr": 0.01},
        "scheduler": "cosine",
    }
    return plain | random if is_random else plain


def _batch_size(processes: int) -> int:
    return 2 * _MICRO_BATCH * processes


def by_hand(processes: int) -> dict[str, Tensor]:
    """Return the weights after plain PyTorch's training, in float64 on the CPU."""
    model, data = Network().double(), Signals(_batch_size(processes))
    optimizer = torch.optim.SGD(model.parameters(), lr=_RATE, momentum=_MOMENTUM)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        for signals, labels in torch.utils.data.DataLoader[Any](data, 16):  # type: ignore[arg-type]
            loss = functional.cross_entropy(model(signals.double()), labels, reduction="sum")
            (loss / len(data)).backward()
        optimizer.step()
    return model.state_dict()


def relative_gap(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Return the distance between two results, as a share of how far training has moved."""

    def flat(tensors: dict[str, Tensor]) -> Tensor:
        return torch.cat([tensors[name].double().flatten() for name in expected])

    moved = flat(expected) - flat(Network().state_dict())
    return float((flat(weights) - flat(expected)).norm() / moved.norm())
