"""A search's decisions, on run folders that are written by hand, and the pause of a real run."""

import json
import signal
from pathlib import Path

import pytest
from support import assert_same_run, cli, resume, train, train_by_cli

from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import drop_rows_from, format_row
from regkit.runs.run_json import RunJson
from regkit.sweeps.halving import Halving, Round, Trial
from regkit.sweeps.space import Axis

pytestmark = pytest.mark.usefixtures("project")
AXES = [
    Axis("lr", ["0.001", "1.0"], "float", is_log=True),
    Axis("width", ["8", "16", "24"], "range"),
    Axis("depth", ["1", "9"], "int"),
    Axis("+kind", ["a", "b"]),
]


def halving(trials, metric="val/loss", **more):
    return Halving(AXES, trials, metric, lower_is_better=True, seed=0, **more)


def stored(name, values=(), status="finished", endings=({"how": "finished"},), **more):
    """Write a run of 90 steps that has logged these values, one every 10 steps."""
    (folder := Path(str(name))).mkdir()
    record = {"status": status, "total_steps": 90, "attempts": [{"ended": e} for e in endings]}
    record["summary"] = {"val/loss": values[-1]} if values else {}
    RunJson(folder).create("trial", record | more)
    rows = (format_row(10 * n, {"val/loss": v}) for n, v in enumerate(values, start=1))
    (folder / "metrics.jsonl").write_bytes(b"".join(rows))
    return RunFolder(folder)


def test_the_rounds_are_known_beforehand():
    waves = [Round(10, 0, 1 / 9), *(Round(5, first, 1 / 9) for first in (10, 15, 20, 25))]
    assert halving(30).rounds() == [*waves, Round(6, None, 1 / 3), Round(3, None, None)]
    assert halving(9).rounds() == [Round(9, 0, 1 / 3), Round(3, None, None)]
    assert halving(3).rounds() == [Round(3, 0, None)]
    assert halving(12, prune=False).rounds() == [Round(10, 0, None), Round(2, 10, None)]
    assert len(halving(10_000).rounds()) < 40


def test_draws_follow_the_values_and_stay_when_the_budget_grows():
    def drawn(budget, sign=1):
        search, trials = halving(budget), []
        for wave in (each for each in search.rounds() if each.first is not None):
            for overrides in search.draws(wave, trials):
                loss = sign * float(overrides[0].removeprefix("lr="))
                trials.append(Trial(overrides, stored(f"{budget}{sign}-{len(trials)}", [loss])))
        return [trial.overrides for trial in trials]

    many, opposite = drawn(20), drawn(20, sign=-1)
    assert (drawn(7), drawn(12)) == (many[:7], many[:12])
    assert opposite[:10] == many[:10]
    low, high = (sorted(float(each[0][3:]) for each in d[10:])[5] for d in (many, opposite))
    assert low < high


def test_promotions_go_by_the_rungs_whatever_came_after():
    curves = [[n % 6, 9, -n, 100 - n] for n in range(12)]
    curves[6][0] = float("nan")
    trials = [Trial([f"lr={n}"], stored(n, curve)) for n, curve in enumerate(curves)]
    *_, second, last = (search := halving(12)).rounds()
    assert search.promoted(second, trials) == [0, 1, 7]
    assert search.promoted(last, trials) == [7, 1]
    assert search.ranked(trials)[:2] == [11, 10]
    assert halving(12, "best:val/loss").value_at(2 / 9, trials[1].run) == 1
    trials[1] = Trial(trials[0].overrides, trials[1].run)
    assert search.promoted(second, trials) == [0, 7, 2]


KILLED = {"how": "killed", "signal": signal.SIGKILL, "at": "noon"}


@pytest.mark.parametrize(
    ("status", "endings", "is_settled"),
    [
        ("failed", [{"how": "error", "message": "ValueError"}], True),
        ("failed", [{"how": "diverged"}], True),
        ("failed", [KILLED | {"signal": signal.SIGSEGV}], True),
        ("failed", [KILLED] * 5, True),
        ("stopped", [{"how": "max_time"}], True),
        ("failed", [KILLED] * 4, False),
        ("failed", [{"how": "killed"}] * 9 + [KILLED], False),
        ("failed", [{"how": "error", "message": "Cannot write x"}], False),
        ("failed", [{"how": "lost"}], False),
        ("stopped", [{"how": "signal"}], False),
        ("running", [None], False),
    ],
)
def test_only_a_trials_own_fault_settles_it(status, endings, is_settled):
    # It has the rung's row, but no checkpoint after it.
    run = stored(0, [1.0], status, endings)
    assert halving(30).is_settled(Round(10, 0, 1 / 9), run) == is_settled


def test_a_common_failure():
    def failed(name, message):
        return Trial([], stored(name, (), "failed", [{"how": "error", "message": message}]))

    trials = [failed(n, f"Traceback\nValueError: size {n}") for n in range(5)]
    assert "alike: ValueError: size 0" in halving(9).common_failure(trials)
    assert halving(9).common_failure(trials[:4]) is None
    assert halving(9).common_failure([failed(5, "KeyError"), *trials]) is None
    finished = [Trial([], stored(6, [1.0]))]
    assert "Did you mean 'val/loss'" in halving(9, "val/los").common_failure(finished)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_paused_run_goes_on_to_the_bits_of_a_plain_one(processes):
    keys = f"launcher.processes={processes}", "trainer.micro_batch_size=4"
    run = train_by_cli(*keys, "hooks.fault.at={2:SIGTERM}", expect=143)
    RunJson(run.dir).set_pause("best:val/loss", 1 / 3)
    assert "Paused by its search at step 10" in cli("resume", run.dir)
    assert (run.status, record_of(run).attempts[-1]["ended"]["how"]) == ("stopped", "paused")
    value = run.metrics[-1]["val/loss"]
    drop_rows_from(run.metrics_file, 10)  # as a resume does for a moment
    assert halving(9).value_at(1 / 3, run) == value
    cli("resume", run.dir)
    assert halving(9).value_at(1 / 3, run) == value
    assert_same_run(run, train_by_cli(*keys))


def test_a_run_that_was_stopped_at_its_rung_pauses_without_another_step():
    run = train("hooks.fault.at={10:SIGTERM}")
    RunJson(run.dir).set_pause("val/loss", 1 / 3)
    resume(run)
    assert [rung["step"] for rung in json.loads((run.dir / "run.json").read_text())["rungs"]] == [
        10
    ]
