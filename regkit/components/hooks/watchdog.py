"""Fails a run that hangs."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

from pydantic import Field

from regkit.debug.watchdog import watching


class Watchdog:
    """Fails the run, naming the rank that is behind, after `timeout` seconds without progress.

    A step, an evaluated batch or a collective on any rank is progress. Allow for the longest of
    them: a first step that compiles, or a checkpoint that waits for the one before it.
    """

    def __init__(
        self, timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] | timedelta = 600.0
    ) -> None:
        self.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

    def around_run(self, run: Any) -> Iterator[None]:
        with watching(run, self.timeout):
            yield
