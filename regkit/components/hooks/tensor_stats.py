"""Logs statistics of parameters, gradients and activations."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Annotated, Any, Literal, get_args

import numpy
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from regkit import Selection, Step, UserError, dist, log, suggest

_log = logging.getLogger(__name__)
Statistic = Literal[
    "min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "abs_std", "l1", "l2", "nonzero"
]


class TensorStats:
    """Logs `<parameters|gradients|activations>/<name>/<statistic>` at each logged step.

    `parameters` and `gradients` are globs for the names of parameters, or of modules above them.
    Parameters are measured after the update, and gradients before clipping. `activations` are globs
    for modules, whose outputs count over all micro-batches and ranks. With none of the three, it
    takes all parameters and gradients. `every` is a multiple of trainer.log_every, and `stats`
    picks among the statistics.
    """

    refuses_strategies = ("fsdp", "deepspeed")

    def __init__(
        self,
        parameters: str | list[str] | None = None,
        gradients: str | list[str] | None = None,
        activations: str | list[str] | None = None,
        stats: Annotated[list[Statistic], Field(min_length=1)] | None = None,
        every: PositiveInt | None = None,
    ) -> None:
        if not (parameters or gradients or activations):
            parameters = gradients = "*"
        self.patterns = {"parameters": parameters, "gradients": gradients}
        self.activations = Selection(activations).match
        self.stats, self.every = stats or get_args(Statistic), every or 0
        self._chosen: dict[str, dict[str, Any]] = {}
        self._taken: dict[str, list[tuple[int, Tensor]]] = {}
        self._is_due = self._needs_eager = False
        self._is_main = dist.is_main()

    def around_run(self, run: Any) -> Iterator[None]:
        trainer = run.trainer
        self.every = self.every or trainer["log_every"]
        if self.every % trainer["log_every"]:
            raise UserError(
                f"tensor-stats: every is {self.every}. Make it a multiple of trainer.log_every, "
                f"{trainer['log_every']}."
            )
        is_compiled = trainer["compile"] or trainer.get("compile_blocks")
        self._needs_eager = bool(is_compiled and self.activations)
        if self._needs_eager and self._is_main:
            _log.warning(
                "tensor-stats runs its steps uncompiled to see the activations, so their rounding "
                "and their dropout may differ from a run's without it."
            )
        yield

    def around_step(self, step: Step) -> Iterator[None]:
        self._chosen = self._chosen or self._choose(step.model)
        self._is_due = step.number % self.every == 0
        if not self._is_due:
            yield
            return
        with ExitStack() as stack:
            if self._needs_eager:  # compiled code does not notice a hook that is added later
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self._chosen["activations"].items():
                watch = functools.partial(self._watch, f"activations/{name}")
                stack.enter_context(module.register_forward_hook(watch))
            yield
        for name, parameter in self._chosen["parameters"].items() if self._is_main else ():
            self._take(f"parameters/{name}", parameter)

    def before_update(self, step: Step) -> None:
        if not (self._is_due and self._is_main):
            return
        updated = {id(p) for group in step.optimizer.param_groups for p in group["params"]}
        for name, parameter in self._chosen["gradients"].items():
            key = f"gradients/{name}"
            # Among a step's several updates, the one of the parameter's own optimizer counts.
            if parameter.grad is not None and (id(parameter) in updated or key not in self._taken):
                self._taken.pop(key, None)
                self._take(key, parameter.grad)

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        if not self._is_due:
            return
        taken, self._taken, self._is_due = self._taken, {}, False
        entries = [(key, size, summary) for key, each in taken.items() for size, summary in each]
        fetched = torch.stack([entry[2] for entry in entries]).tolist() if entries else []
        own = [(key, [size, *row]) for (key, size, _), row in zip(entries, fetched, strict=True)]
        parts = defaultdict(list)
        for of_rank in dist.gather(own) if self.activations else [own]:
            for key, part in of_rank:
                parts[key].append(part)
        for key in parts if self._is_main else ():
            merged = merge(parts[key])
            for statistic in self.stats:
                log(f"{key}/{statistic}", merged[statistic])

    def _choose(self, model: Any) -> dict[str, dict[str, Any]]:
        if model is None:
            raise UserError("tensor-stats needs a model in the job's loop.steps(state={...}).")
        chosen: dict[str, dict[str, Any]] = {"activations": {}}
        for kind, patterns in self.patterns.items():
            try:
                chosen[kind] = Selection(patterns).parameters(model) if patterns else {}
            except UserError as error:
                raise UserError(f"tensor-stats: {kind}: {error}") from None
        for pattern in self.activations:
            found = {name or "model": each for name, each in Selection(pattern).modules(model)}
            if not found:
                hint = suggest(pattern, [name for name, _ in model.named_modules() if name])
                raise UserError(f"tensor-stats: activations: '{pattern}' matches no module. {hint}")
            chosen["activations"] |= found
        return chosen

    def _watch(self, key: str, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self._take(key, output)  # at once, as the next layer may work in place
        elif isinstance(output, Mapping | list | tuple):
            for name, each in output.items() if isinstance(output, Mapping) else enumerate(output):
                self._watch(f"{key}[{name}]", module, inputs, each)

    def _take(self, key: str, tensor: Tensor) -> None:
        if size := tensor.numel() * (2 if tensor.is_complex() else 1):
            self._taken.setdefault(key, []).append((size, summarise(tensor)))


@torch.no_grad()
def summarise(tensor: Tensor) -> Tensor:
    """Return min, max, mean and std of the values, then of their magnitudes, then the non-zeros."""
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.dtype == torch.float64 else values.float()
    figures = []
    for each in (values, values.abs()):
        std, mean = torch.std_mean(each, correction=0)
        figures += [each.amin(), each.amax(), mean, std]
    wide = torch.float32 if values.is_mps else torch.float64  # float32 counts only to 2**24
    return torch.cat([torch.stack(figures).to(wide), values.count_nonzero().to(wide).reshape(1)])


def merge(parts: list[list[float]]) -> dict[str, float]:
    """Combine the statistics of several tensors. Each part is a size, then its summary."""
    sizes, *columns = numpy.array(parts).T
    count = sizes.sum()
    merged: dict[str, float] = {}
    with numpy.errstate(all="ignore"):  # users log these statistics to find NaN and inf
        for prefix, (lows, highs, means, stds) in (("", columns[:4]), ("abs_", columns[4:8])):
            mean = (sizes * means).sum() / count
            variance = (sizes * (stds**2 + (means - mean) ** 2)).sum() / count
            figures = {"min": lows.min(), "max": highs.max(), "mean": mean, "std": variance**0.5}
            merged |= {prefix + name: float(value) for name, value in figures.items()}
    return merged | {
        "l1": float(merged["abs_mean"] * count),
        "l2": math.hypot(merged["mean"], merged["std"]) * math.sqrt(count),
        "nonzero": float(columns[8].sum()),
    }
