"""Runs a search's rounds, one after the other. `Halving` decides what is in each."""

import itertools
import json
import logging
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import TrialState

from regkit.launchers import forkserver
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts
from regkit.runs.durable import CANNOT_WRITE, replace_file
from regkit.runs.metrics import BEST, values_of
from regkit.runs.own_files import refuse_taken
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runs.text import show_path
from regkit.runtime import signals
from regkit.sweeps.creating import check_trial, space_of
from regkit.sweeps.halving import FIRST_TRIALS, MOST_KILLS, Halving, Round, Trial
from regkit.sweeps.pool import Pool

STUDY = "study.journal"
_TO_THE_END = Round(0, None, None)
_log = logging.getLogger(__name__)


class Search:
    def __init__(self, sweep: SweepFolder) -> None:
        self.sweep, self.record = sweep, sweep.record
        self.entries: list[dict[str, Any]] = self.record["points"]
        self.numbers = [n for n, entry in enumerate(self.entries) if "repeats" not in entry]
        """Each trial's point. The other points repeat a finalist with another seed."""
        self.halving = Halving(
            space_of(sweep).axes,
            max(self.record["trials"], len(self.numbers)),
            self.record["metric"],
            sweep.lower_is_better,
            self.record["seed"],
            self.record["prune"],
            self.record.get("sampler"),
        )

    def run(self) -> None:
        if self.record["threads"]:
            _log.info("Each trial has one CPU thread, unless you set trainer.threads.")
        with forkserver.opened() as source:
            pool = Pool(self.sweep, source)
            for round in self.halving.rounds():
                numbers = self._promote(round) if round.first is None else self._draw(round)
                if not self._settle(pool, round, numbers):
                    break
            else:
                self._settle(pool, _TO_THE_END, self._repeat_finalists())
        self._export()

    def _trials(self, first: int | None = None) -> list[Trial]:
        points = map(self.sweep.point, self.numbers[:first])
        return [Trial(point.overrides, point.run) for point in points]

    def _add(self, entries: Sequence[dict[str, Any]]) -> range:
        numbers = range(len(self.entries), len(self.entries) + len(entries))
        if entries:
            refuse_taken(self.sweep.dir, list(map(str, numbers)))
            self.entries += entries
            self.sweep.save()
        return numbers

    def _draw(self, wave: Round) -> list[int]:
        assert wave.first is not None
        if (known := len(self.numbers) - wave.first) < wave.size:
            drawn = self.halving.draws(wave, self._trials())[known:]
            self.numbers += self._add([{"overrides": each} for each in drawn])
        return self.numbers[wave.first : wave.first + wave.size]

    def _promote(self, round: Round) -> list[int]:
        trials = self._trials()
        promoted = [self.numbers[each] for each in self.halving.promoted(round, trials)]
        for number, (_, run) in zip(self.numbers, trials, strict=True):
            if run and number not in promoted and not self.halving.is_settled(_TO_THE_END, run):
                self.entries[number]["verdict"] = "pruned"
        return promoted

    def _repeat_finalists(self) -> list[int]:
        trials = self._trials()
        seeds = range(self.record["seed"] + 1, self.record["seed"] + self.record["seeds"])
        wanted = [
            {"overrides": [*trials[each].overrides, f"seed={seed}"], "repeats": self.numbers[each]}
            for each, seed in itertools.product(self.halving.finalists(trials), seeds)
        ]
        known = [entry["overrides"] for entry in self.entries]
        self._add([entry for entry in wanted if entry["overrides"] not in known])
        return [number for number, entry in enumerate(self.entries) if "repeats" in entry]

    def _settle(self, pool: Pool, round: Round, numbers: list[int]) -> bool:
        """Run these points up to the round's pause. Return whether the search can go on."""
        failure, is_disk_full, starts = None, False, Counter[int]()
        # The cause of a common failure may have been fixed since the last command.
        starts_anew = round.first == 0 and self._common_failure()
        waiting = [n for n in numbers if starts_anew or not self._is_settled(round, n)]
        for number in waiting:
            self.entries[number].pop("verdict", None)
        self.sweep.save()
        while pool.running or (waiting and pool.has_room):
            while waiting and pool.has_room:
                starts[number := waiting.pop(0)] += 1
                pool.start(number, round.pause)
            for point in pool.wait():
                self._fail_if_refused(point)
                ending = attempts.last_ending(point.run) if point.run else None
                is_disk_full |= bool(ending and CANNOT_WRITE in ending.message)
                may_retry = point.status != "stopped" and starts[point.number] < MOST_KILLS
                if may_retry and not self._is_settled(round, point.number):
                    waiting.insert(0, point.number)
                if (failure := self._common_failure()) or is_disk_full:
                    waiting.clear()
        unsettled = [number for number in numbers if not self._is_settled(round, number)]
        if failure and any(point.status == "finished" for point in self.sweep.points()):
            raise UserError(failure)  # the mistake is in --metric
        if (failure or unsettled) and not signals.listener.received:
            cause = failure or f"Point {unsettled[0]} has no result, which the search needs."
            _log.info(
                f"{cause}\nTo continue: regkit resume {shlex.quote(show_path(self.sweep.dir))}"
            )
        return not (failure or unsettled or signals.listener.received)

    def _common_failure(self) -> str | None:
        return self.halving.common_failure(self._trials(FIRST_TRIALS))

    def _is_settled(self, round: Round, number: int) -> bool:
        point = self.sweep.point(number)
        return self.halving.is_settled(round, point.run) if point.run else point.status == "failed"

    def _fail_if_refused(self, point: Point) -> None:
        """Mark a point that has left no run as failed, but only if its config is at fault."""
        if point.run is None:
            try:
                with code_from(Snapshot.open(self.sweep.code_dir)), chdir(Path.cwd()):
                    check_trial(self.sweep, point.overrides)
            except UserError:
                self.entries[point.number]["verdict"] = "failed"
                self.sweep.save()

    def _export(self) -> None:
        """Write the trials as an Optuna study, for its plots and its dashboard."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            storage=JournalStorage(journal := _Journal()),
            study_name="sweep",
            direction="minimize" if self.sweep.lower_is_better else "maximize",
        )
        for point in map(self.sweep.point, self.numbers):
            trial = Trial(point.overrides, point.run)
            study.add_trial(self.halving.as_optuna_trial(trial, **self._outcome(point)))
        lines = "".join(f"{json.dumps(each)}\n" for each in journal.logs)
        replace_file(self.sweep.dir / STUDY, lines.encode())

    def _outcome(self, point: Point) -> dict[str, Any]:
        name = point.metric.removeprefix(BEST)
        curve = dict(values_of(point.run.metrics_file, name)) if point.run else {}
        if name != point.metric:
            best = itertools.accumulate(curve.values(), min if point.lower_is_better else max)
            curve = dict(zip(curve, best, strict=True))
        outcome = {"intermediate_values": curve, "user_attrs": {"point": point.number}}
        value = self.halving.value_at(None, point.run)
        if value is not None and not math.isnan(value):
            return outcome | {"value": value}
        if self._is_settled(_TO_THE_END, point.number):
            return outcome | {"state": TrialState.FAIL}
        states = {"pruned": TrialState.PRUNED, "unstarted": TrialState.WAITING}
        return outcome | {"state": states.get(point.status, TrialState.RUNNING)}


class _Journal(BaseJournalBackend):
    """Collects a journal in memory, so that its file is written whole."""

    def __init__(self) -> None:
        self.logs: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += logs
