"""`trainer.exact`: the same bits on any number of processes, and the right ones."""

import re
from pathlib import Path

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    train,
    train_by_cli,
    weights,
)

import regkit
from regkit.weights.packing import Packed

pytestmark = pytest.mark.usefixtures("project")
EXACT = "trainer.exact=true", "trainer.micro_batch_size=2", "trainer.batch_size=16"
PER_MICRO_BATCH = "trainer.loss_per_micro_batch=true"  # for code that branches on a batch

PARTS = """
    import torchmetrics

    @regkit.Model.register
    class Branching(TinyNet):
        '''Some micro-batches use `rare`, none `never`, and `twice` runs two times.'''
        def __init__(self, classes: int = 3, dropout: float = 0.3, real: bool = False):
            super().__init__(16, classes, dropout)
            self.rare, self.never = nn.Linear(16, 16), nn.Linear(2, 2)
            self.twice, self.plain_mean = nn.BatchNorm1d(16), nn.BatchNorm1d(4, momentum=None)
            self.phase = nn.Parameter(torch.ones(3, dtype=None if real else torch.cfloat))
            self.sometimes = nn.BatchNorm1d(16, momentum=0.3)
            self.one, self.other = nn.Parameter(torch.zeros(16)), nn.Parameter(torch.zeros(16))

        def forward(self, rows):
            hidden = self.twice(self.twice(self.body(self.plain_mean(rows))).tanh())
            hidden = hidden + (self.one[None] + self.other[None])  # their gradients are one tensor
            if rows[0, 0] > 0.8:
                hidden = hidden + self.sometimes(self.rare(hidden))
            return self.head(hidden) * (self.phase * (1 + 2j)).abs()

    @regkit.Task.register
    class Uneven:
        trains = ("scale",)

        def __init__(self):
            self.scale = nn.Parameter(torch.ones(()))
            self.teacher = nn.BatchNorm1d(4).requires_grad_(False)
            self.error = torchmetrics.MeanSquaredError()
            self.pearson = torchmetrics.PearsonCorrCoef()
            self.seldom = torchmetrics.SumMetric()

        def step(self, model, batch):
            rows, labels = batch
            self.teacher.train(model.training)
            logits = model(rows + 0.1 * self.teacher(rows)).float() * self.scale
            losses = nn.functional.cross_entropy(logits, labels, reduction="none")
            self.error(logits[:, 0], rows[:, 0])
            self.pearson.update(logits[:, 1].detach(), rows[:, 1])
            regkit.log("spread", logits.std())
            if labels.sum() == 4:
                regkit.log("seen", f"{rows[0, 0]}")
            metrics = {"error": self.error, "pearson": self.pearson}
            if regkit.progress().step < 4 and model.training and rows[0, 0] > 0.8:
                self.seldom.update(rows[0, 0])
                metrics["seldom"] = self.seldom
            return regkit.Output(losses[labels > 0].mean(), (labels > 0).sum(), metrics)

    @regkit.Dataset.register
    class Logging(Rows):
        def __getitem__(self, index):
            regkit.log("loaded", index**0.5)
            return super().__getitem__(index)

    @regkit.Sampler.register
    class InOrder:
        def indices(self, step):
            return range(16 * step, 16 * step + 16)

    @regkit.Hook.register
    class Reporting:
        def before_update(self, step):
            regkit.log("on all ranks", step.loss * 0.3)
            if regkit.dist.is_main():
                regkit.log("on the main rank", step.loss * 0.7)
            if step.number == 6:
                step.skip()
"""
DEMANDING = (
    *EXACT,
    *(
        "model={_name_:branching}",
        "task=uneven",
        "data.train=logging",
        "data.val={_name_:logging,size:37}",
    ),
    *("trainer.clip_grad_norm=0.5", "trainer.steps=14", "hooks.reporting=true", "hooks.ema=true"),
    "hooks.tensor-stats={activations:head,gradients:head,stats:[mean,l2]}",
)


def assert_same_files(one, other):
    assert_same_run(one, other)
    assert one.metrics_file.read_bytes() == other.metrics_file.read_bytes()
    states = [
        sorted(run.checkpoints_dir.iterdir())[-1] / "state.safetensors" for run in (one, other)
    ]
    saved = [Packed.read(each).unpack()["parts"] for each in states]
    for name in (name for name in saved[0] if "optimizer" in name):
        torch.testing.assert_close(saved[0][name]["state"], saved[1][name]["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("precision", "counts"), [("fp32", [2, 3, 5]), ("bf16", [3]), ("fp16", [3])]
)
def test_the_number_of_processes_changes_no_bit(precision, counts):
    add_parts(PARTS)
    settings = *DEMANDING, f"trainer.precision={precision}"
    settings += (f"model.real={precision == 'fp16'}",)  # its loss scaling takes no complex numbers
    one = train(*settings)
    assert all(column(one, n) for n in ("train/pearson", "val/error", "loaded", "seen", "val/seen"))
    for count in counts:
        other = train_by_cli(*settings, f"launcher.processes={count}")
        assert_same_files(one, other)
        assert "despite trainer.exact" not in other.log_file(0).read_text()


@pytest.mark.parametrize("twice", [False, True], ids=["once", "reentrant"])
def test_buckets_that_leave_during_the_backward_pass_change_no_bit(twice):
    add_parts(PARTS)
    add_parts("""
        import torch.distributed as distributed
        from torch.utils.checkpoint import checkpoint
        from regkit.runtime import collectives

        collectives.BUCKET_BYTES = 100
        exchange = distributed.all_to_all_single

        def noting(*args, **options):
            if torch._C._current_graph_task_id() >= 0:
                Path("sent-in-backward").touch()
            return exchange(*args, **options)

        distributed.all_to_all_single = noting

        @regkit.Model.register
        class Ending(Branching):
            def __init__(self, twice: bool):
                super().__init__()
                self.last, self.times = nn.Linear(3, 3), 1 + twice

            def forward(self, rows):
                logits = super().forward(rows)
                for _ in range(self.times if rows[0, 1] > 0 else 1):
                    logits = checkpoint(self.last, logits, use_reentrant=self.times > 1)
                return logits
    """)
    settings = *DEMANDING, f"model={{_name_:ending,twice:{twice}}}", PER_MICRO_BATCH
    assert_same_files(train(*settings), train_by_cli(*settings, "launcher.processes=3"))
    assert Path("sent-in-backward").exists()


def test_without_it_they_do():
    settings = *EXACT[1:], "model.norm=true"
    one, two = weights(train(*settings)), weights(train_by_cli(*settings, "launcher.processes=2"))
    assert not one["head.weight"].equal(two["head.weight"])


@pytest.mark.slow
def test_a_run_resumes_on_other_numbers_in_the_middle_of_a_row():
    add_parts(PARTS)
    stops = "hooks.fault={at:{2:SIGTERM,4:SIGTERM,7:SIGKILL,11:SIGTERM}}"
    cli("run", "exp.yaml", *DEMANDING, stops, "launcher.processes=3", "--out", "out", expect=143)
    for count, status in (1, 143), (2, 1), (4, 143), (2, 0):
        cli("resume", "out", f"launcher.processes={count}", "trainer.workers=1", expect=status)
    assert_same_files(train(*DEMANDING), regkit.Run("out"))


def test_weights_statistics_and_metrics_are_those_of_a_hand_written_loop():
    add_parts(PARTS)
    settings = (
        *(*EXACT, "model={_name_:branching,dropout:0}", "task=uneven", "data.sampler=in-order"),
        *("data.train={_name_:rows,size:80,augment:false}", "optimizer={_name_:sgd,lr:0.01}"),
        *("scheduler=constant", "trainer.log_every=5", PER_MICRO_BATCH),
    )
    start = weights(train(*settings, "trainer.steps=0"))
    run = train_by_cli(*settings, "trainer.steps=5", "launcher.processes=3")

    parts = {}
    exec(re.sub("@regkit.*", "", Path("parts.py").read_text()), parts)
    model, task, rows = parts["Branching"](dropout=0), parts["Uneven"](), parts["Rows"](80, False)
    model.load_state_dict(start)
    optimizer = torch.optim.SGD([*model.parameters(), task.scale], 0.01)
    batches = iter(torch.utils.data.DataLoader(rows, 2))
    for _ in range(5):
        task.error.reset()
        outputs = [task.step(model, next(batches)) for _ in range(8)]
        total = sum(each.weight for each in outputs)
        sum(each.loss * each.weight / total for each in outputs if each.weight).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=1e-4, atol=1e-4)
    assert 0 < model.sometimes.num_batches_tracked < 40
    assert run.summary["train/error"] == pytest.approx(float(task.error.compute()), rel=1e-4)
    task.error.reset()
    task.pearson.reset()
    for batch in torch.utils.data.DataLoader(parts["Rows"](21, False), 2):
        task.step(model.eval(), batch)
    for name in ("error", "pearson"):
        expected = float(getattr(task, name).compute())
        assert run.summary[f"val/{name}"] == pytest.approx(expected, rel=1e-3)


def test_a_job_with_two_passes_for_one_update_and_its_own_clipping():
    add_parts(
        """
        @regkit.Job.register
        def own(loop, model, data, task, optimizer):
            for step in loop.steps({"model": model, "optimizer": optimizer}, task=task):
                next(iter(step))
                for _ in range(2):
                    for batch in step:
                        if batch[1][0]:
                            step.backward(task.step(model, batch))
                regkit.log("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.1))
                step.update(optimizer)
        """
    )
    settings = *EXACT[1:], "job=own", "~scheduler", "trainer.steps=6", "optimizer={_name_:sgd,lr:1}"
    settings += (PER_MICRO_BATCH,)
    one, usual = train(EXACT[0], *settings), train(*settings)
    assert_same_files(one, train_by_cli(EXACT[0], *settings, "launcher.processes=5"))
    torch.testing.assert_close(weights(one), weights(usual))
    assert column(one, "norm") == pytest.approx(column(usual, "norm"), rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        ["data.train=resumable-stream", "data.val=stream", "model.classes=3"],
        ["optimizer={_name_:'torch.optim:LBFGS',max_iter:3}", "trainer.steps=4"],
        ["trainer.compile=aot_eager", "trainer.steps=5"],
    ],
)
def test_it_holds_with(settings):
    settings = *EXACT, "model.norm=true", *settings
    three = train_by_cli(*settings, "launcher.processes=3")
    assert_same_files(train_by_cli(*settings), three)
    assert "despite trainer.exact" not in three.log_file(0).read_text()


def test_a_stream_that_logs():
    add_parts(
        """
        @regkit.Dataset.register
        class Talking(Stream):
            def __iter__(self):
                for row, label in super().__iter__():
                    regkit.log("read", row[0])
                    yield row, label

            def collate(self, samples):
                regkit.log("collated", samples[0][0][0])
                return torch.utils.data.default_collate(samples)
        """
    )
    settings = *EXACT, "data.train=talking", "model.classes=3", "trainer.steps=7"
    one = train(*settings)
    assert column(one, "read") and column(one, "collated")
    assert_same_files(one, train_by_cli(*settings, "launcher.processes=3", "trainer.workers=1"))


def test_the_shipped_gan_with_its_two_optimizers():
    settings = "gan", "trainer={exact:true,micro_batch_size:32,steps:20,log_every:5}"
    for count in (1, 3):
        cli("run", *settings, f"launcher.processes={count}", "--out", count)
    assert_same_files(regkit.Run("1"), regkit.Run("3"))


def test_a_nan_is_skipped_alike_and_blamed_on_its_rank():
    add_parts(PARTS)
    add_parts(
        """
        @regkit.Dataset.register
        class Poisoned(Rows):
            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row * (float("nan") if index == 20 else 1), label
        """
    )
    settings = (
        *(*EXACT, "data.train=poisoned", "data.sampler=in-order", "model.norm=true"),
        *("hooks.nan-guard={action:skip}", "trainer.steps=4"),
    )
    three = train_by_cli(*settings, "launcher.processes=3")
    one = train(*settings)
    assert one.metrics_file.read_bytes() == three.metrics_file.read_bytes()
    assert_same_weights(one, three)
    assert all(each.isfinite().all() for each in weights(three).values())
    assert "rank 1, samples 20" in three.log_file(0).read_text()  # the third micro-batch of 2, 3, 3


@pytest.mark.slow
def test_evaluation_and_prediction_on_other_numbers():
    add_parts(PARTS)
    run = train(*DEMANDING)
    scoring = *DEMANDING[:7], f"job={{_name_:evaluate,source:{run.dir}}}"
    assert train(*scoring).metrics == train_by_cli(*scoring, "launcher.processes=3").metrics
    for count in (1, 3):
        cli("predict", run.dir, f"launcher.processes={count}", "--out", f"{count}.csv")
    assert Path("1.csv").read_bytes() == Path("3.csv").read_bytes()


@pytest.mark.on_device
def test_it_resumes_and_agrees_with_plain_accumulation():
    settings = *EXACT[1:], "model.norm=true", "trainer.steps=8", "optimizer={_name_:sgd,lr:0.01}"
    exact = train(EXACT[0], *settings)
    torch.testing.assert_close(weights(exact), weights(train(*settings)), rtol=1e-4, atol=1e-4)
    cli("run", "exp.yaml", EXACT[0], *settings, "trainer.max_time=0s", "--out", "out")
    cli("resume", "out", "trainer.max_time=null")
    assert_same_files(exact, regkit.Run("out"))


def test_replay_says_whether_it_matches():
    settings = *EXACT, "model.norm=true", "trainer.keep_last=9", "launcher.processes=3"
    run = train_by_cli(*settings, "hooks.fault={at:{19:raise}}", expect=1)
    expected = "matches the run to the bit, in the metrics of step 9 and the weights of step 8."
    assert expected in cli("replay", run.dir, "--step", 7)
    output = cli("replay", run.dir, expect=1)
    assert "no record of step 19 to compare. Before it, the replay matches" in output
    loss = column(run, "train/loss")[3]
    run.metrics_file.write_text(
        run.metrics_file.read_text().replace(repr(loss), repr(loss + 1e-12))
    )
    assert "differs from the run: train/loss at step 9" in cli(
        "replay", run.dir, "--step", 9, expect=1
    )


@pytest.mark.slow
def test_verify_demands_equal_bits_over_all_micro_batches():
    output = cli("verify", "exp.yaml", *EXACT, "model.norm=true", "--steps", 4)
    assert "1 against 3 processes, 8 micro-batches a step" in output
    assert "resumes on 2, 1, 3 processes" in output and "weights within" not in output
    add_parts(
        """
        @regkit.Task.register
        class Slightly:
            def step(self, model, batch):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
                return loss * (1 + 2e-7 * (regkit.dist.rank() == 2))
        """
    )
    output = cli("verify", "exp.yaml", *EXACT, "task=slightly", "--steps", 4, expect=1)
    assert re.search(r"same +1 against 2 processes", output)
    assert re.search(r"differs +1 against 3 processes", output)
