import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import regkit
from regkit.weights.modules import load_weights, pack_weights
from regkit.weights.packing import Packed, pack, restore_devices


def test_state_comes_back_with_its_types():
    state = {
        "plain": [None, True, 2**90, 0.1, math.inf, "é", b"\0", Path("a")],
        (1, "key"): (Counter([3, 3]), OrderedDict(a={1}), deque([1], 5), defaultdict(list, a=[1])),
        "tensors": [
            torch.ones(2, 3).T,
            torch.ones(1, dtype=torch.bfloat16),
            torch.tensor(1j),
            torch.ones(0),
        ],
        "numpy": [
            numpy.float64(0.5),
            numpy.ones((2, 0)),
            numpy.array(["a"]),
            numpy.random.get_state(),
        ],
        "generators": [random.getstate(), numpy.random.default_rng(0).bit_generator.state],
    }
    pack(state).copied().write(Path("state"))
    assert repr(Packed.read(Path("state")).unpack()) == repr(state)


class WithExtra(nn.Linear):
    note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_weights_of_a_wrapped_module_with_extra_state():
    source, target = WithExtra(2, 2), WithExtra(2, 2)
    source.note = "kept"
    pack_weights(torch.compile(source, backend="eager")).copied().write(Path("weights"))
    load_weights(target, Path("weights"))
    assert target.note == "kept" and torch.equal(target.weight, source.weight)
    with pytest.raises(regkit.UserError, match=r"weight is \[2, 2\] there and \[3, 2\] here"):
        load_weights(WithExtra(2, 3), Path("weights"))


def test_what_was_on_a_device_goes_back_there():
    """Through two packings, as a rank's own state is gathered and then saved."""
    device = torch.device("meta")
    packed = pack({"queue": deque([torch.ones(2, device=device)], 3), "count": torch.ones(1)})
    packed.tensors = {name: torch.ones(each.shape) for name, each in packed.tensors.items()}
    pack(packed.copied().unpack()).copied().write(Path("state"))
    state = restore_devices(Packed.read(Path("state")).unpack(), device)
    assert state["queue"][0].is_meta and state["queue"].maxlen == 3 and state["count"].is_cpu
