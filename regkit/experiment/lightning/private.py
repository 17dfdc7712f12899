"""Every private name of Lightning's that regkit uses. The extra pins the versions that have them.

regkit wraps methods of the Trainer's loops. A callback could not reach the points between two
batches at which all state is at rest, and would show in `trainer.callbacks`.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import add
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from regkit.runtime.patching import patched

SAVED_CONSTRUCTOR = ("__pl_saved_args", "__pl_saved_kwargs", "__pl_saved_arg_names")
"""The attributes from which Lightning makes a DataLoader again, with its distributed sampler."""
WALKED = {"Trainer", "_Loop", "_LoggerConnector", "Strategy", "Callback", "LightningDataModule"}
"""The classes whose attributes are state, even where they hold a file or a lock."""
NOT_WALKED = {
    *("Logger", "Profiler", "ProgressBar", "TrainerState", "LightningOptimizer", "WarningCache"),
    *("CombinedLoader", "_DataFetcher", "_DataLoaderSource", "_ModuleMode", "_DataConnector"),
    *("_AcceleratorConnector", "_CallbackConnector", "_CheckpointConnector", "_SignalConnector"),
}
NO_STATE = {
    "Trainer": {"_last_val_time", "_train_start_time"},
    "_Loop": {"_data_fetcher", "_combined_loader"},
    "_ResultCollection": {"batch"},
    "LightningModule": {"_trainer", "_current_fx_name", "_metric_attributes"},
    "ModelCheckpoint": {"_last_time_checked", "_fs", "dirpath", "file_exists"},
    "Timer": {"_start_time", "_end_time", "_offset"},
    "_DatasetSamplerWrapper": {"_sampler_list"},
    "DataLoader": {"_iterator"},
}
"""By class, the attributes that each process makes for itself."""
WITH_WRAPPERS = {"Trainer", "_Loop", "_LoggerConnector"}
NO_OPTIMIZER = "_MockOptimizer"
STATE_OF_STRATEGY = {"_optimizers", "lr_scheduler_configs"}
_WRAPPED = {
    "stage": ("", "_run_stage"),
    "prepare_data": ("_data_connector", "prepare_data"),
    "after_setup": ("_checkpoint_connector", "_restore_modules_and_callbacks"),
    "find_checkpoint": ("_checkpoint_connector", "_select_ckpt_path"),
    "signals": ("_signal_connector", "register_signal_handlers"),
    "log": ("_logger_connector", "log_metrics"),
    "train_start": ("fit_loop", "on_run_start"),
    "epoch": ("fit_loop", "advance"),
    "epoch_end": ("fit_loop", "on_advance_end"),
    "train_end": ("fit_loop", "on_run_end"),
    "batch": ("fit_loop.epoch_loop", "advance"),
    "after_batch": ("fit_loop.epoch_loop", "on_advance_end"),
    "share_sigterm": ("fit_loop.epoch_loop", "_broadcast_sigterm_tensor"),
    "validation": ("fit_loop.epoch_loop.val_loop", "run"),
    "validation_end": ("fit_loop.epoch_loop.val_loop", "_on_evaluation_epoch_end"),
    "training_step": ("strategy", "training_step"),
    "before_update": ("precision_plugin", "_after_closure"),
    "backward": ("strategy", "backward"),
    "validation_step": ("strategy", "validation_step"),
    "test_step": ("strategy", "test_step"),
}
_LOOPS = {
    "train": "fit_loop",
    "val": "fit_loop.epoch_loop.val_loop",
    "validate": "validate_loop",
    "test": "test_loop",
    "predict": "predict_loop",
}


def nothing(*_: Any, **__: Any) -> None:
    pass


class Internals:
    """Gives access to one Trainer's private attributes."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop

    def _find(self, path: str) -> Any:
        return functools.reduce(getattr, filter(None, path.split(".")), self.trainer)

    def wrapped(self, point: str, around: Callable[..., Any]) -> AbstractContextManager[None]:
        """Inside, replace a method by `around`, which gets the original as its first argument."""
        owner, name = self._find(_WRAPPED[point][0]), _WRAPPED[point][1]
        return patched(owner, name, functools.partial(around, getattr(owner, name)))

    def leave_launching_to_regkit(self) -> None:
        self.trainer.strategy._launcher = None

    def without_idle_work(self) -> AbstractContextManager[None]:
        """Skip the profiler spans that nothing records, and cache a per-step signature lookup.

        The time saved offsets regkit's own work between two steps.
        """
        if type(self.trainer.profiler).__name__ == "PassThroughProfiler":
            self.trainer.profiler.profile = nullcontext
        loop, name = sys.modules[type(self._epoch).__module__], "is_param_in_hook_signature"
        return patched(loop, name, functools.cache(getattr(loop, name)))

    # Loaders.

    def provide(self, split: str, around: Callable[..., Any], is_defined: bool | None) -> None:
        """Make `around` supply a loop's loaders. It gets the function that asks the user's code."""
        source = self._find(_LOOPS[split])._data_source
        source.dataloader = functools.partial(around, source.dataloader)
        if is_defined is not None:
            source.is_defined = functools.partial(bool, is_defined)

    def request_loaders(self, split: str) -> None:
        """Make the training or the validation loop request its loaders again."""
        loop = self._find(_LOOPS[split])
        loop._combined_loader = None
        with self._in(split):
            loop.setup_data()

    def loaders(self, split: str) -> list[Any]:
        return list(getattr(self._find(_LOOPS[split])._combined_loader, "flattened", ()))

    @property
    def lengths(self) -> Any:
        """What the loops have worked out from the lengths of their loaders."""
        return (
            self._fit.max_batches,
            self.trainer.val_check_batch,
            self._epoch.val_loop._max_batches,
        )

    @lengths.setter
    def lengths(self, new: Any) -> None:
        self._fit.max_batches, self.trainer.val_check_batch, self._epoch.val_loop._max_batches = new

    @contextmanager
    def _in(self, split: str) -> Iterator[None]:
        self.trainer.validating = split == "val"
        yield
        self.trainer.training = True

    def begin_pass(self, split: str) -> None:
        loop = self._find(_LOOPS[split])
        if split == "val":
            loop._combined_loader.limits = loop.max_batches
        iter(loop._data_fetcher if split == "train" else loop._combined_loader)

    def skip_batch(self, split: str) -> None:
        loop = self._find(_LOOPS[split])
        fetched = next(loop._data_fetcher if split == "train" else loop._combined_loader)
        if split == "train" and isinstance(fetched, Iterator):  # for a step that takes the iterator
            next(fetched)

    def skip_in_new_pass(self, batches: int) -> None:
        """Begin a new pass, and skip about this many batches of it."""
        batches = min(batches, self.trainer.num_training_batches - 1)
        batches -= batches % self.trainer.accumulate_grad_batches
        for loader in self._fit._combined_loader.flattened:
            holders = loader, getattr(loader, "batch_sampler", None)
            for sampler in (getattr(each, "sampler", None) for each in holders):
                getattr(sampler, "set_epoch", nothing)(self.trainer.current_epoch)
        self.begin_pass("train")
        with suppress(StopIteration):
            for _ in range(batches):
                self.skip_batch("train")
        self.move_in_epoch(batches)

    # The position in the fit.

    @property
    def steps(self) -> int:
        """Return the batches that have ended with an update, however many optimizers there are."""
        return int(self._epoch._batches_that_stepped)

    @property
    def batches_in_epoch(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    @property
    def is_accumulating(self) -> bool:
        return bool(self._epoch._should_accumulate())

    @property
    def has_ended_epoch(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def takes_no_more_batches(self) -> bool:
        return bool(self._epoch.done)

    def move_in_epoch(self, batches: int) -> None:
        progress = self._epoch.batch_progress
        progress.reset_on_run()
        progress.current.increment_by(batches)

    def move_to(self, steps: int, epoch: int) -> None:
        """Set a new Trainer's counters to this step count and epoch."""
        self._epoch._batches_that_stepped = steps
        self._epoch.batch_progress.total.increment_by(steps * self.trainer.accumulate_grad_batches)
        self._epoch.automatic_optimization.optim_progress.optimizer.step.total.increment_by(steps)
        self._fit.epoch_progress.increment_by(epoch)
        self._fit.epoch_progress.increment_ready()
        self._fit.epoch_progress.increment_started()

    def advance_schedulers(self, interval: str) -> None:
        for of_plateaus in (False, True):
            self._epoch._update_learning_rates(interval, of_plateaus)

    def count_epoch(self) -> None:
        self._fit.epoch_progress.increment_processed()
        self._fit.epoch_progress.increment_completed()

    def finish_epoch(self) -> None:
        """Finish an epoch whose counters and loaders have been restored."""
        if bar := self.trainer.progress_bar_callback:
            bar.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
        with patched(self._epoch, "reset", nothing), patched(self._epoch, "on_run_start", nothing):
            self._fit.advance()
        self._fit.on_advance_end()
        self._fit.on_iteration_done()

    def validate_now(self) -> None:
        with self._in("val"):
            self._epoch.val_loop.run()

    def stop(self) -> None:
        """End the fit after this batch, ignoring `min_epochs` and `min_steps`."""
        self.trainer.should_stop, self._fit.min_epochs, self._epoch.min_steps = True, 0, None

    # What has been logged. The public properties would compute and reduce it first.

    @property
    def callback_metrics(self) -> dict[str, Any]:
        return self.trainer._logger_connector._callback_metrics  # type: ignore[no-any-return]

    @property
    def validation_so_far(self) -> dict[str, Any]:
        return {n: v for each in self._epoch.val_loop._logged_outputs for n, v in each.items()}

    def logs_in_training(self, name: str) -> bool:
        return any(each.meta.name == name for each in self._epoch._results.values())

    def saves_at_validations(self, checkpoint: Any) -> bool:
        """Return whether a ModelCheckpoint saves the very weights that its monitor has scored."""
        at_epoch_end = checkpoint._should_save_on_train_epoch_end(self.trainer)
        is_later = at_epoch_end and self.trainer.val_check_interval != 1
        return bool(checkpoint.every_n_epochs) and not is_later

    def kept_from_loggers(self, name: str | None, has_validated: bool) -> dict[str, Any]:
        """Return this metric if only callbacks get it by that name, and it has just been made.

        That is so with `logger=False`, and for a value that is logged for both step and epoch.
        """
        results = [*self._epoch._results.values()] * (has_validated or self.has_ended_epoch)
        results += [*self._epoch.val_loop._results.values()] * has_validated
        named = (each.meta for each in results if each.meta.name == name)
        is_kept = any(each.forked or not each.logger for each in named)
        return {n: value for n, value in self.callback_metrics.items() if n == name and is_kept}

    def add_to_epoch(self, name: str, value: Any, samples: int) -> None:
        """Add earlier batches' sum or extreme to a value that is logged for the epoch."""
        for result in self._epoch._results.values():
            if result.is_tensor and result.meta.on_epoch and result.meta.forked_name(False) == name:
                is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
                result.value = (result.meta.reduce_fx if is_extreme else add)(result.value, value)
                if result.meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + samples

    def forget_logs(self) -> None:
        """Clear the logged values, which Lightning refuses once the process count has changed."""
        self._reduce_logs_with(None)
        self._epoch._results.clear()
        self._epoch.val_loop._results.clear()

    # Checkpoints.

    @property
    def ddp(self) -> Any:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def dump(self) -> dict[str, Any]:
        """Return what `save_checkpoint` would pickle, once the user's hooks have seen it."""
        return self.trainer._checkpoint_connector.dump_checkpoint(False)  # type: ignore[no-any-return]

    def call_load_hooks(self, checkpoint: dict[str, Any]) -> None:
        """Hand such a dict to the module, the DataModule, the callbacks and the loss scaler."""
        connector = self.trainer._checkpoint_connector
        with patched(connector, "_loaded_checkpoint", checkpoint):
            self.trainer.lightning_module.on_load_checkpoint(checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()

    @contextmanager
    def without_log_reduction(self) -> Iterator[None]:
        """Inside, remove the strategy's `reduce` from the logged values, as it cannot be saved."""
        self._reduce_logs_with(None)
        yield
        self._reduce_logs_with(self.trainer.strategy.reduce)

    def _reduce_logs_with(self, reduce: Callable[..., Any] | None) -> None:
        for result in (*self._epoch._results.values(), *self._epoch.val_loop._results.values()):
            result.meta.sync.fn = reduce
            result.meta.sync._generate_sync_fn()
