"""Decides what a search runs next, by successive halving over the draws of Optuna's samplers.

Every answer follows from the settings and the trials' run folders alone. So it is the same in
each process that asks, in whichever order the trials have ended.
"""

import math
import re
import signal
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from regkit.registry.names import suggest
from regkit.runs.durable import CANNOT_WRITE
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import BEST, result_of, step_at, values_of
from regkit.runs.migrations import RunRecord
from regkit.sweeps.space import Axis

if TYPE_CHECKING:
    import optuna

MOST_KILLS = 5
"""A trial that is killed this often in a row, without a new checkpoint, has failed."""
FIRST_TRIALS = 5
"""A search stops if this many have all failed alike."""
_RANDOM_TRIALS = 10
_SMALLEST_WAVE = 5
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class Trial(NamedTuple):
    """A trial's number is its place in the list of trials."""

    overrides: list[str]
    run: RunFolder | None
    """None before it starts, or if its config was refused."""


class Round(NamedTuple):
    """Trials that may run at the same time, once the earlier rounds are settled."""

    size: int
    first: int | None
    """The number of the first trial that it draws. None if it promotes earlier trials."""
    pause: float | None
    """The fraction of their steps up to which its trials run. None is their end."""


@dataclass(frozen=True)
class Halving:
    axes: list[Axis]
    trials: int
    metric: str
    lower_is_better: bool
    seed: int
    prune: bool = True
    sampler: dict[str, Any] | None = None
    """The `name` of Optuna's class and its `arguments`. By default, TPE."""

    def rounds(self) -> list[Round]:
        """Return the waves that draw the trials, and then the promotions."""
        pause, promotions = None, []
        # The sampler reads the first rung, so that may move only while all draws are random.
        if self.prune and self.trials > _RANDOM_TRIALS:
            second = Round(max(3, self.trials // 5), None, 1 / 3)
            pause, promotions = 1 / 9, [second, Round(max(2, self.trials // 9), None, None)]
        elif self.prune and self.trials > 3:
            pause, promotions = 1 / 3, [Round(max(2, self.trials // 3), None, None)]
        arguments = self.sampler["arguments"] if self.sampler else {}
        rounds, first, size = [], 0, max(1, arguments.get("n_startup_trials", _RANDOM_TRIALS))
        while first < self.trials:
            rounds.append(Round(min(size, self.trials - first), first, pause))
            first += size
            size = max(_SMALLEST_WAVE, first // 4)
        return rounds + promotions

    def draws(self, round: Round, trials: Sequence[Trial]) -> list[list[str]]:
        """Return the overrides of a wave's trials. Only the trials before the wave are read."""
        import optuna

        assert round.first is not None
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        given = self.sampler or {"name": "TPESampler", "arguments": {}}
        # With constant_liar, a draw keeps away from the earlier draws of its wave.
        usual = {"constant_liar": True} if given["name"] == "TPESampler" else {}
        seed = given["arguments"].get("seed")
        seed = ((self.seed * 100_003 if seed is None else seed) + round.first) % 2**32
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            kind = getattr(optuna.samplers, given["name"])
            study = optuna.create_study(sampler=kind(**usual | given["arguments"] | {"seed": seed}))
            for trial in trials[: round.first]:
                # A failure counts as the worst value, or the sampler would keep trying there.
                value = self._loss(self.value_at(round.pause, trial.run))
                study.add_trial(self.as_optuna_trial(trial, value=value))
            distributions = dict(map(_distribution, self.axes))
            drawn = [study.ask(distributions).params for _ in range(round.size)]
        named = list(zip(self.axes, distributions, strict=True))
        return [[f"{axis.key}={_text(axis, each[name])}" for axis, name in named] for each in drawn]

    def promoted(self, round: Round, trials: Sequence[Trial]) -> list[int]:
        """Return the numbers of the trials that go on in a promotion, best first."""
        rounds = self.rounds()
        before = rounds[rounds.index(round) - 1]
        everyone = range(min(self.trials, len(trials)))
        rivals = self.promoted(before, trials) if before.first is None else everyone
        best_first = self._best_first(before.pause, rivals, trials)
        return _without_duplicates(best_first, trials)[: round.size]

    def is_settled(self, round: Round, run: RunFolder | None) -> bool:
        """Return whether a trial has its result for this round, which may be a failure."""
        if run is None:
            return False
        return self.value_at(round.pause, run) is not None or _outcome(record_of(run)) is not None

    def ranked(self, trials: Sequence[Trial]) -> list[int]:
        """Return the numbers of the trials that have reached their end, best first."""
        return self._best_first(None, range(len(trials)), trials)

    def finalists(self, trials: Sequence[Trial]) -> list[int]:
        """Return the numbers of the best few trials, which are worth further seeds."""
        return _without_duplicates(self.ranked(trials), trials)[: max(2, self.trials // 9)]

    def common_failure(self, trials: Sequence[Trial]) -> str | None:
        """Return why the search should stop, if its first trials show that no trial can succeed."""
        causes = []
        for number, (_, run) in enumerate(trials[:FIRST_TRIALS]):
            record = record_of(run) if run else None
            if run and record and record.status == "finished" and self.value_at(None, run) is None:
                hint = suggest(self.metric.removeprefix(BEST), run.summary)
                return f"Trial {number} has no '{self.metric}' to search by. {hint}"
            if record and _outcome(record) == "failed" and not record.rungs:
                causes.append(_cause(record))
        # Messages that differ only in numbers, such as a tensor's shape, are alike.
        if len(causes) < FIRST_TRIALS or len({re.sub(r"[\d.]+", "", c) for c in causes}) > 1:
            return None
        return f"The first {FIRST_TRIALS} trials have all failed alike: {causes[0]}"

    def value_at(self, pause: float | None, run: RunFolder | None) -> float | None:
        """Return a trial's value at a rung, or its result if it has ended before the rung."""
        if run is None:
            return None
        record, name = record_of(run), self.metric.removeprefix(BEST)
        has_ended = _outcome(record) == "ended"
        # The length at its first pause, so that a later extension moves no rung.
        total = record.rungs[0]["total_steps"] if record.rungs else record.total_steps
        if pause is not None and total:
            # A resume writes the rows from its checkpoint on again, so it may have removed them.
            end = math.inf if has_ended else record.checkpoint or 0
            start = record.fork["step"] if record.fork else -1
            values = {at: v for at, v in values_of(run.metrics_file, name) if start < at < end}
            values |= {r["step"]: float(r["value"]) for r in record.rungs if r["metric"] == name}
            if steps := [step for step in values if step >= step_at(pause, total, record.fork)]:
                rung = min(steps)
                so_far = [value for step, value in values.items() if step <= rung]
                return values[rung] if name == self.metric else min(so_far, key=self._loss)
        if not has_ended:
            return None
        return result_of(run.dir, run.summary, self.metric, self.lower_is_better, in_sweep=True)

    def as_optuna_trial(self, trial: Trial, **outcome: Any) -> "optuna.trial.FrozenTrial":
        """Convert a trial for Optuna. `outcome` has further arguments of its `create_trial`."""
        import optuna

        distributions = dict(map(_distribution, self.axes))
        texts = (text.partition("=")[2] for text in trial.overrides)
        params = dict(zip(distributions, map(_parameter, self.axes, texts), strict=True))
        return optuna.trial.create_trial(params=params, distributions=distributions, **outcome)

    def _loss(self, value: float | None) -> float:
        """Return the value signed so that lower is better, or infinity if missing or not finite."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.lower_is_better else -value

    def _best_first(
        self, pause: float | None, numbers: Sequence[int], trials: Sequence[Trial]
    ) -> list[int]:
        losses = [(self._loss(self.value_at(pause, trials[n].run)), n) for n in numbers]
        return [number for loss, number in sorted(losses) if loss < math.inf]


def _without_duplicates(numbers: list[int], trials: Sequence[Trial]) -> list[int]:
    first: dict[tuple[str, ...], int] = {}
    for number in numbers:
        first.setdefault(tuple(trials[number].overrides), number)
    return list(first.values())


def _outcome(record: RunRecord) -> str | None:
    """Return ended, diverged or failed. None means that another attempt may get further."""
    if record.status == "finished":
        return "ended"
    if record.status not in ("stopped", "failed") or not record.attempts:
        return None
    ended = record.attempts[-1]["ended"] or {}
    how = ended.get("how")
    if how in ("max_time", "diverged"):
        return "ended" if how == "max_time" else "diverged"
    if how == "error" or (how == "refused" and record.checkpoint is None):
        # The pipe breaks if the process that copies its output is killed.
        is_blameless = any(
            each in ended.get("message", "") for each in (CANNOT_WRITE, "Broken pipe")
        )
        return None if is_blameless else "failed"
    # Only a kill that a launcher has seen has a time. One that took the launcher too has none.
    starts = [
        each.get("from_step", record.checkpoint or 0)
        for each in record.attempts[-MOST_KILLS:]
        if (each["ended"] or {}).get("how") == "killed" and "at" in each["ended"]
    ]
    is_stuck = starts == [record.checkpoint or 0] * MOST_KILLS  # as when it needs too much memory
    return "failed" if how == "killed" and (is_stuck or ended.get("signal") in _CRASHES) else None


def _cause(record: RunRecord) -> str:
    """Return the last line of the message, which in a traceback is the exception."""
    ended = record.attempts[-1]["ended"]
    return str(ended.get("message") or "It was killed.").strip().splitlines()[-1]


def _distribution(axis: Axis) -> tuple[str, "optuna.distributions.BaseDistribution"]:
    from optuna import distributions

    low, high = axis.values[0], axis.values[-1]
    if axis.kind == "float":
        return axis.key, distributions.FloatDistribution(float(low), float(high), log=axis.is_log)
    if axis.kind == "int":
        return axis.key, distributions.IntDistribution(int(low), int(high), log=axis.is_log)
    if axis.kind == "range":
        return f"{axis.key} (position)", distributions.IntDistribution(0, len(axis.values) - 1)
    return axis.key, distributions.CategoricalDistribution(axis.values)


def _text(axis: Axis, parameter: Any) -> str:
    if axis.kind == "float":
        rounded = float(f"{parameter:.4g}")  # easier to read and to type again
        return str(min(max(rounded, float(axis.values[0])), float(axis.values[-1])))
    return axis.values[parameter] if axis.kind == "range" else str(parameter)


def _parameter(axis: Axis, text: str) -> float | str:
    if axis.is_interval:
        return float(text) if axis.kind == "float" else int(text)
    return axis.values.index(text) if axis.kind == "range" else text
