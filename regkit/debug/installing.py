"""Puts the debugging names into `builtins`, and takes them out again."""

import builtins
import os
import sys
from contextlib import ExitStack

from regkit.debug import breakpoints, timing


def exists(value: object) -> bool:
    return value is not None


def install_builtins() -> ExitStack:
    """Add `breakpoint(rank=...)`, `st`, `start_timing`, `end_timing`, `timed` and `exists`.

    To undo that, use the result in a `with`, or call its `close()`. A name that is taken, and
    another debugger's hook, are left alone.
    """
    undo = ExitStack()
    names = {name: getattr(timing, name) for name in ("start_timing", "end_timing", "timed")}
    names |= {"st": builtins.breakpoint, "exists": exists}
    for name in names.keys() - vars(builtins).keys():
        setattr(builtins, name, names[name])
        undo.callback(vars(builtins).pop, name, None)
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = breakpoints.hook
        undo.callback(_take_hook_back)
    return undo


def _take_hook_back() -> None:
    if sys.breakpointhook is breakpoints.hook:
        sys.breakpointhook = sys.__breakpointhook__
