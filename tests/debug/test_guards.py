"""nan-guard, replay, the watchdog and optional parts."""

import re
from pathlib import Path

import pytest
import torch
from support import (
    add_parts,
    ask,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    finish_all,
    free_port,
    in_terminal,
    resume,
    spawn_script,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("debugged")
POISONED = "model=fragile", "data.train=poisoned", "hooks.nan-guard=true"


def report_in(output):
    return re.search(r"Step \d+ has values that are not finite.\n(  .*\n)+", output + "\n")[0]


def where_17_is(processes):
    order = regkit.Sampler.load("shuffle", size=50, batch_size=8, seed=0)
    step = next(number for number in range(9) if 17 in order.indices(number))
    return step + 1, order.indices(step).index(17) // (8 // processes)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ("1e30", "the output of 1 (Square)"),
        ("0", "the gradient of 2 (Root), in SqrtBackward0"),
        ("nan", "the batch itself"),
    ],
)
def test_the_report_and_its_replay(value, place):
    settings = *POISONED, f"data.train.value={value}", "trainer.checkpoint_every=1"
    output = cli("run", "exp.yaml", *settings, "launcher.processes=2", "--out", "out", expect=1)
    step, rank = where_17_is(2)
    assert report_in(output) == (
        f"Step {step} has values that are not finite.\n"
        f"  rank {rank}, samples 17: first in {place}\n"
    )
    assert output.count("not finite") == 1
    before = contents("out")
    assert report_in(cli("replay", "out", expect=1)) == report_in(output)
    assert contents("out") == before


def test_a_compiled_model_is_searched_too():
    with pytest.raises(regkit.UserError, match=r"samples 17: first in the output of 1 \(Square\)"):
        train(*POISONED, "trainer.compile=eager")


def test_skip_keeps_weights_and_buffers_finite_on_all_ranks_and_through_a_resume():
    settings = *POISONED, "hooks.nan-guard.action=skip", "model.norm=true"
    run = train_by_cli(*settings, "launcher.processes=2")
    assert all(each.isfinite().all() for each in weights(run).values())
    assert column(run, "nan-guard/skipped")[:3] == [1, 2, 3]
    assert torch.tensor(column(run, "val/loss")).isfinite().all()
    assert_same_weights(train(*settings), resume(train(*settings, "hooks.fault.at={9:SIGTERM}")))
    with pytest.raises(regkit.UserError, match="2 updates before it were skipped"):
        train(
            *settings,
            "hooks.nan-guard.max_skips=2",
            "data.train.value=nan",
            "trainer.batch_size=50",
        )


def test_the_guards_leave_a_sound_run_alone_even_with_fp16s_overflows():
    guards = "hooks={nan-guard:true,watchdog:true}"
    assert_same_run(train(guards), train())
    assert_same_weights(train(guards, "trainer.precision=fp16"), train("trainer.precision=fp16"))


def test_a_job_of_ones_own_gets_the_module_from_the_replay():
    add_parts(
        """
        @regkit.Job.register
        def own(loop, model, data, task, optimizer):
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for batch in step:
                    step.backward(task.step(model, batch))
                step.update(optimizer)
        """
    )
    with pytest.raises(regkit.UserError, match=r"rank 0, samples .*17.* replay names the module"):
        train(*POISONED, "job=own", "~scheduler", "trainer.micro_batch_size=2", out="out")
    assert "samples 17: first in the output of 1 (Square)" in cli("replay", "out", expect=1)
    terminal = in_terminal("replay", "out", "--debug")
    terminal.expect(r"calls the model.*forward.*\(Pdb rank 0\) ")
    ask(terminal, "continue", r"Not finite: the output of 1 \(Square\)")
    terminal.sendline("continue")
    assert terminal.finish(1).count("(Pdb rank 0) ") == 2


def test_replay_of_any_step_has_its_samples_and_draws():
    run = train_by_cli(
        "launcher.processes=2",
        "trainer={log_every:1,keep_last:3}",
        "hooks.fault.at={19:raise}",
        expect=1,
    )
    for step, origin in ((3, "the start"), (14, "the checkpoint of step 12")):
        output = cli("replay", run.dir, "--step", step)
        assert f"from {origin}" in output
        loss = float(re.search(rf"Step {step}: loss (\S+),", output)[1])
        assert loss == pytest.approx(column(run, "train/loss")[step - 1], rel=1e-6)
    assert "ZeroDivisionError: planned fault" in cli("replay", run.dir, expect=1)
    assert "no step 21" in cli("replay", run.dir, "--step", 21, expect=2)
    assert "--step" in cli("replay", train().dir, expect=2)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        (
            "hooks.fault={rank:1,at:{4:hang}}",
            r"rank 1 is behind.\n  rank 0: step 4, waiting in a collective\n"
            r"  rank 1: step 4, busy at parts.py:\d+\nThe stack of rank 1:.*time.sleep\(120\)$",
        ),
        ("hooks.stops.how=gil", r"rank 1 is behind.*rank 1: step \d, not answering.*in elsewhere"),
        (
            "hooks.stops.how=barrier",
            r"The barrier at debugged.py:\d+ has rank 1, and is missing rank 0",
        ),
    ],
    ids=["asleep", "holding-the-gil", "barrier"],
)
def test_the_watchdog_names_the_culprit(override, expected):
    settings = override, "launcher.processes=2", "hooks.watchdog.timeout=3"
    output = cli("run", "exp.yaml", *settings, "--out", "out", expect=1)
    assert re.search(expected, output.rstrip(), re.DOTALL), output
    assert output.count("No progress for 3 s") == 1
    assert regkit.Run("out").status == "failed"


def test_in_one_process_the_watchdog_raises():
    with pytest.raises(regkit.UserError, match=r"(?s)No progress for 2 s.*time.sleep\(120\)"):
        train("hooks.fault.at={4:hang}", "hooks.watchdog.timeout=2")


def test_a_missed_barrier_is_found_without_the_hook():
    script = write(
        "script.py",
        """
        import regkit, regkit.debug.watchdog
        regkit.debug.watchdog.DEADLOCK_SECONDS = 2
        regkit.run("exp.yaml", ["hooks.stops.how=barrier"], "out")
        """,
    )
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    outputs = finish_all([spawn_script(script, variables=world | {"RANK": n}) for n in (0, 1)], 1)
    assert "is missing rank 0" in "".join(outputs)


@pytest.mark.parametrize(
    "where", ["__init__", "enter", "leave", "before_update", "state_dict", "log"]
)
def test_an_optional_part_that_raises_is_dropped(where):
    add_parts(
        """
        @regkit.Logger.register
        @regkit.Hook.register
        class Flaky:
            def __init__(self, where: str):
                self.where = where
                self.check("__init__")
            def check(self, now):
                assert now != self.where, "flaky"
            def around_step(self, step):
                self.check("enter")
                yield
                self.check("leave")
            def before_update(self, step): self.check("before_update")
            def log(self, step, values): self.check("log")
            def state_dict(self):
                self.check("state_dict")
                return {}
            def load_state_dict(self, state): assert state == {}
        """
    )
    key = "loggers.flaky" if where == "log" else "hooks.flaky"
    with pytest.raises(AssertionError, match="flaky"):
        train(f"{key}.where={where}")
    optional = f"{key}={{where:{where},optional:true}}"
    run = train(optional, "hooks.fault.at={9:SIGTERM}")
    assert run.log_file(0).read_text().count(f"{key} (flaky) has failed, and is dropped") == 1
    assert_same_run(resume(run), train())
    with pytest.raises(ZeroDivisionError):
        train(optional, "hooks.fault.at={1:raise}")
