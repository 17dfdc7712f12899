"""What `trainer.exact` does not support is named."""

import pytest
from support import add_parts, check, cli, mistakes, train, train_by_cli

import regkit

pytestmark = pytest.mark.usefixtures("project")
EXACT = "trainer.exact=true", "trainer.micro_batch_size=2"


def test_the_check_gives_a_micro_batch_size_that_fits():
    assert "trainer.micro_batch_size=2, it runs on up to 4" in mistakes(EXACT[0])["trainer.exact"]
    too_many = mistakes(*EXACT, "launcher.processes=5")["trainer.micro_batch_size"]
    assert "a step has 4. With trainer.micro_batch_size=1" in too_many
    assert check(*EXACT, "launcher={_name_:elastic,endpoint:'a:1',nodes:4,min_nodes:1}")


@pytest.mark.parametrize(
    "key", ["strategy=fsdp", "strategy=deepspeed", "strategy=accelerate", "device=xla"]
)
def test_other_strategies(key):
    assert f"not supported with {key}" in mistakes(*EXACT, f"trainer.{key}")["trainer.exact"]


@pytest.mark.parametrize(
    "flag", ["whole_batch", "splits_by_rank", "splits_by_worker", "unrepeatable"]
)
def test_parts_that_say_so_on_their_class_or_once_built(flag):
    kind, key = ("Task", "task") if flag == "whole_batch" else ("Dataset", "data.train")
    add_parts(
        f"""
        @regkit.{kind}.register
        class OnClass(Stream):
            {flag} = True
            def step(self, model, batch): ...

        @regkit.{kind}.register
        class OnInstance(Stream):
            def __init__(self):
                self.{flag} = True
            def step(self, model, batch): ...
        """
    )
    assert f"({flag})" in mistakes(*EXACT, f"{key}=on-class")[key]
    with pytest.raises(regkit.UserError, match=flag):
        train(*EXACT, "trainer.batch_size=2", f"{key}=on-instance")


@pytest.mark.parametrize(
    ("layer", "forward", "named"),
    [
        ("nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))", "self.extra(rows)", "_u"),
        ("nn.InstanceNorm1d(2, track_running_stats=True)", "self.extra(rows[None, :2])", "running"),
        ("nn.Embedding(3, 4, max_norm=0.1)", "self.extra(torch.arange(3))", "extra.weight"),
        ("nn.Embedding(3, 4, sparse=True)", "rows = rows + self.extra(torch.tensor(0))", "sparse"),
        ("nn.SyncBatchNorm(4)", "pass", "extra is a SyncBatchNorm"),
        ("nn.Buffer(torch.zeros(4))", "self.extra.data.add_(rows[0])", "changes model.extra"),
        ("nn.Buffer(torch.zeros(1, 4))", "self.extra = torch.cat([self.extra, rows])", "extra"),
        ("nn.BatchNorm1d(4)", "self.extra(rows); self.extra.momentum = 0.0", "momentum changes"),
        (
            "nn.BatchNorm1d(4)",
            "nn.functional.batch_norm(rows, *[*self.extra.buffers()][:2], training=True)",
            "model.extra updates its statistics without counting",
        ),
    ],
)
def test_a_model_that_changes_in_its_forward_pass(layer, forward, named):
    add_parts(
        f"""
        @regkit.Model.register
        class Changing(TinyNet):
            def __init__(self):
                super().__init__()
                self.extra = {layer}
            def forward(self, rows):
                {forward}
                return super().forward(rows)
        """
    )
    with pytest.raises(regkit.UserError, match=f"trainer.exact is not supported.*{named}"):
        train(*EXACT, "model={_name_:changing}", out="out")
    assert regkit.Run("out").read_record()["attempts"][-1]["ended"]["step"] == 1


@pytest.mark.parametrize("when", ["regkit.progress().step == 3", "not self.training"])
def test_a_write_in_a_step_that_is_not_logged_or_in_an_evaluation(when):
    add_parts(
        f"""
        @regkit.Model.register
        class Restarting(TinyNet):
            def forward(self, rows):
                if {when}:
                    with torch.no_grad():
                        self.head.bias.copy_(rows[0, :3])
                return super().forward(rows)
        """
    )
    with pytest.raises(regkit.UserError, match=r"changes model\.head\.bias"):
        train(*EXACT, "model={_name_:restarting}", "trainer.log_every=100")


def test_a_cache_that_grows_is_no_change():
    add_parts(
        """
        @regkit.Model.register
        class Caching(TinyNet):
            def __init__(self):
                super().__init__()
                self.cache = nn.Buffer(torch.zeros(0), persistent=False)
            def forward(self, rows):
                self.cache = torch.ones(len(rows))
                return super().forward(rows + self.cache[:, None])
        """
    )
    assert train(*EXACT, "model={_name_:caching}", "data.val=null").status == "finished"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (
            "step.backward(torch.stack([loss(b) for b in step]).mean())",
            "outside `for batch in step`",
        ),
        ("[step.backward(loss(b)) for b in step]; model.head.bias.sum().backward()", "outside"),
        ("[(step.backward(loss(b)), step.update(optimizer)) for b in step]", "before the last"),
        ("any(step.backward(loss(b)) is None for b in step)", "before the last"),
        ("[b for a in step for b in step]", "begins inside another"),
    ],
)
def test_a_job_whose_result_would_follow_the_processes(body, named):
    add_parts(
        f"""
        @regkit.Job.register
        def own(loop, model, data, task, optimizer):
            loss = lambda batch: task.step(model, batch).loss
            for step in loop.steps({{"model": model, "optimizer": optimizer}}):
                {body}
                step.update(optimizer)
        """
    )
    with pytest.raises(regkit.UserError, match=named):
        train(*EXACT, "job=own", "~scheduler")


TASK = """
    class Total:
        value = 0.0
        def {method}(self, rows): self.value += float(rows.sum())
        def compute(self): return self.value
        def reset(self): self.value = 0.0

    @regkit.Task.register
    class Own:
        def __init__(self):
            self.total = Total()
        def step(self, model, batch):
            self.total.{method}(batch[0])
            {line}
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
            return regkit.Output(loss, metrics={{"total": self.total}})
"""


@pytest.mark.parametrize(
    ("method", "line", "named"),
    [
        ("add", "pass", "different values for 'train/total'"),
        ("update", "self.total.compute()", "task.total.compute() is called inside a batch"),
        ("update", "regkit.dist.gather(1)", "a collective is called inside a batch"),
    ],
)
def test_a_task_whose_values_would_follow_the_processes(method, line, named):
    add_parts(TASK.format(method=method, line=line))
    arguments = *EXACT, "task=own", "launcher.processes=2"
    assert named in cli("run", "exp.yaml", *arguments, expect=1)


def test_values_and_state_that_differ_between_ranks_are_warned_of():
    add_parts(
        """
        @regkit.Hook.register
        class Ranked:
            def before_update(self, step):
                regkit.log("rank", regkit.dist.rank())
            def state_dict(self): return {"rank": regkit.dist.rank()}
            def load_state_dict(self, state): ...
        """
    )
    run = train_by_cli(*EXACT, "hooks.ranked=true", "debug.timing=true", "launcher.processes=2")
    log = run.log_file(0).read_text()
    assert log.count("log different values for rank, so") == 1 and run.summary["rank"] == 0.5
    assert log.count("hold different state in hooks.ranked") == 1
