"""The order of events, the messages between ranks that it takes, and a strategy's place in it."""

import json
from pathlib import Path

import pytest
from support import add_parts, assert_same_run, mistakes, train, train_by_cli

import regkit

pytestmark = pytest.mark.usefixtures("project")


def test_a_registered_strategy_is_checked_and_called_in_order():
    add_parts(
        """
        from regkit.engine.strategies.ddp import DDP
        from regkit.kinds.contracts import Strategies

        def note(event):
            print(event, end=" ", file=open("events", "a"))

        @Strategies.register
        class Noting(DDP):
            @classmethod
            def check(cls, trainer, device):
                if trainer.compile:
                    yield ("compile",), "noting cannot compile."

        for name in ("backward", "reduce_gradients", "clip", "step", "end_update"):
            def method(self, *arguments, name=name):
                note(name)
                return getattr(DDP, name)(self, *arguments)
            setattr(Noting, name, method)

        @regkit.Hook.register
        class Events:
            def around_step(self, step):
                note("(step"); yield; note("step)")
            def before_update(self, step):
                note("before_update")
            def around_eval(self, step):
                note("(eval"); yield; note("eval)")
            def on_metrics(self, step, metrics):
                note("on_metrics")
        """
    )
    settings = "trainer={steps:1,eval_every:1,micro_batch_size:4,clip_grad_norm:1}"
    run = train(settings, "trainer.strategy=noting", "hooks.events=true")
    assert Path("events").read_text() == (
        "(step backward backward reduce_gradients before_update clip step end_update step) "
        "(eval eval) on_metrics (eval eval) "
    )
    assert_same_run(run, train(settings))
    found = mistakes("trainer.strategy=noting", "trainer.compile=true")
    assert "noting cannot compile" in found["trainer.compile"]
    assert "Did you mean 'fsdp'" in mistakes("trainer.strategy=fsd")["trainer.strategy"]


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ("{}", ["flags", "gradients"]),
        ("{nan-guard:true}", ["gradients", "flags"]),
        ("{ema:true}", ["flags", "gradients", "flags"]),
    ],
)
def test_collectives_in_a_step(hooks, expected):
    """Flags that go before the gradients overlap with them, so one blocks at most."""
    add_parts(
        """
        import torch.distributed as distributed
        steps = []

        def noted(name, call):
            def noting(*arguments, **options):
                if steps:
                    meaning = {"all_reduce": "gradients", "all_to_all_single": "flags"}
                    steps[-1].append(meaning.get(name, name))
                return call(*arguments, **options)
            return noting

        @regkit.Task.register
        class Noting:
            def __init__(self):
                for name in (
                    "all_reduce", "all_gather", "all_gather_object", "all_to_all_single",
                    "broadcast", "broadcast_object_list", "barrier",
                ):
                    setattr(distributed, name, noted(name, getattr(distributed, name)))

            def step(self, model, batch):
                Path(f"steps-{regkit.dist.rank()}").write_text(json.dumps(steps))
                steps.append([])
                return model(batch[0]).mean()
        """
    )
    quiet = "trainer={steps:5,log_every:9,eval_every:null,checkpoint_every:null}", "data.val=null"
    quiet += ("trainer.loss_per_micro_batch=true",)  # or some steps would also test the loss
    train_by_cli("launcher.processes=2", "task=noting", f"hooks={hooks}", *quiet)
    assert json.loads(Path("steps-1").read_text()) == [expected] * 4


def test_a_plain_jobs_late_request_is_refused_and_its_break_is_honoured():
    add_parts(
        """
        @regkit.Job.register
        def late(loop, model, optimizer, breaks: bool):
            for step in loop.steps({"model": model, "optimizer": optimizer}, plain=True):
                for batch in step:
                    step.backward(model(batch[0]).mean())
                step.update(optimizer)
                if step.number == 2 and breaks:
                    break
                if step.number == 2 and regkit.dist.rank():
                    step.stop()
        """
    )
    assert (
        train_by_cli(
            "launcher.processes=2", "job={_name_:late,breaks:true}", "~task", "~scheduler"
        ).step
        == 2
    )
    with pytest.raises(regkit.RunError, match="Remove plain=True"):
        train("launcher.processes=2", "job={_name_:late,breaks:false}", "~task", "~scheduler")


@pytest.fixture
def _watching(project):
    add_parts(
        """
        @regkit.Hook.register
        class Watching:
            def around_step(self, step):
                try:
                    yield
                except BaseException as error:
                    Path("seen").write_text(type(error).__name__)
                    raise

        @regkit.Job.register
        def leave(loop, model, how: str):
            def steps():
                yield from loop.steps({"model": model})  # closed as the job leaves its loop

            for step in steps():
                if step.number == 3:
                    if how == "break":
                        break
                    raise getattr(__import__("builtins"), how)
        """
    )


@pytest.mark.usefixtures("_watching")
@pytest.mark.parametrize("error", [KeyError, StopIteration])
def test_a_hook_sees_the_jobs_own_exception(error):
    with pytest.raises(error):
        train(
            f"job={{_name_:leave,how:{error.__name__}}}",
            "~task",
            "~optimizer",
            "~scheduler",
            "hooks.watching=true",
        )
    assert Path("seen").read_text() == error.__name__


@pytest.mark.usefixtures("_watching")
def test_a_break_through_a_generator_of_the_jobs_completes_the_step():
    run = train(
        "job={_name_:leave,how:break}", "~task", "~optimizer", "~scheduler", "hooks.watching=true"
    )
    assert (run.status, run.step, run.read_record()["checkpoint"]) == ("finished", 3, 3)
    assert not Path("seen").exists()
