"""Restores any loader's position, by reading its latest pass again.

A pass depends on the global RNGs, on the loader's own objects, and on its persistent workers. A
`Tape` records each of those as the pass goes, and sets them again for the replay.
"""

import functools
import logging
from collections import deque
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
from regkit.engine.data.fetching import is_stream
from regkit.engine.data.watching import Watch
from regkit.experiment.lightning.attributes import Loaded
from regkit.experiment.lightning.data_attributes import DataAttributes
from regkit.experiment.lightning.moments import Moment, Moments, stored, unstored
from regkit.experiment.lightning.private import Internals
from regkit.runtime import world
from regkit.runtime.active import heartbeat
from regkit.runtime.seeding import get_states, set_states
from regkit.runtime.torch_private.dataloader import call_in_workers, has_persistent_workers

_PASSES_TO_FIND_CACHES, _MOST_COPIES = 3, 8
_log = logging.getLogger(__name__)


@dataclass
class _Pass:
    """Records one pass over the loaders. Call 0 makes the iterator, and the rest fetch batches."""

    number: int
    calls: int = 0
    objects: dict[int, Any] = field(default_factory=dict)
    """By call, the loaders' changed attributes before it."""
    rngs: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By call, the global RNGs that it drew from, if something else had drawn from them since."""
    workers: dict[int, list[Any]] = field(default_factory=dict)
    batches: dict[int, str | None] = field(default_factory=dict)
    """By call, the fingerprint of the first batch and, if the pass follows training, the latest."""
    follows_training: bool = False
    """Its later batches may depend on what training had done when an earlier one was made."""


class OtherBatchesError(Exception):
    pass


class Tape:
    """Records the loaders of the training loop or of the validation loop."""

    def __init__(self, split: str, inside: Internals, loaded: Loaded) -> None:
        self._split, self._inside, self.loaded = split, inside, loaded
        self.moments: Moments | None = None
        """Set once training begins. Until then, a resume repeats all that the first attempt did."""
        self._requests: list[Moment] = []
        """The latest loader request, and the earlier ones whose results it may have used."""
        self._objects: DataAttributes | None = None
        self._passes: list[_Pass] = []
        self._script: dict[int, _Pass] = {}
        self._next_pass = self._passes_since_request = 0
        self._left_as: dict[str, Any] = {}
        self._watch: Watch | None = None
        self._has_workers = self._has_iterator = self._draws_once = self.holds_model = False

    def ask(self, request: Callable[[], Any]) -> Any:
        """Wrap the call that asks the user's code for the loaders."""
        self._objects, self._passes, self._next_pass = None, [], 0
        if self.moments is None:
            return request()
        with self.moments.asking() as moment:
            self._requests = [*([] if self.moments.is_whole else self._requests), moment]
            return request()

    def begin_pass(self, loaders: list[Any]) -> None:
        objects = self.tracker(loaders)
        self._has_iterator = self._has_iterator or objects.holds_iterator
        self._before = self._passes
        earlier = self._passes if self._has_iterator else []
        self._passes, self._left_as = [*earlier, current := _Pass(self._next_pass)], {}
        self._next_pass, self._watch = self._next_pass + 1, None
        has_copies = any(getattr(each, "num_workers", 0) for each in loaders)
        current.follows_training = self.holds_model and (has_copies or not self._draws_once)
        saved = self._script.get(current.number, current)
        for number, loader in enumerate(loaders):
            if has_persistent_workers(loader):
                states = saved.workers.get(number)
                current.workers[number] = call_in_workers(loader, _exchange_state, states)
        if self._split == "train" or self._has_workers or self._has_iterator:
            self.record_objects()

    def tracker(self, loaders: list[Any] | None = None) -> DataAttributes:
        """Return the tracker of the loaders' attributes, built at the first call after `ask`."""
        if self._objects:
            return self._objects
        loaders = self._inside.loaders(self._split) if loaders is None else loaders
        trainer, numbered = self._inside.trainer, list(enumerate(loaders))
        roots = {f"dataset {n}": getattr(each, "dataset", None) for n, each in numbered}
        roots |= {f"loader {n}": each for n, each in numbered}
        module, datamodule = trainer.lightning_module, trainer.datamodule
        self._model = [trainer, *trainer.callbacks, *module.modules(), *module.parameters()]
        self._draws_once = len(loaders) == 1 and _orders_samples_at_once(loaders[0])
        objects = DataAttributes(roots, [*self._model, *filter(None, [datamodule])], self.loaded)
        held = {id(each.value) for each in objects.built.values()}
        is_plain = all(isinstance(each, DataLoader) for each in loaders)
        if not is_plain:  # a generator hides what it reads
            held.add(id(datamodule or module))
        if datamodule and id(datamodule) in held:
            held |= {id(trainer)} if _names_trainer(type(datamodule)) else set()
            if self._split == "train" and not self._draws_once:
                roots["datamodule"] = datamodule
                objects = DataAttributes(roots, self._model, self.loaded)
                held |= {id(each.value) for each in objects.built.values()} - {id(trainer)}
        self._objects, self.holds_model = objects, not held.isdisjoint(map(id, self._model))
        self._orders = [_order_in(getattr(each, "dataset", None)) for each in loaders]
        self._has_workers, self._has_iterator = any(map(has_persistent_workers, loaders)), False
        self._has_caches = is_plain and not any(is_stream(each.dataset) for each in loaders)
        self._passes_since_request = 0
        return objects

    def record_objects(self) -> None:
        """Record the loaders' objects before the next call, which hooks may have changed."""
        if self._objects and self._passes and not self._script:
            self._passes[-1].objects[self._passes[-1].calls] = stored(self._objects.copy())

    @property
    def follows_training(self) -> bool:
        return any(each.follows_training for each in self._passes)

    def record(self, call: Callable[[], Any]) -> Any:
        current = self._passes[-1]
        number, current.calls = current.calls, current.calls + 1
        if number == 1 and self._passes_since_request < _PASSES_TO_FIND_CACHES:
            call = functools.partial(self._find_caches, call)
        if self._script:
            return self._replay(call, current, number)
        is_replayed = self._split == "train" or self._has_workers or self._has_iterator
        if (number > 1 and self._draws_once) or not is_replayed:
            return call()
        if self._watch and self._watch.changed_members():
            current.follows_training = True
            if len(current.objects) < _MOST_COPIES:
                current.objects[number] = stored(self.tracker().copy())
        before = get_states()
        try:
            result = call()
        finally:
            drawn = {n: each for n, each in get_states().items() if not _is_same(each, before[n])}
            if moved := [n for n in drawn if not _is_same(before[n], self._left_as.get(n))]:
                current.rngs[number] = {name: before[name] for name in moved}
            self._left_as |= drawn
        if number == 1 or (number and current.follows_training):
            current.batches = {1: current.batches.get(1), number: _fingerprint(result)}
        if number:
            self._watch_for_edits()
        elif not self._has_iterator and self._has_workers_order(current):
            self._has_iterator, self._passes = True, [*self._before, current]
        return result

    def _has_workers_order(self, current: _Pass) -> bool:
        """Return whether a persistent worker has begun this pass with its stream reordered."""
        states = ((n, each) for n, workers in current.workers.items() for each in workers)
        return any(each and each["order"] != self._orders[n] for n, each in states)

    def _watch_for_edits(self) -> None:
        if self._watch:
            self._watch.refresh()
        elif self._split == "train" and not self._draws_once:
            self._watch = Watch("", dict(self.tracker().roots), set(map(id, self._model)))

    def _find_caches(self, call: Callable[[], Any]) -> Any:
        self._passes_since_request += 1
        with self.tracker().loading(self._has_caches):
            return call()

    def _replay(self, call: Callable[[], Any], current: _Pass, number: int) -> Any:
        if (saved := self._script.get(current.number)) is None:
            return call()
        if number in saved.objects:
            self.tracker().load(unstored(saved.objects[number]))
        set_states(saved.rngs.get(number, {}))
        result = call()
        if saved.batches.get(number) and saved.batches[number] != _fingerprint(result):
            if saved.follows_training:
                raise OtherBatchesError(self._split)
            if not self.holds_model:  # or else the samples differ, and their order does not
                _log.warning(
                    f"The {self._split} loader of rank {world.current().rank} gives other batches "
                    "than before the stop, so this run will differ from an unbroken one. The data "
                    "has changed, or the loader draws from a generator without a seed."
                )
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "requests": self._requests,
            "passes": [vars(each) for each in self._passes],
            "objects": self._objects and self._changes(self._objects),
            "has_iterator": self._has_iterator,
            "is_edited": bool(self._watch and self._watch.changed_members()),
        }

    def _changes(self, objects: DataAttributes) -> dict[str, Any]:
        """Return the changed attributes, without refusing what a DataModule cannot save.

        The DataModule's own tracker refuses that.
        """
        return objects.copy().unpack() if "datamodule" in objects.roots else objects.state_dict()

    def ask_again(self, saved: dict[str, Any], with_data: bool, is_replayed: bool) -> None:
        """Request the loaders again as the checkpoint had them, before the rest is restored."""
        passes = saved["passes"] if is_replayed else []
        script = {each["number"]: _Pass(**each) for each in passes}
        changed = saved["objects"] if is_replayed and saved["objects"] else ()
        if (requests := saved["requests"]) and self.moments:
            with self.moments.undone():
                for each in requests:
                    self._script = script if each is requests[-1] else {}
                    self.moments.load({n: e for n, e in each.items() if with_data or n != "data"})
                    self._inside.request_loaders(self._split)
                self.tracker().keep_originals(changed)
                lengths = self._inside.lengths
            self._inside.lengths = lengths
        else:
            self._script = script
            self.tracker().keep_originals(changed)

    def replay(self, saved: dict[str, Any], is_in_pass: bool) -> None:
        passes = list(self._script.values())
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
        if saved["objects"]:
            self.tracker().load(saved["objects"])
        if is_in_pass and not self._draws_once:
            self.record_objects()  # training may have edited them since the last call
            self._passes[-1].follows_training |= saved["is_edited"]
            self._watch_for_edits()

    def restore_datasets(self, saved: dict[str, Any]) -> None:
        """Restore only the datasets, for ranks or batches that the recorded pass does not fit."""
        if saved["objects"]:
            objects = self.tracker()
            objects.load(saved["objects"], [n for n in objects.roots if n.startswith("dataset")])

    def held(self) -> dict[str, Any]:
        """Return the objects that the loaders hold, by path."""
        nodes = self._objects.built.items() if self._objects else ()
        return {f"({self._split}) {path}": each.value for path, each in nodes}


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


def _names_trainer(kind: type) -> bool:
    own = (each for each in kind.__mro__ if holdings.is_users_code(each))
    return any("trainer" in contents.names_in(each, name) for each in own for name in vars(each))


def _orders_samples_at_once(loader: Any) -> bool:
    """Return whether the sample order is fixed up front, so that later draws cannot change it."""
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


def _order_in(dataset: Any) -> int | None:
    """Hash the order of a stream's lists by item id, which a forked worker shares."""
    if not isinstance(dataset, IterableDataset):
        return None
    lists = (each for _, each in holdings.walk({"": dataset}) if isinstance(each, list | deque))
    return hash(tuple(id(item) for each in lists for item in each))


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
        "order": _order_in(dataset),
        "rngs": {p: contents.data_of(each) for p, each in held.items() if contents.is_rng(each)},
        "counters": {(p, n): v for p, e in own.items() for n, v in e.items() if type(v) is int},
    }
