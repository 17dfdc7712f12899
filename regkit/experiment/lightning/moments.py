"""Records and restores the state that the user's code sees when it is asked for a loader.

A resume has to ask again, and that code may read the module's weights, its attributes or the step.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.engine.schedulers import is_optimizer
from regkit.experiment.lightning.attributes import ModelAttributes
from regkit.experiment.lightning.data_attributes import DataAttributes
from regkit.experiment.lightning.private import Internals
from regkit.runtime.patching import patched
from regkit.runtime.seeding import get_states, set_states
from regkit.runtime.torch_private import dispatch
from regkit.weights.packing import Packed, pack, restore_devices

Moment = dict[str, Any]


class Moments:
    def __init__(
        self,
        inside: Internals,
        model: ModelAttributes,
        data: DataAttributes,
        loaders: Callable[[], dict[str, Any]],
    ) -> None:
        # `loaders` returns the objects that the loaders now hold, by path.
        self._inside, self.model, self.data, self._loaders = inside, model, data, loaders
        self._device = inside.trainer.strategy.root_device
        in_data = {f"(data) {path}": each.value for path, each in data.built.items()}
        model.others, data.others = lambda: in_data | self._loaders(), lambda: self._loaders()

    @contextmanager
    def recorded(self, with_data: bool = True) -> Iterator[Moment]:
        """Snapshot the RNGs and attributes. The weights are added only if code inside uses them."""
        with self._inside.without_log_reduction():
            moment: Moment = {"rngs": get_states(self._device), "model": stored(self.model.copy())}
        moment |= {"data": stored(self.data.copy())} if with_data else {}
        weights = self.model.weights()
        with _BeforeUse(weights, lambda: moment.update(weights=stored(pack(weights).copied()))):
            yield moment

    @property
    def is_whole(self) -> bool:
        """Return whether the latest snapshot holds everything that had changed."""
        return self.model.is_copy_whole and self.data.is_copy_whole

    def load(self, moment: Moment) -> None:
        model = self.model
        roots = [name for name, each in model.roots.items() if not is_optimizer(each)]
        with self._inside.without_log_reduction():
            model.reset(roots)
            model.load_state_dict(restore_devices(unstored(moment["model"]), self._device), roots)
        with self._inside.without_log_reduction():
            model.copy()  # records the changed tensors, so that checkpoints include them
        if "data" in moment:
            with patched(self, "_loaders", dict):  # so that objects outside the snapshot stay
                self.data.load(unstored(moment["data"]))
        saved = unstored(moment["weights"]) if "weights" in moment else {}
        with torch.no_grad():
            for name, tensor in model.weights().items() if saved else ():
                tensor.copy_(saved[name])
        set_states(moment["rngs"], self._device)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undo what happens inside to the module, the callbacks and the Trainer."""
        with self.recorded(with_data=False) as moment:
            yield
        self.load(moment)

    @contextmanager
    def asking(self) -> Iterator[Moment]:
        """Snapshot the state for a loader request, and record what the request changes.

        The snapshot refers to no loader's objects, since a resume has none of them yet.
        """
        without_loaders = patched(self, "_loaders", dict)
        with without_loaders, self.recorded() as moment, self.model.loading(), self.data.loading():
            yield moment


class _BeforeUse(dispatch.TorchDispatchMode):
    def __init__(self, tensors: Mapping[str, Tensor], call: Callable[[], None]) -> None:
        dispatch.TorchDispatchMode.__init__(self)
        self._storages, self._call = set(map(_storage, tensors.values())) - {None}, call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._storages.isdisjoint(map(_storage, dispatch.tree_leaves((args, kwargs)))):
            self._storages = set()
            self._call()
        return func(*args, **(kwargs or {}))


def _storage(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return dispatch.storage_id(value.untyped_storage()) if is_dense else None


def stored(copy: Packed) -> dict[str, Any]:
    """Return a copy in a form that can go into a checkpoint."""
    return {"outline": copy.outline, "tensors": copy.tensors}


def unstored(copy: dict[str, Any]) -> Any:
    return Packed(**copy).copied().unpack()
