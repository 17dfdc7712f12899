import re

import pytest
import torch
from support import add_parts, assert_same_weights, cli, train

import regkit
from regkit.debug import end_timing, start_timing, timed
from regkit.debug.timing import Tally, summarise

pytestmark = pytest.mark.usefixtures("project")
PARTS = """
    @regkit.Dataset.register
    class TimedRows(Rows):
        @timed("sample")
        def __getitem__(self, index):
            return super().__getitem__(index)

    @regkit.Hook.register
    class Slow:
        def before_update(self, step):
            start_timing("outer")
            with timed("inner") as inner:
                time.sleep(0.05 * (regkit.dist.rank() == 1 and step.number == 1))
            assert end_timing() >= inner.seconds > 0
"""
TIMED = "data.train=timed-rows", "hooks.slow=true"


def test_spans_reach_the_metrics_and_the_table_from_ranks_and_workers():
    add_parts(PARTS)
    settings = *TIMED, "launcher.processes=2", "trainer.workers=1"
    output = cli("run", "exp.yaml", *settings, "debug.timing_sync=true", "--out", "out")
    run = regkit.Run("out")
    counts = {row["name"]: row["count"] for row in run.read_record()["timing"]}
    each_step = dict.fromkeys(["data", "forward", "backward", "update", "outer", "inner"], 40)
    assert counts == each_step | {"sample": 160, "checkpoint": 16, "evaluation": 8}
    assert {f"time/{name}" for name in counts} <= {name for row in run.metrics for name in row}
    assert re.search(r"(?m)^inner +40 +\S+ +\S+ +rank 1 ", output)
    cli("run", "exp.yaml", *settings, "--out", "untimed")
    assert not any(name.startswith("time/") for name in regkit.Run("untimed").summary)
    assert_same_weights("out", "untimed")


def test_spans_are_ranges_in_a_profile():
    add_parts(PARTS)
    with torch.profiler.profile() as profile:
        run = train(*TIMED, "debug.timing=true", "trainer.steps=2")
    parents = {event.name: event.cpu_parent and event.cpu_parent.name for event in profile.events()}
    assert (parents["inner"], parents["outer"], parents["sample"]) == ("outer", "update", "data")
    assert "Optimizer.step#AdamW.step" in parents
    assert not run.load_model().training  # it imports the plugin, which needs the builtins


def test_mistakes():
    start_timing("a")
    assert end_timing() > 0
    with pytest.raises(regkit.UserError, match="no start_timing"):
        end_timing()
    with pytest.raises(regkit.UserError, match="needs a name"):
        timed(print)


def test_the_tables_numbers():
    tallies = [Tally(), Tally()]
    for number in range(1, 101):
        tallies[number > 50].add(number / 1000)
    (row,) = summarise([{"a": tally} for tally in tallies])
    assert row.pop("name") == "a"
    assert row == pytest.approx(
        {
            "count": 100,
            "mean": 0.0505,
            "p95": 0.095,
            "slowest_rank": 1,
            "slowest_mean": 0.0755,
        },
        rel=0.012,
    )
