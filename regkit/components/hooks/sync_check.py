"""Finds weights that have drifted apart between ranks."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from regkit import Step, UserError, dist
from regkit.debug import fingerprint

_log = logging.getLogger(__name__)
_MOST_SHOWN = 10


class SyncCheck:
    """Compares hashes of the model's weights across ranks, and names the tensors that differ.

    It does so after the first step, then `every` steps, and before the export. `buffers` takes
    in those too, which does not suit BatchNorm: each rank keeps its own statistics.
    """

    refuses_strategies = ("fsdp", "deepspeed")

    def __init__(
        self,
        every: PositiveInt = 100,
        action: Literal["stop", "warn"] = "stop",
        buffers: bool = False,
    ) -> None:
        self.every, self.action, self.buffers = every, action, buffers
        self.checked_at: int | None = None
        self.agreed_at: int | None = None

    def around_run(self, run: Any) -> Iterator[None]:
        if dist.world_size() == 1:
            _log.info("sync-check has nothing to compare in one process.")
        yield

    def around_step(self, step: Step) -> Iterator[None]:
        yield
        if self.checked_at is None or step.number % self.every == 0:
            self._check(step)

    def around_eval(self, step: Step) -> Iterator[None]:
        if step.is_export and step.number != self.checked_at:
            self._check(step)
        yield

    def _check(self, step: Step) -> None:
        self.checked_at = step.number
        if dist.world_size() == 1:
            return
        if step.model is None:
            raise UserError("sync-check needs a model in the job's loop.steps(state={...}).")
        tensors = dict(step.model.named_parameters())
        tensors |= dict(step.model.named_buffers()) if self.buffers else {}
        drifted = _drifted(dist.gather({n: fingerprint(t) for n, t in tensors.items()}))
        if not drifted:
            self.agreed_at = step.number
            return
        if len(drifted) > _MOST_SHOWN:
            drifted[_MOST_SHOWN:] = [f"and {len(drifted) - _MOST_SHOWN} more"]
        since = "" if self.agreed_at is None else f" They agreed after step {self.agreed_at}."
        report = "\n  ".join(
            [f"sync-check: the ranks' weights differ after step {step.number}.{since}", *drifted]
        )
        report += "\nLook for code that changes them on some ranks only, or from a rank's own data."
        if self.action == "stop":
            raise UserError(report)
        if dist.is_main():
            _log.warning(report)


def _drifted(per_rank: list[dict[str, str]]) -> list[str]:
    lines = []
    for name in dict.fromkeys(name for hashes in per_rank for name in hashes):
        hashes = [each.get(name) for each in per_rank]
        usual = Counter(hashes).most_common(1)[0][0]
        if odd := [str(rank) for rank, each in enumerate(hashes) if each != usual]:
            ranks = f"rank {odd[0]} differs" if len(odd) == 1 else f"ranks {', '.join(odd)} differ"
            lines.append(f"{name}: {ranks} from rank {hashes.index(usual)}")
    return lines
