import pytest
import torch
from support import add_parts, assert_same_weights, column, resume, train, weights, write

import regkit

pytestmark = pytest.mark.usefixtures("project")


def test_early_stop_finishes_the_run():
    run = train("hooks.early-stop={patience:2,min_delta:99}", "trainer.steps=500")
    assert (run.status, run.step) == ("finished", 15)
    assert resume(run).step == 15


def test_early_stop_names_a_metric_that_does_not_exist():
    with pytest.raises(regkit.UserError, match="Did you mean 'val/accuracy'"):
        train("hooks.early-stop.metric=val/acc")


@pytest.mark.parametrize(
    ("metric", "words"), [("accuracy", "Did you mean '.+/accuracy'"), ("bleu", "never logged")]
)
def test_early_stop_refuses_a_metric_that_never_comes(metric, words):
    with pytest.raises(regkit.UserError, match=words):
        train(f"hooks.early-stop.metric={metric}")


def test_ema_evaluates_and_exports_the_average_and_trains_the_weights():
    every_step = "trainer={steps:3,checkpoint_every:1,keep_last:9}"
    plain, run = train(every_step), train(every_step, "hooks.ema={decay:0.5,warmup:false}")
    expected = weights(train("trainer.steps=0"))
    for step in (1, 2, 3):
        trained = run.load_model(step).state_dict()
        torch.testing.assert_close(trained, plain.load_model(step).state_dict(), rtol=0, atol=0)
        expected = {name: (value + trained[name]) / 2 for name, value in expected.items()}
    torch.testing.assert_close(weights(run), expected)
    scored = train("job=evaluate", f"job.source={run.dir}")
    assert scored.summary["val/loss"] == run.summary["val/loss"] != plain.summary["val/loss"]


def test_the_best_weights_are_the_ones_that_were_evaluated():
    run = train("hooks.ema=true", "trainer.keep_best_mode=max", "trainer.keep_last=1")
    assert run.read_record()["best"]["step"] == 5
    scored = train("job=evaluate", f"job.source={run.dir}", "job.checkpoint=best")
    assert scored.summary["val/loss"] == max(column(run, "val/loss"))


def test_generate_continues_prompts_of_any_length_and_changes_nothing():
    write("text.txt", "abcde" * 100)
    config = {
        "data": {"train": {"_name_": "text", "path": "text.txt", "context": 8}},
        "model": {
            "_name_": "gpt",
            "vocab_size": 5,
            "context": 8,
            "layers": 1,
            "width": 16,
            "dropout": 0.1,
        },
        "task": "causal-lm",
        "optimizer": {"lr": 0.02},
        "trainer": {"steps": 40, "eval_every": 20},
    }
    run = regkit.run(config, ["hooks.generate={prompts:[c,abcdeabcdea],tokens:6,top_k:1}"])
    assert [row["step"] for row in run.metrics if "sample/0" in row] == [20, 40]
    assert (run.metrics[-1]["sample/0"], run.metrics[-1]["sample/1"]) == (
        "cdeabcd",
        "abcdeabcdeabcdeab",
    )
    default = regkit.run(config, ["hooks.generate=true"])
    assert len(default.metrics[-1]["sample"]) == 201
    assert_same_weights(default, regkit.run(config))


@pytest.mark.on_device
def test_generate_runs_the_model_in_the_runs_precision(device):
    seen = set()

    @regkit.Model.register
    class Bigram(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))

        def forward(self, tokens):
            logits = self.layers(tokens)
            seen.add((self.training, logits.dtype))
            return logits

    write("text.txt", "abcde" * 20)
    config = {"data": {"train": {"_name_": "text", "path": "text.txt", "context": 4}}}
    config |= {"model": "bigram", "task": "causal-lm", "hooks": {"generate": {"tokens": 2}}}
    regkit.run(config, [f"trainer={{steps:1,batch_size:2,precision:bf16,device:{device}}}"])
    assert seen == {(True, torch.bfloat16), (False, torch.bfloat16)}


def test_hooks_nest_in_config_order():
    add_parts(
        """
        @regkit.Hook.register
        class Say:
            def __init__(self, who: str): self.who = who
            def say(self, what): print(self.who + what, end=" ", file=open("said", "a"))
            def around(self, what):
                self.say("<" + what)
                try:
                    yield
                except ZeroDivisionError:
                    self.say("!" + what)
                else:
                    self.say(">" + what)
            def around_run(self, run): yield from self.around("run")
            def around_step(self, step): yield from self.around(str(step.number))
            def around_eval(self, step): yield from self.around("eval")
            def before_update(self, step):
                assert step.model.head.weight.grad is not None and step.loss > 0
                self.say("-update")
            def on_metrics(self, step, metrics): self.say("-metrics")
        """
    )
    hooks = "hooks={b:{_name_:say,who:B},a:{_name_:say,who:A}}"
    train(hooks, "trainer.steps=1")
    with pytest.raises(ZeroDivisionError):
        train(hooks, "hooks.fault.at={1:raise}")
    start = "B<run A<run B<1 A<1 B-update A-update "
    with open("said") as file:
        assert file.read() == (
            f"{start}A>1 B>1 B<eval A<eval A>eval B>eval B-metrics A-metrics A>run B>run "
            f"{start}A!1 B!1 A!run B!run "
        )


def test_requests():
    run = train(
        "hooks.fault.at={1:save,2:skip,3:stop}",
        "trainer={keep_last:9,checkpoint_every:2,log_every:1}",
    )
    assert (run.status, run.step) == ("finished", 3)
    assert column(run, "lr") == pytest.approx([0.01 / 3, 0.02 / 3, 0.01])
    one, two, three = (run.load_model(step).head.weight for step in (1, 2, 3))
    assert torch.equal(one, two) and not torch.equal(two, three)


def test_ema_does_not_take_the_test_of_the_best_step_for_raw_use(capsys):
    keys = "data.test=rows", "trainer.test_on=best", "trainer.keep_best_mode=max"
    assert train("hooks.ema=true", *keys).summary["tested_step"] == 5
    assert "raw weights" not in capsys.readouterr().err
