"""Has a fork server import Lightning once, for all the processes that it starts."""

import sys

if "regkit.launchers.forkserver" in sys.orig_argv:
    import lightning  # noqa: F401
