"""The `loop` that the jobs `lightning` and `lightning-evaluate` get."""

import functools
import logging
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from regkit.components.lightning.data import samples_of
from regkit.engine.checkpointing import Checkpointer
from regkit.engine.hooks import Hooks
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import refuse_lazy
from regkit.experiment import overlap
from regkit.experiment.assembly import assemble, attributes_since_constructor
from regkit.experiment.builder import PartBuilder
from regkit.experiment.lightning.attributes import Loaded, ReaderAttributes, inherits
from regkit.experiment.lightning.fit import Fit
from regkit.experiment.lightning.loaders import Loaders, combined, written_keys
from regkit.experiment.lightning.readers import as_after_fit
from regkit.experiment.lightning.replay import Tape
from regkit.experiment.lightning.state import Held
from regkit.experiment.lightning.trainer import counterparts, make_trainer, module_in, package_of
from regkit.experiment.source_run import load_rest_of_source
from regkit.kinds import timeline
from regkit.kinds.cross_checks import IF_OVERLAP_IS_MEANT, takes_steps
from regkit.kinds.plan import Plan
from regkit.kinds.rules import saved_for
from regkit.registry.errors import UserError
from regkit.runs.folder import record_of
from regkit.runs.weights import saved_with
from regkit.runtime import world
from regkit.runtime.patching import patched
from regkit.runtime.seeding import generators_restored
from regkit.weights.modules import load_weights

_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step"}
_log = logging.getLogger(__name__)


class LightningSession:
    """One rank's Trainer, from the built parts to the export."""

    def __init__(
        self,
        plan: Plan,
        builder: PartBuilder,
        settings: RunSettings,
        record_start: Callable[[RunSettings, Any], None],
    ) -> None:
        self._plan, self._builder, self._settings = plan, builder, settings
        self._record_start, self._stack, self._job = record_start, ExitStack(), plan.parts["job"]
        self._written, self._trains = written_keys(plan.config), takes_steps(self._job)
        self._loaders = Loaders(builder, settings.trainer, self._written, self._trains)
        self._samples: dict[str, Any] = {}
        self._fit: Fit | None = None
        self._weights: Path | None = None

    @property
    def current_step(self) -> int | None:
        return self._fit.current_step if self._fit else None

    def record_progress(self) -> None:
        if self._fit:
            self._fit.record_progress()

    def run(self) -> None:
        plan, builder, saved = self._plan, self._builder, saved_for(self._job)
        if self._loaders.layout and builder.data.train is not None:
            builder.count_steps(plan)
        with self._stack:
            self._stack.enter_context(timeline.at(builder.timeline))
            self._parts = assemble(
                builder, ["model", "hooks", "profiler"], saved=saved, run=self._settings.run
            )
            model = self._parts.model
            self._for_readers = ReaderAttributes({"model": model}, {"model": model})
            if not saved:
                load_rest_of_source(plan, builder, self._parts)
            self._weights = saved and saved.file
            arguments = {name: builder.part("job", name) for name in self._job.arguments}
            self._job.factory(loop=self, model=model, **arguments)

    # What the job calls.

    def attach(self, model: Any, datamodule: Any, trainer: Any, seed_workers: bool = False) -> None:
        settings, stack, loaders = self._settings, self._stack, self._loaders
        self._package, self._seed_workers = package_of(module_in(model)), seed_workers
        self._datamodule = loaders.datamodule(stack) if datamodule is None else datamodule
        if not (
            self._datamodule is None
            or isinstance(self._datamodule, self._package.LightningDataModule)
        ):
            raise UserError(
                f"job.datamodule is not a LightningDataModule of {self._package.__name__}."
            )
        for split, method in _STEPS.items():
            if loaders.is_defined(split) and not self._overrides(module_in(model), method):
                kind = type(module_in(model)).__name__
                raise UserError(f"There is a data.{split}, and {kind} has no {method}.")
        # Version 0.2 filled up an epoch's last batch, and so planned fewer steps.
        is_cut = (settings.trainer.epochs or 0) % 1 or record_of(settings.run).freezes_task
        steps = self._builder.timeline.total_steps if is_cut and settings.trainer.epochs else None
        ours = counterparts(settings.trainer, self._written, loaders.layout, steps)
        if loaders.is_defined("train") and world.current().size > 1:  # as regkit's own ddp does
            ours |= (
                {"strategy": "ddp_find_unused_parameters_true"}
                if trainer.keywords.get("strategy", "auto") == "auto"
                else {}
            )
        inside = self._inside = make_trainer(stack, self._package, trainer, ours, settings.run.dir)
        loaded = Loaded()
        self._tapes = {split: Tape(split, inside, loaded) for split in ("train", "val")}
        for loop, split in {
            "train": "train",
            "val": "val",
            "validate": "val",
            "test": "test",
        }.items():
            provide = functools.partial(self._provide, split, self._tapes.get(loop))
            inside.provide(loop, provide, loaders.is_defined(split))
        stack.enter_context(inside.wrapped("after_setup", self._after_setup))
        if saved := saved_for(self._job):
            source = module_in(model) if self._datamodule is None else self._datamodule
            config = self._plan.config["job"].get("datamodule")
            stack.enter_context(as_after_fit(source, model, saved, config))

    def fit(self) -> None:
        inside, model = self._inside, self._parts.model
        self._layers = dict(model.named_parameters())

        def train_start(proceed: Callable[[], None]) -> None:
            proceed()
            refuse_lazy(model)  # unless the sanity check has given it its sizes
            held = Held(
                model, self._parts.holders, self._builder.stateful(), self._for_readers, self._tapes
            )
            self._open(self._timeline()).begin_training(self._stack, held)

        def stage(proceed: Callable[[], None]) -> None:
            """Wrap the start of training only now, since LearningRateFinder runs the loop too."""
            with inside.wrapped("train_start", train_start):
                proceed()

        module = module_in(model)
        if backend := self._settings.trainer.compile:
            module = torch.compile(module, backend="inductor" if backend is True else backend)
        with inside.wrapped("stage", stage):
            self._call(inside.trainer.fit, module)
        if self._fit is None:  # it had no step to take
            self.validate()
        else:
            self._fit.export(self._stack, self._for_readers.state_dict())

    def validate(self) -> None:
        fit = self._open(timeline.Timeline())
        fit.begin_without_steps()
        if self._can("val"):
            self._call(functools.partial(self._inside.trainer.validate, verbose=False))
            fit.add_results()
        elif not (self._trains or self._can("test")):
            raise UserError("There is no validation or test loader with a step for it.")
        saved = saved_for(self._job)
        attributes = (
            attributes_since_constructor(saved, self._parts.model)
            if saved
            else self._for_readers.state_dict()
        )
        fit.export(self._stack, attributes)

    def test(self) -> None:
        if self._fit is None or not self._can("test"):
            return
        self._weights, run = self._fit.weights_to_test(), self._settings.run
        if self._weights != run.weights_file:
            self._parts = assemble(self._builder, ["model"], saved=saved_with(self._weights))
        self._call(functools.partial(self._inside.trainer.test, verbose=False))
        self._fit.add_results()

    # Helpers.

    def _overrides(self, part: Any, method: str) -> bool:
        return bool(self._package.utilities.model_helpers.is_overridden(method, part))

    def _can(self, split: str) -> bool:
        module, has_loader = module_in(self._parts.model), self._loaders.is_defined(split)
        if has_loader is None:
            source = module if self._datamodule is None else self._datamodule
            has_loader = self._overrides(source, f"{split}_dataloader")
        return has_loader and self._overrides(module, _STEPS[split])

    def _seed(self, seed: int) -> None:
        self._package.seed_everything(seed % 2**32, workers=self._seed_workers, verbose=False)

    def _call(self, entry_point: Callable[..., Any], module: Any = None) -> None:
        """Call a Trainer entry point from the data seed, so that `setup` always splits alike."""
        self._seed(self._builder.data_seed())
        try:
            module = module_in(self._parts.model) if module is None else module
            entry_point(module, datamodule=self._datamodule)
        except SystemExit as leaving:  # Lightning raises this on a second Ctrl-C
            is_ctrl_c = isinstance(leaving.__context__, KeyboardInterrupt)
            raise KeyboardInterrupt if is_ctrl_c else leaving from None

    def _after_setup(self, proceed: Callable[..., None], *arguments: Any) -> None:
        proceed(*arguments)
        model, seed = self._parts.model, self._settings.seed
        if self._weights:  # again, since `setup` may have made layers anew
            with generators_restored():
                load_weights(model, self._weights)
        elif self._plan.parts["init"] and self._inside.trainer.training:
            for name, parameter in model.named_parameters():
                if self._layers.get(name) is not parameter:
                    raise UserError(
                        f"The module makes {name} in setup or configure_model, after `init` has "
                        "been applied. Make it in the constructor, or remove `init`."
                    )
        if self._inside.trainer.training and seed != self._builder.data_seed():
            self._seed(seed)

    def _provide(self, split: str, tape: Tape | None, ask: Callable[[], Any]) -> Any:
        combine = functools.partial(combined, self._package, split)
        request = functools.partial(self._loaders.of, split, ask, combine)
        loaders = tape.ask(request) if tape else request()
        loaders.tape = tape
        if split not in self._samples and self._loaders.is_defined(split) is None:
            self._refuse_overlap(split, loaders.flattened)
        return loaders

    def _refuse_overlap(self, split: str, loaders: list[Any]) -> None:
        """Compare the samples of the loaders that the config's `data` does not name."""
        found = {
            str(n): each for n, each in enumerate(map(samples_of, loaders)) if each is not None
        }
        self._samples[split] = (
            found if found.keys() > {"0"} and split != "train" else found.get("0")
        )
        if world.current().rank or (self._trains and self._samples.get("train") is None):
            return
        try:
            with (
                patched(self._builder, "data", replace(self._builder.data, **self._samples)),
                generators_restored(),
            ):
                overlap.refuse_overlap(self._settings.run, self._plan, self._builder)
        except UserError as error:
            cause = re.split(r"\. (?=[A-Z])", str(error))[0]
            cause = re.sub(r"data\.(train|val|test)(\.\d+)?", r"the \1 loader", cause)
            raise UserError(
                f"T{cause[1:]}. Hold out other samples.\n{IF_OVERLAP_IS_MEANT}"
            ) from None

    def _timeline(self) -> timeline.Timeline:
        """Return the fit's timeline, in which one sample stands for one step."""
        trainer, ours = self._inside.trainer, self._settings.trainer
        total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        length = (
            math.ceil(batches / trainer.accumulate_grad_batches) if batches < math.inf else None
        )
        for key in ("checkpoint_every", "keep_every") if length is None else ():
            if isinstance(getattr(ours, key), str):
                raise UserError(f"trainer.{key} counts epochs, and the loader has no length.")
        total = total if 0 < total < math.inf else 0
        return timeline.Timeline(total, 1, length, checks_schedule=ours.check_schedule)

    def _monitoring_callback(self) -> Any:
        """Return the user's callback that chooses the best step, unless the config does."""
        callbacks = self._inside.trainer.callbacks
        for kind in (
            ("ModelCheckpoint", "EarlyStopping") if "keep_best" not in self._written else ()
        ):
            for each in (each for each in callbacks if inherits(each, kind) and each.monitor):
                if each.monitor not in ("step", "epoch"):
                    return each
        return None

    def _open(self, line: timeline.Timeline) -> Fit:
        plan, builder, parts = self._plan, self._builder, self._parts
        is_main = not world.current().rank
        trainer, chooser = self._settings.trainer, self._monitoring_callback()
        if chooser:
            trainer = replace(trainer, keep_best=chooser.monitor, keep_best_mode=chooser.mode)
        saves = self._trains and bool(getattr(chooser, "save_top_k", False))
        is_followed = saves and self._inside.saves_at_validations(chooser)
        if saves and not is_followed and trainer.test_on == "best":
            raise UserError(
                "Your ModelCheckpoint does not save as a validation ends, so its best weights may "
                "not be those that were validated. To test the best of those, set "
                f"trainer.keep_best={chooser.monitor} trainer.keep_best_mode={chooser.mode}."
            )
        settings = replace(self._settings, trainer=trainer, timeline=line)
        settings = replace(settings, sets_batches=self._loaders.layout is not None)
        self._stack.enter_context(timeline.at(line))
        with generators_restored(settings.device):
            loggers = [builder.part("loggers", name) for name in plan.parts["loggers"] if is_main]
        is_timed = plan.debug.timing or plan.debug.timing_sync
        metrics, hooks = Metrics(settings.run, loggers, is_timed), Hooks(list(parts.hooks.values()))
        checkpointer = Checkpointer(settings, builder.stateful())
        if is_main:
            self._record_start(settings, parts.model)
        if is_main and line.total_steps:
            size, kind = world.current().size, settings.device.type
            _log.info(f"{line.total_steps:,} steps with Lightning's Trainer, on {size} x {kind}")
        self._fit = Fit(settings, metrics, checkpointer, hooks, self._inside, parts.model)
        self._fit.keep_best_is_configured = "keep_best" in self._written
        self._fit.model_checkpoint = chooser if is_followed else None
        self._fit.open(self._stack)
        return self._fit
