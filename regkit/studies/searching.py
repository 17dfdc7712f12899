"""Works out a study's search from its trials' folders, so that any process can take any step."""

import functools
from typing import Any

from regkit.runs.studies import (
    ALL_DIVERGED,
    TOO_FEW_TRIALS,
    BlockedError,
    Point,
    Stage,
    StudyFolder,
)
from regkit.studies.expanding import values_of
from regkit.sweeps.halving import Halving, Round, Trial
from regkit.sweeps.space import Axis


def halving_of(stage: Stage) -> Halving:
    search = stage.search or {}
    axes = [Axis(**axis) for axis in search["axes"]]
    goal = stage.metric, stage.lower_is_better
    return Halving(axes, search["trials"], *goal, search["seed"], search["prune"])


class UnusedError(Exception):
    """Too few trials have got far enough to fill this place."""


@functools.cache
def search_of(study: StudyFolder, stage: str, number: int) -> "Search":
    return Search(study, study.stages[stage], number)


class Search:
    """One of a stage's searches. Its methods raise BlockedError before their round is due."""

    def __init__(self, study: StudyFolder, stage: Stage, number: int) -> None:
        self.study, self.halving = study, halving_of(stage)
        self.rounds = self.halving.rounds()
        self.points = [each for each in stage.points if each.search == number and each.is_trial]
        self._drawn: list[list[str]] = []
        self.members = functools.cache(self._members)

    def _trials(self) -> list[Trial]:
        pairs = zip(self._drawn, self.points, strict=False)
        return [Trial(overrides, self.study.run_of(point)) for overrides, point in pairs]

    def _members(self, number: int) -> list[Point]:
        """Return the trials that run in this round or, after the last, those that are ranked."""
        for point in self.members(number - 1) if number else ():
            if not self.is_settled(self.rounds[number - 1], point):
                raise BlockedError(f"{point} is {self.study.status_of(point)}")
        trials = self._trials()
        if failure := self.halving.common_failure(trials):
            raise BlockedError(failure)
        if number == len(self.rounds):
            ranked = [self.points[each] for each in self.halving.ranked(trials)]
            # Others may have reached their end for an earlier version of the study.
            last = self.members(number - 1) if self.rounds[-1].first is None else ranked
            return [each for each in ranked if each in last]
        if (first := (due := self.rounds[number]).first) is None:
            return [self.points[each] for each in self.halving.promoted(due, trials)]
        self._drawn += self.halving.draws(due, trials)
        return self.points[first : first + due.size]

    def is_settled(self, round: Round, point: Point) -> bool:
        run = self.study.run_of(point)
        return self.halving.is_settled(round, run) if run else self.study.is_refused(point)

    def _failed(self) -> list[Point]:
        return [each for each in self.points if self.study.status_of(each) in ("failed", "refused")]

    def has_failed(self) -> bool:
        """Return whether failures have left the search without a winner. A retry may succeed."""
        try:
            return not self.members(len(self.rounds)) and bool(self._failed())
        except BlockedError:
            return bool(self.halving.common_failure(self._trials()))

    def wave_of(self, point: Point) -> int:
        trial = point.values["trial"]
        return max(n for n, r in enumerate(self.rounds) if r.first is not None and r.first <= trial)

    def values(self, point: Point) -> dict[str, Any]:
        """Return what is drawn for a trial or a finalist."""
        if point.is_trial:
            self.members(self.wave_of(point))
            return values_of(self._drawn[point.values["trial"]])
        ranked = (self._drawn[each.values["trial"]] for each in self.members(len(self.rounds)))
        different = list(dict.fromkeys(map(tuple, ranked)))
        if not different and (failed := self._failed()):
            raise BlockedError(f"no trial has reached its end, and {failed[0]} has failed")
        if point.values["finalist"] > len(different):
            raise UnusedError(TOO_FEW_TRIALS if different else ALL_DIVERGED)
        return values_of(list(different[point.values["finalist"] - 1]))
