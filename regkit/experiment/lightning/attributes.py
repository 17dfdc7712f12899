"""Applies regkit's walk for changed attributes to Lightning's objects and to its data."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.built import ABSENT, Built
from regkit.engine.attributes.changes import Attributes
from regkit.engine.attributes.encoding import Entry, UnsavableError
from regkit.engine.data.watching import is_shared_value
from regkit.experiment.lightning import private
from regkit.runtime import world
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.modules import persistent_buffers
from regkit.weights.packing import Packed, pack

_log = logging.getLogger(__name__)


@functools.cache
def _library_classes(kind: Any) -> frozenset[str]:
    """Return the names of its base classes from torch and from either Lightning package."""
    ours = (
        e for e in kind.__mro__ if holdings.is_from(e, "lightning", "pytorch_lightning", "torch")
    )
    return frozenset(each.__name__ for each in ours)


def _classes_of(value: Any) -> frozenset[str]:
    return _library_classes(type(value))  # type: ignore[arg-type]


def inherits(value: Any, *names: str) -> bool:
    return not _classes_of(value).isdisjoint(names)


@dataclass
class Loaded:
    """The attributes that changed while loaders were made or read, which a resume does again."""

    attributes: set[tuple[type, str]] = field(default_factory=set)
    """Pairs of a class and an attribute name. The two sets below are subsets of this one."""
    by_reading: set[tuple[type, str]] = field(default_factory=set)
    caches: set[tuple[type, str]] = field(default_factory=set)


class LightningAttributes(Attributes):
    loaded = Loaded()
    others: Callable[[], Mapping[str, Any]] = dict
    """Returns the objects that another walk restores, by path. This one only refers to them."""
    is_copy_whole = True
    _left_out: set[tuple[int, str]] | None = None
    """While this is set, it collects the attributes that cannot be saved, and none is refused."""

    def _known(self, elsewhere: Mapping[str, Any]) -> dict[str, Any]:
        return super()._known(elsewhere) | dict(self.others())

    def copy(self) -> Packed:
        """Return the changes, without those that cannot be kept."""
        with patched(self, "_left_out", lost := set[tuple[int, str]]()):
            copy = pack(self.state_dict()).copied()
        self.is_copy_whole = not lost
        return copy

    def reset(self, roots: Collection[str]) -> None:
        """Undo the changes that `copy` would hold, apart from those inside tensors and arrays."""
        with patched(self, "_left_out", spared := set[tuple[int, str]]()):
            changed = self.scan().keys() & self.built.keys()
        for node in (each for each in map(self.built.__getitem__, changed) if each.root in roots):
            now = self._attributes(node.value)
            before = self._without_caches(node.value, node.attributes or {})
            for name in (n for n in now | before if (id(node.value), n) not in spared):
                if name not in before and name in holdings.attributes_of(node.value):
                    delattr(node.value, name)
                elif name in before and now.get(name, ABSENT) is not before[name]:
                    contents.set_attribute(node.value, name, before[name])
            is_spared = node.holder and (id(node.holder.value), node.attribute) in spared
            if node.items is not None and not (is_spared or isinstance(node.value, tuple)):
                contents.set_items(node.value, node.items)

    @contextmanager
    def loading(self, is_reading: bool = False) -> Iterator[None]:
        """Record the attributes that change while a loader is made or its datasets are read."""
        before = {
            (id(node), name, id(e)): (e, self._content_version(e)) for node, name, e in self._held()
        }
        yield
        for node, name, value in self._held():
            if before.get((id(node), name, id(value)), (None, ABSENT))[1] != self._content_version(
                value
            ):
                self.loaded.attributes.add(place := (type(node.value), name))
                if is_reading and node.root.startswith("dataset"):
                    self.loaded.by_reading.add(place)

    def _content_version(self, value: Any) -> Any:
        """Return a value that changes when the object is written to."""
        if isinstance(value, Tensor):
            return version_of(value)
        items = value.values() if isinstance(value, dict) else value
        return hash(tuple(map(id, items))) if isinstance(value, list | dict | set | deque) else None

    def _held(self) -> Iterator[tuple[Built, str, Any]]:
        """Yield (holder, attribute name, object), with the nearest holder of each object."""
        for node in self.built.values():
            if node.holder:
                yield node.holder, node.attribute, node.value
            if node.attributes is not None:
                yield from ((node, *each) for each in self._attributes(node.value).items())

    def _leave_out(self, scan: Any, holder: Built, name: str, error: UnsavableError) -> None:
        if self._left_out is not None:
            self._left_out.add((id(holder.value), name))
        elif not self._is_rebuilt(holder, name, error):
            super()._leave_out(scan, holder, name, error)

    def _leave_out_hook(self, function: Any, what: str) -> None:
        if self._left_out is None:
            super()._leave_out_hook(function, what)

    def _is_rebuilt(self, holder: Built, name: str, error: UnsavableError) -> bool:
        """Return whether a resume can do without this attribute, which cannot be kept."""
        is_loaded = (type(holder.value), name) in self.loaded.attributes
        return is_loaded or self._is_left_out(error.value)

    def _enters(self, value: Any, root: str) -> bool:
        if id(value) in self._closed or self._is_left_out(value):
            return False
        return (
            is_shared_value(value)
            or inherits(value, *private.WALKED)
            or super()._enters(value, root)
        )

    def _can_be_compared(self, node: Built) -> bool:
        return not self._is_left_out(node.value) and super()._can_be_compared(node)

    def _is_left_out(self, value: Any) -> bool:
        return inherits(value, *private.NOT_WALKED)

    def _without_caches(self, owner: Any, found: dict[str, Any]) -> dict[str, Any]:
        caches = self.loaded.caches
        return (
            {n: e for n, e in found.items() if (type(owner), n) not in caches} if caches else found
        )

    def _attributes(self, owner: Any) -> dict[str, Any]:
        if is_shared_value(owner):
            return {"value": owner.value}
        found = self._without_caches(owner, super()._attributes(owner))
        if not (classes := _classes_of(owner)):
            return found
        if "Strategy" in classes:
            return {name: found[name] for name in private.STATE_OF_STRATEGY}
        names = {name for each in classes for name in private.NO_STATE.get(each, ())}
        if not classes.isdisjoint(private.WITH_WRAPPERS):
            names |= {name for name, each in found.items() if callable(each)}
        return {name: value for name, value in found.items() if name not in names}


class ModelAttributes(LightningAttributes):
    """Also follows parameters that are added, removed or renamed, as by `setup` or by pruning."""

    restores_views = True

    def __init__(
        self, roots: Mapping[str, Any], modules: Mapping[str, nn.Module], *rest: Any, **options: Any
    ) -> None:
        self.afresh: Collection[str] = ()
        """The roots that a resume leaves as they are."""
        parts = [p for name, each in modules.items() for p in each.named_modules(prefix=name)]
        self._parameters = {
            f"{name}.{inner}": parameter
            for name, each in modules.items()
            for inner, parameter in each.named_parameters()
        }
        self._buffers = {
            id(part): (
                path,
                part,
                {name: _shape(each) for name, each in persistent_buffers(part)},
            )
            for path, part in parts
        }
        super().__init__(roots, {}, *rest, **options)

    def load_state_dict(self, entries: Mapping[str, Entry], *rest: Any) -> None:
        left = {path for path, node in self.built.items() if node.root in self.afresh}
        super().load_state_dict({p: each for p, each in entries.items() if p not in left}, *rest)

    def _kept_buffers(self, part: Any) -> dict[str, Any]:
        """Return the buffers that `part` was built with, which are saved with the weights."""
        if id(part) not in self._buffers:
            return {}
        shapes = self._buffers[id(part)][2]
        buffers = persistent_buffers(part)
        return {n: each for n, each in buffers if shapes.get(n, ABSENT) in (None, _shape(each))}

    def weights(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = dict(self._parameters)
        for path, part, _ in self._buffers.values():
            found |= {f"{path}.{name}": each for name, each in self._kept_buffers(part).items()}
        return found

    def _saved_elsewhere(self) -> dict[str, Any]:
        return super()._saved_elsewhere() | self.weights()

    def _attributes(self, owner: Any) -> dict[str, Any]:
        found, buffers = super()._attributes(owner), self._kept_buffers(owner)
        return {name: value for name, value in found.items() if name not in buffers}

    def _enters(self, value: Any, root: str) -> bool:
        return not is_data(value) and super()._enters(value, root)

    def _can_be_compared(self, node: Built) -> bool:
        return not is_data(node.value) and super()._can_be_compared(node)

    def _is_rebuilt(self, holder: Built, name: str, error: UnsavableError) -> bool:
        """Return whether a resume can do without this attribute, as no state or saved by a hook."""
        is_iterator = isinstance(error.value, Iterator)
        is_rebuilt = super()._is_rebuilt(holder, name, error) and not is_iterator
        if is_rebuilt or saves_itself(self.roots[holder.root]):
            return True
        may_only_look = holder.root.startswith("callbacks.") and not is_iterator
        if holder.root.startswith("trainer") or not (
            may_only_look or holdings.holds_os_resource(error.value, {})
        ):
            return False
        if f"{holder.path}.{name}" not in self.lost and world.current().rank == 0:
            _log.info(f"{error.what}, so checkpoints leave that out.")
        self.lost[f"{holder.path}.{name}"] = error.what
        return True

    def reset(self, roots: Collection[str]) -> None:
        self.torch_hooks.remove_added()
        super().reset(roots)
        known = self._known(self._saved_elsewhere())
        for path in self._requires_grad.keys() & known.keys():
            known[path].requires_grad = self._requires_grad[path]


class ReaderAttributes(ModelAttributes):
    """Tracks attributes for readers such as `load_model`, and skips what cannot be saved."""

    restores_views = False
    data: Collection[int] = ()
    """The ids of the objects that the loaders hold. The module may hold them too."""

    def _is_left_out(self, value: Any) -> bool:
        is_unused = id(value) in self.data or inherits(value, "Trainer", "Callback")
        return is_unused or is_data(value) or super()._is_left_out(value)

    def _leave_out(self, scan: Any, holder: Built, name: str, error: UnsavableError) -> None:
        pass

    def _leave_out_hook(self, function: Any, what: str) -> None:
        pass


def is_data(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader) or inherits(value, "LightningDataModule")


def _shape(tensor: Tensor) -> Any:
    """Return the shape, or None for a lazy layer's tensor before the layer's first call."""
    return None if nn.parameter.is_lazy(tensor) else tensor.shape


def saves_itself(part: Any) -> bool:
    own = (kind for kind in type(part).__mro__ if holdings.is_users_code(kind))
    has_state = inherits(part, "Callback", "LightningDataModule")
    methods = {"on_save_checkpoint"} | ({"state_dict"} if has_state else set())
    return any(not methods.isdisjoint(vars(kind)) for kind in own)
