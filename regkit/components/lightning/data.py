"""The `lightning-data` dataset."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy
import torch
from pydantic import NonNegativeInt
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from regkit import UserError, debug, dist, suggest
from regkit.components.datasets.origins import Origins, origins_of


class _Shared:
    """The DataModule that one run's splits have in common."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.stages: set[str] = set()
        self.taken: set[Any] = set()


_shared: WeakValueDictionary[Any, _Shared] = WeakValueDictionary()


class FromLoader:
    """The samples of a DataLoader, with its `collate_fn`.

    `_from_` reads the attributes of the DataModule, and then those of the loader's dataset.
    """

    def __init__(self, loader: Any, shared: _Shared, again: Callable[[], Any]) -> None:
        self._loader, self._shared, self._again = loader, shared, again
        self.dataset, self.collate = samples_of(loader), loader.collate_fn
        self.needs_its_sampler = self.dataset is None or is_weighted(loader)
        self.hides_samples = self.dataset is None
        """Whether only the loader's sampler knows which samples it takes."""
        if self.hides_samples:
            self.dataset = loader.dataset

    def origin(self) -> tuple[Any, Any, Callable[[], Any]]:
        """Return the DataModule, the DataLoader, and a function that asks for that again."""
        return self._shared.module, self._loader, self._again

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("dataset", "state_dict", "load_state_dict"):
            for each in (self._shared.module, self._loader.dataset):
                with suppress(AttributeError):
                    return getattr(each, name)
        raise AttributeError(name)


def samples_of(loader: Any) -> Any:
    """Return the dataset, or the part of it, that a loader reads. None if that cannot be told."""
    if not isinstance(loader, DataLoader):
        return None
    if isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    if type(loader.batch_sampler) is not BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        return loader.dataset
    if is_weighted(loader):
        return Subset(loader.dataset, sampler.weights.nonzero().flatten().tolist())
    indices = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    is_listed = isinstance(indices, Sequence | numpy.ndarray | torch.Tensor)
    return Subset(loader.dataset, list(map(int, indices))) if is_listed else None


def is_weighted(loader: Any) -> bool:
    return type(getattr(loader, "sampler", None)) is WeightedRandomSampler


class _Indexed(FromLoader):
    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        return many(indices) if many else [self.dataset[index] for index in indices]

    def origins(self, indices: Any) -> Origins:
        return origins_of(self.dataset, indices)


class _Streamed(FromLoader):
    def __iter__(self) -> Iterator[Any]:
        yield from self.dataset


class _SizedStream(_Streamed):
    def __len__(self) -> int:
        return len(self.dataset)


def lightning_data(
    module: Any,
    split: Literal["train", "val", "test", "predict"],
    loader: NonNegativeInt | str | None = None,
    *,
    run_seed: int = 0,
) -> FromLoader:
    """A LightningDataModule's loader for `split`. Another job than `lightning` gets its samples.

    Equal modules in one config count as one, which is prepared and set up once. `loader` picks by
    number or name, where the method returns several.
    """
    if not hasattr(module, "prepare_data"):
        raise UserError(f"module is a {type(module).__name__}, not a LightningDataModule.")
    shared = _shared_for(module, (split, loader), run_seed)
    if not shared.stages:
        shared.module.trainer = _trainer_stub()
        with _rng_restored():  # so setup's draws depend on neither the rank nor a cache
            if dist.is_local_main():
                shared.module.prepare_data()
    if (stage := "fit" if split in ("train", "val") else split) not in shared.stages:
        shared.stages.add(stage)
        shared.module.setup(stage)
    method = getattr(shared.module, f"{split}_dataloader")
    if method.__qualname__.startswith("DataHooks."):
        raise UserError(f"{type(module).__name__} has no {split}_dataloader. Remove data.{split}.")

    def ask() -> Any:
        return _chosen(method(), loader, f"{type(module).__name__}.{split}_dataloader")

    if not isinstance((chosen := ask()).dataset, IterableDataset):
        return _Indexed(chosen, shared, ask)
    return (_SizedStream if hasattr(chosen.dataset, "__len__") else _Streamed)(chosen, shared, ask)


def _trainer_stub() -> SimpleNamespace:
    """Return what a DataModule has as its `trainer` until there is one."""
    return SimpleNamespace(
        world_size=dist.world_size(),
        num_nodes=dist.node_count(),
        num_devices=dist.local_world_size(),
        global_rank=dist.rank(),
        local_rank=dist.local_rank(),
        is_global_zero=dist.is_main(),
        current_epoch=0,
        global_step=0,
    )


@contextmanager
def _rng_restored() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(states[0])
    numpy.random.set_state(states[1])


def _shared_for(module: Any, wanted: Any, seed: int) -> _Shared:
    """Return the one DataModule that a run's splits share, as the config builds one for each.

    A split that is asked for again belongs to another run.
    """
    state = {name: value for name, value in vars(module).items() if name != "trainer"}
    try:
        key: Any = type(module), seed, debug.fingerprint(state)
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"{type(module).__name__} holds something that cannot be compared ({error}), so regkit "
            "cannot tell that the splits share it. Make that in setup, not in the constructor."
        ) from None
    same = next((each for each in _shared.values() if each.module is module), _shared.get(key))
    shared = _shared[key] = same if same and wanted not in same.taken else _Shared(module)
    shared.taken.add(wanted)
    return shared


def _chosen(loaders: Any, which: int | str | None, method: str) -> Any:
    if isinstance(loaders, Mapping | list | tuple):
        named = dict(loaders if isinstance(loaders, Mapping) else enumerate(loaders))
        if which not in named and (which is not None or len(named) != 1):
            hint = suggest(str(which), map(str, named))
            raise UserError(f"{method} returns several loaders. Pick one with `loader`. {hint}")
        loaders = named.get(which, next(iter(named.values())))
    if not isinstance(loaders, DataLoader):
        raise UserError(f"{method} returns a {type(loaders).__name__}, not a DataLoader.")
    if loaders.batch_sampler is None:
        raise UserError(f"{method} has batch_size=None. Give the module as job.datamodule.")
    return loaders
