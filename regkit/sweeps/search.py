"""Searches with Optuna. The study is in this process; a trial is a run like any other."""

import json
import math
import time
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from regkit.launchers import forkserver
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs import attempts
from regkit.runs.durable import CANNOT_WRITE, writing
from regkit.runs.metrics import BEST
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runtime import signals
from regkit.sweeps.pool import Pool
from regkit.sweeps.space import Axis

STUDY = "study.journal"
_SECONDS_BETWEEN_LOOKS = 0.25


class _Journal(JournalFileBackend):
    """Optuna's journal, which a crash or a full disk may leave with half a line at its end."""

    def __init__(self, file: Path) -> None:
        self._file = file
        with writing(file), file.open("a+b") as stream:
            # The sweep's own lock covers it, and this one would outlive a killed process.
            file.with_name(f"{file.name}.lock").unlink(missing_ok=True)
            stream.truncate(file.read_bytes().rfind(b"\n") + 1)
        super().__init__(str(file))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._file):
            super().append_logs(logs)


class Search:
    def __init__(self, sweep: SweepFolder) -> None:
        self.sweep, self.record = sweep, sweep.record
        self.axes = [Axis(**axis) for axis in self.record["axes"]]
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._cannot_write = False
        self.study = optuna.create_study(
            storage=JournalStorage(_Journal(sweep.dir / STUDY)),
            sampler=_sampler(self.record),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
            study_name="sweep",
            direction="minimize" if self.record["mode"] == "min" else "maximize",
            load_if_exists=True,
        )
        interrupted = self.study.get_trials(states=[TrialState.RUNNING])
        self.open = {t.number: optuna.Trial(self.study, t._trial_id) for t in interrupted}  # noqa: SLF001
        self._reported = {t.number: t.last_step or 0 for t in interrupted}
        self._read_up_to: dict[int, int] = {}
        self._last_value = {
            t.number: t.intermediate_values.get(t.last_step or 0, math.nan) for t in interrupted
        }

    def run(self) -> None:
        waiting, next_look = sorted(self.open), 0.0
        with forkserver.opened() as source:
            pool = Pool(self.sweep, source)
            while pool.running or (pool.has_room and (waiting or self._has_budget)):
                while pool.has_room and (waiting or self._has_budget):
                    trial = self.open[waiting.pop(0)] if waiting else self.study.ask()
                    self._note(trial)
                    if self.record["points"][trial.number].get("verdict") == "pruned":
                        self._tell(self.sweep.point(trial.number))
                    else:
                        pool.start(trial.number)
                for point in pool.wait():
                    self._tell(point)
                if self.record["prune"] and time.monotonic() > next_look:
                    next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                    for number, _ in pool.running.values():
                        self._prune_if_behind(number, pool)

    @property
    def _has_budget(self) -> bool:
        return len(self.record["points"]) < self.record["trials"] and not self._cannot_write

    def _note(self, trial: optuna.Trial) -> None:
        self.open[trial.number] = trial
        if trial.number == len(self.record["points"]):
            overrides = [f"{axis.key}={_draw(trial, axis)}" for axis in self.axes]
            self.record["points"].append({"overrides": overrides})
            self.sweep.save()

    def _report(self, number: int) -> bool:
        """Hands the trial's new values to the study. Whether there were any."""
        file = self.sweep.folder_of(number) / "metrics.jsonl"
        metric = self.record["metric"].removeprefix(BEST)
        before = self._reported.setdefault(number, 0)
        if file.exists():
            with file.open("rb") as stream:
                stream.seek(self._read_up_to.get(number, 0))
                lines = [line for line in stream if line.endswith(b"\n")]
            self._read_up_to[number] = self._read_up_to.get(number, 0) + sum(map(len, lines))
            for line in lines:
                try:
                    row = json.loads(line)
                except ValueError:  # a resume has cut the file short
                    self._read_up_to[number] = 0
                    break
                if metric in row and row["step"] > self._reported[number]:
                    self._reported[number] = row["step"]
                    self._last_value[number] = self._standing(number, float(row[metric]))
                    self.open[number].report(self._last_value[number], row["step"])
        return self._reported[number] > before

    def _standing(self, number: int, value: float) -> float:
        """The result that the trial would have if it ended on this value."""
        if not self.record["metric"].startswith(BEST):
            return value
        so_far = filter(math.isfinite, (value, self._last_value.get(number, math.nan)))
        return (min if self.sweep.lower_is_better else max)(so_far, default=math.nan)

    def _prune_if_behind(self, number: int, pool: Pool) -> None:
        entry = self.record["points"][number]
        if "verdict" not in entry and self._report(number) and self.open[number].should_prune():
            entry["verdict"] = "pruned"
            self.sweep.save()
            pool.stop(number)

    def _tell(self, point: Point) -> None:
        entry, metric = self.record["points"][point.number], self.record["metric"]
        self._report(point.number)
        ending = attempts.last_ending(point.run) if point.run else None
        if point.run and ending and ending.how in ("finished", "max_time"):
            entry.pop("verdict", None)  # it was done before the request arrived
            if point.result is None and ending.how == "finished":
                hint = suggest(metric.removeprefix(BEST), point.run.summary)
                raise UserError(f"Trial {point.number} has no '{metric}' to search by. {hint}")
            is_number = point.result is not None and not math.isnan(point.result)
            outcome: dict[str, Any] = (
                {"values": point.result} if is_number else {"state": TrialState.FAIL}
            )
        elif point.status == "pruned":
            outcome = {"state": TrialState.PRUNED}
        elif signals.listener.received:
            return  # it goes on at the next resume
        elif ending and CANNOT_WRITE in ending.message:
            self._cannot_write = True  # no fault of its settings, and the next would fail too
            return
        else:
            outcome = {"state": TrialState.FAIL}
            entry |= {} if point.run else {"verdict": "failed"}
        self.sweep.save()
        self.study.tell(self.open.pop(point.number), **outcome)


def _sampler(record: dict[str, Any]) -> optuna.samplers.BaseSampler:
    """The seed depends on the number of trials so far, so that a resume repeats no draws."""
    given = record.get("sampler") or {"name": "TPESampler", "arguments": {"constant_liar": True}}
    seed = given["arguments"].get("seed")
    seed = (record["seed"] * 100_003 if seed is None else seed) + len(record["points"])
    kind: type[optuna.samplers.BaseSampler] = getattr(optuna.samplers, given["name"])
    return kind(**given["arguments"] | {"seed": seed % 2**32})


def _draw(trial: optuna.Trial, axis: Axis) -> Any:
    low, high = axis.values[0], axis.values[-1]
    if axis.kind == "float":
        # Four digits are easier to read and to type again.
        drawn = float(
            f"{trial.suggest_float(axis.key, float(low), float(high), log=axis.is_log):.4g}"
        )
        return min(max(drawn, float(low)), float(high))
    if axis.kind == "int":
        return trial.suggest_int(axis.key, int(low), int(high), log=axis.is_log)
    if axis.kind == "range":
        return axis.values[trial.suggest_int(f"{axis.key} (position)", 0, len(axis.values) - 1)]
    return trial.suggest_categorical(axis.key, axis.values)
