"""Process groups, pickled storages, FSDP, DDP's graph splitting, and torchelastic's rendezvous."""

from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

from torch.distributed import distributed_c10d

from regkit.runtime.patching import patched

STORAGE_UNPICKLER = ("torch.storage", "_load_from_bytes")
"""The module and function that a pickled tensor names to rebuild its storage."""


def abort_process_group() -> None:
    distributed_c10d._abort_process_group()


def default_timeout(timeout: timedelta) -> AbstractContextManager[None]:
    """Set the default timeout of the process groups that are made in the block."""
    return patched(distributed_c10d, "default_pg_timeout", timeout)


def splitting_backend(name: str, bucket_bytes: int) -> Any:
    """Return a torch.compile backend that cuts the graph at each bucket, as under torch's DDP."""
    from torch._dynamo import lookup_backend
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(bucket_bytes, lookup_backend(name), bucket_bytes).compile_fn


def init_fsdp_root(module: Any) -> None:
    """Make this module FSDP's root, or the first module called would be, even an inner one."""
    module._get_fsdp_state()._lazy_init()


def is_in_fsdp_forward(module: Any) -> bool:
    return bool(module._get_fsdp_state()._training_state.name != "IDLE")


def count_nodes(rendezvous_handler: Any) -> int:
    return len(rendezvous_handler._state_holder.state.participants)


def stop_heartbeats(rendezvous_handler: Any) -> None:
    rendezvous_handler._stop_heartbeats()


def bucket_order(ddp: Any) -> list[int]:
    """Return the order of gradients by which DDP regroups its buckets after the first step."""
    ddp.reducer._rebuild_buckets()
    indices = ddp._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    return list(map(int, indices.replace(",", " ").split()))


def reduced_parameters(ddp: Any) -> list[Any]:
    """Return the parameters that such an order counts, as long as none has been frozen since."""
    return list(ddp._build_params_for_reducer()[0])


def set_bucket_order(ddp: Any, parameters: list[Any], order: list[int]) -> None:
    """Feed DDP dummy gradients in this order, on all ranks, or it would sum in another order."""
    if len(order) != len(parameters) or ddp.static_graph:
        return
    flags = [(each, each.requires_grad) for each in parameters]
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for parameter in (parameters[index] for index in order):
        parameter.requires_grad_().backward(parameter.new_zeros(parameter.shape))
    for parameter, flag in flags:
        parameter.requires_grad_(flag).grad = None
