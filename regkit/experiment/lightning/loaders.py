"""Gives the Trainer its loaders: the user's own with regkit's keys applied, or new ones."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    get_worker_info,
)

from regkit.components.datasets.rows import collate_of
from regkit.components.lightning.data import FromLoader, is_weighted, samples_of
from regkit.engine.data.fetching import EvalLayout, declares, is_stream
from regkit.experiment.builder import PartBuilder
from regkit.experiment.lightning.private import SAVED_CONSTRUCTOR, nothing
from regkit.experiment.lightning.replay import taped
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.lightning import LEFT_TO_LIGHTNING
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runtime import world
from regkit.runtime.patching import patched
from regkit.runtime.seeding import generators_restored


def written_keys(config: dict[str, Any]) -> set[str]:
    """Return the keys that the config sets, among those otherwise left to Lightning."""
    return {str(name) for section, name in LEFT_TO_LIGHTNING if name in config[str(section)]}


def combined(package: Any, split: str, loaders: Any) -> Any:
    """Return the loaders as a CombinedLoader that a `Tape` can record, in the default mode."""
    kind = package.utilities.CombinedLoader
    if not isinstance(loaders, kind):
        loaders = kind(loaders, "max_size_cycle" if split == "train" else "sequential")
    if not hasattr(loaders, "tape"):
        loaders.__class__ = taped(loaders.__class__)
    return loaders


class Loaders:
    def __init__(
        self, builder: PartBuilder, trainer: TrainerConfig, written: set[str], trains: bool
    ) -> None:
        # `written` names the keys of `trainer` and of `data` that the config sets.
        self._builder, self._trainer, self._written = builder, trainer, written
        self._data, self._was_asked = dict(builder.datasets()), set[str]()
        self._modules = [e.origin()[0] for e in self._data.values() if isinstance(e, FromLoader)]
        train = self._data.get("train")
        has_loader = train is None or isinstance(train, FromLoader)
        self.layout: BatchLayout | None = None
        """None if the training loader decides the batches."""
        if "batch_size" in written or trainer.given_micro_batch or not has_loader:
            size = world.current().size if trains else 1
            self.layout = BatchLayout.of(trainer.stride, trainer.given_micro_batch, size)

    def datamodule(self, stack: ExitStack) -> Any:
        """Return the DataModule behind `lightning-data`, which is prepared and set up already."""
        return stack.enter_context(self.without_setup(self._modules[0])) if self._modules else None

    @contextmanager
    def without_setup(self, module: Any) -> Iterator[Any]:
        with patched(module, "prepare_data", nothing), patched(module, "setup", nothing):
            yield module

    def is_defined(self, split: str) -> bool | None:
        """Return whether the config has this split, or None if it leaves that to Lightning."""
        has_split = any(name.partition("/")[0] == split for name in self._data)
        return has_split if has_split or self._modules else None

    def of(self, split: str, ask: Callable[[], Any], combine: Callable[[Any], Any]) -> Any:
        """Return a CombinedLoader. `ask` calls the user's method, as `train_dataloader`."""
        names = [name for name in self._data if name.partition("/")[0] == split]
        loaders = [self.on_dataset(name, self._data[name]) for name in names] if names else ask()
        combined = combine(loaders[0] if len(names) == 1 else loaders)
        combined.flattened = [self._with_keys(split, each) for each in combined.flattened]
        return combined

    def on_dataset(self, name: str, dataset: Any) -> Any:
        if isinstance(dataset, FromLoader):
            _, first, ask_again = dataset.origin()
            is_again = name in self._was_asked
            self._was_asked.add(name)
            return ask_again() if is_again else first
        size = self.layout.micro_batch_size if self.layout else self._trainer.batch_size
        collate = collate_of(dataset)
        if not is_stream(dataset):
            return DataLoader(dataset, size, collate_fn=collate)
        shares = _Shares(dataset, is_even=name == "train", is_whole=name == "predict")
        loader = DataLoader(shares, size, collate_fn=collate)
        loader.sampler.set_epoch = shares.set_epoch  # type: ignore[attr-defined]
        return loader

    def _with_keys(self, split: str, loader: Any) -> Any:
        trainer, is_train, changes = self._trainer, split == "train", dict[str, Any]()
        size = self.layout.micro_batch_size if self.layout else None
        size = size if is_train else trainer.eval_batch_size
        if size and size != getattr(loader, "batch_size", None):
            changes["batch_size"] = size
        if "workers" in self._written and trainer.workers != getattr(loader, "num_workers", None):
            changes |= {"num_workers": trainer.workers, "_iterator": None}
            changes["prefetch_factor"] = 2 if trainer.workers else None
            changes |= {} if trainer.workers else {"persistent_workers": False, "timeout": 0}
        is_ours = is_train and not isinstance(self._data.get("train"), FromLoader | None)
        if is_train and ("sampler" in self._written or is_ours):
            changes |= self._with_sampler(loader, size)
        if split in ("val", "test") and trainer.eval_samples:
            changes |= _with_spread(split, loader, trainer.eval_samples)
        if split == "predict":
            changes |= _in_order(loader)
        return _changed(split, loader, changes) if changes else loader

    def _with_sampler(self, loader: Any, size: int | None) -> dict[str, Any]:
        samples, data = samples_of(loader), self._builder.parts["data"].arguments
        if samples is None or is_stream(samples) or is_weighted(loader):
            if data["sampler"].name == "shuffle":  # the default, as a stored config has it
                return {}
            raise UserError("data.sampler cannot choose from the training loader. Remove it.")
        size, ranks = size or loader.batch_size, world.current().size
        layout = self.layout or BatchLayout(size * ranks, size, ranks)
        builder, train = self._builder, self._data.get("train", samples)
        trainer = builder.parts["trainer"]
        with (
            patched(builder.data, "train", train),
            patched(trainer, "arguments", trainer.arguments | {"batch_size": layout.batch_size}),
            generators_restored(),
        ):
            steps = _FromSteps(builder.part("data", "sampler"), len(samples), layout)
        return {"dataset": samples, "sampler": steps}


def _with_spread(split: str, loader: Any, count: int) -> dict[str, Any]:
    if (samples := samples_of(loader)) is None or is_stream(samples):
        raise UserError(
            f"trainer.eval_samples cannot choose from the {split} loader. Set it to null, and use "
            f"job.trainer.limit_{split}_batches."
        )
    chosen = Subset(samples, EvalLayout(1, count, 0, 1, False).chosen(len(samples)))
    return {"dataset": chosen, "sampler": SequentialSampler(chosen)}


def _in_order(loader: Any) -> dict[str, Any]:
    """Return the loader settings that yield each sample once, without shuffling or dropping."""
    if (samples := samples_of(loader)) is None or is_stream(samples):
        return {}
    if isinstance(samples, Subset) and isinstance(loader.sampler, SubsetRandomSampler):
        samples = Subset(samples.dataset, sorted(samples.indices))
    return {"dataset": samples, "sampler": SequentialSampler(samples), "drop_last": False}


def _changed(split: str, loader: Any, changes: dict[str, Any]) -> Any:
    """Return a copy with other settings, which a DataLoader's own `__setattr__` refuses."""
    rebatches = not changes.keys().isdisjoint({"batch_size", "sampler"})
    if not isinstance(loader, DataLoader) or (rebatches and loader.batch_size is None):
        key = (
            "workers" if not rebatches else "batch_size" if split == "train" else "eval_batch_size"
        )
        raise UserError(f"The {split} loader makes its batches itself. Remove trainer.{key}.")
    loader = copy.copy(loader)
    vars(loader).update(changes)
    for name in SAVED_CONSTRUCTOR:
        vars(loader).pop(name, None)
    if rebatches:
        batches = BatchSampler(loader.sampler, loader.batch_size, loader.drop_last)
        vars(loader)["batch_sampler"] = batches
    return loader


class _FromSteps(DistributedSampler[int]):
    """Yields this rank's samples from regkit's sampler. Lightning leaves this class alone."""

    def __init__(self, sampler: Any, length: int, layout: BatchLayout) -> None:
        self.sampler, self.epoch = sampler, 0
        self._steps, self._share = math.ceil(length / layout.batch_size), layout.batch_size
        self._share //= layout.processes

    def __len__(self) -> int:
        return self._steps * self._share

    def __iter__(self) -> Iterator[int]:
        start = world.current().rank * self._share
        for step in range(self.epoch * self._steps, (self.epoch + 1) * self._steps):
            yield from self.sampler.indices(step)[start : start + self._share]


class _Shares(IterableDataset[Any]):
    """Shards a stream over the ranks and workers, unless the stream does that itself."""

    def __init__(self, dataset: Any, is_even: bool, is_whole: bool) -> None:
        # With `is_even`, all ranks get equally many samples, since DDP waits for each rank.
        self.dataset, self._is_even, self._epoch, here = dataset, is_even, 0, world.current()
        is_alone = is_whole or declares(dataset, "splits_by_rank")
        self._rank, self._ranks = (0, 1) if is_alone else (here.rank, here.size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        getattr(self.dataset, "set_epoch", nothing)(self._epoch)  # here, so that a replay does too
        worker, samples = get_worker_info(), iter(self.dataset)
        rounds: Iterator[Any] = iter(lambda: list(itertools.islice(samples, self._ranks)), [])
        if worker and not declares(self.dataset, "splits_by_worker"):
            rounds = itertools.islice(rounds, worker.id, None, worker.num_workers)
        for each in rounds:
            if len(each) >= (self._ranks if self._is_even else self._rank + 1):
                yield each[self._rank]
