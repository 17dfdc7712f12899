"""All that regkit asks of torch_xla, which is imported only by a run that uses it.

`manual_seed`, `synchronize` and the like stand in for a module such as `torch.cuda`.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regkit.registry.errors import UserError
from regkit.runtime import world
from regkit.runtime.torch_private.modules import parameter_table

_mesh: list[Any] = []


@functools.cache
def _xla(name: str = "") -> Any:
    try:
        return importlib.import_module(f"torch_xla{'.' * bool(name)}{name}")
    except ImportError as error:
        raise UserError(
            f"torch_xla cannot be imported beside torch {torch.__version__}: {error}"
        ) from None


def start(spmd: bool) -> torch.device:
    here, runtime = world.current(), _xla("runtime")
    is_started = _xla()._XLAC._xla_runtime_is_initialized()
    if is_started and spmd != runtime.is_spmd():
        raise UserError("XLA has been started in this process, with SPMD set the other way.")
    if spmd and here.size > 1:
        raise UserError(
            f"launcher.spmd runs one process over all devices, and there are {here.size}."
        )
    if spmd and not _mesh:
        runtime.use_spmd()
        count = runtime.global_runtime_device_count()
        if count > device_count():
            raise UserError(
                f"launcher.spmd runs one host, which has {device_count()} of these {count} "
                "devices. For a pod, see launch/tpu-vm.sh."
            )
        _mesh.append(_xla("distributed.spmd").Mesh(list(range(count)), (count,), ("data",)))
    elif not (spmd or is_started or runtime.device_type() == "CPU"):
        _take_own_chip(here)
    if has_replicas() and runtime.world_size() != here.size:
        raise UserError(
            f"XLA counts {runtime.world_size()} replicas, and there are {here.size} processes."
        )
    return _xla().device()  # type: ignore[no-any-return]


def set_float32_precision(precision: str) -> None:
    """Set the matmul precision by torch's name. By default a TPU multiplies float32 in bfloat16."""
    # Not through torch_xla.backends, which warns at each call against calling it twice.
    _xla()._XLAC._xla_set_mat_mul_precision("default" if precision == "medium" else precision)


def _take_own_chip(here: world.World) -> None:
    """Bind this rank to one chip, as torch_xla's own launch does, or it would take them all."""
    if here.size == 1:
        _xla("_internal.pjrt").initialize_singleprocess()
        return
    if _xla("runtime").device_type() == "TPU":
        # It lays the ranks out over all chips, and would wait for those that have none.
        needed = _xla("_internal.tpu").num_local_processes()  # asks no metadata server
        if needed and here.local_size != needed:
            raise UserError(
                f"torch_xla needs a process for each of this host's {needed} chips, and there are "
                f"{here.local_size}. Start {needed} on each host, or use launcher=xla."
            )
    _xla("_internal.pjrt").initialize_multiprocess(here.local_rank, here.local_size)


def has_replicas() -> bool:
    """Return whether XLA itself connects the ranks. Its CPU device does not."""
    return world.current().size > 1 and bool(_xla("runtime").world_size() > 1)


def sum_replicas(tensors: list[Tensor]) -> None:
    _xla("core.xla_model").all_reduce("sum", tensors)


def devices_sharing_a_batch() -> int:
    return int(_mesh[0].size()) if _mesh else 1


def shard_rows(tensor: Tensor) -> Tensor:
    """Shard rows under SPMD. A batch that does not divide, as in evaluation, is left whole."""
    if _mesh and tensor.ndim and len(tensor) % devices_sharing_a_batch() == 0:
        axes = "data", *[None] * (tensor.ndim - 1)
        _xla("distributed.spmd").mark_sharding(tensor, _mesh[0], axes)
    return tensor


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module and tie its shared parameters again, since `to` makes one for each use."""
    first: dict[int, str] = {}
    named = module.named_parameters(remove_duplicate=False)
    ties = {name: first.setdefault(id(parameter), name) for name, parameter in named}
    module.to(device)
    for name, original in ties.items():
        owner, _, leaf = name.rpartition(".")
        parameter_table(module.get_submodule(owner))[leaf] = module.get_parameter(original)


def cut() -> None:
    """Run what has been recorded, without waiting for it."""
    _xla().sync()


def synchronize() -> None:
    _xla().sync(wait=True)


def manual_seed(seed: int) -> None:
    _xla().manual_seed(seed % 2**63)


def device_count() -> int:
    return int(_xla("runtime").addressable_runtime_device_count())


def get_device_name(device: torch.device) -> str:
    return (
        f"xla {os.environ.get('PJRT_DEVICE')}"
        + f", SPMD over {devices_sharing_a_batch()}" * bool(_mesh)
    )


@contextmanager
def tracing(folder: Path) -> Iterator[None]:
    _xla("debug.profiler").start_trace(str(folder))
    try:
        yield
    finally:
        synchronize()
        _xla("debug.profiler").stop_trace()
        (folder / "metrics.txt").write_text(_xla("debug.metrics").metrics_report())
