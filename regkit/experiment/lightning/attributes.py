"""Applies regkit's walk for changed attributes to Lightning's objects and to its data."""

import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.built import Built
from regkit.engine.attributes.changes import Attributes
from regkit.engine.attributes.encoding import CannotKeepError, Encoder, Entry
from regkit.experiment.lightning import private
from regkit.runtime import world
from regkit.runtime.torch_private.modules import persistent_buffers
from regkit.weights.packing import Packed, pack

_LARGEST_COMPARED, _LARGEST_SAVED = 2**26, 2**28
_log = logging.getLogger(__name__)


@functools.cache
def _library_classes(kind: Any) -> frozenset[str]:
    """Name the classes of Lightning's and torch's that it inherits from, in either package."""
    ours = (
        e for e in kind.__mro__ if holdings.is_from(e, "lightning", "pytorch_lightning", "torch")
    )
    return frozenset(each.__name__ for each in ours)


def _classes_of(value: Any) -> frozenset[str]:
    return _library_classes(value.__class__)


def inherits(value: Any, *names: str) -> bool:
    return not _classes_of(value).isdisjoint(names)


class _OfLightning(Attributes):
    def _enters(self, value: Any, root: str) -> bool:
        if id(value) in self._closed or self._is_left_out(value):
            return False
        return inherits(value, *private.WALKED) or super()._enters(value, root)

    def _can_be_compared(self, node: Built) -> bool:
        return not self._is_left_out(node.value) and super()._can_be_compared(node)

    def _is_left_out(self, value: Any) -> bool:
        return inherits(value, *private.NOT_WALKED)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        found = super()._attributes(owner)
        if not (classes := _classes_of(owner)):
            return found
        if "Strategy" in classes:
            return {name: found[name] for name in private.STATE_OF_STRATEGY}
        names = {name for each in classes for name in private.NO_STATE.get(each, ())}
        if not classes.isdisjoint(private.WITH_WRAPPERS):
            names |= {name for name, each in found.items() if callable(each)}
        return {name: value for name, value in found.items() if name not in names}

    def _note_left_out(self, holder: Built, name: str, error: CannotKeepError) -> None:
        if f"{holder.path}.{name}" not in self.lost and world.current().rank == 0:
            _log.info(f"{error.what}, so checkpoints leave that out.")
        self.lost[f"{holder.path}.{name}"] = error.what


class ModelAttributes(_OfLightning):
    """Also follows parameters that are added, removed or renamed, as by `setup` or by pruning."""

    def __init__(
        self, roots: Mapping[str, Any], modules: Mapping[str, nn.Module], *rest: Any, **options: Any
    ) -> None:
        self.afresh: Collection[str] = ()
        """The roots that a resume leaves as they are."""
        self.data: dict[int, Any] = {}
        """What the loaders hold, by id. The module may hold it too."""
        parts = [p for name, each in modules.items() for p in each.named_modules(prefix=name)]
        self._parameters = {
            f"{name}.{inner}": parameter
            for name, each in modules.items()
            for inner, parameter in each.named_parameters()
        }
        self._buffers = {
            id(part): (path, part, {name: each.shape for name, each in persistent_buffers(part)})
            for path, part in parts
        }
        super().__init__(roots, {}, *rest, **options)

    def load_state_dict(self, entries: Mapping[str, Entry], *rest: Any) -> None:
        left = {path for path, node in self.built.items() if node.root in self.afresh}
        super().load_state_dict({p: each for p, each in entries.items() if p not in left}, *rest)

    def _kept_buffers(self, part: Any) -> dict[str, Any]:
        """Return the buffers that it was built with, which are saved with the weights."""
        if id(part) not in self._buffers:
            return {}
        shapes = self._buffers[id(part)][2]
        return {n: each for n, each in persistent_buffers(part) if shapes.get(n) == each.shape}

    def _saved_elsewhere(self) -> dict[str, Any]:
        found = super()._saved_elsewhere() | self._parameters
        for path, part, _ in self._buffers.values():
            found |= {f"{path}.{name}": each for name, each in self._kept_buffers(part).items()}
        return found

    def _attributes(self, owner: Any) -> dict[str, Any]:
        found, buffers = super()._attributes(owner), self._kept_buffers(owner)
        return {name: value for name, value in found.items() if name not in buffers}

    def _is_left_out(self, value: Any) -> bool:
        is_data = id(value) in self.data or isinstance(value, Dataset | DataLoader)
        return is_data or inherits(value, "LightningDataModule") or super()._is_left_out(value)

    def _leave_out(self, scan: Any, holder: Built, name: str, error: CannotKeepError) -> None:
        """Refuse an attribute that cannot be kept, unless it is no state or a hook saves it."""
        part, is_open = self.roots[holder.root], holdings.is_service(error.value, {})
        if self._is_left_out(error.value) or _saves_itself(part):
            return
        may_only_look = holder.root.startswith("callbacks.") and not isinstance(
            error.value, Iterator
        )
        if (is_open or may_only_look) and holder.root != "trainer":
            self._note_left_out(holder, name, error)
        else:
            super()._leave_out(scan, holder, name, error)


class ReaderAttributes(ModelAttributes):
    """For `load_model` and its kind, which can do without what cannot be kept."""

    def _is_left_out(self, value: Any) -> bool:
        return inherits(value, "Trainer", "Callback") or super()._is_left_out(value)

    def _leave_out(self, scan: Any, holder: Built, name: str, error: CannotKeepError) -> None:
        pass

    def _leave_out_hook(self, function: Any, what: str) -> None:
        pass


def _saves_itself(part: Any) -> bool:
    own = (kind for kind in type(part).__mro__ if holdings.is_users_code(kind))
    methods = {"on_save_checkpoint"} | ({"state_dict"} if inherits(part, "Callback") else set())
    return any(not methods.isdisjoint(vars(kind)) for kind in own)


class DataAttributes(_OfLightning):
    """Follows loaders, samplers, datasets and a DataModule, apart from the samples themselves."""

    def __init__(self, roots: Mapping[str, Any], closed: Collection[Any]) -> None:
        super().__init__(roots, {}, (), (), closed)

    def _is_left_out(self, value: Any) -> bool:
        if type(value) in (list, dict, tuple) and len(value) > holdings.LONGEST_CONTAINER:
            first = next(iter(value.values() if isinstance(value, dict) else value))
            return not holdings.is_scalar(first)
        size = value.nbytes if contents.has_data(value) and hasattr(value, "nbytes") else 0
        return size > _LARGEST_SAVED or inherits(value, "Trainer") or super()._is_left_out(value)

    def _enters(self, value: Any, root: str) -> bool:
        return isinstance(value, DataLoader | Sampler) or super()._enters(value, root)

    def _can_be_compared(self, node: Built) -> bool:
        is_small = not contents.has_data(node.value) or (
            getattr(node.value, "nbytes", 0) <= _LARGEST_COMPARED
        )
        is_plain = contents.has_data(node.value) or contents.is_plain_table(node.value)
        return is_small and is_plain and super()._can_be_compared(node)

    def _changed_items(self, encoder: Encoder, node: Built, is_whole: bool) -> Entry:
        if self._is_left_out(node.value):  # it has grown into a cache
            raise CannotKeepError(node.value, node.path)
        return super()._changed_items(encoder, node, is_whole)

    def _leave_out(self, scan: Any, holder: Built, name: str, error: CannotKeepError) -> None:
        pass  # a cache or an open file. A resume compares the batches that it replays.

    @property
    def holds_iterator(self) -> bool:
        """Return whether something goes on from pass to pass, as `itertools.cycle` does."""
        nodes = (each for each in self.built.values() if each.attributes is not None)
        held = [value for node in nodes for value in self._members(node.value).values()]
        iterators = (each for each in (*held, *self.roots.values()) if isinstance(each, Iterator))
        return any(not hasattr(each, "fileno") for each in iterators)

    def copy(self) -> Packed:
        return pack(self.state_dict()).copied()

    def load(self, entries: Mapping[str, Entry], roots: Collection[str] | None = None) -> None:
        """Numbers that have no entry go back to how they were built, since a replay counts on."""
        roots = self.roots if roots is None else roots
        for node in (each for each in self.built.values() if each.root in roots):
            now = self._attributes(node.value) if node.attributes else {}
            for name, value in (node.attributes or {}).items():
                if type(value) in (int, float, bool) and not contents.is_same(now.get(name), value):
                    contents.set_attribute(node.value, name, value)
        self.load_state_dict(entries, roots)
