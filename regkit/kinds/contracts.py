"""The kinds of parts: each is a registry, and declares what regkit looks for on such a part.

Inheriting from a kind is optional. It lets an editor complete the members and mypy check them.
The optional members stand under `if TYPE_CHECKING`, so that a part inherits no default that would
hide another base class's, and regkit sees only what the part itself has.
`declarations.py` reads this file for `regkit describe KIND` and to refuse a misspelled member.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from regkit.registry.mixin import RegistryMixin
from regkit.registry.table import Entry

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
    from pathlib import Path

    from torch import Tensor, nn

    from regkit.experiment.run import Run
    from regkit.kinds.records import Output, Step


class Kind(RegistryMixin):
    @classmethod
    def _registry_entries(cls) -> dict[str, Entry]:
        from regkit.registry.plugins import load_entry_points

        load_entry_points()
        return super()._registry_entries()

    if TYPE_CHECKING:

        @staticmethod
        def check_arguments(*arguments: Any, **by_name: Any) -> None:
            """Gets the arguments that it names at `regkit check`. Raise ValueError to refuse."""

        refuses_strategies: Collection[str] | Callable[..., Collection[str]]
        """Values of `trainer.strategy` that the check refuses, or a dict of them with reasons.
        A static method gets the arguments that it names, and returns either."""


class _Stateful:
    if TYPE_CHECKING:

        def state_dict(self) -> Any:
            """What a checkpoint keeps: tensors, arrays, numbers and text, in plain containers."""

        def load_state_dict(self, state: Any, /) -> Any:
            """Gets that back on a resume, before the first step."""

        same_on_all_ranks: bool
        """The state is the same on all ranks, so a checkpoint need not compare them."""


class Dataset(Kind, _Stateful):
    """A torch-style dataset: `__len__` and `__getitem__`, or `__iter__` for a stream."""

    if TYPE_CHECKING:

        def __len__(self) -> int:
            """The number of samples. A stream needs it only for `trainer.epochs`."""

        def __getitem__(self, index: int, /) -> Any:
            """One sample. It may draw from the global RNGs, which regkit seeds."""

        def __iter__(self) -> Iterator[Any]:
            """A stream's samples. Every rank and worker reads all of them, and keeps its share."""

        def __getitems__(self, indices: list[int], /) -> Sequence[Any]:
            """A micro-batch's samples at once."""

        def collate(self, samples: Any, /) -> Any:
            """Joins samples into a batch, in place of `regkit.collate`.

            regkit also finds it inside a `Subset` or a `ConcatDataset`.
            """

        def reseed(self, seed: int, /) -> None:
            """Seeds the dataset's own RNG, before each micro-batch."""

        def set_epoch(self, epoch: int, /) -> None:
            """Tells a stream that it is about to be read again."""

        def vary_repeats(self, indices: Any, epochs: Any, seed: int, among: Any = None, /) -> Any:
            """For a dataset that repeats samples, so that the repeats can take turns. Samplers
            pass arrays of indices and of their epochs, and get the indices to load, with equal
            ones for equal samples. If `among` is given, the result is drawn from those."""

        def id_columns(self, indices: Sequence[int], /) -> Mapping[str, Sequence[Any]]:
            """Columns that tell these samples apart in a file of predictions, such as an id."""

        def fit_to(self, indices: Sequence[int], /) -> None:
            """Learns its scaling and the like anew, from these samples alone. `kfold` calls it."""

        def encode(self, text: str, /) -> Iterable[int]:
            """Text to tokens, for the hook `generate`."""

        def decode(self, tokens: list[int], /) -> str:
            """Tokens to text, for the hook `generate`."""

        @staticmethod
        def files_read(*arguments: Any, **by_name: Any) -> Mapping[str, Any]:
            """Returns the files that it reads, so that a run refuses data that has changed: by
            argument, a file, a folder, None, or a list of those in reading order. It gets the
            arguments that it names, with None for one that comes from `_from_`."""

        def hash_values(self) -> str:
            """Hashes what the constructor has read. Changed files pass if this is as before, as a
            table does with another delimiter. It counts only in the class with `files_read`."""

        reads_lazily: bool | Callable[..., bool]
        """It does not read its files whole at the start, so regkit only samples those beyond
        256 MiB. A static method gets the arguments that it names."""
        draws_nothing: bool
        """Loading draws no random number, so regkit need not seed it."""
        splits_by_rank: bool
        """The stream yields only this rank's samples."""
        splits_by_worker: bool
        """The stream reads `get_worker_info()`, and yields only this loader worker's samples."""
        unrepeatable: bool
        """It gives other samples each time. A resume does not look for such a stream's place."""
        labels: Any
        """Each sample's class, for the sampler `balanced`. torchvision's `targets` will do."""
        classes: Any
        """The names of the classes, in the order of their labels, for predictions."""
        target_scales: Any
        """By name, each target's offset and scale, so that predictions are in the file's units."""
        lengths: Any
        """Each sample's length, for `trainer.batch_tokens` and the sampler `bucketed`."""
        tokenizer: Any
        """Saved beside an exported transformers model. A part's `run_tokenizer` is this, and a
        model's `tokenizer_size` is this dataset's `vocab_size`, or else the tokenizer's size."""
        vocab_size: int
        """The hook `generate` draws only tokens below it."""
        vocabulary: Any
        """If it is text, all splits have to have the same."""
        context: int
        """The tokens in a sample, for `trainer.tokens`. Also the most that the hook `generate`
        passes to a model that has no `context`."""
        pads_samples: bool
        """Samples may be shorter than `context`, so `trainer.tokens` cannot count them."""


class Sampler(Kind, _Stateful):
    """Says which samples each step holds."""

    def indices(self, step: int) -> Sequence[int]:
        """Returns `batch_size` indices.

        They depend only on the seed and on `step`, the number of steps before this one.
        """
        raise NotImplementedError


class Transform(Kind, _Stateful):
    """A callable that a dataset applies to its samples."""

    if TYPE_CHECKING:

        def __call__(self, *arguments: Any, **options: Any) -> Any:
            """Gets what the dataset passes, such as an image."""

        def reseed(self, seed: int, /) -> None:
            """Seeds the transform's own RNG, before each micro-batch."""


class Model(Kind):
    """An `nn.Module`."""

    if TYPE_CHECKING:
        builds_without_init: bool | Callable[..., bool]
        """The constructor skips the init of what it loads, so regkit does not postpone it.
        A static method gets the arguments that it names."""
        context: int
        """The most tokens that the hook `generate` passes to it."""
        not_checkpointed: Sequence[str]
        """Names or patterns of the attributes that a checkpoint leaves out, such as a clock or an
        open file. Any other that has changed is kept. A helper object can have this too."""


class InitScheme(Kind):
    """Sets a model's first weights."""

    def apply(self, model: Any) -> nn.Module | None:
        """Change `model` in place, or return a replacement."""
        raise NotImplementedError

    if TYPE_CHECKING:

        def apply_to(self, parameters: Mapping[str, Any], /) -> Iterable[str]:
            """Lets `rules` pass single parameters, by name. Returns the names that it set."""

        loads_weights: bool
        """It overwrites most weights, so regkit postpones the model's own init."""
        needs_base_weights: bool
        """Checkpoints leave out the frozen weights, so a resume loads the pretrained ones again."""


class Task(Kind, _Stateful):
    """Turns a model and a batch into a loss, in training and in evaluation."""

    def step(self, model: Any, batch: Any) -> Output | Tensor:
        """The mean loss of one micro-batch, or a `regkit.Output`."""
        raise NotImplementedError

    whole_batch: bool = False
    """The loss needs all of a step's samples at once, so there is no accumulation."""

    if TYPE_CHECKING:

        def predict(self, model: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
            """A tensor, or a mapping of columns, with a row for each sample. Arguments named
            `classes` and `target_scales` get data.train's, or None."""

        def around_pass(self, name: str, /) -> Iterator[None]:
            """A generator with one `yield`, around the pass over a dataset such as `val`. What it
            logs gets no prefix. With it, `step` may return None in an evaluation."""

        trains: Sequence[str]
        """Attributes or paths such as `criterion.head`, each a module or a tensor, that are
        optimized and checkpointed with the model, and left out of its export."""
        not_checkpointed: Sequence[str]
        """Names or patterns of the attributes that a checkpoint leaves out, such as a clock or an
        open file. Any other that has changed is kept. A helper object can have this too."""


class Optimizer(Kind):
    """A torch optimizer: its first argument takes the parameters."""

    if TYPE_CHECKING:

        def __call__(self, parameters: Any) -> Any:
            """An argument that is annotated with this kind arrives as this function."""


class Scheduler(Kind):
    """A torch scheduler: its first argument takes the optimizer."""

    if TYPE_CHECKING:

        def __call__(self, optimizer: Any, total_steps: int | None = None) -> Any:
            """An argument that is annotated with this kind arrives as this function. For a stage
            of a longer schedule, `total_steps` replaces the run's length."""

        def step_in_loop(self) -> None:
            """What the loop calls after each step, in place of `step()`."""

        def step_update(self, count: int, /) -> None:
            """timm's: called after each step, with the number of steps so far."""

        def forget_best(self) -> None:
            """Called on a resume whose validation has changed, so that old values mean nothing."""

        metric: str
        """What a ReduceLROnPlateau watches; by default, val/loss."""


class _HookMethods(_Stateful):
    if TYPE_CHECKING:

        def around_run(self, run: Run, /) -> Iterator[None]:
            """Around the job. A generator with one `yield`."""

        def around_step(self, step: Step, /) -> Iterator[None]:
            """Around loading, the passes and the update. A generator with one `yield`."""

        def before_update(self, step: Step, /) -> None:
            """With the gradients averaged and unscaled, before clipping."""

        def around_eval(self, step: Step, /) -> Iterator[None]:
            """Around each evaluation, and the test and export. A generator with one `yield`."""

        def on_metrics(self, step: Step, metrics: Mapping[str, Any], /) -> None:
            """With each row of metrics, on every rank."""

        def forget_best(self) -> None:
            """Called on a resume whose validation has changed, so that old values mean nothing."""

        draws_nothing: bool
        """It draws no random number, which saves some seeding."""
        optional: bool
        """If it raises, it is reported and dropped, and the run goes on."""
        not_checkpointed: Sequence[str]
        """Names or patterns of the attributes that a checkpoint leaves out, such as a clock or an
        open file. Any other that has changed is kept. A helper object can have this too."""


class Hook(Kind, _HookMethods):
    """Watches or steers a run. It has at least one of the five hook methods."""


class Profiler(Kind, _HookMethods):
    """A hook that measures, and leaves the result alone."""


class Logger(Kind, _Stateful):
    """Receives the metrics, on the main rank."""

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Gets each row: numbers, text and `regkit.Image`s."""
        raise NotImplementedError

    def open(self, run: Run) -> None:
        """Before the job starts."""

    def close(self, status: str) -> None:
        """At the end, with finished, stopped or failed."""

    if TYPE_CHECKING:
        optional: bool
        """If it raises, it is reported and dropped, and the run goes on."""


class Launcher(Kind):
    """Runs `run.command` once for each rank, or submits a job that does."""

    def launch(self, run: Run) -> str | None:
        """Returns None once the ranks have ended; or, having only submitted them, the job's id."""
        raise NotImplementedError

    if TYPE_CHECKING:

        @staticmethod
        def planned_processes(*arguments: Any, **by_name: Any) -> int | Sequence[int] | None:
            """Gets the arguments that it names. The check tries the batch size on each count."""

        def preview_launch(self, run: Run, /) -> str:
            """What --dry-run prints. It is also called before a new run's folder is made, so it
            can refuse. The run has only `config`, `command` and its paths."""

        def launch_array(self, runs: Sequence[Run], at_a_time: int | None, /) -> Sequence[str]:
            """Submits a sweep's points at once, and returns a job id for each. Their folders are
            siblings, named by their numbers, and `run.command` ends with `run.dir`."""

        def prepare_once(
            self,
            name: str,
            overrides: list[str],
            folder: Path | None,
            prepare: Callable[[], tuple[Path, bool]],
            /,
        ) -> tuple[Path, bool] | None:
            """For a command that runs on every node. One node calls `prepare` and returns None.
            The others return what it got: the run's folder, and whether the run is finished."""

        submits_to_slurm: bool
        """The job ids are SLURM's, and the job prints to `run.output_file`. regkit then asks SLURM
        for the status, cancels through it, and requeues up to the argument `max_requeues` times."""
        runs_in_process: bool
        """regkit runs the one rank in the calling process, and does not call `launch`."""
        device: str
        """The `trainer.device` that this launcher implies."""


class Job(Kind):
    """A function that a run calls on every rank. Its attributes are set on the function."""

    if TYPE_CHECKING:
        takes_steps: bool
        """False if it calls `loop.evaluate` in place of `loop.steps`."""
        restores_model: bool
        """It reads no weight before `loop.steps`, so a resume need not load pretrained ones."""
        draws_nothing: bool
        """It draws no random number outside `for batch in step`, which saves some seeding."""
        loads_source: bool
        """Its arguments `source: Path` and `checkpoint` name weights, as `evaluate`'s do. regkit
        loads them into the model and the task before it calls the job."""
        predicts_with: Callable[[Any, Any], Any]
        """Gets the model and the dataset, and returns the task whose `predict` is to be used."""


KINDS: tuple[type[Kind], ...] = tuple(Kind.__subclasses__())


class Strategies(RegistryMixin):
    """The values of `trainer.strategy`. Not public. `engine.strategies.base` has the contract."""
