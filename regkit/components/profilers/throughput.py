"""Measures how fast a run goes, and what energy it takes."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from regkit import Step, dist, log
from regkit.components import nvml
from regkit.components.profilers.counting import counting_flops
from regkit.runtime import machine

_log = logging.getLogger(__name__)
# Dense 16-bit TFLOP/s: half of what NVIDIA gives with sparsity. The first pattern that fits holds.
_PEAKS = {
    r"\bMIG\b": None,
    r"\bB200\b": 2250.0,
    r"\bH[12]00 NVL\b": 835.0,
    r"\bH100 PCIe\b": 756.0,
    r"\bH[12]00\b": 989.0,
    r"\bA100\b": 312.0,
    r"\bL40S\b": 362.0,
}


def known_peak(device_name: str, precision: str) -> float | None:
    if precision not in ("bf16", "fp16"):
        return None
    return next((peak for name, peak in _PEAKS.items() if re.search(name, device_name)), None)


class Throughput:
    """Logs `throughput/*` over all ranks: samples, tokens and TFLOP a second, MFU and joules.

    The first `warmup` steps after a start or resume are not timed, and the last of them has its
    FLOPs counted. `flops` may instead be those of one step over all ranks, or null. MFU is against
    `peak_tflops` for each rank, which is known for the A100, H100, H200, B200 and L40S in bf16 and
    fp16. `tokens_per_second` is logged only if `Output.weight` is not the number of samples.
    """

    def __init__(
        self,
        warmup: PositiveInt = 2,
        flops: PositiveFloat | Literal["count"] | None = "count",
        peak_tflops: PositiveFloat | None = None,
    ) -> None:
        self.warmup, self.counts, self.peak = warmup, flops == "count", peak_tflops
        self.flops = None if isinstance(flops, str) else flops
        self._seen = self._steps = 0
        self._weights: list[Tensor] = []
        self._seconds = self._last_step_ended = 0.0
        self._since: float | None = None
        self._gpu: nvml.Gpu | None = None
        self._has_tokens = False

    def around_run(self, run: Any) -> Iterator[None]:
        trainer, device = run.trainer, dist.device()
        self._batch_size = trainer.get("batch_size")  # Lightning's loaders may decide it
        self._is_by_tokens, self._samples = bool(trainer.get("batch_tokens")), 0
        self._is_main, self._world_size = dist.is_main(), dist.world_size()
        name = machine.describe_device(device)["device"]
        self.peak = self.peak or known_peak(name, trainer["precision"])
        if self.peak is None and (self.counts or self.flops):
            self._notice(
                f"no MFU without `peak_tflops`, unknown for {name} in {trainer['precision']}."
            )
        with ExitStack() as stack:
            reason = None
            try:
                self._gpu = stack.enter_context(nvml.opened(device))
                self._joules_at_start = self._gpu.joules()
            except nvml.UnavailableError as error:
                reason = str(error)
            # A sum that lacks some ranks would mislead.
            if reason := next(filter(None, dist.gather(reason)), None):
                self._gpu = None
                self._notice(f"no energy, as {reason}.")
            yield
        if self._seen <= self.warmup:
            self._notice(
                f"nothing was timed, as there were no steps after its {self.warmup} of `warmup`."
            )

    def around_step(self, step: Step) -> Iterator[None]:
        self._seen += 1
        if self._seen == self.warmup and self.counts:
            with counting_flops() as counter:
                yield
            self.flops = sum(dist.gather(counter.flops))
            if not self.flops:
                self._notice("no TFLOP/s, as torch counted none in a step. Give them as `flops`.")
        elif self._seen <= self.warmup:
            yield
        else:
            if self._since is None:
                dist.synchronize()
                self._since = time.perf_counter()
            yield
            self._steps += 1
            self._samples += len(step.indices) if self._is_by_tokens else self._batch_size or 0
            if (weight := step.weight) is not None:
                self._weights.append(weight)
            self._last_step_ended = time.perf_counter()

    def around_eval(self, step: Step) -> Iterator[None]:
        self._stop_clock()
        yield

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        self._stop_clock()
        per_rank = dist.gather((self._seconds, self._energy()))
        values = self._rates(max(seconds for seconds, _ in per_rank)) if self._steps else {}
        if all(energy for _, energy in per_rank):
            values["gpu_joules"] = sum(dict(energy for _, energy in per_rank if energy).values())
        self._seconds, self._steps, self._samples, self._weights = 0.0, 0, 0, []
        for name, value in values.items() if self._is_main else ():
            log(f"throughput/{name}", value)

    def _stop_clock(self) -> None:
        """Add the time up to the last step's end, plus the wait for its queued device work."""
        if self._since is not None:
            asked = time.perf_counter()
            dist.synchronize()
            self._seconds += self._last_step_ended - self._since + time.perf_counter() - asked
            self._since = None

    def _rates(self, seconds: float) -> dict[str, float]:
        weights = sum(torch.stack(self._weights).tolist()) if self._weights else None
        samples = self._samples or weights or 0
        rates = {"step_seconds": seconds / self._steps, "samples_per_second": samples / seconds}
        tokens = samples if weights is None else weights
        self._has_tokens |= tokens != samples  # a task that gives no weight counts its samples
        if self._has_tokens:
            rates["tokens_per_second"] = tokens / seconds
        if self.flops:
            rates["tflops"] = self.flops * self._steps / seconds / 1e12
            if self.peak:
                rates["mfu"] = rates["tflops"] / (self.peak * self._world_size)
        return rates

    def _energy(self) -> tuple[str, float] | None:
        """Return the GPU's UUID and joules. The UUID lets a GPU that ranks share count once."""
        if self._gpu is None:
            return None
        try:
            return self._gpu.uuid, self._gpu.joules() - self._joules_at_start
        except nvml.UnavailableError as error:
            self._gpu = None
            _log.warning(f"throughput: no more energy, as {error}.")
            return None

    def _notice(self, text: str) -> None:
        if self._is_main:
            _log.info(f"throughput: {text}")
