"""A batch that is cut gives the update of a hand-written loop over all of it, or is refused."""

import importlib.util
import shutil

import pytest
import torch
from support import (
    FIXTURES,
    add_parts,
    assert_same_run,
    cli,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit
from regkit.engine import split_check

SPEC = importlib.util.spec_from_file_location("reference_losses", FIXTURES / "losses.py")
losses = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(losses)
CUT = "trainer.micro_batch_size=4"


@pytest.fixture(autouse=True)
def _experiment():
    shutil.copy(FIXTURES / "losses.py", "parts.py")
    write(
        "exp.yaml",
        """
        data:
          train: parts.py:sequences
          val: {_name_: parts.py:sequences, seed: 1}
        model: {_name_: parts.py:net}
        optimizer: {_name_: sgd, lr: 0.1}
        trainer: {steps: 3, batch_size: 32, device: cpu, threads: 1}
        """,
    )


def task(name):
    return f"task=parts.py:{name}"


def assert_as_by_hand(run, loss):
    model = losses.net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss(model, losses.sequences().tensors).backward()
        optimizer.step()
    torch.testing.assert_close(weights(run), model.state_dict(), rtol=1e-4, atol=1e-5)
    if "val/loss" in run.summary:
        expected = loss(model, losses.sequences(seed=1).tensors).item()
        assert run.summary["val/loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("micro", [1, 4, 32])
@pytest.mark.parametrize(
    "name", ["plain", "tokens", "class_weights", "with_l2", "summed_fixed", "masked_fixed"]
)
def test_a_loss_that_splits_equals_the_whole_batchs(name, micro):
    run = train(task(name), f"trainer.micro_batch_size={micro}")
    assert_as_by_hand(run, getattr(losses, name.removesuffix("_fixed")))
    assert "could not be tested" not in run.log_file(0).read_text()


@pytest.mark.parametrize("micro", [1, 4])
@pytest.mark.parametrize(
    "name, fix",
    [
        ("summed", 'reduction="sum"'),
        ("masked", "weight=N"),
        ("tokens_and_l2", "weight=N"),
        ("contrastive", "whole_batch = True"),
        ("root", "whole_batch = True"),
    ],
)
def test_a_loss_that_does_not_split_is_refused_with_its_fix(name, fix, micro):
    with pytest.raises(regkit.UserError, match="depend on how the batch is cut") as caught:
        train(task(name), f"trainer.micro_batch_size={micro}", out="run")
    fixes = {'reduction="sum"', "weight=N", "whole_batch = True"}
    assert {each for each in fixes if each in str(caught.value)} == {fix}
    assert regkit.Run("run").step == 0
    assert resume("run", "trainer.loss_per_micro_batch=true").status == "finished"


@pytest.mark.parametrize(
    "options",
    [
        ["model.zero_head=true", CUT],
        ["model.zero_head=true", "trainer.micro_batch_size=1"],
        ["trainer.precision=bf16", CUT],
        ["trainer.precision=fp16", CUT],
        ["model.norm=true", "model.dropout=0.5", CUT],
    ],
)
def test_a_missing_weight_is_found_behind_equal_losses_rounding_and_dropout(options):
    with pytest.raises(regkit.UserError, match="weight=N"):
        train(task("masked"), *options)


def test_the_corrected_command_may_have_the_refused_runs_folder():
    with pytest.raises(regkit.UserError, match="reduction"):
        train(task("summed"), CUT, out="run")
    add_parts("def corrected(model, batch): return summed_fixed(model, batch)")
    assert_as_by_hand(train(task("corrected"), CUT, out="run"), losses.summed)
    with pytest.raises(regkit.UserError, match="a different experiment"):
        train(task("plain"), CUT, out="run")


def test_a_rare_class_is_among_the_trial_samples():
    add_parts("""
        def rare():
            inputs = sequences().tensors[0]
            return torch.utils.data.TensorDataset(inputs, (torch.arange(32) == 17).long())

        def halved(model, batch):
            return class_weights(model, batch) / 2
    """)
    with pytest.raises(regkit.UserError, match="weight=N"):
        train(task("halved"), "data.train=parts.py:rare", "trainer.micro_batch_size=2")


def test_a_term_that_begins_late_is_tested():
    add_parts("""
        def ramped(model, batch):
            return plain(model, batch) + regkit.progress().fraction * contrastive(model, batch)
    """)
    with pytest.raises(regkit.UserError, match="whole_batch"):
        train(task("ramped"), CUT)


LATER = """
    class Counting:
        def __init__(self):
            self.calls = 0

        def step(self, model, batch):
            self.calls += 1
            return plain(model, batch) + (self.calls > 4) * root(model, batch)

    def free_bits(model, batch):
        divergence = model(batch[0]).mean(1).square().mean(0)
        return plain(model, batch) + 0.01 * divergence.clamp(min=0.2).sum()

    def confident(model, batch, is_fixed=False):
        scores = model(batch[0]).mean(1)
        confidence, guess = scores.softmax(1).max(1)
        kept = confidence > 0.5
        own = F.cross_entropy(scores, guess, reduction="none") * kept / 100
        return plain(model, batch) + own.sum() / (len(own) if is_fixed else kept.sum().clamp(min=1))

    def confident_fixed(model, batch):
        return confident(model, batch, True)

    class ByRow:
        hidden = torch.zeros(1, 1, 1)

        def step(self, model, batch):
            scores = model(batch[0]) + self.hidden[: len(batch[0])]
            self.hidden = scores.detach() if model.training else self.hidden
            return F.cross_entropy(scores.mean(1), batch[1])
"""
LEARNING = CUT, "model.zero_head=true", "optimizer.lr=2", "trainer.steps=20", "data.val=null"


@pytest.mark.parametrize("name", ["free_bits", "confident"])
def test_a_term_that_has_no_effect_at_the_start_is_refused_later(name):
    add_parts(LATER)
    with pytest.raises(regkit.UserError, match=r"(?s)batch is cut.*after step"):
        train(task(name), *LEARNING)


@pytest.mark.parametrize("steps, refused_at", [(3, 3), (8, 2)])
def test_a_later_refusal_loses_nothing(steps, refused_at):
    add_parts(LATER)
    options = task("Counting"), CUT, f"trainer.steps={steps}", "trainer.log_every=1"
    with pytest.raises(regkit.UserError, match=f"after step {refused_at},"):
        train(*options, out="run")
    assert regkit.Run("run").read_record()["checkpoint"] == refused_at
    with pytest.raises(regkit.UserError, match=f"after step {refused_at},"):
        resume("run")
    meant = "trainer.loss_per_micro_batch=true"
    assert_same_run(resume("run", meant), train(*options, meant))


@pytest.mark.parametrize("name", ["confident_fixed", "ByRow", "Stateful"])
def test_later_trials_pass_a_correct_loss_and_leave_no_trace(name, monkeypatch):
    monkeypatch.setattr(split_check, "_SAMPLES_PER_RETEST", 1)
    options = task(name), CUT, "model.norm=true", "model.dropout=0.3", "data.val=null"
    add_parts(LATER)
    untested = train(*options, "trainer.loss_per_micro_batch=true")
    add_parts("# another version, so that its globals start anew")
    run = train(*options)
    assert_same_run(run, untested)
    if name != "Stateful":  # whose global no checkpoint holds
        assert_same_run(resume(resume(train(*options, "trainer.max_time=0s"))), untested)
    assert "trial" not in run.log_file(0).read_text()


HIDDEN_STATE = """
    import itertools

    class Hidden:
        not_checkpointed = ("calls", "extra")

        def __init__(self, kind: str):
            self.kind, self.calls, self.counts, self.seen = kind, 0, torch.zeros(1), {}
            self.large = numpy.zeros(2**23 + 1 if kind == "large" else 1)
            self.extra = itertools.count(1) if kind == "iterator" else None

        def step(self, model, batch):
            self.calls += len(batch[0])
            self.counts.numpy()[0] += len(batch[0])
            self.large[0] += len(batch[0])
            for key in range(300):
                self.seen.setdefault(key, []).append(1)
            drawn = next(self.extra) if self.extra else 0
            counts = self.calls, self.counts.sum(), self.large[0], len(self.seen[299]), drawn
            for number, count in enumerate(counts):
                regkit.log(f"count {number}", float(count))
            return plain(model, batch)

    def clusters():
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(4, (320,), generator=generator)
        rows = 3 * torch.eye(8)[labels] + 0.2 * torch.randn(320, 8, generator=generator)
        return torch.utils.data.TensorDataset(rows, labels)

    def cancelling(model, batch):
        return 1 - model(batch[0]).softmax(1).gather(1, batch[1][:, None]).mean()

    class Growing:
        calls = 0

        def step(self, model, batch):
            self.calls += 1
            assert self.calls < 9 or len(batch[0]) >= 4
            return plain(model, batch)
"""


@pytest.mark.parametrize("kind", ["plain", "iterator", "large"])
def test_trials_leave_no_trace_in_state_that_is_hard_to_see(kind):
    add_parts(HIDDEN_STATE)
    options = task("Hidden"), f"task.kind={kind}", CUT, "trainer.steps=8", "trainer.log_every=1"
    run = train(*options)
    assert_same_run(run, train(*options, "trainer.loss_per_micro_batch=true"))
    assert ("could not be tested" in run.log_file(0).read_text()) == (kind != "plain")


def test_a_loss_that_cancels_to_nearly_zero_passes_the_later_tests():
    add_parts(HIDDEN_STATE)
    options = task("cancelling"), "data.train=parts.py:clusters", "data.val=null"
    options += "model={_name_:torch.nn:Linear,in_features:8,out_features:4}", "optimizer=adam"
    options += "optimizer.lr=0.5", "trainer={steps:40,batch_size:320,micro_batch_size:160}"
    for seed in range(6):
        assert train(*options, f"seed={seed}").step == 40


def test_a_later_test_that_cannot_be_made_says_so():
    add_parts(HIDDEN_STATE)
    run = train(task("Growing"), CUT, "trainer.steps=8", "data.val=null")
    assert run.log_file(0).read_text().count("could not be tested on a cut batch after step") == 1


MASKS = """
    def on_mask(model, batch, mask):
        errors = (model(batch[0] * ~mask[..., None]) - batch[0][..., :3]).square().mean(2)
        return (errors * mask).sum() / mask.sum().clamp(min=1)

    def compared(model, batch):
        return on_mask(model, batch, torch.rand(batch[2].shape) < 0.5)

    def in_place(model, batch):
        return on_mask(model, batch, torch.empty(batch[2].shape).bernoulli_(0.5).bool())

    def masking():
        def collate(samples):
            batch = torch.utils.data.default_collate(samples)
            return *batch, torch.rand(batch[2].shape) < 0.5

        (dataset := sequences()).collate = collate
        return dataset

    def collated(model, batch):
        return on_mask(model, batch, batch[3])

    def with_weight(model, batch):
        mask = torch.bernoulli(torch.full(batch[2].shape, 0.5)).bool()
        return regkit.Output(on_mask(model, batch, mask), weight=mask.sum())

    def equally_many(model, batch):
        return on_mask(model, batch, torch.rand(batch[2].shape).argsort(1) < 3)

    def noisy_weights(model, batch):
        return plain(model, (batch[0] @ torch.rand(4, 4), batch[1]))

    def reordered(model, batch):
        order = batch[0][:, 0, 0].argsort()
        return plain(model, (batch[0][order] * torch.rand_like(batch[0]), batch[1][order]))
"""


@pytest.mark.parametrize("name, micro", [("compared", 1), ("collated", 4), ("in_place", 16)])
def test_a_mean_over_a_random_mask_needs_its_weight(name, micro):
    add_parts(MASKS)
    options = "model.dropout=0.3", "data.train=parts.py:masking"
    with pytest.raises(regkit.UserError, match="weight=N"):
        train(task(name), f"trainer.micro_batch_size={micro}", *options)


@pytest.mark.parametrize("name", ["with_weight", "equally_many", "noisy_weights", "reordered"])
def test_other_uniform_draws_pass(name):
    add_parts(MASKS)
    assert train(task(name), CUT).read_record()["splits_into"] == 4


@pytest.mark.parametrize("micro", [1, 2])
def test_a_term_that_no_micro_batch_is_large_enough_for_is_refused(micro):
    add_parts("""
        def on_three(model, batch):
            return plain(model, batch) + (contrastive(model, batch) if len(batch[0]) > 2 else 0)
    """)
    with pytest.raises(regkit.UserError, match="whole_batch"):
        train(task("on_three"), f"trainer.micro_batch_size={micro}", out="run")
    assert regkit.Run("run").step == 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "name", ["plain", "diffusion", "mixup", "numpy_noise", "SelfDistillation", "Stateful"]
)
def test_correct_losses_pass_and_the_trial_leaves_no_trace(name, precision):
    noisy = [] if name == "SelfDistillation" else ["model.norm=true", "model.dropout=0.3"]
    options = [task(name), CUT, f"trainer.precision={precision}", *noisy]
    runs = []
    for more in ([], ["trainer.loss_per_micro_batch=true"]):
        add_parts("# another version, so that its globals start anew")
        runs.append(train(*options, *more))
    assert runs[0].read_record()["splits_into"] == 4
    assert_same_run(*runs)


AWKWARD = """
    import functools

    def squeezed(model, batch, reduction="mean"):
        scores = model(batch[0])[:, 0, :1].squeeze()
        targets = batch[0][:, 0, 0].sigmoid()
        return F.binary_cross_entropy_with_logits(scores, targets, reduction=reduction)

    def squeezed_sum(model, batch):
        return squeezed(model, batch, "sum")

    def masked_at_random(model, batch):
        is_masked = torch.bernoulli((batch[2] >= 0) * 0.9).bool()
        return tokens(model, (batch[0], None, batch[2].clamp(min=0).where(is_masked, -100)))

    def padded_and_masked(model, batch):
        length = int((batch[2] >= 0).sum(1).max())
        return masked_at_random(model, (batch[0][:, :length], None, batch[2][:, :length]))

    def with_gradient_norm(model, batch):
        with torch.enable_grad():
            losses = [plain(model, pair) for pair in zip(batch[0].split(1), batch[1].split(1))]
            grads = [torch.autograd.grad(e, model[0].weight, create_graph=True)[0] for e in losses]
        return torch.stack([each.square().sum() for each in grads]).mean()

    @functools.cache
    def features():
        return torch.randn(4, generator=torch.Generator().manual_seed(0))

    def cached(model, batch, calls=[]):
        calls.append(1)
        return plain(model, (batch[0] * features() * len(calls) ** 0.1, batch[1]))

    def summed_inside(model, batch):
        return plain(model, batch) + model[0](batch[0]).square().sum()

    def deviation(model, batch):
        return model(batch[0]).std(0).mean()

    def behind_zeros(model, batch):
        return plain(model, batch) + model(batch[0]).square().sum()

    def noisy_sum(model, batch):
        noise = torch.tensor(numpy.random.normal(0, 3, batch[0].shape), dtype=torch.float32)
        return summed(model, (batch[0] + noise, batch[1]))

    def cropped(model, batch):
        starts = [random.randrange(3) for _ in batch[0]]
        crops = torch.stack([each[n : n + 4] for each, n in zip(batch[0], starts)])
        return contrastive(model, [crops])

    def on_some(model, batch):
        chosen = batch[1] == 0
        return F.mse_loss(model(batch[0])[chosen], batch[0][chosen][..., :3])

    def on_equal_pairs(model, batch):
        codes, inputs = model(batch[0]).mean(1), batch[0].flatten(1)
        are_equal = (inputs[:, None] == inputs).all(2) & ~torch.eye(len(inputs), dtype=torch.bool)
        return plain(model, batch) + (codes @ codes.T * are_equal).sum() / len(codes)

    compiled = torch.compile(tokens, backend="eager")

    def calls_compiled(model, batch):
        return compiled(model, batch)
"""


@pytest.mark.parametrize(
    "name, micro",
    [
        *(("rejection", 4), ("squeezed", 4), ("padded_and_masked", 4)),
        *(("with_gradient_norm", 1), ("cached", 4)),
    ],
)
def test_an_awkward_but_correct_loss_is_tested_and_passes(name, micro):
    options, runs = (task(name), f"trainer.micro_batch_size={micro}"), []
    for more in ([], ["trainer.loss_per_micro_batch=true"]):
        add_parts(AWKWARD)
        runs.append(train(*options, *more))
    assert runs[0].read_record()["splits_into"] == micro
    assert_same_run(*runs)


@pytest.mark.parametrize(
    "name, options",
    [
        ("squeezed_sum", [CUT]),
        ("summed_inside", ["trainer.micro_batch_size=1"]),
        ("deviation", ["trainer.micro_batch_size=2"]),
        ("behind_zeros", [CUT, "model.zero_head=true"]),
        ("noisy_sum", [CUT]),
        *((name, [CUT]) for name in ("cropped", "on_some", "on_equal_pairs")),
        ("calls_compiled", [CUT]),
    ],
)
def test_an_awkward_loss_that_does_not_split_is_refused(name, options):
    add_parts(AWKWARD)
    with pytest.raises(regkit.UserError, match="depend on how the batch is cut"):
        train(task(name), *options)


def test_a_trial_holds_no_more_samples_than_a_micro_batch():
    add_parts("""
        def small(model, batch):
            with open("sizes", "a") as file:
                file.write(f"{len(batch[0])} ")
            return plain(model, batch)
    """)
    train(task("small"), CUT)
    with open("sizes") as file:
        assert set(file.read().split()) == {"1", "2", "3", "4"}


def test_a_streams_loss_is_tested_without_using_it_up():
    add_parts("""
        class Once(torch.utils.data.IterableDataset):
            def __init__(self):
                self.position = 0

            def __iter__(self):
                while True:
                    self.position += 1
                    yield sequences()[self.position % 32]
    """)
    with pytest.raises(regkit.UserError, match='reduction="sum"'):
        train(task("summed"), CUT, "data.train=parts.py:Once")
    options = task("plain"), "data.train=parts.py:Once", "trainer.batch_size=8", CUT
    assert_same_run(train(*options), train(*options, "trainer.loss_per_micro_batch=true"))


def test_mixup_in_collate_is_no_fault_and_hides_none():
    add_parts("""
        def mixed():
            def mix(samples):
                inputs, *labels = torch.utils.data.default_collate(samples)
                return inputs.lerp(inputs.roll(1, 0), torch.rand(())), *labels

            (dataset := sequences()).collate = mix
            return dataset
    """)
    options = "data.train=parts.py:mixed", CUT
    assert train(task("plain"), *options).read_record()["splits_into"] == 4
    with pytest.raises(regkit.UserError, match="weight=N"):
        train(task("masked"), *options)


def test_a_function_that_is_imported_during_a_trial_is_the_real_one_afterwards():
    write("late.py", "from random import uniform")
    add_parts("""
        def late(model, batch):
            from . import late

            with open("drawn", "a") as file:
                file.write(f"{late.uniform(0, 1)} ")
            return plain(model, batch)
    """)
    train(task("late"), CUT, "data.val=null")
    with open("drawn") as file:
        assert len(set(file.read().split())) > 24


def test_a_stream_that_deletes_its_files_loses_none_to_the_trial():
    add_parts("""
        import pathlib

        class Spool(torch.utils.data.IterableDataset):
            def __iter__(self):
                for number in range(32):
                    pathlib.Path(f"spool/{number}").unlink()
                    yield sequences()[number]
    """)
    for number in range(32):
        write(f"spool/{number}", "")
    run = train(task("plain"), CUT, "data.train=parts.py:Spool", "trainer.steps=1")
    assert "could not be tested" in run.log_file(0).read_text()


def test_a_collective_that_does_not_reach_the_loss_does_not_spare_it_the_test():
    add_parts("""
        def counting(model, batch):
            regkit.log("samples", sum(regkit.dist.gather(len(batch[0]))))
            return summed(model, batch)
    """)
    output = cli("run", "exp.yaml", task("counting"), "launcher.processes=2", expect=2)
    assert 'reduction="sum"' in output


def test_causal_lm_does_not_predict_from_padding_on_the_left():
    add_parts("""
        class Texts(list):
            def __init__(self):
                super().__init__(torch.arange(n, 2 * n + 2) % 9 for n in range(32))

            def collate(self, rows):
                pad = torch.nn.utils.rnn.pad_sequence
                masks = [torch.ones_like(each) for each in rows]
                tokens, mask = (pad(each, True, 0, "left") for each in (rows, masks))
                return {"input_ids": tokens, "attention_mask": mask}

        class Bigrams(nn.Embedding):
            def __init__(self):
                super().__init__(9, 9)

            def forward(self, tokens, attention_mask):
                return super().forward(tokens)
    """)
    options = "task=causal-lm", "model=parts.py:Bigrams", "data.train=parts.py:Texts"
    runs = [train(*options, "data.val=null", *more) for more in ([], [CUT])]
    torch.testing.assert_close(*map(weights, runs))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_keep_their_checkpoint_at_a_later_refusal(strategy):
    add_parts(LATER)
    options = task("Counting"), "launcher.processes=2", f"trainer.strategy={strategy}"
    output = cli("run", "exp.yaml", *options, "trainer.steps=20", "--out", "run", expect=1)
    assert "after step 5," in " ".join(output.split())
    assert regkit.Run("run").read_record()["checkpoint"] == 5


def test_a_run_that_resumes_on_more_processes_is_tested_then():
    run = train(task("summed"))
    output = cli("resume", run.dir, "trainer.steps=4", "launcher.processes=2", expect=1)
    assert 'reduction="sum"' in output
    assert resume(run, "trainer.steps=4", "launcher.processes=1").step == 4


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_with_a_task_that_gathers_equal_one_process(strategy):
    options = "launcher.processes=2", f"trainer.strategy={strategy}"
    output = cli("run", "exp.yaml", task("ContrastiveAlone"), *options, expect=2)
    assert "gather_tensor" in output
    assert_as_by_hand(train_by_cli(task("ContrastiveFixed"), *options), losses.contrastive)
    assert_as_by_hand(train_by_cli(task("tokens"), CUT, *options), losses.tokens)


def test_classification_weighs_the_classes_in_the_loss_alone():
    add_parts("""
        def pairs(seed: int = 0):
            inputs, classes, _ = sequences(seed=seed).tensors
            return torch.utils.data.TensorDataset(inputs[:, 0], classes)
    """)
    data = "data.train=parts.py:pairs", "data.val={_name_:parts.py:pairs,seed:1}"
    run = train("task=classification", "task.class_weights=[1,7,0.5]", CUT, *data)
    criterion = torch.nn.CrossEntropyLoss(losses.CLASS_WEIGHTS)
    assert_as_by_hand(run, lambda model, batch: criterion(model(batch[0][:, 0]), batch[1]))
    (model := losses.net()).load_state_dict(weights(run))
    inputs, classes, _ = losses.sequences(seed=1).tensors
    hits = model(inputs[:, 0]).argmax(1) == classes
    assert run.summary["val/accuracy"] == pytest.approx(hits.float().mean().item())
    with pytest.raises(regkit.UserError, match="has 2 weights, and the model scores 3"):
        train("task=classification", "task.class_weights=[1,7]", *data)


def job(body):
    lines = "".join(f"\n                {line}" for line in body.splitlines())
    add_parts(f"""
        def job(loop, model, optimizer, data):
            def l2():
                return 0.1 * sum(p.square().sum() for p in model.parameters())
            steps = 0
            for step in loop.steps({{"model": model, "optimizer": optimizer}}):
                steps += 1{lines}
                step.update(optimizer)
            return {{"steps": steps}}
    """)
    return "job=parts.py:job"


ADDING_UP = {
    "twice": "for b in step:\n    step.backward(plain(model, b))\n    step.backward(l2())",
    "passes": "for b in step: step.backward(plain(model, b))\nfor b in step: step.backward(l2())",
    "once": "step.backward(torch.stack([with_l2(model, b) for b in step]).mean())",
    "after": "for b in step: step.backward(plain(model, b))\nstep.backward(l2())",
    "before": "step.backward(l2())\nfor b in step: step.backward(plain(model, b))",
}


@pytest.mark.parametrize("micro", [4, 32])
@pytest.mark.parametrize("way", ADDING_UP)
def test_a_jobs_backward_passes_add_up(way, micro):
    run = train(job(ADDING_UP[way]), f"trainer.micro_batch_size={micro}", "trainer.log_every=1")
    assert_as_by_hand(run, losses.with_l2)
    first = losses.with_l2(losses.net(), losses.sequences().tensors).item()
    assert run.metrics[0]["train/loss"] == pytest.approx(first)
    assert run.summary["steps"] == 3


@pytest.mark.parametrize(
    "option", ["trainer.exact=true", "trainer.strategy=fsdp", "trainer.strategy=accelerate"]
)
def test_two_losses_add_up_on_two_ranks_and_in_the_log(option):
    body = "for b in step:\n    step.backward(plain(model, b))\n    step.backward(plain(model, b))"
    run = train_by_cli(job(body), CUT, "launcher.processes=2", "trainer.log_every=1", option)
    assert_as_by_hand(run, lambda model, batch: 2 * losses.plain(model, batch))
    first = 2 * losses.plain(losses.net(), losses.sequences().tensors).item()
    assert run.metrics[0]["train/loss"] == pytest.approx(first)


@pytest.mark.parametrize(
    "body, cause",
    [
        ("for b in step: step.backward(summed(model, b))", 'reduction="sum"'),
        ("for i, b in enumerate(step): step.backward(contrastive(model, b))", "whole_batch"),
        (
            "for b in step:\n    step.backward(plain(model, b))\n    step.update(optimizer)",
            "Move it below",
        ),
        ("for b in step:\n    step.backward(plain(model, b))\n    break", "let that loop finish"),
        (
            "any(step.backward(l2()) is None for _ in step)\n" + ADDING_UP["twice"],
            "let that loop finish",
        ),
        ("step.backward(sum(plain(model, b) for b in step))", "for each of them"),
        ("step.backward(plain(model, next(iter(step))))", "let that loop finish"),
        (
            "for b in step: step.backward((plain if step.number % 3 else summed)(model, b))",
            'reduction="sum"',
        ),
        ("for b in list(step): step.backward(plain(model, b))", "inside"),
    ],
)
def test_a_job_whose_update_would_follow_the_cut_is_refused(body, cause):
    with pytest.raises(regkit.UserError, match=cause):
        train(job(body), CUT)


def test_an_exact_job_may_not_leave_the_loop_in_its_last_micro_batch():
    body = "for b in step:\n    step.backward(plain(model, b))\n    break"
    assert_as_by_hand(train(job(body)), losses.plain)
    with pytest.raises(regkit.UserError, match="let that loop finish"):
        train(job(body), "trainer.exact=true", "trainer.micro_batch_size=32")


def test_a_job_may_join_its_micro_batches():
    body = "step.backward(contrastive(model, [torch.cat([b[0] for b in step])]))"
    assert_as_by_hand(train(job(body), CUT), losses.contrastive)


def test_the_rehearsal_of_a_job_leaves_no_trace(capsys):
    add_parts("""
        RNG, SHARED = numpy.random.default_rng(0), net()

        def drawn():
            return sequences(seed=int(RNG.integers(100)))

        def shared():
            return SHARED

        def job(loop, model, optimizer, data, run):
            (run.dir / "samples").mkdir()
            print("the job begins")
            data.train.tensors[0].numpy()[:] *= 2
            model[0].weight.data *= 2
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for batch in step:
                    CALLS.append(1)
                    step.backward(plain(model, batch) * len(CALLS) ** 0.01)
                step.update(optimizer)
    """)
    options = "job=parts.py:job", "data.train=parts.py:drawn", "model=parts.py:shared", CUT
    run = train(*options)
    assert capsys.readouterr().out.count("the job begins") == 1
    add_parts("# another version, so that its globals start anew")
    assert run.read_record()["splits_into"] == 4
    assert_same_run(run, train(*options, "trainer.loss_per_micro_batch=true"))


def test_a_job_that_cannot_be_tested_is_rehearsed_only_once():
    add_parts("""
        def job(loop, model, optimizer):
            with open("calls", "a") as file:
                file.write("call ")
            model.numbers = iter(())
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for batch in step:
                    step.backward(plain(model, batch))
                step.update(optimizer)
    """)
    run = train("job=parts.py:job", CUT)
    assert "would use up" in run.log_file(0).read_text()
    with open("calls") as file:
        assert file.read() == "call call "


def test_ranks_without_data_have_to_draw_their_own_numbers():
    add_parts("""
        def rollouts(loop, model, optimizer, draws: str):
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                inputs = torch.ones(2, 4) if draws == "never" else torch.randn(2, 4)
                for _ in step if draws in ("inside", "above") else [None]:
                    inputs = torch.randn(2, 4) if draws == "inside" else inputs
                    step.backward(model(inputs).square().mean())
                step.update(optimizer)
    """)
    options = "job=parts.py:rollouts", "data.train=null", "data.val=null", "launcher.processes=2"
    for draws in ("outside", "above"):
        output = cli("run", "exp.yaml", *options, f"job.draws={draws}", expect=1)
        assert "inside `for _ in step:`" in output
    for draws in ("inside", "never"):
        assert train_by_cli(*options, f"job.draws={draws}").status == "finished"


@pytest.mark.parametrize("option", ["trainer.strategy=ddp", "trainer.strategy=fsdp"])
def test_state_carried_through_an_evaluation_sees_the_batches_in_order(option):
    add_parts("""
        class Carry:
            hidden = 0

            def around_pass(self, name):
                self.hidden = 0
                yield

            def step(self, model, batch):
                loss = plain(model, batch)
                if not model.training:
                    loss = self.hidden = loss + self.hidden / 2
                return loss

            def predict(self, model, batch):
                self.hidden = model(batch[0]).mean((1, 2)) + self.hidden / 2
                return self.hidden
    """)
    options = task("Carry"), "trainer.batch_size=8", "trainer.eval_every=2"
    one, two = train(*options), train_by_cli(*options, "launcher.processes=2", option)
    assert two.summary["val/loss"] == pytest.approx(one.summary["val/loss"], rel=1e-5)
    for processes in (1, 2):
        cli("predict", two.dir, f"launcher.processes={processes}", "--out", f"{processes}.csv")
    with open("1.csv") as one, open("2.csv") as two:
        assert one.read() == two.read()


def test_carried_state_of_a_fixed_size_that_reaches_only_a_metric_is_found():
    add_parts("""
        import torchmetrics

        class Carry:
            def __init__(self):
                self.hidden, self.mean = torch.zeros(8), torchmetrics.MeanMetric()

            def step(self, model, batch):
                if model.training:
                    return plain(model, batch)
                self.hidden = model(batch[0]).mean((1, 2)) + self.hidden / 2
                self.mean.update(self.hidden)
                return regkit.Output(torch.zeros(()), metrics={"hidden": self.mean})
    """)
    options = task("Carry"), "trainer.batch_size=8"
    one, two = train(*options), train_by_cli(*options, "launcher.processes=2")
    assert two.summary["val/hidden"] == pytest.approx(one.summary["val/hidden"], rel=1e-5)


def test_verify_compares_with_the_uncut_batch():
    add_parts("""
        class Detached(ContrastiveFixed):
            def step(self, model, batch):
                first, second = model(batch[0][:, :3]).mean(1), model(batch[0][:, 3:]).mean(1)
                total = first.detach().sum(0)
                regkit.dist.reduce_tensors([total])
                return (first * second * total).sum()
    """)
    output = cli("verify", "exp.yaml", task("Detached"), "--steps", "2", expect=1)
    assert "first at step 1: the gradient, by 50%" in " ".join(output.split())


def test_the_rounding_of_the_cpus_layer_norm_in_bf16_is_not_blamed_on_the_loss():
    """Its backward pass sums the rows in bf16, and so hardly counts any after the 256th."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1)
    run = regkit.run(
        {
            "model": torch.nn.Sequential(*layers),
            "data": {"train": torch.utils.data.TensorDataset(torch.randn(8, 1000, 4))},
            "task": lambda model, batch: (model(batch[0]) - 3).square().mean(),
            "trainer": {"steps": 1, "batch_size": 8, "micro_batch_size": 4, "precision": "bf16"}
            | {"device": "cpu"},
        }
    )
    assert run.read_record()["splits_into"] == 4


SEVERAL_BATCHES = "data.val.size=80"


def test_a_masked_mean_is_refused_if_only_its_evaluation_is_cut():
    with pytest.raises(regkit.UserError, match=r"(?s)loss of an evaluation .* weight=N"):
        train(task("masked"), SEVERAL_BATCHES)
    expected = losses.masked(losses.net(), losses.sequences(80, seed=1).tensors).item()
    fixed = train(task("masked_fixed"), SEVERAL_BATCHES, "optimizer.lr=0")
    assert fixed.summary["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert_as_by_hand(train(task("masked")), losses.masked)  # one batch holds it all


@pytest.mark.parametrize("name", ["contrastive", "root", "summed", "diffusion", "mixup", "tokens"])
def test_other_losses_are_evaluated_batch_by_batch_as_in_any_loop(name):
    run = train(task(name), SEVERAL_BATCHES)
    assert run.status == "finished" and "WARNING" not in run.log_file(0).read_text()


@pytest.mark.parametrize("cut", [[], [CUT]])
def test_a_score_that_is_not_a_mean_is_refused(cut):
    add_parts("""
        def summed_parts(model, batch):
            loss = summed(model, batch)
            return regkit.Output(loss, reduction="sum", metrics={"class_loss": loss})

        def scored(model, batch, name: str = "rmse", power: float = 0.5):
            loss = F.mse_loss(model(batch[0]), batch[0][..., :3])
            return regkit.Output(loss, metrics={} if model.training else {name: loss**power})
    """)
    with pytest.raises(regkit.UserError, match="'rmse' would be wrong"):
        train(task("scored"), SEVERAL_BATCHES, *cut)
    assert train(task("scored"), SEVERAL_BATCHES, *cut, "task.name=batch_rmse").step == 3
    assert train(task("summed_parts"), SEVERAL_BATCHES, *cut).step == 3
    mean = train(task("scored"), SEVERAL_BATCHES, *cut, "task.name=mse", "task.power=1").summary
    assert mean["val/mse"] == pytest.approx(mean["val/loss"])
