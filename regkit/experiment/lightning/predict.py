"""Predicts with the Trainer's `predict`."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from regkit.engine import columns
from regkit.experiment.builder import PartBuilder
from regkit.experiment.lightning.loaders import Loaders, combined
from regkit.experiment.lightning.readers import as_after_fit
from regkit.experiment.lightning.trainer import counterparts, make_trainer, module_in, package_of
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runs.weights import saved_with
from regkit.runtime import collectives, world
from regkit.runtime.patching import patched
from regkit.weights.modules import load_weights


def predict(
    builder: PartBuilder,
    trainer: TrainerConfig,
    written: set[str],
    model: Any,
    weights: Path,
    dataset: Any,
    folder: Path,
) -> Iterator[columns.Columns]:
    """Yield each batch's columns for `dataset`, or else for the user's own loader."""
    module, here = module_in(model), world.current()
    package, loaders = package_of(module), Loaders(builder, trainer, written, trains=False)
    overrides = package.utilities.model_helpers.is_overridden
    with ExitStack() as stack:
        datamodule = builder.part("job", "datamodule")
        datamodule = loaders.datamodule(stack) if datamodule is None else datamodule
        source = module if datamodule is None else datamodule
        splits = (
            each for each in ("predict", "test", "val") if overrides(f"{each}_dataloader", source)
        )
        if (split := "predict" if dataset is not None else next(splits, None)) is None:
            raise UserError(f"{type(source).__name__} has no predict, test or val dataloader.")
        if datamodule is not None and dataset is not None:  # only its hooks for a batch are needed
            stack.enter_context(loaders.without_setup(datamodule))
        saved, stage = saved_with(weights), "validate" if split == "val" else split
        config = saved.run and saved.run.config["job"].get("datamodule")
        stack.enter_context(as_after_fit(source, model, saved, config, stage))
        if not overrides("predict_step", module):  # Lightning's would take the labels for an input
            stack.enter_context(
                patched(module, "predict_step", lambda batch, *_: _inputs_to(module, batch))
            )

        def provide(_: Callable[[], Any]) -> Any:
            ask = getattr(source, f"{split}_dataloader")
            if dataset is not None:
                ask = lambda: loaders.on_dataset("predict", dataset)  # noqa: E731
            found = loaders.of("predict", ask, lambda each: combined(package, "predict", each))
            if len(found.flattened) != 1:
                raise UserError(
                    f"{split}_dataloader has several loaders. Choose one: data.test=DATASET."
                )
            return (
                found if here.size == 1 else _RoundRobin(found.flattened[0], here.rank, here.size)
            )

        def after_setup(proceed: Callable[..., None], *arguments: Any) -> None:
            proceed(*arguments)
            load_weights(model, weights)  # again, since `setup` may have made layers anew

        ours = counterparts(trainer, written, None, None) | {"logger": False}
        ours |= {
            "use_distributed_sampler": False,
            "limit_predict_batches": None,
            "fast_dev_run": False,
        }
        inside = make_trainer(stack, package, builder.part("job", "trainer"), ours, folder)
        inside.provide("predict", provide, is_defined=True)
        stack.enter_context(inside.wrapped("after_setup", after_setup))
        package.seed_everything(builder.data_seed() % 2**32, verbose=False)
        results = inside.trainer.predict(module, datamodule=datamodule, return_predictions=True)
    own, start = list(map(_as_columns, results or ())), 0
    for batch in filter(None, itertools.chain(*itertools.zip_longest(*collectives.gather(own)))):
        size = len(next(iter(batch.values())))
        yield columns.with_ids(batch, dataset, range(start, start := start + size))


def _inputs_to(module: Any, batch: Any) -> Any:
    return module(batch[0] if type(batch) in (tuple, list) else batch)


def _as_columns(result: Any) -> columns.Columns:
    if not (named := columns.named(result)) or any(each is None for each in named.values()):
        raise UserError("predict_step has to return a tensor, or a dict of columns.")
    first = next(iter(named.values()))
    size = len(first) if isinstance(first, list | tuple) or getattr(first, "shape", None) else 0
    return {str(name): columns.as_column(str(name), each, size) for name, each in named.items()}


class _RoundRobin:
    """Gives each rank every n-th batch of one loader, so that no sample is repeated."""

    def __init__(self, loader: Any, rank: int, ranks: int) -> None:
        self._loader, self._rank, self._ranks = loader, rank, ranks

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self._loader, self._rank, None, self._ranks)
