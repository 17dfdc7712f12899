"""How the ranks agree on what happens next: one all-reduce on the host, on any device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from regkit.runtime import collectives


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

    def send(self) -> None:
        """Start the all-reduce, so that it overlaps with whatever comes before `agree`."""
        self._wait = collectives.start_all_reduce_max(self._read_own())

    def agree(self) -> ControlFlags:
        if self._is_alone:
            return self._read_own()
        wait, self._wait = self._wait or collectives.start_all_reduce_max(self._read_own()), None
        self.latest = ControlFlags(*wait())
        return self.latest
