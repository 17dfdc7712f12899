"""Finds what has changed on a run's parts since they were built, and brings it back.

Only changes are saved. So a frozen teacher takes no room, and new code or an override at a resume
still decides the rest.
"""

import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.built import (
    ABSENT,
    WRAPPERS,
    Built,
    BuiltObjects,
    address_of,
    can_be_kept,
    is_hook,
)
from regkit.engine.attributes.data_edits import DataEdits
from regkit.engine.attributes.encoding import (
    Decoder,
    Encoder,
    Entry,
    UnsavableError,
    data_entry,
    load_data,
    set_member,
)
from regkit.engine.attributes.names import Names
from regkit.engine.modes import set_modes
from regkit.engine.schedulers import is_optimizer
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.modules import buffer_persistence
from regkit.weights.shards import is_dtensor

_CLASSES, _REQUIRES_GRAD = "(classes)", "(requires_grad)"
_TORCH_HOOKS, _INCOMPLETE = "(torch hooks)", "(incomplete)"
_ON_TENSORS, _VIEWS, _DATA_EDITS = "(on tensors)", "(views)", "(data edits)"
_READ = ("model", "task")
"""The roots that a reader of a run, such as `load_model` or a prediction, has."""
_log = logging.getLogger(__name__)


@dataclass
class _Scan:
    encoder: Encoder
    entries: dict[str, Entry] = field(default_factory=dict)
    with_lost_cache: list[Built] = field(default_factory=list)
    left_to_state_dict: list[Built] = field(default_factory=list)


class Attributes(BuiltObjects):
    restores_views = False
    """Whether tensors share memory again even when only some roots are loaded."""

    def __init__(self, *arguments: Any, data_edits: DataEdits | None = None) -> None:
        super().__init__(*arguments)
        self.data_edits = data_edits
        self.lost: dict[str, str] = {}
        """By hook, what it holds that checkpoints leave out."""
        self.resumed_incomplete: set[str] = set()
        """The hooks that have been restored without such an attribute."""

    def state_dict(self) -> dict[str, Entry]:
        """Return the changes by path. All ranks call this."""
        elsewhere = self._saved_elsewhere()
        changed = [path for path, node in self.built.items() if self._has_new_data(node)]
        if any(is_dtensor(node.value) for node in self.built.values()):
            anywhere = set().union(*collectives.gather(changed))  # in any rank's shard
            changed = [p for p, n in self.built.items() if p in anywhere and n.fingerprint]
        entries = self.scan(changed, elsewhere)
        entries[_INCOMPLETE] = dict.fromkeys(sorted({*self.lost, *self.resumed_incomplete}), True)
        now = self._current_requires_grad(elsewhere)
        entries[_REQUIRES_GRAD] = {
            p: f for p, f in now.items() if f != self._requires_grad.get(p, False)
        }
        entries[_CLASSES] = self._classes()
        return entries

    def scan(
        self, with_new_data: Collection[str] = (), elsewhere: Mapping[str, Any] | None = None
    ) -> dict[str, Entry]:
        """Return the changes to items and attributes, and refuse those that cannot be kept.

        Without arguments it reads no tensor, so it does not wait for the device.
        """
        known = self._known(elsewhere or self._saved_elsewhere())
        scan = _Scan(Encoder(known, self._names, with_data=elsewhere is not None))
        scan.encoder.is_left_out = self._is_left_out
        self._scan_nodes(scan, (node for node in self.built.values() if node.root in _READ))
        if elsewhere is not None:
            scan.entries[_ON_TENSORS] = self._changes_on_tensors(scan.encoder, known)
            self._copy_for_readers(scan.encoder)
        if self.data_edits:  # only now, since a reader has no dataset to refer to
            scan.encoder.add_known(self.data_edits.objects)
        self._scan_nodes(scan, (node for node in self.built.values() if node.root not in _READ))
        if self.data_edits and elsewhere is not None:
            scan.entries[_DATA_EDITS] = self.data_edits.entry(scan.encoder)
        for node in map(self.built.__getitem__, with_new_data):
            try:
                scan.entries[node.path] = _entry_for_data(scan.encoder, node)
            except UnsavableError as error:
                self._leave_out_whole(scan, node, error)
        scan.entries[_TORCH_HOOKS] = self.torch_hooks.entry(scan.encoder, self._leave_out_hook)
        scan.entries[_TORCH_HOOKS]["are_models_own"] = any(
            not any(map(is_hook, self._roots_defining(contents.function_of(hook.function))))
            for path, hook in self.torch_hooks.added()
            if path.startswith(_READ)
        )
        for holder in scan.with_lost_cache:
            # A cache must not be restored with its length and without its content.
            attributes = scan.entries.get(holder.path, {}).get("attributes", {})
            for name in [n for n in attributes if contents.is_private_to_library(holder.value, n)]:
                del attributes[name]
        for holder in scan.left_to_state_dict:
            scan.entries.pop(holder.path, None)
        scan.entries[_VIEWS] = scan.encoder.share_storages()
        return scan.entries | scan.encoder.entries

    def _is_left_out(self, value: Any) -> bool:
        """Return whether a new object is not to be saved, though it could be."""
        return False

    def _scan_nodes(self, scan: _Scan, nodes: Iterator[Built]) -> None:
        for node in nodes:
            if node.attributes is not None:
                self._scan_members(scan, node)
            elif isinstance(node.value, Iterator) and self._can_be_compared(node):
                self._leave_out_whole(scan, node, UnsavableError(node.value, node.path))

    def _changes_on_tensors(self, encoder: Encoder, known: Mapping[str, Any]) -> Entry:
        changes: Entry = {}
        for path, tensor in known.items():
            for name, value in contents.tensor_attributes_of(tensor).items():
                before = self._on_tensors.get(path, {}).get(name, ABSENT)
                if contents.is_same(before, value) and not contents.has_data(value):
                    continue
                try:
                    changes.setdefault(path, {})[name] = encoder.encode(value, f"{path}.{name}")
                except UnsavableError as error:
                    if not name.startswith("_"):  # a private attribute is likely a library's
                        raise UserError(_cannot_keep(path, name, error.what)) from None
        return changes

    def _copy_for_readers(self, encoder: Encoder) -> None:
        """Copy the objects of a hook or the job that the model or the task uses, such as a mask."""
        for label, function in self.torch_hooks.shaping_outputs(_READ):
            with suppress(UnsavableError):
                encoder.encode(function, label)
        roots = {name for name, part in self.roots.items() if not is_optimizer(part)}
        roots -= {*_READ, *self.modules}
        nodes = (node for node in self.built.values() if id(node.value) not in self._closed)
        encoder.copy_named({node.path for node in nodes if node.root in roots})

    def _scan_members(self, scan: _Scan, node: Built) -> None:
        assert node.attributes is not None
        entry: Entry = {}
        now, before = self._attributes(node.value), node.attributes
        is_whole = node.root in self._saved_whole and not isinstance(node.value, WRAPPERS)
        for name, value in now.items():
            if is_whole or not contents.is_same(before.get(name, ABSENT), value):
                try:
                    encoded = scan.encoder.encode(value, f"{node.path}.{name}")
                    entry.setdefault("attributes", {})[name] = encoded
                except UnsavableError as error:
                    self._leave_out(scan, node, name, error)
        if type(node.value) is not node.kind and not isinstance(node.value, nn.Module):
            with suppress(UnsavableError):
                entry["class"] = scan.encoder.encode(type(node.value), node.path)
        if deleted := [name for name in before if name not in now]:
            entry["deleted"] = deleted
        if entry and isinstance(node.value, nn.Module):
            entry["buffers"] = buffer_persistence(node.value)
        if node.items is not None and not isinstance(node.value, tuple):
            try:
                entry |= self._changed_items(scan.encoder, node, is_whole)
            except UnsavableError as error:
                self._leave_out_whole(scan, node, error)
        if entry:
            scan.entries[node.path] = entry

    def _changed_items(self, encoder: Encoder, node: Built, is_whole: bool) -> Entry:
        """Return all items or, where the built ones are still in place, those that differ."""
        before, now = node.items or [], contents.items_of(node.value) or []
        pairs = list(zip(before, now, strict=False))
        may_grow = isinstance(node.value, dict) and len(now) > len(before) > 0
        is_whole |= len(before) != len(now) and not may_grow
        is_whole = is_whole or not all(contents.is_same(old[0], new[0]) for old, new in pairs)
        if is_whole:
            return {"items": encoder.encode_items(now, node.path)}
        changed = [new for old, new in pairs if not contents.is_same(old[1], new[1])]
        changed += now[len(before) :]
        return {"some_items": encoder.encode_items(changed, node.path)} if changed else {}

    def _leave_out_whole(self, scan: _Scan, node: Built, error: UnsavableError) -> None:
        self._leave_out(scan, node.holder or node, node.attribute, error)

    def _leave_out(self, scan: _Scan, holder: Built, name: str, error: UnsavableError) -> None:
        """Refuse an unsavable attribute, unless a library, a `state_dict` or a hook owns it."""
        declaring: Built | None = holder
        while declaring and not self._declares_state(declaring.value):
            declaring = declaring.holder
        why = _cannot_keep(holder.path, name, error.what)
        if contents.is_private_to_library(holder.value, name):
            scan.with_lost_cache.append(holder)
        elif declaring:
            scan.left_to_state_dict.append(declaring)
        elif is_hook(holder.root):
            self._record_lost(holder.root, why, error.what)
        else:
            raise UserError(why)

    def _declares_state(self, part: Any) -> bool:
        default = nn.Module.get_extra_state
        has_extra_state = getattr(type(part), "get_extra_state", default) is not default
        return has_extra_state or (id(part) in self._declared and not is_optimizer(part))

    def _leave_out_hook(self, function: Any, what: str) -> None:
        """Refuse a torch hook that cannot be kept, unless it is a hook's or a library's."""
        why = f"{what}, which a checkpoint cannot keep. Register that hook anew in each step."
        for root in self._roots_defining(function):
            if not is_hook(root):
                raise UserError(why)
            self._record_lost(root, why, what)

    def _roots_defining(self, function: Any) -> list[str]:
        owner = function.__qualname__.partition(".")[0]
        classes = {root: type(part).__mro__ for root, part in self.roots.items()}
        return [root for root, kinds in classes.items() if owner in (e.__name__ for e in kinds)]

    def _record_lost(self, hook: str, why: str, what: str) -> None:
        if hook not in self.lost and world.current().rank == 0:
            _log.info(f"{what}, so checkpoints leave that out.")
        self.lost.setdefault(hook, why)

    def has(self, entries: Mapping[str, Entry], root: str) -> bool:
        return root in entries[_CLASSES]

    def load_state_dict(
        self,
        entries: Mapping[str, Entry],
        roots: Collection[str] | None = None,
        is_trusted: bool = True,
    ) -> None:
        """Restore these roots, or all of them for a resume. Load the other state first.

        A checkpoint that is not trusted restores only the roots that hold nothing but data.
        """
        torch_hooks = entries[_TORCH_HOOKS]
        if not is_trusted and torch_hooks.get("are_models_own", torch_hooks["added"]):
            return  # or a restored flag would say that the torch hooks are registered
        known, classes = self._known(self._saved_elsewhere()), self._classes()
        names = self._names if is_trusted else Names(self._names.known, is_trusted=False)
        in_data = self.data_edits.objects if self.data_edits else {}
        decoder = Decoder(in_data | known, names, entries, is_reader=roots is not None)
        left_alone = {n for n, kind in classes.items() if entries[_CLASSES].get(n) != kind}
        for name in left_alone & entries[_CLASSES].keys() if roots is None else ():
            _log.info(f"{name} was a {entries[_CLASSES][name]}, so its attributes start afresh.")
        left_alone |= set() if roots is None else self.roots.keys() - roots
        writes: list[tuple[str, Callable[[], None]]] = []
        for node in (self.built[path] for path in entries if path in self.built):
            entry = entries[node.path]
            try:
                if node.root not in left_alone:
                    entry = _decodable(decoder, entry) if is_trusted and roots else entry
                    writes.append((node.root, _write(decoder, node, entry)))
            except LookupError as missing:
                if roots is None:
                    raise UserError(
                        f"In the checkpoint, {node.path} holds {missing.args[0]}, which this run "
                        "does not have before its first step. Put back the code or the part that "
                        "had it, or import it at the top of the file."
                    ) from None
                left_alone |= set() if is_trusted else {node.root}
        modules = list(self._all_modules.values())
        before = [module.training for module in modules]
        for write in (write for root, write in writes if root not in left_alone):
            write()
        _switch_through_methods(modules, before)
        self.torch_hooks.load(torch_hooks, decoder)
        for path, flag in entries[_REQUIRES_GRAD].items():
            if path in known:
                known[path].requires_grad_(flag)
        for path, attributes in entries.get(_ON_TENSORS, {}).items():
            for name, value in attributes.items() if path in known else ():
                with suppress(LookupError):
                    setattr(known[path], name, decoder.decode(value))
        for path, view in (
            entries.get(_VIEWS, {}).items() if roots is None or self.restores_views else ()
        ):
            with suppress(LookupError) if roots else nullcontext():
                known[path].data = decoder.view(view)
        if roots is None:
            if self.data_edits and _DATA_EDITS in entries:
                self.data_edits.load(entries[_DATA_EDITS], decoder)
            self.resumed_incomplete = (entries[_INCOMPLETE].keys() & self.roots.keys()) - left_alone


def _entry_for_data(encoder: Encoder, node: Built) -> Entry:
    if not can_be_kept(node):
        raise UnsavableError(node.value, node.path)
    if (items := contents.items_of(node.value)) is not None:
        return {"items": encoder.encode_items(items, node.path)}
    has_moved = address_of(node.value) != node.address
    return data_entry(node.value) | {"built_shape": node.shape, "has_moved": has_moved}


def _cannot_keep(holder: str, name: str, what: str) -> str:
    return (
        f"{what}, which a checkpoint cannot keep, so a resume would lose it. Keep its state in "
        "numbers, tensors, containers or plain objects. If it does not affect the result, leave it "
        f'out: set not_checkpointed = ("{name.removeprefix("__class__.")}",) on {holder}.'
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
        return functools.partial(load_data, owner, entry)
    attributes = {n: decoder.decode(value) for n, value in entry.get("attributes", {}).items()}
    kind, items = decoder.decode(entry.get("class")), None
    if encoded := entry.get("items", entry.get("some_items")):
        items = decoder.decode_items(encoded)

    def write() -> None:
        if kind:
            owner.__class__ = kind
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
