"""Saves what hooks, the task and the job have changed in the datasets, and restores it.

What loading changes is a cache, and is left out, apart from the counters that `Fetcher` has found.
That holds for a hook's own reads too.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any

import numpy

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.encoding import (
    Decoder,
    Encoder,
    Entry,
    UnsavableError,
    data_entry,
    load_data,
)
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.data.watching import ABSENT, MOST_CHILDREN, WHOLE, Watch, get_member, put_member
from regkit.registry.errors import UserError
from regkit.runtime.patching import patched

Place = tuple[str, Any]
"""An object's path, and the name of its attribute or item, or `WHOLE` for its content."""
_TRAIN, _SAMPLER = "data.train", "data.sampler"
_LARGEST_ARRAY, _LONGEST_TABLE = 2**26, 2**21
_READS_TO_FIND_CACHE = 32
"""A hook's reads are no longer compared if this many, and all loading, have changed nothing."""
_NOT_WATCHED = nullcontext()
_watching: dict[tuple[int, int], "DataEdits"] = {}
"""By process and thread, the run that waits for a hook's reads."""


class DataEdits:
    def __init__(
        self,
        fetchers: Sequence[Fetcher],
        sampler: Any,
        validation: Mapping[str, str],
        is_watching: bool,
        parts: Sequence[Any] = (),
    ) -> None:
        """Record the data's state. With `is_watching`, look for edits around each read.

        `validation` has fingerprints by config key. Edits do not apply to another data.val.
        `parts` are saved by themselves, also where a dataset holds one, such as the model.
        """
        self._fetchers, self.datasets = fetchers, [each.dataset for each in fetchers]
        self._validation = {key: each for key, each in validation.items() if "data.val" in key}
        roots = {each.label: each.dataset for each in fetchers}
        # A built-in sampler changes only its cache.
        roots |= (
            {} if sampler is None or holdings.is_regkit_object(sampler) else {_SAMPLER: sampler}
        )
        self._is_stream = _TRAIN in roots and is_stream(roots[_TRAIN])
        held = (e for part in parts for e in holdings.holdings_of("", part, self.datasets).values())
        closed = {*map(id, parts), *(id(each) for each in held if holdings.is_regkit_object(each))}
        closed -= set(map(id, roots.values()))
        self._watches = [Watch(label, root, closed) for label, root in roots.items()]
        self.objects = {p: each for watch in self._watches for p, each in watch.objects.items()}
        self._paths = {id(each): path for path, each in reversed(self.objects.items())}
        self._first_values: dict[Place, Any] = {}
        """What each edited place held before."""
        self._recent: dict[Place, Any] = {}
        """The places edited since the last step was loaded, with what they held then."""
        self._before_last_step: dict[Place, Any] = {}
        self._to_be_redone: set[Place] = set()
        self._loaded: set[str] = set()
        self._reads_by_parts = Counter[str]()
        self._has_cache = False
        self._is_watching, self.has_new_training_data = is_watching, False
        for fetcher in fetchers if is_watching else ():
            fetcher.edits = self
        paths = self._paths.values() if is_watching else ()
        large = (path for path in paths if _is_compared_exactly(self.objects[path]))
        self._fingerprints = {p: contents.fingerprint_of(self.objects[p]) for p in large}

    def _changes(self) -> dict[Place, Any]:
        """Return each place that has changed since the last call, with what it held."""
        found: dict[Place, Any] = {}
        for watch in self._watches:
            if changes := watch.changed_members():
                found |= {(self._paths[id(owner)], name): old for owner, name, old in changes}
                watch.refresh()
        return found

    def _record_edits(self) -> None:
        for place, old in self._changes().items() if self._is_watching else ():
            if place[1] != WHOLE or not contents.is_rng(self.objects[place[0]]):
                self._first_values.setdefault(place, old)
                self._recent.setdefault(place, old)

    def _record_exact_edits(self, are_caches: bool = False) -> None:
        """Compare all items of the arrays and tables of which a `Watch` sees only some."""
        for path, fingerprint in list(self._fingerprints.items()):
            if contents.fingerprint_of(self.objects[path]) != fingerprint:
                del self._fingerprints[path]
                if not are_caches:
                    self._first_values.setdefault((path, WHOLE), ABSENT)

    @contextmanager
    def watching_reads(self) -> Iterator[None]:
        """Treat a part's own `dataset[index]` as loading too, inside the block."""
        watched = self.objects.values() if self._is_watching else ()
        kinds = {type(each) for each in watched}
        kinds = {*filter(holdings.is_users_code, kinds), *kinds & set(map(type, self.datasets))}
        with ExitStack() as stack:
            for kind in kinds:
                if isinstance(getitem := getattr(kind, "__getitem__", None), FunctionType):
                    stack.enter_context(patched(kind, "__getitem__", _watched_getitem(getitem)))
            _watching[_this_thread()] = self
            stack.callback(_watching.pop, _this_thread(), None)
            yield

    def read_by_part(self, dataset: Any) -> AbstractContextManager[None]:
        if path := self._paths.get(id(dataset)):
            self._reads_by_parts[path] += 1
            if self._has_cache or self._reads_by_parts[path] <= _READS_TO_FIND_CACHE:
                return self.loading(f"read of {path}")
        return _NOT_WATCHED

    @contextmanager
    def loading(self, label: str) -> Iterator[None]:
        """Wrap a read of this dataset, so that what the read changes does not count as an edit."""
        self._record_edits()
        if is_first := label not in self._loaded:
            self._loaded.add(label)
            self._record_exact_edits()
            for place in self._to_be_redone - self._first_values.keys():
                if _is_under(place[0], label):
                    raise UserError(_cannot_keep(f"{_shown(place)} was changed to an object"))
        if label == _TRAIN:
            self._before_last_step, self._recent = self._recent, {}
        waiting = {key: _watching.pop(key) for key in [_this_thread()] if key in _watching}
        try:
            yield
        finally:
            _watching.update(waiting)
        for path, name in self._changes():
            self._has_cache |= not contents.is_rng(self.objects[path])
            if name == WHOLE:
                self._fingerprints.pop(path, None)
        if is_first:
            self._record_exact_edits(are_caches=True)

    @contextmanager
    def seeking(self) -> Iterator[None]:
        """Undo the latest edits while a stream seeks to its position, which predates them."""
        latest = [(self.objects[path], name, old) for (path, name), old in self._recent.items()]
        values = [(owner, name, get_member(owner, name)) for owner, name, _ in latest]
        for each in latest:
            put_member(*each)
        yield
        for each in values:
            put_member(*each)
        self._changes()

    def _places(self) -> list[Place]:
        self._record_edits()
        self._record_exact_edits()
        places = list(self._first_values)
        counters = (pair for fetcher in self._fetchers for pair in fetcher.counters)
        places += [(self._paths[key], name) for key, name in counters if key in self._paths]
        # Only some rows of a long container are watched, and the others may have changed too.
        long = [p for p, each in self.objects.items() if _is_long(each)]
        edited = {path for path, _ in self._first_values}
        places += [(p, WHOLE) for p in long if any(each.startswith(f"{p}.") for each in edited)]
        return list(dict.fromkeys(places))

    def entry(self, encoder: Encoder) -> Entry:
        """Return the edits, and refuse one that cannot be kept and is not made in every step."""
        kept: dict[Place, Entry] = {}
        lost, caches = [], set()
        for place in self._places():
            try:
                kept[place] = self._encode(encoder, place)
                if self._is_stream and (old := self._recent.get(place, ABSENT)) is not ABSENT:
                    with suppress(UnsavableError):
                        kept[place]["in_last_step"] = encoder.encode(old, _shown(place))
            except UnsavableError as error:
                path, name = place
                if opened := self._opened_with(place):
                    caches |= {(path, each) for each in opened}
                elif _is_under(path, _TRAIN) and place not in self._before_last_step | self._recent:
                    why = f"{_shown(place)} has been changed, and {error.what}"
                    raise UserError(_cannot_keep(why)) from None
                else:
                    lost.append([path, encoder.encode(name, path)])
        edits = [
            [path, encoder.encode(name, path), entry]
            for (path, name), entry in kept.items()
            if (path, name) not in caches
        ]
        return {"edits": edits, "lost": lost, "validation": self._validation}

    def _encode(self, encoder: Encoder, place: Place) -> Entry:
        owner, name = self.objects[place[0]], place[1]
        if name != WHOLE:
            value = get_member(owner, name)
            return {} if value is ABSENT else {"value": encoder.encode(value, _shown(place))}
        if (items := contents.items_of(owner)) is not None and not isinstance(owner, tuple):
            return {"items": encoder.encode_items(items, place[0])}
        if contents.has_data(owner) and not isinstance(owner, numpy.memmap):
            return data_entry(owner)
        if isinstance(owner, tuple | numpy.memmap):  # its items or its file keep it
            return {}
        raise UnsavableError(owner, place[0])

    def _opened_with(self, place: Place) -> set[Any]:
        """Return the attributes of a cache or a lazy file, which a hook's own reads have filled."""
        owner, name = self.objects[place[0]], place[1]
        if name == WHOLE:
            return {name} if "cache" in place[0].rpartition(".")[2] else set()
        if contents.is_private_to_library(owner, str(name)):
            return {each for path, each in self._first_values if path == place[0]}
        old = self._first_values.get(place)
        if old is not None and old is not ABSENT:
            return set()
        methods = (
            e for kind in type(owner).__mro__ for n, e in vars(kind).items() if n != "__init__"
        )
        stored = (contents.attributes_set_by(getattr(each, "fget", each)) for each in methods)
        is_open = holdings.holds_os_resource(get_member(owner, name), {})
        return set().union(*(each for each in stored if name in each), [name] * is_open)

    def load(self, entry: Entry, decoder: Decoder) -> None:
        """Apply the saved edits. Call this once the datasets have loaded their own `state_dict`."""
        skipped = [_TRAIN, _SAMPLER] * self.has_new_training_data
        is_same = entry["validation"].items() <= self._validation.items()
        skipped += [] if is_same else ["data.val"]

        def applies(path: str) -> bool:
            return path in self.objects and not any(_is_under(path, each) for each in skipped)

        for path, name, edit in (each for each in entry["edits"] if applies(each[0])):
            owner, name = self.objects[path], decoder.decode(name)
            self._first_values[path, name] = ABSENT if name == WHOLE else get_member(owner, name)
            if "items" in edit:
                contents.set_items(owner, decoder.decode_items(edit["items"]))
            elif "data" in edit:
                load_data(owner, edit)
            elif name != WHOLE:
                put_member(
                    owner, name, decoder.decode(edit["value"]) if "value" in edit else ABSENT
                )
            if "in_last_step" in edit:
                self._recent[path, name] = decoder.decode(edit["in_last_step"])
        self._to_be_redone = {(p, decoder.decode(n)) for p, n in entry["lost"] if applies(p)}
        self._changes()


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _watched_getitem(getitem: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(getitem)
    def __getitem__(dataset: Any, *index: Any, **options: Any) -> Any:
        with _reading(dataset):
            return getitem(dataset, *index, **options)

    return __getitem__


def _reading(dataset: Any) -> AbstractContextManager[None]:
    edits = _watching.get(_this_thread())
    return edits.read_by_part(dataset) if edits else _NOT_WATCHED


def _is_long(value: Any) -> bool:
    return isinstance(value, dict | list | set) and len(value) > MOST_CHILDREN


def _is_compared_exactly(value: Any) -> bool:
    if type(value) is numpy.ndarray:
        return bool(value.flags.writeable) and value.nbytes <= _LARGEST_ARRAY
    return _is_long(value) and len(value) <= _LONGEST_TABLE and _has_small_rows(value)


def _has_small_rows(table: Any) -> bool:
    first = next(iter(table.values() if isinstance(table, dict) else table))
    with suppress(TypeError):
        return len(contents.plain_bytes([first])) * len(table) <= _LARGEST_ARRAY  # type: ignore[arg-type]
    return False


def _is_under(path: str, label: str) -> bool:
    return f"{path}.".startswith(f"{label}.")


def _shown(place: Place) -> str:
    return place[0] if place[1] == WHOLE else f"{place[0]}.{place[1]}"


def _cannot_keep(what: str) -> str:
    return (
        f"{what}, which a checkpoint cannot keep, so a resume would lose that edit. Edit a number, "
        "a list or a tensor in its place, or make the edit before the yield in every step."
    )
