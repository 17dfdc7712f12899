"""Activation checkpointing, `micro_batch_size: auto`, and running out of memory."""

import re
import shlex

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    mistakes,
    train,
    train_by_cli,
)

import regkit

PARTS = """
    class Block(nn.Module):
        '''Has each kind of state that a second forward pass would move or misread.'''

        def __init__(self, stateful):
            super().__init__()
            self.linear, self.dropout, self.stateful = nn.Linear(8, 8), nn.Dropout(0.2), stateful
            self.penalties, self.count, self.rng = [], 0, numpy.random.default_rng(0)
            if stateful:
                self.linear = nn.utils.parametrizations.spectral_norm(self.linear)
            self.norm = nn.BatchNorm1d(8)

        def forward(self, *, rows):
            hidden = self.dropout(self.norm(self.linear(rows)))
            if self.training and self.stateful:
                self.count += 1
                hidden = hidden * (random.random() + numpy.random.rand() + self.rng.random())
                hidden = hidden * (1 + 1 / self.count)
                self.penalties.append(hidden.square().mean())
                regkit.log("count", self.count)
            return rows + hidden.tanh()

    @regkit.Model.register
    class Deep(nn.Module):
        def __init__(self, stateful: bool = False):
            super().__init__()
            self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
            self.blocks = nn.ModuleList(Block(stateful) for _ in range(3))

        def forward(self, rows):
            rows = self.first(rows)
            for block in self.blocks:
                rows = block(rows=rows)
                while block.penalties:
                    rows = rows - 0.01 * block.penalties.pop()
            return self.last(rows)

    @regkit.Task.register
    class Limited:
        '''Is out of memory from a step on, if a forward pass keeps more than so many values.'''
        def __init__(self, most: int = 10**9, evaluates: int = 10**9):
            self.most, self.evaluates = most, evaluates

        def step(self, model, batch):
            sizes = []
            note = lambda tensor: sizes.append(tensor.numel()) or tensor
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
            is_over = sum(sizes) > self.most if model.training else len(batch[0]) > self.evaluates
            if is_over and regkit.progress().step > 6:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return regkit.Output(loss, metrics={"kept": sum(sizes)})

    CALLS = [0]

    @regkit.Task.register
    class Narrow:
        '''The last rank has room for so many rows. A global shows any trace of a trial.'''
        def __init__(self, rows: int):
            self.rows = rows

        def step(self, model, batch):
            if len(batch[0]) > self.rows and regkit.dist.rank() == regkit.dist.world_size() - 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            CALLS[0] += 1
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
            return regkit.Output(loss, metrics={"calls": CALLS[0]})
"""
DEEP, ON = "model={_name_: deep}", "trainer.activation_checkpointing=true"


@pytest.fixture(autouse=True)
def _parts(project):
    add_parts(PARTS)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.stateful=true", "trainer.precision=bf16"],
        ["trainer.exact=true", "trainer.micro_batch_size=4"],
        ["trainer.strategy=fsdp", "trainer.fsdp.wrap=Linear", "launcher.processes=2"],
        ["trainer.strategy=accelerate", "launcher.processes=2"],
        ["trainer.compile=eager", "hooks.ema=true"],
    ],
    ids=lambda each: each[0],
)
def test_recomputing_keeps_every_bit(overrides):
    assert_same_run(train_by_cli(DEEP, *overrides), train_by_cli(DEEP, *overrides, ON))


def test_it_keeps_fewer_values_and_takes_classes():
    def kept(choice):
        run = train(DEEP, "task=limited", f"trainer.activation_checkpointing={choice}")
        return column(run, "train/kept")[-1]

    assert kept("true") == kept("[Block, Dropout]") < kept("false") / 3
    sizes = [cli("check", "exp.yaml", DEEP, *each, "--build") for each in ([], [ON])]
    assert len({re.search("activations.*", each)[0] for each in sizes}) == 2
    with pytest.raises(regkit.UserError, match=r"no module is a Blok\. Did you mean 'Block'"):
        kept("Blok")
    with pytest.raises(regkit.UserError, match="no repeated blocks"):
        train(ON)


def ways_out(*overrides, out):
    said = cli("run", "exp.yaml", DEEP, "task=limited", *overrides, "--out", out, expect=1)
    return [shlex.split(each) for each in re.findall(r"^ +regkit (resume .*=.*)", said, re.M)]


def test_out_of_memory_names_resumes_that_fit_and_the_first_keeps_the_bits():
    whole = train(DEEP, "task=limited")
    most = f"task.most={int(column(whole, 'train/kept')[-1]) - 1}"
    cli(*ways_out(most, out="same")[0])
    assert_same_weights(whole, "same")
    smaller = ways_out(most, out="smaller")[1]
    assert smaller[-1] == "trainer.micro_batch_size=4"
    cli(*smaller)
    cli(*ways_out("task.evaluates=4", out="evaluating")[0])
    assert_same_weights(whole, "evaluating")


AUTO = "trainer.micro_batch_size=auto"


@pytest.mark.parametrize(
    ("overrides", "size"),
    [
        ([], 4),
        (["launcher.processes=2", "data.train=stream", "hooks.ema=true"], 3),
        (["launcher.processes=2", "trainer.exact=true", "task=classification"], 6),
    ],
)
def test_auto_takes_the_largest_that_fits_everywhere_and_equals_that_number(overrides, size):
    keys = DEEP, "task={_name_: narrow, rows: 5}", "trainer.batch_size=12", *overrides
    found = train_by_cli(*keys, AUTO)
    given = train_by_cli(*keys, f"trainer.micro_batch_size={size}")
    assert found.config == given.config
    assert_same_run(found, given)
    cli("run", "exp.yaml", *keys, AUTO, "--out", found.dir)
    assert found.config == given.config


def test_auto_tries_the_longest_samples_and_says_when_nothing_fits():
    add_parts("""
        Rows.lengths = property(lambda self: [1] * (self.size - 1) + [9])

        @regkit.Task.register
        def picky(model, batch):
            last = Rows(augment=False)[49][0]
            if len(batch[0]) > 2 and (batch[0] == last).all(1).any():
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """)
    run = train("task=picky", "data.train.augment=false", AUTO)
    assert run.config["trainer"]["micro_batch_size"] == 2
    with pytest.raises(regkit.UserError, match="even with the smallest"):
        train("task={_name_: narrow, rows: 0}", AUTO)
    assert list(mistakes(AUTO, "trainer.strategy=fsdp")) == ["trainer.micro_batch_size"]


@pytest.mark.on_device(fake=False)
def test_auto_and_the_message_where_memory_is_really_short(device):
    """Each row takes a 12th of the GPU. On the CPU, the error is injected."""
    room = torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    add_parts(f"""
        @regkit.Task.register
        def wide(model, batch):
            held = batch[0].new_empty(len(batch[0]) * {room // 12}, dtype=torch.uint8)
            if not held.is_cuda and len(batch[0]) > 12:
                raise torch.OutOfMemoryError("out of memory")
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
    """)
    keys = "task=wide", "trainer.batch_size=16", "trainer.steps=2", "data.val=null"
    assert train(*keys, AUTO).config["trainer"]["micro_batch_size"] == 8
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(*keys)
    assert "trainer.micro_batch_size=8" in caught.value.__notes__[-1]


ODD = """
    import collections, copy

    class Odd(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.kind, self.linear = kind, nn.Linear(4, 4)
            self.recent, self.plain = collections.deque([1.0], 3), torch.ones(4)
            self.frozen, self.box = nn.Parameter(torch.ones(4), False), numpy.ones(1)
            self.register_buffer("unsaved", torch.ones(4), persistent=False)

        def forward(self, features):
            rows = features[-1].relu_() if self.kind == "in place" else sum(features)
            if self.training:
                self.recent.append(self.recent[-1] * 1.01)
                for each in (self.plain, self.unsaved):
                    each.mul_(1.01)
                self.frozen.data += self.kind == "frozen"
                self.box += self.kind == "array"
            scale = sum(self.recent) * float(self.box[0]) * self.plain * self.unsaved
            return (self.linear(rows) * scale).tanh()

    @regkit.Model.register
    class Dense(nn.Module):
        def __init__(self, kind: str = ""):
            super().__init__()
            self.blocks = nn.ModuleList(Odd(kind) for _ in range(3))

        def forward(self, rows):
            features = [rows * 1]
            for block in self.blocks:
                features.append(block(features))
            return features[-1][:, :3]

    @regkit.Task.register
    class Tricks:
        def __init__(self, shift: int):
            self.shift = shift

        def step(self, model, batch):
            halved = {name: each / 2 for name, each in model.named_parameters()}
            logits = torch.func.functional_call(model, halved, batch[0])
            shifted = lambda *given: given[-1] + self.shift
            with model.blocks[1].linear.register_forward_hook(shifted):
                logits = logits + model(batch[0])
            teacher = copy.deepcopy(model).eval().requires_grad_(False)
            teacher.blocks[0].linear.weight.zero_()
            logits = logits + teacher(batch[0])
            slopes = torch.func.jacrev(teacher)(batch[0][:1])
            return nn.functional.cross_entropy(logits, batch[1]) + slopes.sum()
"""


@pytest.mark.parametrize("compile", ["false", "eager"])
def test_lists_swapped_weights_passing_hooks_copies_and_state_in_tensors_keep_the_bits(compile):
    add_parts(ODD)
    shift = int(compile == "false")  # torch's compiler does not notice a new hook
    keys = "model={_name_: dense}", f"task={{_name_: tricks, shift: {shift}}}", "trainer.steps=4"
    keys += (f"trainer.compile={compile}",)
    assert_same_weights(train(*keys), train(*keys, ON))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("in place", "its input in place"), ("frozen", "a frozen param"), ("array", "another output")],
)
def test_what_a_second_pass_would_get_wrong_is_refused(kind, cause):
    add_parts(ODD)
    with pytest.raises(regkit.UserError, match=f"Odd cannot be recomputed.*{cause}"):
        train(f"model={{_name_: dense, kind: '{kind}'}}", ON)
