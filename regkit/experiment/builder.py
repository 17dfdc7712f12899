"""Builds the parts of an experiment, each from a seed of its own."""

import copy
import functools
import json
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.data import DataLoader

from regkit.components.datasets.encoding import adopt, describe
from regkit.components.transfer import Pretrained
from regkit.config import scalars
from regkit.config.build import Builder
from regkit.config.component import Component, implements, nested, rules_of
from regkit.config.live import is_live
from regkit.config.problems import Key, dotted
from regkit.config.secrets import split_at_variables
from regkit.config.signatures import declared, signature_of
from regkit.config.tree import split_key
from regkit.engine.data.entropy import recording_entropy
from regkit.engine.data.fetching import Fetcher, is_stream, length_of
from regkit.engine.data.token_batches import TokenBatches, refuse_changing_epochs
from regkit.engine.holdings import has_methods
from regkit.experiment import inputs
from regkit.experiment.optimizers import make_optimizer
from regkit.experiment.optional_part import made_optional
from regkit.kinds import contracts as kinds
from regkit.kinds.batch_layout import NO_CONTEXT, BatchLayout, steps_for_tokens, steps_in
from regkit.kinds.cross_checks import FROM_TRAINER, SPLITS, strategy_class, takes_steps
from regkit.kinds.ignored import refuse_misspelled_result
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan
from regkit.kinds.records import Data
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.timeline import Timeline
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import Inherited, fork_of, inherited_by
from regkit.runtime import active, devices, world
from regkit.runtime.seeding import seed_all
from regkit.weights.adapters import as_stored_in
from regkit.weights.lazy_init import init_unless_loaded
from regkit.weights.loading import is_superseded, superseded
from regkit.weights.sharded_init import ShardedInit, built_whole, not_whole
from regkit.weights.task_weights import TaskWeights
from regkit.weights.ties import stored_weights, untie_as_stored

_STATEFUL_KINDS = (
    *(kinds.Dataset, kinds.Sampler, kinds.Transform, kinds.Task),
    *(kinds.Hook, kinds.Profiler, kinds.Logger),
)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class PartBuilder(Builder):
    def __init__(
        self,
        parts: dict[str, Any],
        recorded: Mapping[str, Any] | None = None,
        run: RunFolder | None = None,
    ) -> None:
        # `run` is the folder that these parts are built for, or were trained in.
        self.parts, self._run = parts, run
        self._fork = fork_of(run) if run else None
        self.inherited = inherited_by(run) if run else Inherited()
        self.data = Data()
        self.token_batches: TokenBatches | None = None
        self.from_data = self.inherited.from_data | dict(recorded or {})
        """The plain values that `_from_` has read."""
        self.timeline = Timeline()
        self._built: list[tuple[Component, Any]] = []
        self._new_parameters: dict[int, Any] | None = None

    @contextmanager
    def sharing_no_weights(self) -> Iterator[None]:
        """Inside, copy any model whose weights existed before it was built, such as a global's."""
        made: dict[int, Any] = weakref.WeakValueDictionary()  # type: ignore[assignment]

        def record(module: nn.Module, name: str, parameter: Any) -> None:
            made[id(parameter)] = parameter

        self._new_parameters = made
        with register_module_parameter_registration_hook(record):
            yield

    def part(self, *key: str) -> Any:
        value = self.parts
        for name in key:
            value = getattr(value, "arguments", value)[name]
        # All datasets start from one seed, so that a random split agrees with its other half.
        which = key[:1] if key[0] == "data" else key
        is_data = key[0] == "data" or key == ("job", "datamodule")
        seed = self.data_seed() if is_data else self.parts["seed"]
        seed_all(devices.of_run(), seed, "build", *which)
        with active.rebuilding(self._has_trained()):
            return self.build(value)

    def _has_trained(self) -> bool:
        return bool(self._run and (saved_steps(self._run.checkpoints_dir) or self._run.step))

    def data_seed(self) -> int:
        of_fork = self._fork.data_seed if self._fork else None
        seeds = self.inherited.data_seed, of_fork, self.parts["seed"]
        return int(next(each for each in seeds if each is not None))

    def task(self, sharded_init: ShardedInit) -> Any:
        """Build the task. If the strategy shards the task's models, no rank holds one whole."""
        trainer, parts = Builder().build(self.parts["trainer"]), nested(self.parts["task"])
        has_model = any(isinstance(each, Component) and each.kind is kinds.Model for each in parts)
        if not (has_model and strategy_class(trainer, devices.current().type).shards_held(trainer)):
            return self.part("task")
        with sharded_init.building(), built_whole():  # its own tensors may differ by rank
            return self.part("task")

    def _component(self, component: Component) -> Any:
        if component.kind is kinds.Dataset and component.extras.get("_seed_") is not None:
            own = self.build(component.extras["_seed_"])
            seed_all(devices.of_run(), self.data_seed(), "build", "data", own)
        inherits = self.inherited != Inherited() and not component.partial
        if inherits and component.kind is kinds.Dataset:
            return self._inheriting_dataset(component)
        is_tasks_model = component.kind is kinds.Model and component.key[0] == "task"
        with not_whole() if is_tasks_model else nullcontext():
            return self._optional_or_plain(component)

    def _inheriting_dataset(self, component: Component) -> Any:
        """Build a dataset, and again with the inherited classes or vocabulary if its own differ."""
        accepted = signature_of(component.factory).arguments
        unset = {name for name in accepted if component.arguments.get(name) is None}
        given: dict[str, Any] = {}
        may_split = "run_seed" in unset and component.name != "hf-dataset"  # which only shuffles
        if may_split and self.inherited.data_seed is not None:
            given["run_seed"] = self.inherited.data_seed
        count = len(self._built)
        made = super()._component(replace(component, arguments=component.arguments | given))
        own = describe(made) if unset & {"classes", "vocabulary"} else {}
        adopted = {name: own.get(name) for name in unset & {"classes", "vocabulary"}}
        adopted = {name: adopt(name, value, self.inherited) for name, value in adopted.items()}
        if adopted := {name: value for name, value in adopted.items() if value}:
            del made, self._built[count:]
            arguments = component.arguments | given | adopted
            return super()._component(replace(component, arguments=arguments))
        return made

    def _postponing_init(self) -> AbstractContextManager[None]:
        # Runs of 0.2.0 or earlier drew the model's random numbers in another order.
        return init_unless_loaded(not (self._run and record_of(self._run).freezes_task))

    def _optional_or_plain(self, component: Component) -> Any:
        loads = component.kind is kinds.Model and _any_has(component.extras, "loads_weights")
        if loads and not _any_has(component, "builds_without_init"):
            with self._postponing_init():
                return super()._component(component)
        by_default = getattr(component.factory, "optional", False)
        is_optional = component.extras.get("optional", by_default)
        if is_optional is not True or "optional" not in rules_of(component.kind).extras:
            return super()._component(component)
        label = f"{dotted(component.key)} ({component.name})"
        made = made_optional(label, functools.partial(super()._component, component))
        self._built = [pair for pair in self._built if pair[0] is not component]
        self._built.append((component, made))
        return made

    def model(
        self, before: Literal["checkpoint", "export"] | None = None, run: RunFolder | None = None
    ) -> nn.Module:
        """Build and initialize the model. `before` is what the caller will then load from `run`."""
        parts = [self.parts["model"], self.parts["init"]]
        has_adapters = self.has_adapters
        needs_base = before == "checkpoint" and has_adapters
        if run and needs_base:
            inputs.use_base_as_started(parts, record_of(run).started_from)
        elif run and has_adapters and before is None and world.current().rank == 0:
            inputs.keep_base_checkpoints(parts)
        stored = stored_weights(run, before == "export") if run and before else None
        is_replaced = is_superseded() or (before is not None and not needs_base)
        defers = _any_has(parts, "loads_weights") and not _any_has(parts[0], "builds_without_init")
        with (
            self._postponing_init() if defers else nullcontext(),
            superseded(is_replaced),
            active.rebuilding(before is not None),
            as_stored_in(stored if has_adapters else None),
        ):
            model = self.part("model")
            if stored and is_replaced and isinstance(model, nn.Module):
                untie_as_stored(model, stored)
            return _initialised(model, self.part("init"))

    @property
    def has_adapters(self) -> bool:
        return _any_has([self.parts["model"], self.parts["init"]], "needs_base_weights")

    def build_data(self) -> None:
        for split in SPLITS:
            with active.building_dataset(), recording_entropy():
                setattr(self.data, split, self.part("data", split))
        stated = {name: getattr(dataset, "vocabulary", None) for name, dataset in self.datasets()}
        vocabularies = {name: each for name, each in stated.items() if isinstance(each, str)}
        for name, vocabulary in vocabularies.items():
            if vocabulary != vocabularies.get("train", vocabulary):
                raise UserError(
                    f"data.{name.replace('/', '.')} numbers its characters differently from "
                    "data.train. Give it vocabulary: {_from_: data.train.vocabulary}."
                )

    def count_steps(self, plan: Plan) -> None:
        """Set `timeline`. Call this once the data is built."""
        trainer, length, fork = plan.trainer, length_of(self.data.train), self._fork
        if not takes_steps(plan.parts["job"]):
            return
        if trainer.batch_tokens:
            self.token_batches = TokenBatches(self.data.train, trainer, self.parts["seed"])
            length = self.token_batches.steps_per_epoch
        intervals = ("eval_every", "checkpoint_every", "keep_every")
        by_epoch = [key for key in intervals if isinstance(getattr(trainer, key), str)]
        by_epoch += ["scheduler_interval"] * (trainer.scheduler_interval == "epoch")
        if length is None and (trainer.epochs or by_epoch):
            key = "epochs" if trainer.epochs else by_epoch[0]
            raise UserError(
                f"trainer.{key} counts epochs, and data.train is a stream without __len__, so an "
                "epoch has no known length. Count in steps, as with trainer.steps."
            )
        offset, start = (fork.data_offset, fork.schedule_start) if fork else (0, 0)
        total = trainer.steps or 0
        if trainer.epochs and length:
            total = steps_in(trainer.epochs, length, trainer.stride) - offset
        if trainer.tokens:
            if (context := self.fixed_context()) is None:
                raise UserError(NO_CONTEXT)
            total = steps_for_tokens(trainer.tokens, context, trainer.stride) - offset
        self.timeline = timeline_of(trainer, total, length, offset, start)
        if self.token_batches and length and total + offset > length:
            refuse_changing_epochs(self.data.train)
        has_begun = self._run and record_of(self._run).total_steps and self._run.step
        if self.timeline.counts_epochs and length and length < trainer.stride and not has_begun:
            raise UserError(
                f"data.train has {length} samples and trainer.batch_size is {trainer.batch_size}, "
                f"so a step would take more than an epoch. For one update per epoch, set "
                f"trainer.batch_size={length}."
            )

    def layout(self, plan: Plan, processes: int, whole_batch: bool = False) -> BatchLayout:
        trainer, batch, micro = plan.trainer, plan.trainer.stride, plan.trainer.given_micro_batch
        if runs_on_lightning(plan.parts["job"]):
            return BatchLayout(batch, batch, processes)
        if not takes_steps(plan.parts["job"]):
            return BatchLayout(batch, micro or batch, 1)
        if trainer.micro_batch_size == "auto":  # until it has been found
            return BatchLayout(batch, 1, processes)
        if not self.token_batches:
            return BatchLayout.of(batch, micro, processes, whole_batch, trainer.exact)
        hooks = (each for each in plan.parts["hooks"].values() if isinstance(each, Component))
        ways = max((declared(each, "replays_processes") or 1 for each in hooks), default=1)
        layout = self.token_batches.usual_layout(
            max(processes, ways), whole_batch, trainer.sync_batchnorm
        )
        return replace(layout, processes=processes)

    def fixed_context(self) -> int | None:
        """Return the tokens per sample of data.train or, under a token budget, per mean step."""
        if self.token_batches:
            return self.token_batches.tokens_per_step
        context = getattr(self.data.train, "context", None)
        is_fixed = isinstance(context, int) and not getattr(self.data.train, "pads_samples", False)
        return context if is_fixed else None

    def job(
        self, plan: Plan, trained: TaskWeights | None, **supplied: Any
    ) -> functools.partial[Any]:
        """Return the job, ready to call. Build an optimizer and a scheduler only if it asks."""
        asks, on_model = plan.job_asks_for, plan.built_on_model
        supplied["data"] = self.data
        supplied |= {n: self.part(n) for n in ("optimizer", "scheduler") if n in asks or on_model}
        try:
            if on_model:
                with trained.attached_to(supplied["model"]) if trained else nullcontext():
                    optimizer = supplied["optimizer"](supplied["model"])
                supplied |= {"optimizer": optimizer} if "optimizer" in on_model else {}
            if "scheduler" in on_model:
                supplied["scheduler"] = supplied["scheduler"](optimizer)
        except ValueError as error:
            raise UserError(f"The optimizer or its scheduler cannot be built: {error}") from error
        self.parts = self.parts | {"job": replace(self.parts["job"], partial=True)}
        return functools.partial(self.part("job"), **{name: supplied[name] for name in asks})

    def datasets(self) -> Iterator[tuple[str, Any]]:
        """Yield each dataset after the prefix of its metrics: train, val or val/<name>."""
        for split in SPLITS:
            built = getattr(self.data, split)
            if type(built) is dict:
                yield from ((f"{split}/{name}", dataset) for name, dataset in built.items())
            elif built is not None:
                yield split, built

    def built_by_key(self) -> dict[Key, Any]:
        return {part.key: made for part, made in self._built}

    def encoding(self) -> dict[str, Any]:
        """Return how data.train is scaled and numbered, from run.json if it is not built."""
        if self.data.train is None and self._run and (recorded := record_of(self._run).targets):
            return recorded
        return describe(next((dataset for _, dataset in self.datasets()), None))

    def targets(self) -> dict[str, Any]:
        """Return what a prediction needs to know of the training data, as plain values."""
        encoding, found = self.encoding(), {}
        for name in encoding.keys() & {"classes", "target_scales", "vocabulary"}:
            with suppress(scalars.NotPlainError):
                found[name] = scalars.to_plain(encoding[name])
        return {name: found[name] for name in sorted(found) if found[name]}

    def fetchers(self) -> dict[str, Fetcher]:
        return {name: self.fetcher(name, dataset) for name, dataset in self.datasets()}

    def training_data(self) -> tuple[Fetcher, Any]:
        """Return a fetcher of data.train, and a sampler unless that is a stream."""
        sampler = None if is_stream(self.data.train) else self.sampler()
        return self.fetcher("train", self.data.train), sampler

    def sampler(self) -> Any:
        return self.token_batches or self.part("data", "sampler")

    def fetcher(self, name: str, dataset: Any) -> Fetcher:
        key = ("data", *name.split("/", 1))
        within = [made for part, made in self._built if part.key[: len(key)] == key] or [dataset]
        return Fetcher(name, dataset, within, self.parts["seed"])

    def stateful(self) -> dict[str, Any]:
        """Return the built parts that have a `state_dict`, by their names in a checkpoint.

        Streams are left out, since their reader saves their state and may be in another process.
        """
        return {
            f"{dotted(part.key)} ({part.name})": made
            for part, made in self._built
            if part.kind in _STATEFUL_KINDS and has_methods(made, "state_dict")
            if not (part.kind is kinds.Dataset and is_stream(made))
        }

    def read(self, source: str) -> Any:
        if source in self.from_data:
            return self.from_data[source]
        if source in FROM_TRAINER:
            if (count := getattr(self.timeline, source.removeprefix("trainer."))) is None:
                raise UserError(f"_from_: {source} needs a data.train that has a length.")
            self.from_data[source] = count
            return count
        value: Any = self.data
        path = split_key(source)
        for length, name in enumerate(path[1:], start=1):
            try:
                by_item = isinstance(value, Mapping) or isinstance(name, int)
                value = value[name] if by_item else getattr(value, str(name))
            except (AttributeError, LookupError):
                names = value if isinstance(value, Mapping) else dir(value)
                hint = suggest(str(name), [n for n in map(str, names) if not n.startswith("_")])
                raise UserError(
                    f"_from_: {dotted(path[:length])} has no '{name}'. {hint}"
                ) from None
        if getattr(value, "shape", None) == ():
            value = value.item()
        with suppress(scalars.NotPlainError):
            plain = scalars.to_plain(value)
            has_secret = isinstance(plain, str) and split_at_variables(plain) != [plain]
            if json.loads(json.dumps(plain)) == plain and not has_secret:  # or it is read again
                # Plain here too, so that load_model passes the same as the run did.
                value = self.from_data[source] = plain
        return value

    def offers(self, kind: type | None) -> Mapping[str, Callable[[], Any]]:
        available: dict[str, Callable[[], Any]] = {
            "data": lambda: self.data,
            "dataset": lambda: self.data.train,
            "size": lambda: len(self.data.train),
            "seed": lambda: self.parts["seed"],
            "batch_size": lambda: self.parts["trainer"].arguments["batch_size"],
            "total_steps": lambda: self.timeline.schedule_length,
            "run_seed": lambda: self.parts["seed"],
            "run_precision": lambda: self.parts["trainer"].arguments["precision"],
            "run_tokenizer": self._tokenizer,
            "run_classes": lambda: (self.targets() or {}).get("classes"),
            "tokenizer_size": self._tokenizer_size,
            "run_trains_adapters": lambda: self.has_adapters,
        }
        rules = rules_of(kind)
        wanted = () if kind is kinds.Job else (*rules.supplied, *rules.offered)
        return {name: available[name] for name in wanted}

    def _tokenizer(self) -> Any:
        datasets = [getattr(self.data, split) for split in SPLITS]
        return next((each.tokenizer for each in datasets if hasattr(each, "tokenizer")), None)

    def _tokenizer_size(self) -> int | None:
        source, tokenizer = "data.train.vocab_size", getattr(self.data.train, "tokenizer", None)
        if source not in self.from_data and not hasattr(self.data.train, "vocab_size"):
            self.from_data |= {source: size} if (size := _size_of(tokenizer)) else {}
            return size
        return self.read(source) if source in self.from_data or tokenizer is not None else None

    def finish(self, component: Component, made: Any) -> Any:
        kind, extras = component.kind, self.build(component.extras)
        if not active.is_rebuilding():
            refuse_misspelled_result(component, made, self.parts)
        if kind is kinds.Optimizer:
            return functools.partial(make_optimizer, made, extras.get("groups", ()))
        if kind is kinds.Scheduler:
            follows_length = "total_steps" in made.keywords.keys() - component.arguments.keys()
            return functools.partial(_make_scheduler, made, follows_length)
        if isinstance(made, Pretrained) and self._run:
            # A run that has started without these checks has to be built as it was.
            made.is_repeated = self._has_trained()
            made.encoding = self.encoding() if inherited_by(self._run).runs else None
        if component.is_method:
            return _FunctionTask(made)
        if kind is kinds.Task and self._new_parameters is not None and is_live(component.name):
            made = copy.deepcopy(made)
        if not component.partial:
            _check_contract(component, made)
        if kind is kinds.Model and not component.partial:
            if self._new_parameters is not None and set(map(id, made.parameters())).difference(
                self._new_parameters
            ):
                made = copy.deepcopy(made)
                self._new_parameters |= {id(each): each for each in made.parameters()}
            made = _initialised(made, extras.get("_init_"))
        self._built.append((component, made))
        return made


@dataclass
class _FunctionTask:
    step: Callable[..., Any]


def timeline_of(
    trainer: TrainerConfig, total_steps: int, length: int | None, offset: int, start: int
) -> Timeline:
    interval = trainer.scheduler_interval or "step"
    return Timeline(
        total_steps,
        trainer.stride,
        length,
        interval,
        offset,
        start,
        counts_epochs=bool(trainer.epochs) or interval == "epoch",
        checks_schedule=trainer.check_schedule,
    )


def _size_of(tokenizer: Any) -> int | None:
    """Return the vocabulary size, including added tokens.

    This covers transformers, tokenizers, tiktoken and sentencepiece.
    """
    for name in ("__len__", "get_vocab_size", "n_vocab", "vocab_size"):
        if hasattr(tokenizer, name) and not isinstance(tokenizer, str):
            size = getattr(tokenizer, name)
            return int(size() if callable(size) else size)
    return None


def _any_has(parts: Any, trait: str) -> bool:
    return any(declared(part, trait) for part in nested(parts))


def _make_scheduler(
    factory: Callable[..., Any],
    follows_length: bool,
    optimizer: Any,
    total_steps: int | None = None,
) -> Any:
    """Build the scheduler and check its methods.

    `follows_length` means that it takes `total_steps`, and the config leaves that to regkit.
    """
    length = {"total_steps": total_steps} if follows_length and total_steps else {}
    scheduler = factory(optimizer, **length)
    if not has_methods(scheduler, "step", "state_dict", "load_state_dict"):
        raise UserError(
            f"The scheduler is a {type(scheduler).__name__}. It needs step, state_dict and "
            "load_state_dict, as torch's have."
        )
    scheduler.is_scheduler = True  # how the loop knows one that does not inherit from torch's
    scheduler.follows_length = follows_length
    return scheduler


def _initialised(model: nn.Module, schemes: Any) -> nn.Module:
    for scheme in listed(schemes):
        replacement = scheme.apply(model)
        if not isinstance(replacement, nn.Module | None):
            raise UserError(f"{type(scheme).__name__}.apply should return a module or None.")
        model = model if replacement is None else replacement
    return model


def refuse_non_dataset(made: Any, label: str) -> None:
    """Refuse a DataLoader or a DataFrame, which would give batches or columns as samples."""
    if isinstance(made, DataLoader):
        raise UserError(f"{label} is a DataLoader. regkit makes the batches: give its .dataset.")
    if hasattr(type(made), "iloc"):
        raise UserError(f"{label} is a {type(made).__name__}. Give a dataset of its rows.")


def _check_contract(component: Component, made: Any) -> None:
    kind, needs = component.kind, None
    methods = rules_of(kind).methods
    if kind is kinds.Dataset:
        refuse_non_dataset(made, dotted(component.key))
    if kind is kinds.Model and not isinstance(made, nn.Module):
        needs = "to be an nn.Module"
    elif kind is kinds.Transform and not callable(made):
        needs = "to be callable"
    elif kind is kinds.Dataset and not hasattr(made, "__iter__" if is_stream(made) else "__len__"):
        needs = "__len__ and __getitem__, or __iter__"
    elif methods and not implements(made, kind):
        needs = f"a method {' or '.join(methods)}"
    elif kind in _STATEFUL_KINDS and has_methods(made, "state_dict"):
        needs = None if has_methods(made, "load_state_dict") else "load_state_dict, to be resumed"
    if needs:
        raise UserError(
            f"{dotted(component.key)}: '{component.name}' made a {type(made).__name__}, "
            f"which needs {needs}."
        )
    if kind is kinds.Dataset and not is_stream(made) and len(made) == 0:
        raise UserError(f"{dotted(component.key)}: '{component.name}' has no samples.")
