"""Plain attributes resume without a `state_dict`, or the step that makes them fails."""

from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, cli, column, resume, train, train_by_cli

import regkit

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={7:SIGTERM}"
TWO_STOPS = "hooks.fault.at={7:SIGTERM,11:SIGTERM}"
IMPORTS = "import collections, functools, itertools, queue, threading, torch.nn.utils.prune"


def add_task(built="pass", stepped="pass", scale="1", members=""):
    add_parts(
        f"""
        {IMPORTS}

        @regkit.Task.register
        class Own:
            {members}

            def __init__(self):
                self.calls = 0
                {built}

            def half(self):
                return 0.5

            def step(self, model, batch):
                if model.training:
                    self.calls += 1
                    {stepped}
                return nn.functional.cross_entropy(model(batch[0]) * ({scale}), batch[1])
        """
    )


def add_hook(before="pass", after="pass", members=""):
    add_parts(
        f"""
        {IMPORTS}

        @regkit.Hook.register
        class Own:
            {members}

            def __init__(self):
                self.calls, self.is_ready, self.file = 0, False, None

            def around_step(self, step):
                self.calls += 1
                {before}
                yield
                {after}
        """
    )


def assert_resumes(*keys):
    unbroken = train(*keys)
    assert_same_run(unbroken, resume(resume(train(*keys, TWO_STOPS))))
    return unbroken


@pytest.mark.parametrize(
    ("built", "stepped", "scale"),
    [
        pytest.param(
            "self.a = self.b = None",
            "self.a = self.b = self.a or [1.0]; self.a[0] *= 0.9",
            "self.b[0]",
            id="two names for one list",
        ),
        pytest.param(
            "self.bias = None",
            "self.bias = model.head.bias.data[1:] if self.bias is None else self.bias",
            "1 + self.bias[0].item()",
            id="a view of a weight",
        ),
        pytest.param(
            "self.all = None",
            "self.calls == 1 and vars(self).update(all=(a := numpy.ones(8)), part=a[2:], "
            "tensor=torch.from_numpy(a), dtype=a.dtype); self.all *= 0.9",
            "float(self.part[0] + self.tensor[1])",
            id="views of an array",
        ),
        pytest.param(
            "pass",
            "p = model.head.bias; p.gain = getattr(p, 'gain', torch.ones(())) * 0.9",
            "model.head.bias.gain",
            id="an attribute of a parameter",
        ),
        pytest.param(
            "self.gain = torch.ones(())",
            "self.calls == 1 and self.gain.requires_grad_()",
            "self.gain + float(self.gain.grad or 0)",
            id="a tensor that begins to want gradients",
        ),
        pytest.param(
            "self.sums = {}",
            "p = model.head.bias; self.sums[id(p)] = self.sums.get(id(p), 0) + 0.1",
            "self.sums[id(model.head.bias)]",
            id="a dict by id",
        ),
        pytest.param(
            "self.sums = collections.defaultdict(lambda: 1.0)",
            "self.sums[model.head.bias] *= 0.9",
            "self.sums[model.head.bias]",
            id="a dict by parameter",
        ),
        pytest.param(
            "self.factor = lambda: 1",
            "self.factor = self.half if self.calls == 3 else self.factor",
            "self.factor()",
            id="a method",
        ),
        pytest.param(
            "self.squash = torch.tanh",
            "if self.calls == 3: self.squash = functools.partial(torch.mul, other=3)",
            "self.squash(torch.ones(()))",
            id="a function",
        ),
        pytest.param(
            "self.early = 2",
            "self.calls == 3 and delattr(self, 'early')",
            "getattr(self, 'early', 1)",
            id="a deleted attribute",
        ),
        pytest.param(
            "self.mask = torch.tensor([True, False, False, True])",
            "self.calls == 3 and self.mask.logical_not_()",
            "1 + self.mask[0]",
            id="a permuted mask",
        ),
        pytest.param(
            "self.table = [1.0] * 5000",
            "self.table[1234] *= 0.9",
            "self.table[1234]",
            id="one item of many",
        ),
        pytest.param(
            "self.squash = torch.tanh",
            "if self.calls == 3: k = torch.rand(()); self.squash = lambda x, n=2: k.mul_(0.9) * n",
            "1 + self.squash(torch.ones(()))",
            id="a closure",
        ),
        pytest.param(
            "self.replay = collections.deque(maxlen=400)",
            "self.replay.extend((torch.rand(2), numpy.random.rand(2), n) for n in range(150))",
            "self.replay[0][0][0] + self.replay[9][1][1] + self.replay[0][2] / 99",
            id="a long replay buffer",
        ),
        pytest.param(
            "self.table = {n: [n] for n in range(5000)}",
            "self.table[7].append(1)",
            "len(self.table[7]) / 9",
            id="a long table",
        ),
        pytest.param(
            "self.tree = numpy.zeros(3, object); self.queue = queue.Queue()",
            "self.tree[self.calls % 3] = [self.calls]; self.queue.put(1)",
            "(self.queue.qsize() + sum(map(bool, self.tree))) / 9",
            id="an array of objects and a queue",
        ),
        pytest.param(
            "self.mean = None; global torchmetrics; import torchmetrics",
            "self.mean = torchmetrics.MeanMetric() if self.calls == 1 else self.mean; "
            "self.mean.update(batch[0].abs())",
            "self.mean.compute() if model.training else 1",
            id="a metric that a step makes",
        ),
        pytest.param(
            "self.slow = None",
            "swa = torch.optim.swa_utils; average = swa.get_ema_multi_avg_fn(0.9); "
            "self.slow = self.slow or swa.AveragedModel(model, multi_avg_fn=average); "
            "self.slow.eval().update_parameters(model)",
            "1 + self.slow(batch[0]).detach().mean()",
            id="torch's moving average",
        ),
        pytest.param(
            "self.slow = None",
            "self.slow = self.slow or torch.optim.swa_utils.AveragedModel(model).eval(); "
            "self.slow.update_parameters(model)",
            "1 + self.slow(batch[0]).detach().mean()",
            id="a library's module that a step makes",
        ),
    ],
)
def test_a_tasks_state_resumes(built, stepped, scale):
    add_task(built, stepped, scale)
    assert_resumes("task=own")


def test_what_a_state_dict_forgets_is_kept_and_what_it_has_is_kept_once():
    members = (
        "state_dict = lambda self: {'queue': self.queue}; "
        "load_state_dict = lambda self, state: self.queue.copy_(state['queue'])"
    )
    scale = "self.queue[0] + 1 / self.calls"
    add_task("self.queue = torch.ones(250_000)", "self.queue = self.queue * 0.9", scale, members)
    run = assert_resumes("task=own")
    assert (run.checkpoints_dir / "step-00000020/state.safetensors").stat().st_size < 1_200_000


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_logged_metric_object_covers_the_same_steps_after_a_resume(is_lazy):
    add_parts(
        f"""
        import torchmetrics

        @regkit.Task.register
        class Counting:
            def __init__(self):
                self.rows = None if {is_lazy} else torchmetrics.SumMetric()

            def step(self, model, batch):
                self.rows = torchmetrics.SumMetric() if self.rows is None else self.rows
                self.rows.update(len(batch[0]))
                return regkit.Output(model(batch[0]).square().mean(), metrics={{"rows": self.rows}})
        """
    )
    run = resume(train("task=counting", "hooks.fault.at={8:SIGTERM}"))
    assert (set(column(run, "train/rows")), set(column(run, "val/rows"))) == ({8}, {21})


def test_what_its_class_holds_resumes():
    stepped = "self.seen.append(1); Own.total += 1"
    add_task("pass", stepped, "len(self.seen) / 9 + self.total / 9", "seen, total = [], 0")
    stopped = train_by_cli("task=own", STOP, expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli("task=own"))


def test_a_closure_resumes():
    add_parts(
        """
        @regkit.Task.register
        def warming():
            calls = 0

            class Warming:
                def __init__(self):
                    def count():
                        nonlocal calls
                        calls += 1
                        return calls

                    self.count = count

                def step(self, model, batch):
                    return model(batch[0]).square().mean() * self.count()

            return Warming()
        """
    )
    assert_resumes("task=warming")


def test_a_jobs_state_may_hold_plain_objects():
    add_parts(
        """
        class Annealer:
            def __init__(self):
                self.value, self.rng = 1.0, random.Random(0)

        @regkit.Job.register
        def annealed(loop, model, data, task, optimizer):
            annealer, inner = Annealer(), {"rng": numpy.random.default_rng(0)}
            state = {"model": model, "optimizer": optimizer, "annealer": annealer, "inner": inner}
            for step in loop.steps(state, task=task):
                annealer.value *= 0.8 + 0.1 * annealer.rng.random() + 0.1 * inner["rng"].random()
                for batch in step:
                    step.backward(task.step(model, batch).loss * annealer.value)
                step.update(optimizer)
        """
    )
    assert_resumes("job=annealed", "~scheduler")


@pytest.mark.parametrize("held", ["scale", "{'scale': scale}"])
def test_a_tensor_that_the_job_optimizes_resumes(held):
    add_parts(
        f"""
        @regkit.Job.register
        def scaled(loop, model, data, task):
            scale = torch.ones((), requires_grad=True)
            optimizer = torch.optim.Adam([*model.parameters(), scale], 0.05)
            for step in loop.steps({{"model": model, "optimizer": optimizer, "scale": {held}}}):
                for batch in step:
                    step.backward(task.step(model, batch).loss * scale.square())
                step.update(optimizer)
        """
    )
    assert_resumes("job=scaled", "~optimizer", "~scheduler")


def test_a_hook_that_opens_a_file_late_keeps_its_earlier_flags():
    halve = "self.is_ready = step.model.head.weight.data.mul_(0.5) is not None"
    late = "if step.number == 5: self.file = open('seen', 'w')"
    add_hook(f"if not self.is_ready: {halve}", late)
    assert_resumes("hooks.own=true")


def test_a_torch_hook_on_the_optimizer_resumes():
    clip = "lambda *_: [p.data.clamp_(-0.2, 0.2) for p in step.model.parameters()]"
    add_hook(f"step.number == 3 and step.optimizer.register_step_post_hook({clip})")
    assert_resumes("hooks.own=true")


def test_weights_stay_views_of_a_hooks_vector():
    flatten = "self.flat = nn.utils.parameters_to_vector(step.model.parameters()).detach()"
    share = "nn.utils.vector_to_parameters(self.flat, step.model.parameters())"
    add_hook(f"if step.number == 1: {flatten}; {share}", "self.flat.mul_(0.95)")
    assert_resumes("hooks.own=true")


@pytest.mark.parametrize(
    "use",
    [
        "step.model.gain = self.mask",
        "step.model.head.register_forward_hook(lambda m, i, output: output * self.mask)",
    ],
)
def test_a_reader_gets_what_the_model_uses_of_a_hook(use):
    add_parts("TinyNet.gain = 1\nTinyNet.forward = lambda m, rows: m.head(m.body(rows)) * m.gain")
    look = "step.model.register_forward_hook(lambda m, i, output: self.seen.append(1))"
    members = "mask, seen = torch.tensor([1.0, 0, 2]), []"
    add_hook(f"if step.number == 3: {use}; {look}", members=members)
    run = train("hooks.own=true")
    model = run.load_model()
    assert not model(torch.ones(2, 4))[:, 1].any() and not model._forward_hooks
    scored = train("job=evaluate", f"job.source={run.dir}")
    assert scored.summary["val/loss"] == pytest.approx(run.summary["val/loss"])


def test_a_hook_that_looks_into_a_run_hides_no_attribute_from_fine_tuning():
    look = "step.model.register_forward_hook(lambda *_: None)"
    add_hook(f"if step.number == 3: step.model.gain = 2; {look}")
    init = f"init={{_name_:pretrained,source:{train('hooks.own=true').dir}}}"
    assert train(init, "trainer.steps=1").load_model().gain == 2


def test_a_task_trains_what_it_has_an_optimizer_for():
    built = "self.w = nn.Parameter(torch.ones(())); self.own = torch.optim.SGD([self.w], 0.01, 0.5)"
    stepped = "self.own.zero_grad(); self.w.backward(); self.own.step(); regkit.log('w', self.w)"
    add_task(built, stepped, "self.w.detach()")
    run = assert_resumes("task=own", "trainer.log_every=1")
    assert column(run, "w")[:3] == pytest.approx([0.99, 0.975, 0.9575])


KEY_ENCODER = "self.key = TinyNet(norm=True, dropout=0).requires_grad_(False)"
MOMENTUM = "[k.lerp_(q.data, 0.5) for k, q in zip(self.key.parameters(), model.parameters())]"


@pytest.mark.parametrize(("call", "batches"), [("train()", 20), ("eval()", 0)])
def test_a_frozen_module_keeps_the_mode_that_the_task_gives_it(call, batches):
    count = "self.key(batch[0]); regkit.log('seen', self.key.body[1].num_batches_tracked)"
    add_task(f"{KEY_ENCODER}.{call}", f"{MOMENTUM}; {count}")
    assert column(assert_resumes("task=own", "trainer.log_every=1"), "seen")[-1] == batches


def test_a_momentum_encoder_whose_norm_gets_no_statistics_is_refused():
    add_task(KEY_ENCODER, MOMENTUM)
    with pytest.raises(regkit.UserError, match=r"weights of task\.key change.*Call \.train\(\)"):
        train("task=own")


def test_a_teacher_that_copies_the_statistics_too_stays_in_eval_mode():
    stepped = "self.key.load_state_dict(model.state_dict()); assert not self.key.training"
    add_task(KEY_ENCODER, stepped)
    assert train("task=own", "model.norm=true").status == "finished"


def test_a_hook_keeps_its_hold_on_the_optimizers_group():
    add_hook(
        "self.group = getattr(self, 'group', step.optimizer.param_groups[0])",
        "self.group['weight_decay'] = self.calls / 10",
    )
    assert_resumes("hooks.own=true")


def test_each_rank_gets_its_own_state_back():
    add_task("self.seen = []", "self.seen.append(batch[0].mean())", "1 + sum(self.seen)")
    keys = "task=own", "launcher.processes=2", "trainer.loss_per_micro_batch=true"
    stopped = train_by_cli(*keys, STOP, expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(*keys))


def test_an_override_decides_what_has_not_changed():
    add_parts(
        """
        @regkit.Hook.register
        class Tally:
            def __init__(self, factor: int):
                self.settings = {"factor": factor, "calls": 0}

            def around_step(self, step):
                self.settings["calls"] += 1
                self.settings["latest"] = step.number
                regkit.log("tally", self.settings["factor"] * self.settings["calls"])
                yield
        """
    )
    run = resume(
        train("hooks.tally.factor=1", "trainer.log_every=1", STOP), "hooks.tally.factor=10"
    )
    assert column(run, "tally") == [*range(1, 8), *range(80, 201, 10)]


def test_the_best_checkpoint_is_tested_with_the_state_that_it_had():
    add_task(
        "self.late, self.later = torch.ones(()), 1",
        "self.calls > 12 and (self.late.mul_(-2), setattr(self, 'later', 50))",
        "self.late * self.later",
    )
    keys = "data.test={_name_:rows,size:21,augment:false}", "data.val=${data.test}"
    run = train("task=own", *keys, "trainer.test_on=best", "trainer.micro_batch_size=8")
    assert run.summary["tested_step"] <= 10
    assert run.summary["test/loss"] == pytest.approx(min(column(run, "val/loss")))


@pytest.mark.parametrize(
    ("made", "kind"),
    [
        ("(n for n in range(9))", "generator"),
        ("[threading.Lock()]", "lock"),
        ("open('log', 'w')", ""),
    ],
)
def test_state_that_cannot_be_kept_fails_the_step_that_makes_it(made, kind):
    add_task(stepped=f"self.odd = {made} if self.calls >= 9 else None")
    keys = "task=own", "trainer.micro_batch_size=8", "trainer.checkpoint_every=4"
    with pytest.raises(
        regkit.UserError, match=rf"task\.odd\S* is of type {kind}.*not_checkpointed"
    ):
        train(*keys, out="out")
    assert regkit.Run("out").step in (8, 9)
    assert regkit.Run("out").load_model(8)
    add_parts("Own.not_checkpointed = ('odd',)")
    assert_same_run(resume("out", current_code=True), train(*keys))


def test_a_private_iterator_is_refused_in_a_librarys_subclass_too():
    add_parts(
        """
        @regkit.Model.register
        class Scaled(nn.Linear):
            def __init__(self, classes: int):
                super().__init__(4, classes)
                self._scales = iter(range(1, 999))

            def forward(self, rows):
                return super().forward(rows) / next(self._scales)
        """
    )
    with pytest.raises(regkit.UserError, match=r"model\._scales is of type range_iterator"):
        train("model._name_=scaled")


def test_an_iterator_is_refused_before_the_first_step():
    add_task("self.numbers = itertools.count(1)", scale="next(self.numbers)")
    with pytest.raises(regkit.UserError, match=r"task\.numbers is of type count"):
        train("task=own", out="out")
    assert not regkit.Run("out").step


@pytest.mark.parametrize(
    "change",
    [
        "step.model.body[2] = nn.ReLU()",
        "step.model.head = nn.Linear(8, 3)",
        "del step.model.body[3]",
        "nn.utils.prune.l1_unstructured(step.model.head, 'weight', 0.5)",
        "nn.utils.parametrizations.weight_norm(step.model.head)",
        "step.model.register_buffer('extra', torch.ones(1))",
    ],
)
def test_a_model_that_changes_its_structure_fails_in_that_step(change):
    add_hook(f"if step.number == 6: {change}")
    with pytest.raises(regkit.UserError, match="resume"):
        train("hooks.own=true", "trainer.checkpoint_every=5", out="out")
    assert regkit.Run("out").step == 6
    assert_same_run(resume("out", "hooks.own=false"), train())


def test_a_layer_without_weights_may_be_made_in_each_forward_pass():
    add_parts(
        """
        @regkit.Model.register
        class Careless(TinyNet):
            def forward(self, rows):
                self.squash = nn.Tanh()
                self.register_buffer("cache", rows.mean(0), persistent=False)
                return super().forward(self.squash(rows))
        """
    )
    assert_resumes("model=careless")


@pytest.mark.parametrize(
    "register",
    [
        "weight.register_hook(lambda gradient: gradient * mask)",
        "weight.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(mask), None)[1])",
        "register_forward_hook(lambda module, inputs, output: output * self.calls)",
        "register_forward_pre_hook(lambda m, a, k: ((a[0] * mask[0],), k), with_kwargs=True)",
        "register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * mask[0],))",
    ],
)
def test_a_torch_hook_lasts_until_its_handle_removes_it(register):
    add_hook(
        f"if step.number == 4: mask = torch.rand(3, 8); self.handle = step.model.head.{register}",
        "if step.number == 15: self.handle.remove()",
    )
    hooked = assert_resumes("hooks.own=true")
    assert column(hooked, "val/loss") != column(train(), "val/loss")


def test_a_torch_hook_behind_a_global_flag_is_there_once():
    add_parts("IS_HOOKED = []")
    doubling = "step.model.register_forward_hook(lambda module, inputs, output: 2 * output)"
    add_hook(f"IS_HOOKED or IS_HOOKED.append({doubling})")
    stopped = train_by_cli("hooks.own=true", STOP, expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli("hooks.own=true"))


def test_a_torch_hook_that_cannot_be_kept_may_only_look():
    register = "step.model.register_forward_hook(lambda m, i, output: output * next(scales))"
    add_hook(f"if step.number == 2: scales = itertools.count(); {register}")
    with pytest.raises(regkit.UserError, match="A torch hook changes a value"):
        train("hooks.own=true")


def test_a_wrapped_optimizer_keeps_its_groups_and_its_own_state():
    add_parts(
        """
        @regkit.Optimizer.register
        class Averaging(torch.optim.Optimizer):
            def __init__(self, params, lr: float):
                super().__init__(params, {"lr": lr})
                self.inner = torch.optim.Adam(self.param_groups)
                self.param_groups = self.inner.param_groups

            def step(self):
                self.inner.step()
                for p in self.param_groups[0]["params"]:
                    slow = self.state[p].setdefault("slow", p.detach().clone())
                    p.data.copy_(slow.lerp_(p.data, 0.5))
        """
    )
    assert_resumes("optimizer={_name_:averaging,lr:0.1}")
    add_parts(
        """
        Averaging.state_dict = lambda self: self.inner.state_dict()
        Averaging.load_state_dict = lambda self, state: self.inner.load_state_dict(state)
        """
    )
    assert_resumes("optimizer={_name_:averaging,lr:0.1}")


def test_a_quantization_observer_resumes():
    add_parts(
        """
        @regkit.Model.register
        class Quantized(TinyNet):
            def __init__(self):
                super().__init__()
                self.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
                torch.ao.quantization.prepare_qat(self, inplace=True)
        """
    )
    assert_resumes("model=quantized")


def test_a_hook_trains_the_probe_that_it_has_an_optimizer_for():
    add_parts(
        """
        @regkit.Hook.register
        class Probing:
            def __init__(self):
                self.probe = nn.Linear(1, 1)
                self.optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)

            def around_step(self, step):
                yield
                self.optimizer.zero_grad()
                (loss := (self.probe(torch.ones(1)) - 5).square().sum()).backward()
                self.optimizer.step()
                regkit.log("probe", loss)
        """
    )
    losses = column(assert_resumes("hooks.probing=true"), "probe")
    assert losses[-1] < losses[0] / 2


def test_a_run_to_fine_tune_from_names_no_function_in_the_new_model():
    add_parts("TinyNet.forward = lambda self, rows: self.head(self.squash(self.body(rows)))")
    add_parts("TinyNet.squash = staticmethod(torch.tanh)")
    add_hook("step.model.squash = torch.sin")
    source = train("hooks.own=true")
    assert source.load_model().squash is torch.sin
    tuned = train(f"init={{_name_:pretrained,source:{source.dir}}}", "trainer.steps=1")
    assert tuned.load_model().squash is torch.tanh


def test_a_removed_torch_hook_stays_removed():
    add_parts(
        """
        @regkit.Model.register
        class Damped(TinyNet):
            def __init__(self):
                super().__init__()
                self.damper = self.head.register_forward_hook(lambda _, inputs, output: output / 9)
        """
    )
    add_hook("step.number == 4 and step.model.damper.remove()")
    assert_resumes("model=damped", "hooks.own=true")


@pytest.mark.parametrize(
    ("guard", "counts"),
    [
        ("self.file is None", range(1, 21)),
        # Its other attributes say that the file is open, so it starts anew.
        ("not self.is_ready", [*range(1, 8), *range(1, 5), *range(1, 10)]),
        ("self.calls == 1", [*range(1, 8), *range(1, 5), *range(1, 10)]),
    ],
)
def test_a_hook_that_only_looks_may_hold_anything(guard, counts):
    set_up = f"if {guard}: self.file, self.is_ready = open('seen', 'a', buffering=1), True"
    held = "self.step, self.lock, self.began = step, threading.Lock(), time.time()"
    add_hook(set_up, f"self.file.write(str(self.calls) + ' '); self.file.flush(); {held}")
    assert_same_run(resume(resume(train("hooks.own=true", TWO_STOPS))), train())
    assert Path("seen").read_text().split() == list(map(str, counts))


def test_a_torch_hook_that_only_looks_is_registered_again():
    look = "step.model.head.register_forward_hook(lambda *_: regkit.log('seen', 1))"
    add_hook(f"if not self.is_ready: self.is_ready = bool({look})")
    run = resume(train("hooks.own=true", "trainer.log_every=1", STOP))
    assert len(column(run, "seen")) == 20


@pytest.mark.parametrize(
    "change",
    [
        "step.model.head.bias.data.add_(next(self.noise))",
        "step.optimizer.param_groups[0]['weight_decay'] = next(self.noise)",
        "step.model.body[3].p = next(self.noise) / 100",
    ],
)
def test_a_hook_that_changes_the_training_may_not(change):
    add_hook("self.noise = getattr(self, 'noise', itertools.count())", change)
    with pytest.raises(regkit.UserError, match=r"changes the training, and hooks\.own\.noise is"):
        train("hooks.own=true")


def test_a_prediction_has_the_tasks_state():
    add_task(members="predict = lambda self, model, batch: model(batch[0]) * self.calls")
    run = train("task=own", "trainer.micro_batch_size=8")
    rows = regkit.Dataset.load("rows", augment=False)
    expected = run.load_model()(regkit.collate([rows[index] for index in range(50)])[0]) * 20
    torch.testing.assert_close(run.predict(rows)["prediction"], expected)
