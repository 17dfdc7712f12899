"""Tools for looking into a run. They also work in any script."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regkit.debug.comparing import assert_same, compare_speed, diff
    from regkit.debug.flops import linear_flops, perceiver_flops, transformer_flops
    from regkit.debug.guarding import guarded
    from regkit.debug.hashing import fingerprint
    from regkit.debug.installing import install_builtins
    from regkit.debug.memory import clear_caches, memory_report, tensor_bytes
    from regkit.debug.naming import named
    from regkit.debug.submodules import find_modules
    from regkit.debug.tensor_files import load_tensors, save_tensors
    from regkit.debug.timing import end_timing, start_timing, timed

__all__ = [
    "assert_same",
    "clear_caches",
    "compare_speed",
    "diff",
    "end_timing",
    "find_modules",
    "fingerprint",
    "guarded",
    "install_builtins",
    "linear_flops",
    "load_tensors",
    "memory_report",
    "named",
    "perceiver_flops",
    "save_tensors",
    "start_timing",
    "tensor_bytes",
    "timed",
    "transformer_flops",
]

# Imported on first use, as some need torch. No file may share a public name: it would hide it.
_HOMES = {
    "comparing": ("assert_same", "diff"),
    "flops": ("linear_flops", "perceiver_flops", "transformer_flops"),
    "guarding": ("guarded",),
    "hashing": ("fingerprint",),
    "installing": ("install_builtins",),
    "memory": ("clear_caches", "memory_report", "tensor_bytes"),
    "naming": ("named",),
    "speed": ("compare_speed",),
    "submodules": ("find_modules",),
    "tensor_files": ("load_tensors", "save_tensors"),
    "timing": ("end_timing", "start_timing", "timed"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'regkit.debug' has no attribute '{name}'")
        globals()[name] = getattr(importlib.import_module(f"regkit.debug.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
