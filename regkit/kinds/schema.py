"""The keys of an experiment. These signatures are checked like any component's."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FilePath, NonNegativeInt, PositiveFloat, PositiveInt

from regkit.config.check import Section, Verbatim
from regkit.kinds import contracts as kinds
from regkit.kinds.goal import Mode
from regkit.kinds.timeline import epochs_in
from regkit.registry.names import suggest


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
    wrap: str | list[str] | None = None
    min_parameters: PositiveInt = 1_000_000
    activation_checkpointing: bool = False
    shard_over: Literal["all", "node"] | PositiveInt = "all"
    param_dtype: Literal["fp32", "bf16"] | None = None
    reduce_dtype: Literal["fp32", "bf16"] | None = None
    cpu_offload: bool = False
    shard_held: bool = True
    gather_to_generate: bool = True


@dataclass
class DeepSpeedConfig(Section):
    stage: Literal[1, 2, 3] | None = None
    config: FilePath | dict[str, Any] | None = None


@dataclass
class AccelerateConfig(Section):
    comm_hook: Literal["fp16", "bf16"] | None = None
    bucket_cap_mb: PositiveInt = 25
    fp8: dict[str, Any] | None = None


@dataclass
class TrainerConfig(Section):
    """The settings of the loop. docs/config.md explains each."""

    steps: NonNegativeInt | None = None
    epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    batch_size: PositiveInt = 32
    micro_batch_size: PositiveInt | None = None
    workers: NonNegativeInt = 0
    clip_grad_norm: PositiveFloat | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool | Literal["inductor", "aot_eager", "eager"] = False
    device: Literal["auto", "cpu", "cuda", "mps", "xpu", "xla"] = "auto"
    strategy: Annotated[str, AfterValidator(_strategy_name)] = "ddp"
    fsdp: FsdpConfig = field(default_factory=FsdpConfig)
    deepspeed: DeepSpeedConfig = field(default_factory=DeepSpeedConfig)
    threads: PositiveInt | None = None
    deterministic: bool = False
    log_every: PositiveInt = 10
    eval_every: PositiveInt | Epochs | None = None
    eval_batch_size: PositiveInt | None = None
    eval_samples: PositiveInt | None = None
    checkpoint_every: PositiveInt | timedelta | Epochs | None = timedelta(minutes=10)
    keep_last: PositiveInt = 2
    keep_best: str | None = "val/loss"
    keep_best_mode: Mode = "auto"
    max_time: timedelta | None = None
    scheduler_interval: Literal["step", "epoch"] = "step"
    keep_every: PositiveInt | Epochs | None = None
    test_on: Literal["final", "best"] = "final"
    accelerate: AccelerateConfig = field(default_factory=AccelerateConfig)
    exact: bool = False
    checkpoint_format: Literal["plain", "sharded"] = "plain"
    compile_blocks: bool = False
    matmul_precision: Literal["highest", "high", "medium"] | None = None
    sync_batchnorm: bool = False
    tokens: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.exact:  # or the threads would follow from the cores that each process gets
            self.deterministic, self.threads = True, self.threads or 1


@dataclass
class DataConfig(Section):
    train: kinds.Dataset | None = None
    val: kinds.Dataset | dict[str, kinds.Dataset] | None = None
    test: kinds.Dataset | dict[str, kinds.Dataset] | None = None
    sampler: kinds.Sampler | None = None


@dataclass
class DebugConfig(Section):
    post_mortem: bool = False
    wait: timedelta = timedelta(minutes=10)
    debugger: Literal["auto", "pdb"] = "auto"
    timing: bool = False
    timing_sync: bool = False


@dataclass(kw_only=True)
class ExperimentConfig(Section):
    name: str | int = "experiment"
    seed: NonNegativeInt = 0
    plugins: list[str] | str | None = field(default_factory=list)
    vars: Verbatim | None = field(default_factory=dict)  # type: ignore[assignment]
    job: kinds.Job
    data: DataConfig
    model: kinds.Model | None = None
    init: kinds.InitScheme | list[kinds.InitScheme] | None = None
    task: kinds.Task | None = None
    optimizer: kinds.Optimizer
    scheduler: kinds.Scheduler
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    hooks: dict[str, kinds.Hook] = field(default_factory=dict)
    profiler: kinds.Profiler | list[kinds.Profiler] | None = None
    loggers: dict[str, kinds.Logger]
    debug: DebugConfig = field(default_factory=DebugConfig)
    launcher: kinds.Launcher
