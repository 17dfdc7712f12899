"""`trainer.batch_tokens`: what its steps hold, and that they train as a hand-written loop does."""

import json
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import (
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit
from regkit.engine.data.token_batches import TokenBatches
from regkit.kinds.schema import TrainerConfig

PARTS = """
import json
import torch, torchmetrics
from torch import nn
from torch.nn import functional
import regkit

@regkit.Dataset.register
class Ragged:
    def __init__(self, count: int = 120, longest: int = 90):
        generator = torch.Generator().manual_seed(count)
        self.lengths = torch.randint(3, longest + 1, [count], generator=generator).tolist()
        self.rows = [torch.randint(1, 20, [n], generator=generator) for n in self.lengths]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def collate(self, samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

@regkit.Model.register
def bigram(dropout: float = 0.0):
    return nn.Sequential(nn.Embedding(20, 8), nn.Dropout(dropout), nn.Linear(8, 20))

@regkit.Task.register
class Next:
    def __init__(self, budget: int = 10**6, sums: bool = False, bad: int = 0):
        self.budget, self.sums, self.bad = budget, sums, bad
        self.seen = torchmetrics.SumMetric()

    def step(self, model, batch):
        assert batch.numel() <= self.budget
        logits, labels = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
        loss = functional.cross_entropy(logits, labels, ignore_index=0, reduction="sum")
        if self.bad == regkit.progress().step and model.training:
            loss = loss * float("nan")
        self.seen.update(len(batch))
        if self.sums:
            return regkit.Output(loss / 1000, reduction="sum")
        count = (labels != 0).sum()
        return regkit.Output(loss / count, weight=count, metrics={"seen": self.seen})

    def predict(self, model, batch):
        assert batch.numel() <= self.budget
        return {"length": (batch != 0).sum(1)}

@regkit.Hook.register
class Note:
    def around_step(self, step):
        yield
        if regkit.dist.is_main():
            with open("steps.jsonl", "a") as file:
                print(json.dumps(list(step.indices)), file=file)

@regkit.Hook.register
class Pause:
    def around_step(self, step):
        yield
        if step.number == 7:
            import os, signal
            os.kill(os.getpid(), signal.SIGUSR1)
"""
EXPERIMENT = """
plugins: [parts.py]
data: {train: Ragged, val: {_name_: Ragged, count: 31}}
model: bigram
task: Next
optimizer: {_name_: sgd, lr: 0.5}
trainer: {epochs: 2, batch_size: null, batch_tokens: 500, log_every: 1, device: cpu, threads: 1}
"""
CUT = "trainer.micro_batch_tokens=100", "task.budget=100"  # one or two samples in most


@pytest.fixture(autouse=True)
def _project():
    write("parts.py", PARTS)
    write("exp.yaml", EXPERIMENT)


class Lengths(list):
    lengths = property(list)


def batches_of(lengths, tokens, micro=None, seed=0):
    trainer = TrainerConfig(batch_tokens=tokens, micro_batch_tokens=micro)
    return TokenBatches(Lengths(lengths), trainer, seed)


def epoch_of(batches, number):
    count = batches.steps_per_epoch
    return [batches.indices(step) for step in range(number * count, (number + 1) * count)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=300), st.data())
def test_each_epoch_has_each_sample_once_and_keeps_both_budgets(lengths, data):
    micro = data.draw(st.integers(max(1, *lengths), 400))
    tokens, processes = data.draw(st.integers(micro, 2000)), data.draw(st.integers(1, 4))
    batches = batches_of(lengths, tokens, micro)
    steps = epoch_of(batches, data.draw(st.integers(0, 5)))
    assert sorted(each for step in steps for each in step) == list(range(len(lengths)))
    if min(map(len, steps)) < processes:
        with pytest.raises(regkit.UserError, match="not one for each"):
            batches.usual_layout(processes, False, False)
        return
    for step in steps:
        layout = batches.cut(step, batches.usual_layout(processes, False, False))
        parts = [step[layout.part(each)] for each in range(layout.count)]
        assert [each for part in parts for each in part] == step
        assert len(step) * max(lengths[each] for each in step) <= tokens
        assert all(len(part) * max(lengths[each] for each in part) <= micro for part in parts)
        assert layout.count % processes == 0 or layout.count == len(step) > processes


@pytest.mark.parametrize("longest", [90, 100_000])
def test_steps_are_full_and_even_with_little_padding_and_differ_by_epoch_and_seed(longest):
    lengths = numpy.random.default_rng(0).integers(3, longest + 1, 4000)
    batches = batches_of(lengths, tokens := 40 * longest)
    steps = epoch_of(batches, 0)
    assert lengths.sum() > 0.9 * sum(len(each) * lengths[each].max() for each in steps)
    assert lengths.sum() > 0.85 * tokens * len(steps)
    for other in (epoch_of(batches, 1), epoch_of(batches_of(lengths, tokens, seed=1), 0)):
        assert len({*map(frozenset, steps)} & {*map(frozenset, other)}) < len(steps) / 10
    assert epoch_of(batches_of(lengths, tokens, micro=longest), 0) == steps
    for step in steps:
        layout = batches.cut(step, batches.usual_layout(4, False, False))
        work = [len(step[p]) * lengths[step[p]].max() for p in map(layout.part, range(4))]
        assert max(work) < 1.2 * sum(work) / 4


def by_hand(start, sums=False):
    """Train on the steps that the hook Note has seen, with one sample in each forward pass."""
    model, data = start.load_model().train(), regkit.Dataset.get_value_from_registry("Ragged")

    def loss_of(rows):
        losses = [
            torch.nn.functional.cross_entropy(model(row[:-1]), row[1:], reduction="sum")
            for row in rows
        ]
        return sum(losses) / (1000 if sums else sum(len(row) - 1 for row in rows))

    steps = [json.loads(line) for line in Path("steps.jsonl").read_text().splitlines()]
    optimizer, rows, losses = torch.optim.SGD(model.parameters(), 0.5), data().rows, []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss := loss_of([rows[each] for each in step]))
        loss.backward()
        optimizer.step()
    return model, [each.item() for each in losses], loss_of(data(31).rows).item(), steps


@pytest.mark.parametrize(
    "overrides",
    [
        ["task.budget=500"],
        [*CUT, "task.sums=true"],
        ["launcher.processes=2"],
        [*CUT, "launcher.processes=2"],
        [*CUT, "launcher.processes=2", "trainer.strategy=fsdp"],
    ],
    ids=" ".join,
)
def test_it_trains_and_evaluates_as_a_hand_written_loop(overrides):
    run = train_by_cli("hooks.Note=true", *overrides)
    sums = "task.sums=true" in overrides
    model, losses, val_loss, steps = by_hand(train("trainer.steps=0"), sums)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=1e-5, rtol=0)
    assert column(run, "train/loss") == pytest.approx(losses, rel=1e-4)
    assert run.summary["val/loss"] == pytest.approx(val_loss / (31 if sums else 1), rel=1e-4)
    assert sorted(each for step in steps for each in step) == sorted([*range(120)] * 2)
    assert [row["epoch"] for row in run.metrics if "val/loss" in row] == [1, 2]
    if not sums:
        assert column(run, "train/seen") == list(map(len, steps))
        assert run.summary["val/seen"] == 31


def test_the_bits_hold_through_a_stop_with_workers_and_under_exact_on_three_processes():
    exact = *CUT, "trainer.exact=true", "model.dropout=0.2"
    whole = train(*exact, "scheduler=cosine")
    cli(
        "run",
        "exp.yaml",
        *exact,
        "scheduler=cosine",
        "hooks.Pause=true",
        "--out",
        "cut",
        expect=138,
    )
    assert regkit.Run("cut").step == 7
    cli("resume", "cut", "launcher.processes=3", "trainer.workers=1")
    assert_same_run(whole, "cut")


def test_an_extension_a_fork_and_a_length_in_tokens_go_on_in_the_same_steps():
    longer, short = train("trainer.epochs=3"), train("trainer.epochs=1", out="short")
    tokens = sum(regkit.Dataset.get_value_from_registry("Ragged")().lengths)
    assert train(f"trainer.tokens={3 * tokens - 100}").step == longer.step == 3 * short.step
    cli("fork", "short", "trainer.epochs=3", "--out", "fork")
    assert_same_weights(longer, "fork")
    said = cli("fork", "short", "trainer.batch_tokens=1000", "--out", "larger")
    assert "the count of epochs" in said and regkit.Run("larger").metrics[-1]["epoch"] == 1
    with pytest.raises(regkit.UserError, match="counted in batches"):
        resume(short, "trainer.epochs=3", "trainer.batch_tokens=600")
    assert_same_weights(longer, resume(short, "trainer.epochs=3"))


def test_a_loss_after_the_loop_is_refused_where_fsdp_would_repeat_a_batch():
    job = """
@regkit.Job.register
def late(loop, model, data, task, optimizer):
    for step in loop.steps({"model": model, "optimizer": optimizer}):
        step.backward(sum(task.step(model, batch).loss for batch in step))
        step.update(optimizer)
"""
    write("parts.py", PARTS + job)
    keys = "job=late", "trainer.strategy=fsdp", "trainer.loss_per_micro_batch=true"
    assert "some repeat" in cli("run", "exp.yaml", *CUT, *keys, "launcher.processes=2", expect=1)


def test_predictions_keep_the_order_and_the_budget():
    run = train(*CUT, "trainer.steps=2")
    data = regkit.Dataset.get_value_from_registry("Ragged")(31)
    assert run.predict(data)["length"].tolist() == data.lengths


@pytest.mark.slow
def test_the_tools_take_it():
    assert "up to 500 tokens" in cli("check", "exp.yaml", *CUT, "--build")
    assert "differs" not in cli("verify", "exp.yaml", *CUT, "model.dropout=0.2", "--steps", "3")


def test_a_replay_cuts_the_step_as_its_two_processes_did():
    run = train_by_cli("task.bad=3", "hooks.nan-guard=true", "launcher.processes=2", expect=1)
    message = run.read_record()["attempts"][-1]["ended"]["message"]
    places = [line.partition(": ")[0] for line in message.splitlines() if "samples" in line]
    said = cli("replay", run.dir, expect=1)
    assert len(places) == 2 and all(each in said for each in places)


def test_other_lengths_are_refused_at_a_resume():
    train("trainer.steps=2", out="run")
    write("parts.py", PARTS.replace("self.rows = ", "self.lengths.reverse(); self.rows = "))
    with pytest.raises(regkit.UserError, match=r"`lengths` of data\.train have changed"):
        resume("run", "trainer.steps=4", current_code=True)


MIXED = "data.train={_name_: mixture, datasets: [Ragged, Ragged], weights: [2, 3]}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.micro_batch_tokens=80", r"has 89 tokens, and trainer\.micro_batch_tokens is 80"),
        ("trainer.batch_tokens=80", r"has 89 tokens, and trainer\.batch_tokens is 80"),
        (MIXED, "epochs have other samples"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_the_first_step(override, message):
    with pytest.raises(regkit.UserError, match=message):
        train(override, "hooks.Note=true")
    assert not Path("steps.jsonl").exists()


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["trainer.batch_size=8"], "trainer.batch_size"),
        (["trainer.micro_batch_size=8"], "trainer.micro_batch_size"),
        (["trainer.batch_tokens=null"], "trainer.batch_size"),
        (["trainer.batch_tokens=null", CUT[0]], "trainer.micro_batch_tokens"),
        (["data.sampler=bucketed"], "data.sampler"),
        (["trainer.exact=true"], "trainer.exact"),
        (["trainer.strategy=accelerate"], "trainer.batch_tokens"),
    ],
)
def test_the_check_refuses_keys_that_would_be_ignored(overrides, key):
    assert list(mistakes(*overrides)) == [key]
