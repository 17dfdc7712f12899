"""Finds what has changed on a run's parts since they were built, and brings it back.

Only changes are saved. So a frozen teacher takes no room, and new code or an override at a resume
still decides the rest.
"""

import copy
import functools
import logging
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.encoding import (
    CannotKeepError,
    Decoder,
    Encoder,
    Entry,
    Names,
    data_entry,
    set_member,
)
from regkit.engine.holdings import parameters_of, walk
from regkit.engine.modes import set_modes
from regkit.engine.schedulers import is_optimizer, is_scheduler
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.torch_private.modules import buffer_persistence
from regkit.weights.modules import saved_buffers
from regkit.weights.shards import is_dtensor, is_sharded, local, shape_of

_ABSENT = object()
_WRAPPERS = (FunctionType, MethodType, CellType, functools.partial)
_BYTES_FOR_REWINDING = 2**28
_GLOBAL_RNGS = {
    "(torch)": torch.default_generator,
    "(numpy)": numpy.random.random.__self__,  # type: ignore[attr-defined]
    "(python)": random.random.__self__,  # type: ignore[attr-defined]
}
_CLASSES, _REQUIRES_GRAD = "(classes)", "(requires_grad)"
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Built:
    """An object as it was before the first step."""

    path: str
    value: Any
    root: str
    holder: "Built | None" = None
    """The nearest object that has it in an attribute, perhaps inside containers."""
    attribute: str = ""
    items: list[tuple[Any, Any]] | None = None
    attributes: dict[str, Any] | None = None
    """None if the walk has not looked inside."""
    fingerprint: Any = None
    shape: list[int] | None = None
    original: Any = None
    """A copy of its data, for going back to an earlier checkpoint."""
    has_changed: bool = False


@dataclass
class _Scan:
    encoder: Encoder
    entries: dict[str, Entry] = field(default_factory=dict)
    with_lost_cache: list[Built] = field(default_factory=list)


class Attributes:
    def __init__(
        self,
        roots: Mapping[str, Any],
        modules: Mapping[str, nn.Module],
        with_state_dict: Collection[Any] = (),
        saved_whole: Collection[str] = (),
        datasets: Collection[Any] = (),
        can_rewind: bool = False,
    ) -> None:
        """`roots` has the parts, the model first, and `modules` those whose weights are saved.

        `with_state_dict` are the parts whose own `state_dict` is saved too. The roots in
        `saved_whole` count as changed from the start.
        """
        first_names = {id(part): name for name, part in reversed(list(roots.items()))}
        self.roots = {
            name: part
            for name, part in roots.items()
            if first_names[id(part)] == name and part is not None and not is_scheduler(part)
        }
        self.modules, self._saved_whole = modules, saved_whole
        # An optional hook is saved through a wrapper, which has it as `part`.
        self._declared = {id(e) for p in with_state_dict for e in (p, getattr(p, "part", p))}
        self._in_modules = {id(part) for each in modules.values() for part in each.modules()}
        self._closed = {
            id(each): each for each in (*datasets, *filter(is_scheduler, roots.values()))
        }
        self._cleared: dict[int, Any] = {}
        self.lost: dict[str, tuple[str, str]] = {}
        """By path, the root and the type of each attribute that checkpoints leave out."""
        self.flags_left_out: set[tuple[str, str]] = set()
        self._flags: dict[str, dict[str, Any]] = {}
        self._sharded: dict[int, set[str]] = {}
        elsewhere = self._saved_elsewhere()
        self.built: dict[str, Built] = {}
        claimed = set(map(id, [*elsewhere.values(), *self.roots.values()]))
        storages = _storages_of(elsewhere.values())
        for root in self.roots:
            self._add_root(root, claimed, storages)
        self._with_flags = [
            (name, part)
            for name, part in self.roots.items()
            if name not in modules and self.built[name].attributes is not None
            if hasattr(part, "__dict__") and not is_optimizer(part)
        ]
        self._requires_grad = self._current_requires_grad(elsewhere)
        self._names = Names({type(each.value) for each in self.built.values()})
        if can_rewind:
            self._copy_originals()

    # As built.

    def _saved_elsewhere(self) -> dict[str, Any]:
        """Return the objects that other parts of a checkpoint restore, as they are now."""
        found = dict(_GLOBAL_RNGS)
        for name, module in self.modules.items():
            tensors = (*module.named_parameters(), *saved_buffers(module).items())
            found |= {f"{name}.{inner}": each for inner, each in tensors}
        for name, part in self.roots.items():
            if is_optimizer(part):
                own = {f"{name}.{n}": getattr(part, n, None) for n in ("param_groups", "state")}
                parameters = set(map(id, parameters_of([part])))  # which it does not save
                held = walk(own, longest=numpy.inf)
                found |= {path: each for path, each in held if id(each) not in parameters}
            elif id(part) in self._declared and not holdings.is_regkits(part):
                with suppress(Exception):  # the table calls it too, and reports that
                    held = walk({f"{name}.state_dict()": part.state_dict()}, longest=numpy.inf)
                    found |= {path: each for path, each in held if isinstance(each, Tensor)}
        return found

    def _has_state_dict(self, node: Built | None) -> bool:
        """Return whether it is in a part whose author has said what its state is."""
        while node and id(node.value) not in self._declared:
            node = node.holder
        return bool(node) and not is_optimizer(node and node.value)

    def _enters(self, value: Any) -> bool:
        if id(value) in self._closed or contents.is_value(value) or contents.has_data(value):
            return False
        if holdings.is_regkits(value) or holdings.is_service(value, self._cleared):
            return False
        is_container = contents.items_of(value) is not None
        return is_container or isinstance(value, _WRAPPERS) or contents.is_made_of_attributes(value)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        found = contents.attributes_of(owner) | contents.class_attributes_of(owner)
        if not isinstance(owner, nn.Module):
            return found
        parameters = dict(owner.named_parameters(recurse=False, remove_duplicate=False))
        # weight_norm and its kind work out `weight` anew in each forward pass.
        skipped = {name.rpartition("_")[0] for name in parameters if name.endswith(("_g", "_orig"))}
        if id(owner) in self._in_modules:
            skipped |= {n for n, is_saved in buffer_persistence(owner).items() if is_saved}
            skipped |= parameters.keys()
        # FSDP puts other parameters in their place while it has gathered them.
        sharded = {name for name, each in parameters.items() if is_sharded(each)}
        skipped |= self._sharded.setdefault(id(owner), sharded)
        return {name: value for name, value in found.items() if name not in skipped}

    def _members(self, owner: Any) -> dict[Any, Any]:
        items = () if isinstance(owner, set) else contents.items_of(owner) or ()
        found = dict(items) | self._attributes(owner)
        if isinstance(owner, nn.Module):
            if id(owner) not in self._in_modules:
                found |= {n: p for n, p in owner.named_parameters(recurse=False) if is_sharded(p)}
            hooks = enumerate(contents.torch_hooks_of(owner))
            found |= {f"(hook {number})": table[key] for number, (table, key) in hooks}
        return found

    def _add_root(self, root: str, claimed: set[int], storages: set[int]) -> None:
        """Record what this root holds, apart from the objects and the memory of others."""

        def enters(value: Any) -> bool:
            is_own = id(value) not in claimed or value is self.roots[root]
            return is_own and not isinstance(value, Tensor | type) and self._enters(value)

        places: dict[int, tuple[Built, str]] = {}
        for path, value in walk({root: self.roots[root]}, enters, numpy.inf, self._members):
            if id(value) in claimed and path != root:
                continue
            while path in self.built:  # a key has a dot in it
                path += "'"
            node = self.built[path] = Built(path, value, root, *places.get(id(value), (None, "")))
            node.has_changed = root in self._saved_whole
            if enters(value):
                node.items, node.attributes = contents.items_of(value), self._attributes(value)
                for name, member in self._members(value).items():
                    if name in node.attributes or node.holder is None:
                        places.setdefault(id(member), (node, str(name)))
                    else:
                        places.setdefault(id(member), (node.holder, node.attribute))
            elif self._can_be_compared(node) and not _storages_of([value]) & storages:
                node.fingerprint = contents.fingerprint_of(value)
                node.shape = _shape_of(value)
        claimed |= {id(node.value) for node in self.built.values()}

    def _can_be_compared(self, node: Built) -> bool:
        value = node.value
        if contents.has_data(value):
            return True
        is_closed = id(value) in self._closed or holdings.is_regkits(value) or callable(value)
        return _is_users(node) and not (is_closed or holdings.is_service(value, self._cleared))

    def _current_requires_grad(self, elsewhere: Mapping[str, Any]) -> dict[str, bool]:
        tensors = {path: node.value for path, node in self.built.items()} | dict(elsewhere)
        return {p: t.requires_grad for p, t in tensors.items() if isinstance(t, nn.Parameter)}

    def _copy_originals(self) -> None:
        room = _BYTES_FOR_REWINDING
        for node in self.built.values():
            size = getattr(node.value, "nbytes", 0)
            is_plain = contents.has_data(node.value) and not is_sharded(node.value)
            if node.fingerprint and is_plain and size <= room:
                room -= size
                node.original = _copy_on_host(contents.data_of(node.value))

    # Saving.

    def state_dict(self) -> dict[str, Entry]:
        """Return the changes by path. All ranks call this."""
        elsewhere = self._saved_elsewhere()
        changed = [path for path, node in self.built.items() if self._has_new_data(node)]
        if any(is_dtensor(node.value) for node in self.built.values()):
            anywhere = set().union(*collectives.gather(changed))  # in any rank's shard
            changed = [p for p, n in self.built.items() if p in anywhere and n.fingerprint]
        entries = self.scan(changed, elsewhere)
        now = self._current_requires_grad(elsewhere)
        entries[_REQUIRES_GRAD] = {p: f for p, f in now.items() if self._requires_grad.get(p) != f}
        entries[_CLASSES] = self._classes()
        return entries

    def _classes(self) -> dict[str, str]:
        parts = {name: part for name, part in self.roots.items() if name not in self.modules}
        return {name: type(part).__qualname__ for name, part in parts.items()}

    def _has_new_data(self, node: Built) -> bool:
        if node.fingerprint is None:
            return False
        # Once it has changed, it need not be read again.
        is_kept = node.has_changed and contents.has_data(node.value)
        has_changed = is_kept or contents.fingerprint_of(node.value) != node.fingerprint
        node.has_changed |= has_changed
        return has_changed

    def scan(
        self, with_new_data: Collection[str] = (), elsewhere: Mapping[str, Any] | None = None
    ) -> dict[str, Entry]:
        """Return the changes to items and attributes, and refuse those that cannot be kept.

        It reads no tensor, so it does not wait for the device.
        """
        scan = _Scan(Encoder(self._known(elsewhere or self._saved_elsewhere()), self._names))
        for node in self.built.values():
            if node.attributes is not None:
                self._scan_members(scan, node)
            elif isinstance(node.value, Iterator) and self._can_be_compared(node):
                self._leave_out_whole(scan, node, type(node.value).__name__)
        for node in map(self.built.__getitem__, with_new_data):
            if contents.has_data(node.value):
                scan.entries[node.path] = data_entry(node.value) | {"built_shape": node.shape}
            else:
                self._leave_out_whole(scan, node, type(node.value).__name__)
        for holder in scan.with_lost_cache:
            # A cache must not come back with its length and without its content.
            attributes = scan.entries.get(holder.path, {}).get("attributes", {})
            for name in [n for n in attributes if contents.is_private_to_library(holder.value, n)]:
                del attributes[name]
        for path, name in self.flags_left_out:
            scan.entries.get(path, {}).get("attributes", {}).pop(name, None)
        scan.encoder.share_storages()
        return scan.entries | scan.encoder.entries

    def _known(self, elsewhere: Mapping[str, Any]) -> dict[str, Any]:
        return dict(elsewhere) | {path: node.value for path, node in self.built.items()}

    def _scan_members(self, scan: _Scan, node: Built) -> None:
        assert node.attributes is not None
        entry: Entry = {}
        now, before = self._attributes(node.value), node.attributes
        is_whole = node.root in self._saved_whole and not isinstance(node.value, _WRAPPERS)
        for name, value in now.items():
            if is_whole or not contents.is_same(before.get(name, _ABSENT), value):
                try:
                    encoded = scan.encoder.encode_or_nothing(value, f"{node.path}.{name}")
                    entry.setdefault("attributes", {})[name] = encoded
                except CannotKeepError as error:
                    self._leave_out(scan, node, name, error.kind)
        if deleted := [name for name in before if name not in now]:
            entry["deleted"] = deleted
        if entry and isinstance(node.value, nn.Module):
            entry["buffers"] = buffer_persistence(node.value)
        if node.items is not None and not isinstance(node.value, tuple):
            try:
                entry |= self._changed_items(scan.encoder, node, is_whole)
            except CannotKeepError as error:
                self._leave_out_whole(scan, node, error.kind)
        if entry:
            scan.entries[node.path] = entry

    def _changed_items(self, encoder: Encoder, node: Built, is_whole: bool) -> Entry:
        before, now = node.items or [], contents.items_of(node.value) or []
        pairs = list(zip(before, now, strict=False))
        is_whole |= len(before) != len(now)
        is_whole = is_whole or not all(contents.is_same(old[0], new[0]) for old, new in pairs)
        changed = now if is_whole else [n for o, n in pairs if not contents.is_same(o[1], n[1])]
        if not (is_whole or changed):
            return {}
        keys, values = zip(*changed, strict=True) if changed else ((), ())
        encoded = encoder.encode_or_nothing((keys, values), node.path)
        return {"items" if is_whole else "some_items": encoded}

    def _leave_out_whole(self, scan: _Scan, node: Built, kind: str) -> None:
        self._leave_out(scan, node.holder or node, node.attribute, kind)

    def _leave_out(self, scan: _Scan, holder: Built, name: str, kind: str) -> None:
        """Refuse an attribute that cannot be kept, unless something else answers for it."""
        path = f"{holder.path}.{name}".removesuffix(".")
        is_libraries = contents.is_private_to_library(holder.value, name)
        has_extra_state = isinstance(holder.value, nn.Module) and (
            type(holder.value).get_extra_state is not nn.Module.get_extra_state
        )
        is_declared = has_extra_state or self._has_state_dict(holder)
        if not (is_libraries or is_declared or is_hook(holder.root)):
            raise UserError(cannot_keep(path, kind))
        if is_libraries:
            scan.with_lost_cache.append(holder)
        elif path not in self.lost:
            self.lost[path] = ("" if is_declared else holder.root), kind
            self.leave_out_flags([holder, self.built[holder.root]])

    def note_flags(self) -> None:
        """Note the flags of the task and the hooks, as they are between two steps."""
        for name, part in self._with_flags:
            self._flags[name] = {n: v for n, v in vars(part).items() if type(v) is bool}

    def leave_out_flags(self, nodes: list[Built], only_new: bool = False) -> None:
        """Leave out the flags that this step has set, as they may say that a set-up is done."""
        for node in nodes:
            before = self._flags.get(node.path, node.attributes or {})
            for name, value in self._attributes(node.value).items():
                is_new = name not in before and not hasattr(type(node.value), name)
                is_flag = type(value) is bool and name != "training" and "." not in name
                if is_flag and before.get(name) is not value and (is_new or not only_new):
                    self.flags_left_out.add((node.path, name))

    # Loading.

    def has(self, entries: Mapping[str, Entry], root: str) -> bool:
        return root in entries[_CLASSES]

    def load_state_dict(
        self, entries: Mapping[str, Entry], roots: Collection[str] | None = None
    ) -> None:
        """Restore all roots for a resume, or else these. The other state has to be loaded."""
        elsewhere = self._saved_elsewhere()
        known = self._known(elsewhere)
        decoder, classes = Decoder(known, self._names, entries), self._classes()
        writes: dict[str, list[Callable[[], None]]] = {}
        left_alone = {n for n, kind in classes.items() if entries[_CLASSES].get(n) != kind}
        for name in left_alone & entries[_CLASSES].keys() if roots is None else ():
            _log.info(f"{name} was a {entries[_CLASSES][name]}, so its attributes start afresh.")
        for path in (path for path in entries if path in self.built):
            node = self.built[path]
            if node.root in left_alone or (roots is not None and node.root not in roots):
                continue
            try:
                entry = entries[path] if roots is None else _decodable(decoder, entries[path])
                writes.setdefault(node.root, []).append(_write(decoder, node, entry))
            except LookupError as missing:
                if self._has_state_dict(node):
                    left_alone.add(node.root)
                elif roots is None:
                    raise UserError(
                        f"In the checkpoint, {path} holds {missing.args[0]}, which this run does "
                        "not have before its first step. Put back the code or the part that "
                        "had it, or import it at the top of the file."
                    ) from None
        modules = [n.value for n in self.built.values() if isinstance(n.value, nn.Module)]
        before = [module.training for module in modules]
        for write in (w for root, each in writes.items() if root not in left_alone for w in each):
            write()
        _switch_through_methods(modules, before)
        for path, flag in entries[_REQUIRES_GRAD].items():
            if path in known:
                known[path].requires_grad_(flag)

    def reset(self, roots: Collection[str], to_be_loaded: Collection[str]) -> None:
        """Put these roots back as they were built, before an earlier checkpoint is loaded."""
        for node in (node for node in self.built.values() if node.root in roots):
            if node.attributes is not None:
                now = self._attributes(node.value)
                for name in holdings.attributes_of(node.value).keys() & now.keys():
                    if name not in node.attributes:
                        delattr(node.value, name)
                for name, value in node.attributes.items():
                    if name != "training" and now.get(name, _ABSENT) is not value:
                        contents.set_attribute(node.value, name, value)
                if node.items is not None and not isinstance(node.value, tuple):
                    contents.set_items(node.value, node.items)
            elif node.path not in to_be_loaded and self._has_new_data(node):
                if node.original is not None:
                    contents.set_data(node.value, node.original)
                elif contents.has_data(node.value):
                    raise UserError(
                        f"{node.path} has changed only since the best checkpoint, and is too "
                        "large to have been copied. Resume with trainer.test_on=final, and score "
                        "the best checkpoint with job=evaluate job.checkpoint=best."
                    )


def _decodable(decoder: Decoder, entry: Entry) -> Entry:
    """Drop the attributes that hold a hook's or an optimizer's objects, which a reader lacks."""
    attributes = {}
    for name, value in entry.get("attributes", {}).items():
        with suppress(LookupError):
            decoder.decode(value)
            attributes[name] = value
    return entry | {"attributes": attributes}


def _write(decoder: Decoder, node: Built, entry: Entry) -> Callable[[], None]:
    """Decode an entry, and return a function that changes the object to match it."""
    owner = node.value
    if "data" in entry:
        if not contents.has_data(owner) or entry["built_shape"] != node.shape:
            raise UserError(f"The checkpoint has a changed {node.path}, which no longer fits it.")
        return functools.partial(contents.set_data, owner, entry["data"])
    attributes = {n: decoder.decode(value) for n, value in entry.get("attributes", {}).items()}
    items = None
    if encoded := entry.get("items", entry.get("some_items")):
        items = list(zip(*decoder.decode(encoded), strict=True))

    def write() -> None:
        for name in entry.get("deleted", ()):
            if name in holdings.attributes_of(owner):
                delattr(owner, name)
        for name, value in attributes.items():
            set_member(owner, name, value, entry)
        if items is not None and (current := contents.items_of(owner)) is not None:
            kept = dict(current) if "some_items" in entry else {}
            contents.set_items(owner, list((kept | dict(items)).items()))

    return write


def _switch_through_methods(modules: list[nn.Module], before: list[bool]) -> None:
    """Call `train()` or `eval()` where a mode was restored, since a module may override them."""
    modes = [(module, module.training) for module in modules]
    if any(now != then for (_, now), then in zip(modes, before, strict=True)):
        for module, training in zip(modules, before, strict=True):
            module.training = training
        set_modes(modes)


def _copy_on_host(data: Any) -> Any:
    return data.detach().to("cpu", copy=True) if isinstance(data, Tensor) else copy.deepcopy(data)


def _shape_of(value: Any) -> list[int] | None:
    if isinstance(value, Tensor):
        return list(shape_of(value))
    return list(value.shape) if isinstance(value, numpy.ndarray) else None


def _storages_of(values: Any) -> set[int]:
    tensors = (local(each) for each in values if isinstance(each, Tensor))
    dense = (t for t in tensors if t.layout is torch.strided and (t.is_cpu or t.is_cuda))
    return {each.data_ptr() for each in dense if contents.has_data(each)} - {0}


def _is_users(node: Built) -> bool:
    """Return whether the user's own code holds it, and not a library's."""
    if node.holder is None or isinstance(node.holder.value, _WRAPPERS):
        return True
    is_private = contents.is_private_to_library(node.holder.value, node.attribute)
    kind = type(node.holder.value)
    return not is_private and (holdings.is_users_code(kind) or kind in (dict, list))


def is_hook(root: str) -> bool:
    return root.startswith(("hooks.", "profiler."))


def cannot_keep(path: str, kind: str) -> str:
    holder, _, name = path.replace(".__class__", "").rpartition(".")
    return (
        f"{path} holds a {kind}, which a checkpoint cannot keep, so a resume would lose it. Keep "
        "its state in numbers, tensors, containers or plain objects. If it does not affect the "
        f'result, leave it out: set not_checkpointed = ("{name}",) on {holder or path}.'
    )
