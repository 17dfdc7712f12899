"""Whether ten times the work costs more than ten times as much."""

import functools
import itertools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from steps import WORK
from timing import Measure, compare
from torch import nn

import regkit
from regkit.kinds.plan import check_experiment

_fresh = itertools.count()


def _timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _runs(count: int) -> Measure:
    source, folder = regkit.run(WORK, ["loggers.console=false"]).dir, f"runs-{count}"
    for number in range(count):
        shutil.copytree(source, f"{folder}/{number}")
    return lambda: _timed(lambda: regkit.load_runs(folder))


def _plugins(count: int) -> Measure:
    def measure() -> float:
        (folder := Path(f"plugins{next(_fresh)}")).mkdir()
        for number in range(count):
            text = f"import regkit\nregkit.Transform.register_value(abs, '{folder}-{number}')\n"
            (folder / f"p{number}.py").write_text(text)
        return _timed(lambda: check_experiment(WORK, [f"plugins=[{folder}]"]))

    return measure


def _training(metrics: int, tensors: int) -> Measure:
    def job(loop: regkit.Loop, optimizer: regkit.Optimizer) -> None:
        model = nn.ParameterList(torch.ones(4) for _ in range(tensors))
        state = {"model": loop.prepare(model), "optimizer": optimizer(model)}
        for step in loop.steps(state):
            loss = torch.cat(list(model.parameters())).square().mean()
            step.backward(regkit.Output(loss, metrics={f"m{n}": 1.0 for n in range(metrics)}))
            step.update(state["optimizer"])

    name = f"job-{next(_fresh)}"
    regkit.Job.register_value(job, name)
    return lambda: _timed(
        lambda: regkit.run({"job": name, "trainer": {"steps": 50}}, ["loggers.console=false"])
    )


def _fsdp_updates(tensors: int) -> Measure:
    def job(loop: regkit.Loop, optimizer: regkit.Optimizer) -> dict[str, float]:
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(tensors // 2)))
        state, seconds = {"model": loop.prepare(model), "optimizer": optimizer(model)}, 0.0
        for step in loop.steps(state):
            step.backward(model(torch.ones(1, 2)).sum())
            seconds += _timed(functools.partial(step.update, state["optimizer"]))
        return {"seconds": seconds}

    regkit.Job.register_value(job, name := f"job-{next(_fresh)}")
    config = {"job": name, "trainer": {"steps": 4, "strategy": "fsdp"}}
    return lambda: regkit.run(config, ["loggers.console=false"]).summary["seconds"]


def fsdp_tensors(peers: str) -> None:
    compare("four updates under FSDP", 3, {f"{n} tensors": _fsdp_updates(n) for n in (200, 2000)})


def growth(peers: str) -> None:
    kinds: dict[str, tuple[int, Callable[[int], Measure]]] = {
        "runs": (50, _runs),
        "plugins": (30, _plugins),
        "metrics": (300, lambda count: _training(count, 1)),
        "parameter tensors": (200, lambda count: _training(1, count)),
    }
    for name, (count, make) in kinds.items():
        compare(name, 7, {str(count): make(count), str(10 * count): make(10 * count)})
