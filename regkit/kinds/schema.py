"""The keys of an experiment. These signatures are checked like any component's.

`make docs` turns them and their docstrings into docs/keys.md.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FilePath, NonNegativeInt, PositiveFloat, PositiveInt

from regkit.config.check import Section, Verbatim
from regkit.kinds import contracts as kinds
from regkit.kinds.batch_layout import stride_of
from regkit.kinds.goal import Mode
from regkit.kinds.timeline import epochs_in
from regkit.registry.names import suggest
from regkit.runs.mirror.store import checked_url


def _strategy_name(name: str) -> str:
    if name not in (names := kinds.Strategies.registered_names()):
        raise ValueError(f"There is no strategy '{name}'. {suggest(name, names)}")
    return name


def _in_epochs(text: str) -> str:
    epochs_in(text)
    return text


Epochs = Annotated[str, AfterValidator(_in_epochs)]


@dataclass
class FsdpConfig(Section):
    """Options of `trainer.strategy: fsdp`."""

    wrap: str | list[str] | None = None
    """The module classes that are gathered one at a time. Without it, `min_parameters` selects."""
    min_parameters: PositiveInt = 1_000_000
    """Without `wrap`, FSDP wraps each member of a `ModuleList`, `ModuleDict` or `Sequential` that
    has this many parameters."""
    activation_checkpointing: bool = False
    """Recompute the wrapped modules in the backward pass."""
    shard_over: Literal["all", "node"] | PositiveInt = "all"
    """Shard within each node, or within groups of this many ranks, and replicate across the
    groups. The replicas are all-reduced once per step."""
    param_dtype: Literal["fp32", "bf16"] | None = None
    """`bf16` gathers the weights in bfloat16 and casts each wrapped module's float inputs. It
    needs `trainer.precision: bf16`. The shards and BatchNorm stay float32. By default the weights
    are gathered in their own dtype."""
    reduce_dtype: Literal["fp32", "bf16"] | None = None
    """`bf16` halves the bytes of the gradients' reduce-scatter. By default it is float32."""
    cpu_offload: bool = False
    """Keep the shards, their gradients and the optimizer's step on the host."""
    shard_held: bool = True
    """Also shard the frozen modules that the task holds, such as a teacher."""
    gather_to_generate: bool = True
    """Keep the whole model gathered during `model.generate`. Turn it off for a model that does not
    fit one GPU. All ranks then have to generate the same number of tokens, as transformers'
    `synced_gpus=True` makes them do."""


@dataclass
class DeepSpeedConfig(Section):
    """Options of `trainer.strategy: deepspeed`, which needs the extra `deepspeed`."""

    stage: Literal[1, 2, 3] | None = None
    """The ZeRO stage. By default it is the one in `config`, or else 2."""
    config: FilePath | dict[str, Any] | None = None
    """Your own DeepSpeed config, as a JSON file or a mapping."""


@dataclass
class AccelerateConfig(Section):
    """Options of `trainer.strategy: accelerate`."""

    comm_hook: Literal["fp16", "bf16"] | None = None
    """Compress the gradients for the all-reduce. `bf16` needs NCCL."""
    bucket_cap_mb: PositiveInt = 25
    """The size of DDP's gradient buckets."""
    fp8: dict[str, Any] | None = None
    """Run the inner linear layers in fp8 through torchao, which is the extra `fp8`. Give `{}`, or
    the plain options of `Float8LinearConfig`. It has run only on the CPU, with `emulate: true`."""


@dataclass
class TrainerConfig(Section):
    """The settings of the training loop."""

    steps: NonNegativeInt | None = None
    """The length of the run in optimizer steps. Give one of `steps`, `epochs` and `tokens`. An
    override of one of them replaces the one in the file."""
    epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The length in passes over `data.train`, rounded up to whole steps."""
    batch_size: PositiveInt | None = 32
    """The samples in one step, over all processes. With `batch_tokens` it is not read."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """The samples in one forward pass. Gradient accumulation follows from it. By default it is one
    process's share of the batch. `auto` takes the largest that fits, and writes it here."""
    workers: NonNegativeInt = 0
    """The number of loader processes for each rank."""
    clip_grad_norm: PositiveFloat | None = None
    """Clip the gradients to this norm, and log `train/grad_norm`."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The autocast dtype. `fp16` adds loss scaling. The weights keep the dtype that the model was
    built with, except under DeepSpeed, which trains a bfloat16 copy of float32 weights."""
    compile: bool | Literal["inductor", "aot_eager", "eager"] = False
    """Run the model through `torch.compile`. `true` means inductor."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu", "xla"] = "auto"
    """`auto` takes an accelerator if there is one. It refuses to use the CPU if other ranks have a
    GPU, or if SLURM has given the job one."""
    strategy: Annotated[str, AfterValidator(_strategy_name)] = "ddp"
    """`ddp` and `accelerate` keep the whole model on each rank. `fsdp` and `deepspeed` shard it.
    Under `accelerate`, a job has to end each update's passes with the last micro-batch."""
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    threads: PositiveInt | None = None
    """The number of torch's CPU threads in each process."""
    deterministic: bool = True
    """Use deterministic kernels, without which a run on a GPU does not repeat. An operator that has
    none still runs, and run.json names it. `false` trades repeats for speed."""
    log_every: PositiveInt = 10
    """The steps between two rows of metrics."""
    eval_every: PositiveInt | Epochs | None = None
    """The interval between evaluations on `data.val`: steps, or text such as `2epochs`. With
    `epochs`, the default is each epoch. There is always an evaluation at the end."""
    eval_batch_size: PositiveInt | None = None
    """The samples in one forward pass of an evaluation. By default it is the micro-batch size. With
    `batch_tokens` the budget of a forward pass decides, or 8 for data without `lengths`."""
    eval_samples: PositiveInt | None = None
    """Evaluate only this many samples of each validation and test set: a random spread that is the
    same in every run. A stream without `__len__` gives its first samples."""
    checkpoint_every: PositiveInt | timedelta | Epochs | None = timedelta(minutes=10)
    """The interval between checkpoints: steps, a duration, or text such as `2epochs`. There is
    always a checkpoint at the end."""
    keep_last: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    keep_best: str | None = "val/loss"
    """Also keep the checkpoint that is best by this validation metric."""
    keep_best_mode: Mode = "auto"
    """Whether lower or higher is better. `auto` decides by the metric's name."""
    max_time: timedelta | None = None
    """Save and stop after this long. Each start or resume gets the full time."""
    scheduler_interval: Literal["step", "epoch"] | None = None
    """With `epoch`, the scheduler advances as each epoch ends, and its lengths count epochs. By
    default it advances after each step. With `epochs`, it has to be given for a scheduler that may
    count either, such as `step-lr`."""
    keep_every: PositiveInt | Epochs | None = None
    """Also save at each multiple of this interval, and never delete those checkpoints."""
    test_on: Literal["final", "best"] = "final"
    """The weights that `data.test` is evaluated with."""
    accelerate: AccelerateConfig = field(default_factory=AccelerateConfig)
    exact: bool = False
    """Give the same bits on any number of processes. It needs `micro_batch_size`."""
    checkpoint_format: Literal["plain", "sharded"] | None = None
    """Rank 0 writes a `plain` checkpoint. Each rank writes its own part of a `sharded` one, which
    is the default under `fsdp`."""
    compile_blocks: bool = False
    """Compile each repeated block instead of the whole model, with the backend in `compile`. A
    block is an outermost member of a `ModuleList`, `ModuleDict` or `Sequential` that contains
    layers and has a sibling of its class. A transformers model then keeps no KV cache unless a call
    asks for one."""
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    """The precision of float32 matmuls, convolutions and RNNs. `high` allows TF32, and `medium`
    bfloat16 too. By default it is `highest`, unless your code has set torch's."""
    sync_batchnorm: bool = False
    """Convert every BatchNorm to `SyncBatchNorm`. On several processes it needs GPUs."""
    tokens: PositiveInt | None = None
    """The length in tokens, rounded up to whole steps. Every sample has to have the dataset's
    `context` tokens, unless `batch_tokens` is given."""
    check_finite: bool = True
    """Fail when the weights stop being finite, or the loss stays so. `false` only warns."""
    check_schedule: bool = True
    """Refuse an extension in which the learning rate would climb again or stay at 0, and a `wsd`
    whose decay does not fit the run."""
    loss_per_micro_batch: bool = False
    """Accept a loss that gives another update when the batch is cut, such as one with negatives
    from each micro-batch alone."""
    batch_tokens: PositiveInt | None = None
    """In place of `batch_size`: the most tokens in one step, with its padding and over all
    processes. It goes by the dataset's `lengths`, which may as well count frames or atoms."""
    micro_batch_tokens: PositiveInt | None = None
    """With `batch_tokens`: the most tokens in one padded forward pass. By default each process
    takes its share of the step at once."""
    activation_checkpointing: bool | str | list[str] = False
    """Recompute these module classes in the backward pass, which saves memory and keeps the result.
    `true` takes the repeated blocks, as `compile_blocks` does."""

    @property
    def given_micro_batch(self) -> int | None:
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def stride(self) -> int:
        return stride_of(vars(self))

    def __post_init__(self) -> None:
        if self.exact:  # or the threads would follow from the cores that each process gets
            self.deterministic, self.threads = True, self.threads or 1


@dataclass
class DataConfig(Section):
    """The datasets, which are built in this order."""

    train: kinds.Dataset | None = None
    """The training data."""
    val: kinds.Dataset | dict[str, kinds.Dataset] | None = None
    """The validation data. Several datasets by name are logged as `val/<name>/loss`."""
    test: kinds.Dataset | dict[str, kinds.Dataset] | None = None
    """The test data, which is evaluated once, at the end."""
    sampler: kinds.Sampler | None = None
    """Chooses the samples of each step."""
    may_overlap: bool = False
    """Accept validation or test data that holds training samples, which is otherwise refused."""


@dataclass
class DebugConfig(Section):
    """Breakpoints and timing."""

    post_mortem: bool = False
    """After a failure, open a debugger in the innermost frame of your own code, on the rank or
    worker that failed."""
    wait: timedelta = timedelta(minutes=10)
    """How long a breakpoint without a terminal waits for `regkit attach`."""
    debugger: Literal["auto", "pdb"] = "auto"
    """`auto` uses ipdb or pdb++ on a terminal, if one is installed."""
    timing: bool = False
    """Log the loop's spans of time and your own, and print a table of them at the end."""
    timing_sync: bool = False
    """Like `timing`, and also wait for the device at both ends of each span."""


@dataclass(kw_only=True)
class ExperimentConfig(Section):
    """Training needs `model`, `data.train`, `task` and a length, such as `trainer.steps`."""

    name: str | int = "experiment"
    """Names the folder under `runs/`. An experiment in a file takes that file's name."""
    seed: NonNegativeInt = 0
    """Every random draw follows from it."""
    plugins: list[str] | str | None = field(default_factory=list)
    """Files, folders or modules to import first."""
    vars: Verbatim | None = field(default_factory=dict)  # type: ignore[assignment]
    """Values of your own, for interpolations such as `${vars.width}`."""
    job: kinds.Job
    """The function that each rank runs."""
    data: DataConfig
    model: kinds.Model | None = None
    """The module to train."""
    init: kinds.InitScheme | list[kinds.InitScheme] | None = None
    """Sets the model's first weights. A list is applied in order."""
    task: kinds.Task | None = None
    """Computes the loss from the model and a batch."""
    optimizer: kinds.Optimizer
    """Any optimizer also takes `groups`, which give some parameters other options."""
    scheduler: kinds.Scheduler
    """The learning-rate schedule."""
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    hooks: dict[str, kinds.Hook] = field(default_factory=dict)
    """Callbacks, by name. They nest in this order."""
    profiler: kinds.Profiler | list[kinds.Profiler] | None = None
    """Hooks that only measure."""
    loggers: dict[str, kinds.Logger]
    """Where the metrics go, by name."""
    debug: DebugConfig = field(default_factory=DebugConfig)
    launcher: kinds.Launcher
    """Starts the processes."""
    mirror: Annotated[str, AfterValidator(checked_url)] | None = None
    """A URL, such as `s3://bucket/run`, to which the run is copied as it goes, and from which it
    resumes on another machine."""
