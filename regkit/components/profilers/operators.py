"""Makes the table of a trace's top operators.

torch's own puts FLOPs under the wrong heading when there are stacks, and ranks Python's frames
among the operators.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

_STACK_DEPTH = 8


def operator_table(profile: Any, top: int) -> str:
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
