"""All that changes is state, and comes back as it was."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import add_parts, assert_same_run, cli, column, resume, train, train_by_cli, weights

import regkit

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={7:SIGTERM}"


def assert_resumes(*keys):
    """To the unbroken run's bits, through two stops."""
    unbroken = train(*keys)
    assert_same_run(unbroken, resume(resume(train(*keys, "hooks.fault.at={7:SIGTERM,11:SIGTERM}"))))
    return unbroken


@pytest.mark.parametrize(
    "change",
    [
        "step.model.head.requires_grad_(False)",
        "step.model.body.eval()",
        "step.model.body[3].p = 0.6",
        "step.model.body[1].momentum = None",
        "step.model.gain.data.mul_(2)",
        "step.model.shift += 1",
        "step.model.shared['gain'] = 3",
        "step.model.config.gain = 3",
        "step.model.bank.append(3)",
        "step.optimizer.param_groups[0]['weight_decay'] = 0.5",
    ],
)
def test_what_a_hook_changes_once_survives_a_resume(change):
    add_parts(
        f"""
        import argparse, collections

        @regkit.Model.register
        class Tunable(TinyNet):
            def __init__(self):
                super().__init__(norm=True)
                self.register_buffer("gain", torch.ones(4), persistent=False)
                self.shift = torch.zeros(4)
                self.shared = shared = {{"gain": 1}}
                self.body.register_forward_hook(lambda _, inputs, output: output * shared["gain"])
                self.config, self.bank = argparse.Namespace(gain=1), collections.deque([1], 1)
                self.tree = {{}}
                self.tree["child"] = {{"parent": self.tree}}

            def forward(self, rows):
                rows = rows * self.config.gain * self.bank[0]
                return super().forward(rows * self.gain + self.shift)

        @regkit.Hook.register
        class Once:
            def around_step(self, step):
                if step.number == 4:
                    {change}
                yield
        """
    )
    changed, untouched = assert_resumes("model=tunable", "hooks.once=true"), train("model=tunable")
    assert any(not each.equal(weights(untouched)[n]) for n, each in weights(changed).items())


def test_a_flag_of_something_that_was_set_up_is_not_restored():
    add_parts(
        """
        @regkit.Hook.register
        class Doubling:
            def around_step(self, step):
                if not getattr(step.model, "is_hooked", False):
                    step.model.register_forward_hook(lambda module, inputs, output: 2 * output)
                    step.model.is_hooked = True
                yield
        """
    )
    assert_resumes("hooks.doubling=true")


def test_what_a_forward_pass_carries_from_step_to_step():
    add_parts(
        """
        @regkit.Model.register
        class Carrying(TinyNet):
            hidden = torch.zeros(8)

            def forward(self, rows):
                if not getattr(self, "is_initialised", False):
                    self.head.bias.data.copy_(rows[0, :3])
                    self.is_initialised = True
                hidden = self.body(rows) + self.hidden.detach()
                self.hidden = hidden.mean(0) if self.training else self.hidden
                return self.head(hidden)
        """
    )
    assert_resumes("model=carrying")


TEACHER = """
    import copy

    class Wrapper:
        def __init__(self):
            self.module = TinyNet().eval().requires_grad_(False)
            self.parameters = self.module.parameters

        def __call__(self, rows):
            return self.module(rows)

    @regkit.Task.register
    class Teaching:
        def __init__(self, made: str, momentum: float = 0.9):
            self.made, self.momentum = made, momentum
            self.teacher = TinyNet().requires_grad_(False) if made == "built" else None
            self.teacher = Wrapper() if made == "hidden" else self.teacher

        def step(self, model, batch):
            if self.teacher is None:
                teacher = copy.deepcopy(model).eval().requires_grad_(False)
                self.teacher = teacher if self.made == "copied" else nn.Sequential(teacher)
            if model.training and self.momentum < 1:
                for slow, fast in zip(self.teacher.parameters(), model.parameters()):
                    slow.data.lerp_(fast.data, 1 - self.momentum)
            logits = model(batch[0])
            loss = nn.functional.cross_entropy(logits, batch[1])
            return loss + (logits - self.teacher(batch[0])).square().mean()
"""


@pytest.mark.parametrize(
    ("made", "momentum"),
    [("built", 0.9), ("hidden", 0.9), ("copied", 0.9), ("copied", 1), ("wrapped", 0.9)],
)
def test_a_teacher_survives_a_resume(made, momentum):
    add_parts(TEACHER)
    assert_resumes(f"task={{_name_:teaching,made:{made},momentum:{momentum}}}")


def test_a_momentum_teacher_on_two_processes():
    add_parts(TEACHER)
    keys = "task={_name_:teaching,made:copied}", "launcher.processes=2"
    stopped = train_by_cli(*keys, STOP, expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(*keys))


def test_a_frozen_teacher_is_counted_and_named_and_takes_no_room(capsys):
    add_parts(TEACHER)
    run, plain = train("task={_name_:teaching,made:built,momentum:1}"), train()
    size = plain.summary["parameters/total"]
    assert f"task.teacher has {size} parameters, which are not trained." in capsys.readouterr().err
    assert (run.summary["parameters/total"], run.summary["parameters/frozen"]) == (2 * size, size)
    ours, theirs = (
        load_file(r.checkpoints_dir / "step-00000020/state.safetensors") for r in (run, plain)
    )
    assert len(ours) == len(theirs)


def test_ema_averages_what_is_thawed_later():
    add_parts(
        """
        @regkit.Hook.register
        class Thaw:
            def around_step(self, step):
                step.model.head.requires_grad_(step.number >= 3)
                yield
                regkit.log("bias", step.model.head.bias[0])
        """
    )
    keys = "hooks={thaw:true,ema:{decay:0.8,warmup:false}}", "trainer.log_every=1"
    run = assert_resumes(*keys)
    average, *later = column(run, "bias")
    for value in later:
        average = 0.8 * average + 0.2 * value
    assert weights(run)["head.bias"][0].item() == pytest.approx(average, rel=1e-5)


@pytest.mark.parametrize(
    ("hooks", "is_told"), [("sample:true,ema:true", True), ("ema:true,sample:true", False)]
)
def test_a_hook_that_samples_outside_ema_is_told(hooks, is_told, capsys):
    add_parts(
        """
        @regkit.Hook.register
        class Sample:
            def around_eval(self, step):
                yield
                step.model.body(torch.zeros(1, 4))
        """
    )
    train(f"hooks={{{hooks}}}")
    assert capsys.readouterr().err.count("sees the raw weights") == is_told
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_values_come_back_with_their_own_type_and_layout():
    add_parts(
        """
        import collections, dataclasses, enum

        Best = collections.namedtuple("Best", "step value")
        Phase = enum.IntEnum("Phase", "WARM MAIN")

        @dataclasses.dataclass(frozen=True)
        class Record:
            phase: Phase

        class Bag(dict):
            pass

        def values():
            return [
                Best(1, 2.0), Record(Phase.MAIN), Bag(a=1), torch.Size([2, 3]), torch.bfloat16,
                numpy.array([(1, 2.5)], [("count", "i4"), ("mean", "f8")]),
                numpy.asfortranarray(numpy.arange(6).reshape(2, 3)),
                torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
                nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True),
                torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr(),
            ]

        def shown(value):
            is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
            return repr((type(value), value, value.stride() if is_dense else None,
                         getattr(value, "strides", None)))

        @regkit.Hook.register
        class Keeper:
            def around_step(self, step):
                yield

            def state_dict(self):
                return values(), collections.defaultdict(lambda: [0, 0])

            def load_state_dict(self, state):
                assert state[1]["new"] == [0, 0]
                both = [list(map(shown, each)) for each in (state[0], values())]
                Path("shown").write_text(json.dumps(both))
        """
    )
    resume(train("hooks.keeper=true", STOP))
    restored, expected = json.loads(Path("shown").read_text())
    assert restored == expected


def test_an_optimizer_keeps_the_types_of_its_state_and_its_attributes():
    add_parts(
        """
        @regkit.Optimizer.register
        class Masking(torch.optim.SGD):
            _calls = 0

            def step(self):
                self._calls += 1
                for p in self.param_groups[0]["params"]:
                    kept = self.state[p].setdefault("kept", torch.rand_like(p) < 0.5)
                    total = self.state[p].setdefault("total", p.detach().double())
                    total -= torch.where(kept, p.grad, 0) / self._calls
                    p.data.copy_(total)
        """
    )
    assert_resumes("optimizer=masking")


@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr"])
def test_a_sparse_buffer_saves_resumes_and_exports(layout):
    add_parts(
        f"""
        @regkit.Model.register
        class Graph(TinyNet):
            def __init__(self):
                super().__init__()
                self.register_buffer("adjacency", torch.randn(4, 4).triu().{layout}())

            def forward(self, rows):
                return super().forward((self.adjacency @ rows.T).T)
        """
    )
    run = assert_resumes("model=graph")
    assert run.load_model().adjacency.layout is getattr(torch.eye(1), layout)().layout
    if layout == "to_sparse":
        assert train_by_cli("model=graph", "launcher.processes=2").status == "finished"


@pytest.mark.parametrize(("made_in", "step"), [("__init__", 0), ("forward", 1)])
def test_state_that_cannot_be_saved_is_refused_as_soon_as_it_exists(made_in, step):
    add_parts(
        f"""
        @regkit.Model.register
        class Odd(TinyNet):
            extra = None

            def __init__(self):
                super().__init__()
                self.extra = object() if "{made_in}" == "__init__" else None

            def forward(self, rows):
                self.extra = object()
                return super().forward(rows)

            def get_extra_state(self):
                return self.extra
        """
    )
    with pytest.raises(regkit.UserError, match="is a object, which a checkpoint cannot hold"):
        train("model=odd", out="out")
    assert regkit.Run("out").step == step


def test_best_and_patience_start_afresh_with_other_validation_data(capsys):
    add_parts(
        """
        @regkit.Dataset.register
        class Shifted(Rows):
            def __init__(self, path: Path):
                super().__init__(21, augment=False)
                self.shift = int(path.read_text())

            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row, (label + self.shift) % 3
        """
    )
    Path("shift").write_text("0")
    keys = (
        "data.val={_name_:shifted,path:shift}",
        "trainer.eval_every=2",
        "hooks.early-stop.patience=2",
    )
    run = train(
        *keys, "scheduler={_name_:reduce-on-plateau,patience:0}", "hooks.fault.at={10:SIGTERM}"
    )
    old_best = run.read_record()["best"]
    shutil.copytree(run.dir, "moved")
    shutil.copy("shift", "elsewhere")
    resume("moved", "data.val.path=elsewhere")
    assert "start afresh" not in capsys.readouterr().err

    Path("shift").write_text("1")
    resume(run)
    assert "Validation has changed (data.val.path)" in capsys.readouterr().err
    later = [row for row in run.metrics if row["step"] > 10 and "val/loss" in row]
    assert run.read_record()["best"]["value"] == min(row["val/loss"] for row in later)
    assert later[0]["val/loss"] > old_best["value"]
    assert later[1]["lr"] == later[0]["lr"]
    assert run.step >= 16
    assert run.load_model(old_best["step"])


def test_a_repeat_notices_that_its_starting_weights_have_changed():
    shutil.copy(train("trainer.steps=1").weights_file, "start.safetensors")
    init = "init={_name_:pretrained,source:start.safetensors}"
    train(init, out="out")
    Path("start.safetensors").touch()
    assert train(init, out="out").status == "finished"
    shutil.copy(train("trainer.steps=2").weights_file, "start.safetensors")
    with pytest.raises(regkit.UserError, match=r"weights in start\.safetensors have changed"):
        train(init, out="out")


def test_equal_runs_write_equal_bytes():
    runs = [train("trainer.steps=1") for _ in range(8)]
    for name in ("model.safetensors", "checkpoints/step-00000001/model.safetensors"):
        assert len({(run.dir / name).read_bytes() for run in runs}) == 1


def test_two_logged_names_never_share_a_file():
    add_parts(
        """
        @regkit.Hook.register
        class Pictures:
            def around_step(self, step):
                for shade, name in enumerate(["a/b", "a-b", "A b", "x" * 70, "x" * 71]):
                    regkit.log(name, torch.full((2, 2), shade / 5))
                yield
        """
    )
    run = train("hooks.pictures=true", "trainer.steps=1")
    paths = [value["image"] for value in run.metrics[0].values() if isinstance(value, dict)]
    assert len({path.lower() for path in paths}) == 5
    assert len({(run.dir / path).read_bytes() for path in paths}) == 5


def test_parameters_that_are_not_trained_are_named(capsys):
    add_parts(
        """
        @regkit.Model.register
        class Forgetful(TinyNet):
            def __init__(self):
                super().__init__()
                self.spare, self.listed = nn.Parameter(torch.zeros(1)), [nn.Linear(1, 1)]

        @regkit.Job.register
        def head_only(loop, model, data, task):
            optimizer = torch.optim.SGD([*model.head.parameters(), model.spare], 0.1)
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for batch in step:
                    step.backward(task.step(model, batch))
                step.update(optimizer)
        """
    )
    train("model=forgetful", "job=head-only", "~optimizer", "~scheduler")
    said = capsys.readouterr().err
    assert "No optimizer has body.0.weight, body.0.bias, body.1.weight, body.1.bias," in said
    assert "In 20 updates, no gradient has reached spare," in said
    assert "The model does not register listed.0," in said


def test_load_model_leaves_the_callers_object_alone():
    held = torch.nn.Linear(4, 3)
    regkit.Model.register_value(lambda: torch.nn.Sequential(held), "held")
    run = train("model=held")
    torch.nn.init.zeros_(held.weight)
    loaded = run.load_model()
    assert loaded[0] is not held
    assert not held.weight.any()
    assert loaded[0].weight.equal(weights(run)["0.weight"])


def test_a_resume_refuses_the_member_of_an_enum_that_is_gone():
    add_parts(
        """
        import enum

        Stage = enum.Enum("Stage", "WARM MAIN")

        @regkit.Hook.register
        class Staged:
            def before_update(self, step): ...
            def state_dict(self): return {"stage": Stage.MAIN}
            def load_state_dict(self, state): assert state["stage"] is Stage.MAIN
        """
    )
    run = train("hooks.staged=true", "trainer.steps=1")
    assert resume(run, "trainer.steps=2").step == 2
    Path("parts.py").write_text(Path("parts.py").read_text().replace('Enum("Stage"', 'Enum("Era"'))
    output = cli("resume", run.dir, "trainer.steps=3", "--current-code", expect=2)
    assert "a member of the enum Stage" in output
