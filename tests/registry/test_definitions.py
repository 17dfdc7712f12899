"""Fingerprints of classes and functions that a notebook defines."""

import copy
import os
import sys
import textwrap

import pytest
import torch
from support import call, write

from regkit.registry.definitions import differs, fingerprints

CELL = """
import dataclasses, enum, functools, types
import torch
from torch import nn

SCALE = 2.0
SIZES = {"inner": 3, "unread": 0}
OPTIONS = {"bias": True, "tags": {"a", "b", "c", "d"}}
DILATIONS = [1, 2]
DTYPE = torch.float32
ACTIVATION = nn.ReLU()
settings = types.SimpleNamespace(shift=0.5, unread=0)
device = "cpu"
rows = torch.ones(3)

class CFG:
    power = 2
    unread = 0

class Mode(enum.Enum):
    FAST = 11

@dataclasses.dataclass
class Shape:
    depth: int = 12

@functools.cache
def helper(x):
    return helper(x - 1) if x else 13

def times(factor):
    return lambda x: x * factor

twice = times(14)
clip = functools.partial(torch.clamp, min=-15)

class Base(nn.Module):
    def extra(self):
        return 16

class Net(Base):
    '''The model.'''
    gain = 17
    _private = 18

    def __init__(self, width=19, *, heads=20):
        super().__init__()
        self.gain = self.gain + self._private
        self.layer = nn.Linear(1, SIZES["inner"], OPTIONS.get("bias")).to(device, DTYPE)

    @property
    def size(self):
        return [each + 21 for each in DILATIONS]

    @staticmethod
    def make():
        class Inner:
            '''A class in a function.'''
            value = 22
        return Inner, Shape(), Mode.FAST, rows

    @torch.no_grad()
    def forward(self, x):
        '''Computes it.'''
        try:
            if self.training in {"p", "q", "r", "s"}:  # a comment
                x = torch.relu(x)
        finally:
            pass
        x = x.sum(dim=0)
        return clip(twice(ACTIVATION(x))) * SCALE + helper(1) + settings.shift ** CFG.power
"""


def run_cell(text, file="<cell 1>"):
    names = {"__name__": "__main__"}
    exec(compile(textwrap.dedent(text), file, "exec"), names)
    return names


def changed_names(before, now):
    return [name for name, digest in before.items() if differs(digest, now.get(name))]


def after(old, new):
    assert CELL.count(old) == 1
    return fingerprints(run_cell(CELL.replace(old, new), "<cell 2>")["Net"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "99") for number in range(11, 23)),
        ("SCALE = 2.0", "SCALE = 2"),
        ('"inner": 3', '"inner": 4'),
        ('"bias": True', '"bias": False'),
        ("[1, 2]", "[2, 1]"),
        ("float32", "float64"),
        ("nn.ReLU()", "nn.Tanh()"),
        ("shift=0.5", "shift=0.6"),
        ("power = 2", "power = 3"),
        ("torch.clamp", "torch.clip"),
        ("(nn.Module)", "(nn.Sequential)"),
        ("* SCALE", "/ SCALE"),
        ("torch.relu", "torch.tanh"),
        ("dim=0", "keepdim=0"),
        ("        x = x.sum", "            x = x.sum"),
        ("@torch.no_grad()", ""),
    ],
)
def test_an_edit_to_what_it_does_changes_the_fingerprints(old, new):
    assert changed_names(fingerprints(run_cell(CELL)["Net"]), after(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch\n", "# moved\n\n\nimport torch\n"),
        ("import torch\n", "torch = __import__('torch')\n"),
        ("# a comment", "\n\n                # another"),
        ("'''The model.'''", ""),
        ("'''Computes it.'''", ""),
        ("'''A class in a function.'''", ""),
        ("x.sum(dim=0)", "(x\n.sum(\ndim=0,\n))"),
        ('"unread": 0', '"unread": 1'),
        ("unread=0", "unread=1"),
        ("unread = 0", "unread = 1"),
        ('"cpu"', '"cuda"'),
        ("rows = torch.ones(3)", "def unused(): pass"),
    ],
)
def test_any_other_edit_does_not(old, new):
    assert changed_names(fingerprints(run_cell(CELL)["Net"]), after(old, new)) == []


@pytest.mark.parametrize(
    "setting",
    [
        "cfg = Settings(t=VALUE, unread=OTHER)",
        "cfg = ByAttribute(t=VALUE, unread=OTHER)",
        "cfg = omegaconf.OmegaConf.create({'t': '${u}', 'u': VALUE, 'unread': OTHER})",
        "cfg = types.SimpleNamespace(t=VALUE, unread=OTHER)",
        "cfg = nn.LeakyReLU(VALUE)",
        "cfg = nn.Sequential([nn.ReLU, nn.Tanh][VALUE]())",
    ],
)
def test_a_setting_in_an_object_counts(setting):
    cell = f"""
        import types, omegaconf
        from torch import nn
        class Settings:
            def __init__(self, **values):
                vars(self).update(values)
        class ByAttribute(dict):
            __getattr__ = dict.__getitem__
        {setting}
        class Net(nn.Module):
            def forward(self, x):
                self.t = {"cfg(x)" if "nn." in setting else "cfg.t"}
                return x * self.t
    """
    first, other_value, other_unread = (
        fingerprints(run_cell(cell.replace("VALUE", value).replace("OTHER", other))["Net"])
        for value, other in ("00", "10", "01")
    )
    assert first == other_unread != other_value


def test_using_the_class_does_not():
    net = run_cell(CELL)["Net"]
    before = fingerprints(net)
    copy.deepcopy(net())(torch.ones(2, 1))
    assert net.__annotations__ == {}  # which Python adds to the class when it is first read
    assert fingerprints(net) == before


@pytest.mark.parametrize(
    ("state", "change"),
    [
        ("state = 0", "global state; state += 1"),
        ("state = [0]", "state.append(1)"),
        ("state = [0]", "state[0] += 1"),
        ("state = [0]", "state[:] = [1]"),
        ("state = list(range(50))", "import random; random.shuffle(state)"),
        ("state = {}", "state[len(state), 'key'] = 1"),
        ("state = {'a': [0]}", "state['a'].append(1)"),
        ("state = {'a': 0}", "(state\n.update(a=1))"),
        ("state = {'a': 0}", "alias = state; alias['a'] = 1"),
        ("state = [0]\ndef add(to): to.append(1)", "add(state)"),
        ("state = {}\ndef put(to, value): to[1] = value", "put(state, 1)"),
        ("state = []", "[state][0].append(1)"),
        ("import collections; state = collections.defaultdict(int)", "state['a']"),
        ("import types; state = types.SimpleNamespace(n=0)", "state.n += 1"),
        ("class state: n = 0", "state.n += 1"),
        ("class state: n = 0", "state.added = 1"),
        ("class state:\n def __init__(self): type(self).n = 1", "state()"),
        ("class state:\n seen = {}\n def see(self): self.seen[1] = 1", "state().see()"),
        ("def state(cache={}): cache[1] = 1", "state()"),
        (
            "def make(n=0):\n def count():\n  nonlocal n; n += 1\n return count\nstate = make()",
            "state()",
        ),
        (
            "state = {}\nclass Log:\n def __init__(self, to): self.to = to\n"
            " def add_row(self): self.to[1] = 1",
            "Log(state).add_row()",
        ),
        ("", "global state; state = 1"),
        ("state = {'a': []}", "[each.append(1) for each in state.values()]"),
        ("class M: n = 0\nstate = M()", "setattr(state, 'n', state.n + 1)"),
    ],
)
def test_what_a_hook_changes_is_exempt_and_hides_no_edit(state, change):
    cell = f"{state}\nK = 1\ndef model(): return state, K\ndef hook(): {change}"
    stored = fingerprints((names := run_cell(cell))["model"])
    names["hook"]()
    stored |= dict.fromkeys(changed_names(stored, fingerprints(names["model"])))
    names["hook"]()
    for model in (names["model"], run_cell(cell)["model"]):
        assert changed_names(stored, fingerprints(model)) == []
    names["K"] = 2
    assert changed_names(stored, fingerprints(names["model"])) == ["K"]


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("@dataclass\nclass C: t: int\ncfg = C(VALUE)\ndef model(): (lambda c: c.t)(cfg)", "cfg.t"),
        ("@dataclass(slots=True)\nclass C: t: int\ncfg = C(VALUE)\ndef model(): cfg.t", "cfg.t"),
        ("class K: eps = VALUE\ndef model(config): config.eps = K.eps", "K.eps"),
        ("import datetime\nEND = datetime.date(2020, 1, 1 + VALUE)\ndef model(): END", "END"),
        ("import torch\nN = torch.distributions.Normal(VALUE, 1)\ndef model(): N", "N"),
        ("import torch\nW = [torch.ones(1), None][VALUE]\ndef model(): W", "W"),
        ("import pstats\np = pstats.StatsProfile(VALUE, {})\ndef model(): print(p)", "p.total_tt"),
        ("ROWS = [{'x': VALUE}] * 99\ndef model(): ROWS", "ROWS"),
        (
            "import argparse\nargs = argparse.Namespace(t=VALUE, resume=VALUE)\n"
            "def layer(a): a.t\ndef model(): layer(args)",
            "args.t",
        ),
        ("DROP = [0] * VALUE\ndef model(): return DROP", "DROP"),
    ],
)
def test_a_change_has_a_name(cell, name):
    cells = (f"from dataclasses import dataclass\n{cell.replace('VALUE', v)}" for v in "01")
    assert changed_names(*(fingerprints(run_cell(each)["model"]) for each in cells)) == [name]


@pytest.mark.parametrize("body", ["pass", "def step(self, closure=None): pass"])
def test_building_an_optimizer_does_not_change_its_class(body):
    names = run_cell(
        f"""
        import torch
        class Base(torch.optim.Optimizer):
            {body}
        class Mine(Base): pass
        """
    )
    before = fingerprints(names["Mine"])
    for name in ("Mine", "Base"):
        names[name]([torch.zeros(1)], {})
        assert fingerprints(names["Mine"]) == before


def test_it_follows_the_users_modules_and_no_library(monkeypatch):
    write("own_helpers.py", "def act(x): return x\ndef unused(): pass")
    monkeypatch.syspath_prepend(".")
    names = run_cell("import own_helpers\ndef model(x): return own_helpers.act(x)")
    before = fingerprints(names["model"])
    names["own_helpers"].unused = None
    assert fingerprints(names["model"]) == before
    names["own_helpers"].act = lambda x: -x
    assert fingerprints(names["model"]) != before
    assert fingerprints(torch.nn.Linear) == fingerprints(torch.relu) == {}


def test_it_is_equal_in_other_processes():
    without_torch = CELL.replace("import torch\nfrom torch import nn\n", "")
    script = write(
        "script.py",
        "import types\nfrom regkit.registry.definitions import fingerprints\n"
        "torch = types.SimpleNamespace(float32=1, ones=int, clamp=min, relu=abs)\n"
        "torch.no_grad = lambda: lambda function: function\n"
        "nn = types.SimpleNamespace(Module=object, ReLU=object)\n"
        f"{without_torch}\nprint(fingerprints(Net))",
    )
    outputs = {
        call([sys.executable, script], env=os.environ | {"PYTHONHASHSEED": s}) for s in "123"
    }
    assert len(outputs) == 1 and "Net.forward" in outputs.pop()
