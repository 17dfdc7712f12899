"""Brings any loader back to where it was, by reading its latest pass again.

A pass depends on the global RNGs, on the loader's own objects, and on its persistent workers. A
`Tape` records each of those as the pass goes, and sets them again for the replay.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, get_worker_info

from regkit.debug.hashing import fingerprint
from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.experiment.lightning.attributes import DataAttributes
from regkit.experiment.lightning.private import Internals
from regkit.runtime import world
from regkit.runtime.active import heartbeat
from regkit.runtime.seeding import get_states, set_states
from regkit.runtime.torch_private.dataloader import call_in_workers, has_persistent_workers
from regkit.weights.packing import Packed

_log = logging.getLogger(__name__)


@dataclass
class _Pass:
    """Call 0 makes the iterator, and each later call fetches a batch."""

    number: int
    calls: int = 0
    objects: dict[int, Any] = field(default_factory=dict)
    """By call, the loaders' changed attributes before it."""
    rngs: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By call, the global RNGs that it drew from, if something else had drawn from them since."""
    workers: dict[int, list[Any]] = field(default_factory=dict)
    first_batch: str | None = None


class Tape:
    """Records the loaders of the training loop or of the validation loop."""

    def __init__(self, split: str, inside: Internals) -> None:
        self._split, self._inside = split, inside
        self.datamodule: DataAttributes | None = None
        """Set once training begins. Up to there, a resume does all that the first attempt did."""
        self._request: dict[str, Any] = {"number": 0}
        self.loaders: list[Any] = []
        self._objects: DataAttributes | None = None
        self._passes: list[_Pass] = []
        self._script: dict[int, _Pass] = {}
        self._next_pass = 0
        self._left_as: dict[str, Any] = {}
        self._has_workers = self._has_iterator = self._draws_once = False

    def note_request(self) -> None:
        """Call this before the user's code is asked for the loaders."""
        self._request = {"number": self._request["number"] + 1}
        self._objects, self._passes, self._next_pass = None, [], 0
        if self.datamodule:
            self._request |= {"epoch": self._inside.trainer.current_epoch, "rngs": get_states()}
            self._request["datamodule"] = self.datamodule.copy()

    def begin_pass(self, loaders: list[Any]) -> None:
        if self._objects is None:
            self._take_stock(loaders)
        assert self._objects
        self._has_iterator = self._has_iterator or self._objects.holds_iterator
        earlier = self._passes if self._has_iterator else []
        self._passes, self._left_as = [*earlier, current := _Pass(self._next_pass)], {}
        self._next_pass += 1
        saved = self._script.get(current.number, current)
        for number, loader in enumerate(loaders):
            if has_persistent_workers(loader):
                states = saved.workers.get(number)
                current.workers[number] = call_in_workers(loader, _exchange_state, states)
        if self._split == "train" or self._has_workers or self._has_iterator:
            self.note_objects()

    def _take_stock(self, loaders: list[Any]) -> None:
        trainer, numbered = self._inside.trainer, list(enumerate(loaders))
        roots = {f"dataset {n}": getattr(each, "dataset", None) for n, each in numbered}
        roots |= {f"loader {n}": each for n, each in numbered}
        self.loaders, closed = loaders, [trainer.lightning_module, trainer.datamodule]
        if not all(isinstance(each, DataLoader) for each in loaders):
            roots["datamodule"] = closed.pop()  # a generator hides the datasets that it reads
        self._objects = DataAttributes(roots, [each for each in closed if each is not None])
        self._has_workers, self._has_iterator = any(map(has_persistent_workers, loaders)), False
        self._draws_once = len(loaders) == 1 and _orders_samples_at_once(loaders[0])

    def note_objects(self) -> None:
        """Record the loaders' objects before the next call, which hooks may have changed."""
        if self._objects and self._passes and not self._script:
            self._passes[-1].objects[self._passes[-1].calls] = self._objects.copy()

    def record(self, call: Callable[[], Any]) -> Any:
        current = self._passes[-1]
        number, current.calls = current.calls, current.calls + 1
        if self._script:
            return self._replay(call, current, number)
        is_replayed = self._split == "train" or self._has_workers or self._has_iterator
        if (number > 1 and self._draws_once) or not is_replayed:
            return call()
        before = get_states()
        try:
            result = call()
        finally:
            drawn = {n: each for n, each in get_states().items() if not _is_same(each, before[n])}
            if moved := [n for n in drawn if not _is_same(before[n], self._left_as.get(n))]:
                current.rngs[number] = {name: before[name] for name in moved}
            self._left_as |= drawn
        if number == 1:
            current.first_batch = _fingerprint(result)
        return result

    def _replay(self, call: Callable[[], Any], current: _Pass, number: int) -> Any:
        if (saved := self._script.get(current.number)) is None:
            return call()
        if self._objects and number in saved.objects:
            self._objects.load(saved.objects[number].copied().unpack())
        set_states(saved.rngs.get(number, {}))
        result = call()
        if number == 1 and saved.first_batch not in (None, _fingerprint(result)):
            _log.warning(
                f"The {self._split} loader of rank {world.current().rank} gives other batches than "
                "before the stop, so this run will differ from an unbroken one. The data has "
                "changed, or the loader draws from a generator without a seed."
            )
        return result

    def state_dict(self) -> dict[str, Any]:
        def plain(copies: dict[Any, Any]) -> dict[Any, Any]:
            return {n: vars_of(e) if isinstance(e, Packed) else e for n, e in copies.items()}

        def vars_of(packed: Packed) -> dict[str, Any]:
            return {"outline": packed.outline, "tensors": packed.tensors}

        return {
            "request": plain(self._request),
            "passes": [vars(each) | {"objects": plain(each.objects)} for each in self._passes],
            "objects": self._objects and self._objects.state_dict(),
            "has_iterator": self._has_iterator,
        }

    def restore(self, saved: dict[str, Any], is_in_pass: bool) -> None:
        passes = [_Pass(**each) for each in saved["passes"]]
        for each in passes:
            each.objects = {call: Packed(**copy) for call, copy in each.objects.items()}
        self._script = {each.number: each for each in passes}
        self._ask_again(saved["request"], with_data=True)
        for each in passes if is_in_pass or self._has_workers or saved["has_iterator"] else ():
            if each.number >= self._next_pass:
                self._next_pass = each.number
                self._inside.begin_pass(self._split)
            with suppress(StopIteration):
                while (
                    self._passes[-1].number == each.number and self._passes[-1].calls < each.calls
                ):
                    self._inside.skip_batch(self._split)
        self._script, self._has_iterator = {}, saved["has_iterator"]
        if passes:
            self._passes, self._next_pass = passes, passes[-1].number + 1
        if self._objects and saved["objects"]:
            self._objects.load(saved["objects"])

    def restore_datasets(self, saved: dict[str, Any], with_data: bool) -> None:
        """For other ranks, batches or data, which the recorded pass does not fit."""
        self._ask_again(saved["request"], with_data)
        if with_data and self._objects and saved["objects"]:
            datasets = [name for name in self._objects.roots if name.startswith("dataset")]
            self._objects.load(saved["objects"], datasets)

    def _ask_again(self, request: dict[str, Any], with_data: bool) -> None:
        if "epoch" not in request:
            return
        request = request | {"datamodule": Packed(**request["datamodule"])}
        if self.datamodule and with_data:
            self.datamodule.load(request["datamodule"].copied().unpack())
        set_states(request["rngs"])
        self._inside.request_loaders(self._split, request["epoch"])
        self._request = request if with_data else self._request

    def held(self) -> dict[int, Any]:
        """Return the objects that the loaders hold, by id."""
        nodes = self._objects.built.values() if self._objects else ()
        return {id(each.value): each.value for each in nodes}


@functools.cache
def taped(combined_loader: type) -> type:
    """Return a subclass of a CombinedLoader, whose calls go through its `tape` if it has one."""

    class Taped(combined_loader):  # type: ignore[misc]
        tape: Tape | None = None

        def __iter__(self) -> Any:
            if self.tape is None:
                return super().__iter__()
            self.tape.begin_pass(self.flattened)
            return self.tape.record(super().__iter__)

        def __next__(self) -> Any:
            heartbeat.count += 1
            return self.tape.record(super().__next__) if self.tape else super().__next__()

    return Taped


def _orders_samples_at_once(loader: Any) -> bool:
    """Return whether the draws for a later batch can change only that batch's samples."""
    if type(loader).__iter__ is not DataLoader.__iter__:
        return False
    if (
        isinstance(loader.dataset, IterableDataset)
        or type(loader.batch_sampler) is not BatchSampler
    ):
        return False
    packages = ("torch.", "lightning.", "pytorch_lightning.", "regkit.")
    return holdings.is_from(type(loader.batch_sampler.sampler), *packages)


def _is_same(one: Any, other: Any) -> bool:
    if other is None or isinstance(one, torch.Tensor):
        return other is not None and one.equal(other)
    if isinstance(one[1], numpy.ndarray):
        return bool(one[2:] == other[2:] and one[1].tobytes() == other[1].tobytes())
    return bool(one == other)


def _fingerprint(batch: Any) -> str | None:
    with suppress(Exception):  # a batch may hold anything
        return fingerprint(batch)
    return None


def _exchange_state(saved: Any) -> Any:
    """In a persistent worker, load any saved state. Return its RNGs and its dataset's counters."""
    dataset = get_worker_info().dataset  # type: ignore[union-attr]
    held = dict(holdings.walk({"": dataset}))
    if saved:
        set_states(saved["global"])
        for path, state in saved["rngs"].items():
            with suppress(KeyError):  # the dataset makes it later
                contents.set_data(held[path], state)
        for (path, name), value in saved["counters"].items():
            with suppress(KeyError):
                contents.set_attribute(held[path], name, value)
        return saved
    own = {p: vars(e) for p, e in held.items() if hasattr(e, "__dict__") and not callable(e)}
    return {
        "global": get_states(),
        "rngs": {p: contents.data_of(each) for p, each in held.items() if contents.is_rng(each)},
        "counters": {(p, n): v for p, e in own.items() for n, v in e.items() if type(v) is int},
    }
