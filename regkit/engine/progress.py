"""How far a run has come: the loop's own part of a checkpoint. The field names are its format."""

from dataclasses import dataclass, field
from typing import Any

from regkit.kinds.goal import Goal, read_metric
from regkit.kinds.logged import Image
from regkit.kinds.schema import TrainerConfig


@dataclass
class Progress:
    step: int = 0
    stopped_short_of: int | None = None
    """The total at which `stop()` ended the run. With a new total it goes on."""
    row: dict[str, Any] = field(default_factory=dict)
    """This step's metrics, until they are logged. The last step's wait for the final ones."""
    rates: dict[str, float] = field(default_factory=dict)
    evaluated_at: int | None = None
    best: dict[str, Any] | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the data and settings that `best` was measured with."""
    milestones: tuple[int, ...] = ()
    """Checkpoints that stay: `keep_every`'s, and those that were best until validation changed."""
    tested: dict[str, Any] = field(default_factory=dict)
    """Under `test_on: best`, the values that the summary has in place of the last row's."""
    forked_at: int | None = None
    """The step up to which the metrics are those of another experiment, the parent's."""

    def start_summary(self) -> None:
        """Keep the parent's metrics out of the summary of a fork that is another experiment."""
        self.summary, self.tested, self.forked_at = {}, {}, self.step

    def forget_best(self) -> None:
        self.milestones, self.best, self.evaluated_at = self.kept_steps(), None, None

    def kept_steps(self) -> tuple[int, ...]:
        return (*self.milestones, self.best["step"]) if self.best else self.milestones

    def is_done(self, total_steps: int) -> bool:
        return self.step >= total_steps or self.stopped_short_of == total_steps

    def summarise(self) -> None:
        """Copy the numbers of the pending row into the summary."""
        values = {} if self.step == self.forked_at else self.row | self.tested
        self.summary |= {n: v for n, v in values.items() if not isinstance(v, str | Image)}

    def may_be_best(self, so_far: dict[str, float], trainer: TrainerConfig) -> bool:
        """Return whether this row could still be the best after hooks add their metrics."""
        name = trainer.keep_best
        return name is not None and (name not in so_far or self._beats(so_far[name], name, trainer))

    def record_evaluation(self, metrics: dict[str, float], trainer: TrainerConfig) -> bool:
        """Record an evaluation, and return whether it is the best so far."""
        self.evaluated_at, name = self.step, trainer.keep_best
        value = read_metric(metrics, name, "trainer.keep_best") if name else None
        if name is None or value is None or not self._beats(value, name, trainer):
            return False
        self.best = {"step": self.step, "metric": name, "value": value}
        return True

    def _beats(self, value: float, name: str, trainer: TrainerConfig) -> bool:
        best = self.best["value"] if self.best and self.best["metric"] == name else None
        return Goal(name, trainer.keep_best_mode).improves(value, best)

    same_on_all_ranks = True

    def state_dict(self) -> dict[str, Any]:
        row = {n: v.pixels if isinstance(v, Image) else v for n, v in self.row.items()}
        return vars(self) | {"row": row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        row = {n: Image(v) if hasattr(v, "ndim") else v for n, v in state["row"].items()}
        vars(self).update(state, row=row)
