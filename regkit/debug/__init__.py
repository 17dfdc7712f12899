"""Tools for looking into a run. They also work in any script."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regkit.debug.comparing import (
        assert_same as assert_same,
        compare_speed as compare_speed,
        diff as diff,
    )
    from regkit.debug.flops import (
        linear_flops as linear_flops,
        perceiver_flops as perceiver_flops,
        transformer_flops as transformer_flops,
    )
    from regkit.debug.guarding import guarded as guarded, named as named
    from regkit.debug.hashing import fingerprint as fingerprint
    from regkit.debug.installing import install_builtins as install_builtins
    from regkit.debug.memory import (
        clear_caches as clear_caches,
        memory_report as memory_report,
        tensor_bytes as tensor_bytes,
    )
    from regkit.debug.submodules import find_modules as find_modules
    from regkit.debug.tensor_files import load_tensors as load_tensors, save_tensors as save_tensors
    from regkit.debug.timing import (
        end_timing as end_timing,
        start_timing as start_timing,
        timed as timed,
    )

# Imported on first use, as some need torch. No file may share a public name: it would hide it.
_HOMES = {
    "comparing": ("assert_same", "compare_speed", "diff"),
    "flops": ("linear_flops", "perceiver_flops", "transformer_flops"),
    "guarding": ("guarded", "named"),
    "hashing": ("fingerprint",),
    "installing": ("install_builtins",),
    "memory": ("clear_caches", "memory_report", "tensor_bytes"),
    "submodules": ("find_modules",),
    "tensor_files": ("load_tensors", "save_tensors"),
    "timing": ("end_timing", "start_timing", "timed"),
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> Any:
        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'regkit.debug' has no attribute '{name}'")
        globals()[name] = getattr(importlib.import_module(f"regkit.debug.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
