"""Generated tasks, hooks, models and datasets with plain state, held to their unbroken runs."""

import shutil
import textwrap
from pathlib import Path

import pytest
from hypothesis import strategies as st
from property_support import for_all
from support import FIXTURES, add_parts, assert_same_run, resume, train

# How to make a value, and an expression that changes it, as `v`, and gives a number.
RNGS = [
    ("torch.Generator().manual_seed(1)", "torch.rand((), generator=v).item()"),
    ("numpy.random.default_rng(1)", "v.random()"),
    ("numpy.random.Generator(numpy.random.MT19937(1))", "v.normal()"),
    ("numpy.random.RandomState(1)", "v.randn()"),
    ("random.Random(1)", "v.gauss(0, 1)"),
]
VALUES = [
    *RNGS,
    ("[0]", "v.__setitem__(0, v[0] + 1) or v[0]"),
    ("[]", "v.append((len(v), torch.rand(2))) or v[0][1][0].item() * len(v)"),
    ("set()", "v.add(random.randrange(9)) or sum(v)"),
    ("collections.deque(maxlen=3)", "v.append(random.random()) or sum(v)"),
    ("collections.Counter()", "v.update('ab'[: random.randint(1, 2)]) or v['b']"),
    ("collections.OrderedDict(a=1, b=2, c=3)", "v.move_to_end(next(iter(v))) or [*v.values()][0]"),
    ("collections.defaultdict(list)", "v[len(v) % 4].append(1) or len(v[0])"),
    ("torch.zeros(3)", "v.lerp_(torch.rand(3), 0.3).sum().item()"),
    ("torch.zeros(2, 3, dtype=torch.int16).T", "v[1].add_(1).sum().item()"),
    ("numpy.ones(2)", "float(numpy.multiply(v, 1.1, out=v)[0])"),
    ("Mean()", "v.add(random.random())"),
    ("Slotted()", "v.add(1)"),
    ("Tally()", "v.add(2)"),
]
# A model that gains one in a step has changed its structure.
MODULE = "nn.BatchNorm1d(1, affine=False)", "v.train()(torch.rand(4, 1)).any() * v.running_mean[0]"
# How to wrap a value `x`, and how to get it back.
NESTS = [
    ("[None, {x}]", "{x}[1]"),
    ("(1, {x})", "{x}[1]"),
    ("{{'a.b': {x}, 2: 0}}", "{x}['a.b']"),
    ("types.SimpleNamespace(inner={x})", "{x}.inner"),
    ("Mean({x})", "{x}.held"),
    ("Slotted({x})", "{x}.held"),
    ("Pair(0, {x})", "{x}.second"),
]
HELPERS = """
    import collections, dataclasses, math, types

    Pair = collections.namedtuple("Pair", "first second")

    class Mean:
        def __init__(self, held=None):
            self.held, self.total, self.count, self.itself = held, 0.0, 0, self

        def add(self, value):
            self.total, self.count = self.total + value, self.count + 1
            return self.total / (self.count + 1)

    class Slotted:
        __slots__ = ("count", "held", "total")

        def __init__(self, held=None):
            self.held, self.total, self.count = held, 0.0, 0

        add = Mean.add

    @dataclasses.dataclass
    class Tally:
        total: float = 0.0
        count: int = 0
        add = Mean.add
"""
PARTS = """
    @regkit.Task.register
    class Drawn(TaskState):
        def step(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1]) * self.advance()

    @regkit.Hook.register
    class DrawnHook(HookState):
        def before_update(self, step):
            step.model.head.weight.grad *= self.advance()

    @regkit.Model.register
    class DrawnNet(ModelState, TinyNet):
        def forward(self, rows):
            return super().forward(rows * self.advance())

    @regkit.Dataset.register
    class DrawnRows(DatasetState, Rows):
        def __getitem__(self, index):
            row, label = super().__getitem__(index)
            return row * self.advance(), label
"""
KEYS = "task=drawn", "hooks.drawn-hook=true", "model=drawn-net", "data.train=drawn-rows"
ANY_TIME = st.sampled_from([0, 0, 1, 3, 9])


def states(values, made_in):
    """Each is a value, the nests around it, and the call that makes it; 0 for the constructor."""
    one = st.tuples(st.sampled_from(values), st.lists(st.sampled_from(NESTS), max_size=3), made_in)
    return st.lists(one, min_size=1, max_size=4)


def class_with(name, state, counts=True):
    built, advanced = [], []
    for number, ((value, change), nests, made_in) in enumerate(state):
        place = f"self.state{number}"
        for wrap, _ in nests:
            value = wrap.format(x=value)
        inner = place
        for _, unwrap in reversed(nests):
            inner = unwrap.format(x=inner)
        built.append(f"{place} = {'None' if made_in else value}")
        advanced += [f"if self.calls == {made_in}: {place} = {value}"] * bool(made_in)
        advanced.append(f"if {place} is not None: v = {inner}; total += float({change})")
    methods = {
        "__init__": ["super().__init__()", "self.calls = 0", *built],
        "advance": [
            f"self.calls += {+counts}",
            "total = 0",
            *advanced,
            "return 2 + math.sin(total)",
        ],
    }
    body = "".join(f"def {n}(self):\n    " + "\n    ".join(m) + "\n" for n, m in methods.items())
    return f"class {name}:\n{textwrap.indent(body, '    ')}"


@pytest.mark.usefixtures("project")
@for_all(
    *[states([*VALUES, MODULE], ANY_TIME)] * 2,
    states(VALUES, ANY_TIME),
    states(RNGS, st.just(0)),
    st.sets(st.integers(1, 11), min_size=1, max_size=2),
    examples=20,
)
def test_a_resumed_run_equals_the_unbroken_one(task, hook, model, dataset, stops):
    shutil.copy(FIXTURES / "parts.py", Path("parts.py"))
    add_parts(HELPERS)
    for name, state in {"TaskState": task, "HookState": hook, "ModelState": model}.items():
        add_parts(class_with(name, state))
    add_parts(class_with("DatasetState", dataset, counts=False))
    add_parts(PARTS)
    faults = ",".join(f"{step}:SIGTERM" for step in stops)
    run = train(*KEYS, "trainer.steps=12", f"hooks.fault.at={{{faults}}}")
    for _ in stops:
        run = resume(run)
    assert_same_run(run, train(*KEYS, "trainer.steps=12"))
