"""How the ranks agree on what happens next: one all-reduce on the host, on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.active import heartbeat


class ControlFlags(NamedTuple):
    """Each is the maximum over the ranks."""

    skip: int
    stop: int
    save: int
    has_media: int
    has_metric_objects: int
    signal: int
    out_of_time: int


class FlagExchange:
    def __init__(self, read_own: Callable[[], ControlFlags], processes: int) -> None:
        self._read_own, self._is_alone = read_own, processes == 1
        self._wait: Callable[[], Sequence[int]] | None = None
        self.latest: ControlFlags | None = None
        """What several ranks have last agreed on in this step."""

    def send(self, in_update: bool = False) -> None:
        """Start the all-reduce, so that it overlaps with whatever comes before `agree`."""
        # The maximum of a number and of its negative show whether all ranks have the same.
        place = 2 * heartbeat.step - in_update
        self._wait = collectives.start_all_reduce_max([place, -place, *self._read_own()])

    def agree(self, in_update: bool = False) -> ControlFlags:
        if self._is_alone:
            return self._read_own()
        if self._wait is None:
            self.send(in_update)
        assert self._wait
        (furthest, behind, *flags), self._wait = self._wait(), None
        if furthest != -behind:
            raise UserError(
                "The ranks are at different places in the job, as after a `break` or `continue` on "
                "only some. Use step.stop() or step.skip() before the update, which hold for all."
            )
        self.latest = ControlFlags(*flags)
        return self.latest
