"""Records windows of steps with torch.profiler."""

import gc
import gzip
import logging
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import profiler

from regkit import Step, UserError, dist
from regkit.components.profilers.files import ProfileFiles
from regkit.files import replacing
from regkit.runtime import xla
from regkit.runtime.torch_private.profiling import verbose_profiler_config

_log = logging.getLogger(__name__)
_STACK_DEPTH = 8


class Traces:
    """Records traces for Perfetto, and tables of the `top` operators, in profile/.

    From each start or resume it lets `wait` steps pass, warms up for `warmup` and records `active`;
    all that `repeat` times. `ranks` is by default rank 0 alone. `shapes`, `stacks`, `flops` and
    `memory` add those details, at a cost in time and size.
    """

    running: ClassVar["Traces | None"] = None

    def __init__(
        self,
        wait: NonNegativeInt = 2,
        warmup: NonNegativeInt = 1,
        active: PositiveInt = 3,
        repeat: PositiveInt = 1,
        ranks: Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal["all"] | None = None,
        top: PositiveInt = 15,
        shapes: bool = False,
        stacks: bool = False,
        flops: bool = False,
        memory: bool = False,
    ) -> None:
        self.wait, self.warmup, self.active, self.repeat = wait, warmup, active, repeat
        self.ranks, self.top = ranks or [0], top
        self.shapes, self.stacks, self.flops, self.memory = shapes, stacks, flops, memory
        self._profile: profiler.profile | None = None
        self._recorded: list[int] = []
        self._seen, self._xla_window = 0, ExitStack()

    def around_run(self, run: Any) -> Iterator[None]:
        size = dist.world_size()
        ranks = range(size) if isinstance(self.ranks, str) else self.ranks
        if max(ranks) >= size:
            raise UserError(
                f"The torch profiler is to record rank {max(ranks)}, and the last rank is "
                f"{size - 1}. Change its `ranks`."
            )
        self._is_chosen, self._files = dist.rank() in ranks, ProfileFiles(run)
        try:
            yield
        finally:
            self._xla_window.close()
            self._close()  # saves a window that the run's end cut short
        if self._is_chosen and self._seen <= self.wait + self.warmup:
            _log.warning(
                f"The torch profiler recorded nothing: it starts after {self.wait + self.warmup} "
                f"steps, and there were {self._seen}. Lower its `wait` or `warmup`."
            )

    def around_step(self, step: Step) -> Iterator[None]:
        window, position = divmod(self._seen, self.wait + self.warmup + self.active)
        self._seen += 1
        if not self._is_chosen or window >= self.repeat or position < self.wait:
            yield
            return
        if dist.device().type == "xla":
            yield from self._on_xla(step, position - self.wait - self.warmup)
            return
        if self._profile is None:
            self._profile = self._prepare()
        if position < self.wait + self.warmup:
            yield
            return
        if not self._recorded:
            self._profile.start_trace()
        self._recorded.append(step.number)
        with profiler.record_function(f"ProfilerStep#{step.number}"):
            yield
        if len(self._recorded) == self.active:
            self._close()

    def _on_xla(self, step: Step, position: int) -> Iterator[None]:
        if position == 0:
            folder = self._files.path(f"trace-from-step{step.number}", "xla")
            self._xla_window.enter_context(xla.tracing(folder))
            _log.info(f"XLA's trace goes to {folder}. Open it in XProf or TensorBoard.")
        yield
        if position == self.active - 1:
            self._xla_window.close()

    def _prepare(self) -> profiler.profile:
        if Traces.running:
            raise UserError("Two torch profilers have windows that overlap. Raise one's `wait`.")
        wanted = {"CPU", dist.device().type.upper()}
        profile = profiler.profile(
            activities=[each for each in profiler.supported_activities() if each.name in wanted],
            record_shapes=self.shapes,
            with_stack=self.stacks,
            with_flops=self.flops,
            profile_memory=self.memory,
            experimental_config=verbose_profiler_config() if self.stacks else None,
        )
        if wanted == {"CPU"}:
            # Kineto announces each start and stop above its level for errors. On a GPU they stay,
            # as only those errors say why a trace has no kernels.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        profile.prepare_trace()
        Traces.running = self
        return profile

    def _close(self) -> None:
        profile, steps = self._profile, self._recorded
        if profile is None:
            return
        self._profile, self._recorded, Traces.running = None, [], None
        if not steps:
            profile.start_trace()  # one that is only prepared cannot be stopped
        profile.stop_trace()
        if steps:
            self._save(profile, f"steps{steps[0]}-{steps[-1]}")
        del profile
        gc.collect()  # the events refer to each other, and there can be gigabytes of them

    def _save(self, profile: profiler.profile, steps: str) -> None:
        trace = self._files.path(f"trace-{steps}", "json.gz")
        # Beside its destination, because a node's own temporary folder is often small.
        with replacing(trace) as file, tempfile.TemporaryDirectory(dir=trace.parent) as folder:
            plain = Path(folder, "trace.json")
            profile.export_chrome_trace(str(plain))
            with plain.open("rb") as source, gzip.open(file, "wb", compresslevel=4) as target:
                shutil.copyfileobj(source, target)
        operators = self._files.path(f"operators-{steps}", "txt")
        with replacing(operators) as file:
            file.write_text(operator_table(profile, self.top), "utf-8")
        _log.info(f"Open {trace} in Perfetto. The top operators are in {operators.name} beside it.")


def operator_table(profile: Any, top: int) -> str:
    """Format the table of a trace's top operators.

    torch's own puts FLOPs under the wrong heading when there are stacks, and ranks Python's frames
    among the operators.
    """
    columns: dict[str, Callable[[Any], float]] = {}
    if profile.use_device:
        columns["self device ms"] = lambda event: event.self_device_time_total / 1e3
    columns["self CPU ms"] = lambda event: event.self_cpu_time_total / 1e3
    columns["total CPU ms"] = lambda event: event.cpu_time_total / 1e3
    if profile.with_flops:
        columns["MFLOP"] = lambda event: (event.flops or 0) / 1e6
    if profile.profile_memory:
        columns["self host MiB"] = lambda event: event.self_cpu_memory_usage / 2**20
    if profile.profile_memory and profile.use_device:
        columns["self device MiB"] = lambda event: event.self_device_memory_usage / 2**20

    groups = defaultdict(list)
    for event in profile.events():
        # Kernels count under the operator that launched them.
        if event.device_type.name == "CPU" and not _is_python(event):
            name = event.name
            if profile.record_shapes and any(event.input_shapes or ()):
                name += f" {[shape for shape in event.input_shapes if shape]}"
            groups[name, tuple((event.stack or ())[:_STACK_DEPTH])].append(event)
    totals = {
        key: [sum(map(read, events)) for read in columns.values()] for key, events in groups.items()
    }
    lines = ["".join(f"{heading:>16}" for heading in columns) + f"{'calls':>8}  operator"]
    for key in sorted(totals, key=totals.__getitem__, reverse=True)[:top]:
        figures = "".join(f"{value:>16,.3f}" for value in totals[key]) + f"{len(groups[key]):>8}"
        lines += [f"{figures}  {key[0]}", *(" " * len(figures) + f"    {at}" for at in key[1])]
    return "\n".join(lines) + "\n"


def _is_python(event: Any) -> bool:
    return bool(getattr(event, "is_python_function", False))
