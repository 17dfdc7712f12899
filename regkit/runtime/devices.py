"""Chooses this rank's device, and moves things to and from it."""

import copy
import dataclasses
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from regkit.registry.errors import UserError
from regkit.runtime import kernels, world, xla

T = TypeVar("T")
_in_use: list[torch.device] = []


def _available_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type != "xla" else "cpu"


def module_of(device: torch.device | str) -> Any:
    """Return the module for a type of device, such as `torch.cuda`."""
    kind = device if isinstance(device, str) else device.type
    return xla if kind == "xla" else torch.get_device_module(kind)


def count(kind: str = "auto") -> int:
    """Return how many such devices this process sees. The CPU counts as one."""
    kind = _available_type() if kind == "auto" else kind
    return 1 if kind == "cpu" else int(module_of(kind).device_count())


def choose(kind: str = "auto", spmd: bool = False) -> torch.device:
    here = world.current()
    if kind == "xla":
        return xla.start(spmd)
    if kind == "auto":
        kind = _available_type()
        if kind == "mps" and here.size > 1:
            kind = "cpu"  # mps has no collectives
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.get_device_module(kind).is_available():
        raise UserError(
            f"trainer.device is {kind}, but torch {torch.__version__} finds no such device on "
            f"{os.uname().nodename}. Use trainer.device=auto or cpu."
        )
    if kind == "mps" and here.size > 1:
        raise UserError("mps works in one process only. Use launcher.processes=1.")
    return torch.device(kind, index_among(count(kind), kind))


def _are_gpus_unbound() -> bool:
    """Return whether the job has --gpu-bind=none, which SLURM_TRES_BIND shows from 23.11 on."""
    bindings = os.environ.get("SLURM_TRES_BIND", "").split("+")
    bindings.append(f"gres/gpu:{os.environ.get('SLURM_GPU_BIND')}")
    return bool({"gres/gpu:none", "gres/gpu:verbose,none"}.intersection(bindings))


def index_among(visible: int, kind: str) -> int:
    here = world.current()
    # With --gpus-per-task=1 each task sees its own GPU alone, as device 0.
    is_bound = world.started_by_srun() and "LOCAL_WORLD_SIZE" not in os.environ
    if visible == 1 and is_bound:
        return 0
    given = int(os.environ.get("SLURM_GPUS_ON_NODE") or visible)
    if _are_gpus_unbound() and kind == "cuda" and visible > given:
        raise UserError(
            f"This task sees {visible} GPUs, and with --gpu-bind=none SLURM does not say which "
            f"{given} are the job's. Ask for them with --gpus-per-node (launcher.gpus_per_node)."
        )
    if here.local_rank >= visible:
        raise UserError(
            f"{here.local_size} processes on this node need a {kind} device each, but it has "
            f"{visible}. Start fewer, or use trainer.device=cpu."
        )
    return here.local_rank


def visible() -> tuple[str, list[str]]:
    """Return the variable that selects a process's accelerators, and their names in it."""
    name = "ZE_AFFINITY_MASK" if _available_type() == "xpu" else "CUDA_VISIBLE_DEVICES"
    if name in os.environ:
        return name, list(filter(None, os.environ[name].split(",")))
    return name, list(map(str, range(count()))) if _available_type() in ("cuda", "xpu") else []


def of_run() -> torch.device | None:
    return _in_use[-1] if _in_use else None


def current() -> torch.device:
    return of_run() or choose()


@contextmanager
def using(device: torch.device, trainer: Any) -> Iterator[None]:
    """Set torch up as the config's `trainer` says, and put its settings back afterwards."""
    threads = trainer.threads
    with ExitStack() as undo:
        _in_use.append(device)
        undo.callback(_in_use.pop)
        if device.type in ("cuda", "xpu"):
            undo.enter_context(torch.get_device_module(device).device(device))
        if threads is not None:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        undo.enter_context(kernels.float32_precision(trainer.matmul_precision, device))
        if trainer.exact:  # NumPy's threads round differently too
            import threadpoolctl

            undo.enter_context(threadpoolctl.threadpool_limits(threads, "blas"))
        if trainer.deterministic:
            undo.enter_context(kernels.deterministic(device, is_strict=trainer.exact))
        yield


def synchronize() -> None:
    """Wait for the work that is queued on this rank's device."""
    wait_for(current())


def wait_for(device: torch.device) -> None:
    # Outside a run, torch's current GPU is the first one on every rank.
    module_of(device).synchronize(*[device] if device.type in ("cuda", "xpu") else [])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply `function` to each tensor in a nest, and return a nest of the same types."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes have to stay on the CPU
        data, *orders = map_tensors(function, [value.data, *value[2:]])
        return type(value)(data, value.batch_sizes, *orders)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, deque):
        return deque((map_tensors(function, each) for each in value), value.maxlen)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        for name, each in value.items():
            mapped[name] = map_tensors(function, each)
        return mapped
    if isinstance(value, Mapping):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)  # no second __post_init__, and frozen ones work too
        for field in dataclasses.fields(value):
            moved = map_tensors(function, getattr(value, field.name))
            object.__setattr__(record, field.name, moved)
        return record
    if isinstance(function, _Move) and callable(getattr(value, "to", None)):
        return value.to(function.device)  # a graph batch, for one
    return value


@dataclasses.dataclass
class _Move:
    device: torch.device

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")


class _MoveOnCopyStream(_Move):
    """Copies on a side stream, so the next batch arrives while the GPU works on the last one."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or type(tensor) is not Tensor or tensor.layout is not torch.strided:
            return super().__call__(tensor)
        computing, copying = torch.cuda.current_stream(self.device), _copy_stream(self.device)
        with torch.cuda.stream(copying):
            moved = super().__call__(tensor)
        computing.wait_stream(copying)
        moved.record_stream(computing)  # or the next copy could reuse its memory too early
        return moved


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def place_batch(batch: T, device: torch.device) -> T:
    moved: T = map_tensors((_MoveOnCopyStream if device.type == "cuda" else _Move)(device), batch)
    return map_tensors(xla.shard_rows, moved) if device.type == "xla" else moved


def move_module(module: torch.nn.Module, device: torch.device) -> None:
    xla.move(module, device) if device.type == "xla" else module.to(device)


def flush_xla_graph(device: torch.device) -> None:
    """Run the work that XLA has recorded so far. Other devices need no such call."""
    if device.type == "xla":
        xla.cut()


def to_device(value: T, device: torch.device | str | None = None) -> T:
    """Move the tensors in any nest of dicts, lists, tuples and dataclasses; by default, here."""
    moved: T = map_tensors(_Move(current() if device is None else torch.device(device)), value)
    return moved


def to_numpy(value: Any) -> Any:
    """Convert a nest's tensors to NumPy arrays. bfloat16, which NumPy lacks, becomes float32."""

    def convert(tensor: Tensor) -> Any:
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)

    return map_tensors(convert, value)
