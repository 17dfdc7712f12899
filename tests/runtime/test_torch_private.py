"""Each test is named for what regkit uses of torch's private parts, and fails if that changes."""

import ast
import functools
import importlib
import os
import pickle
import re
from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch
from support import ROOT
from torch import nn
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from regkit.runtime import group
from regkit.runtime.patching import environment, patched
from regkit.runtime.torch_private import (
    DYNAMO,
    cuda,
    dataloader,
    dispatch,
    distributed,
    modules,
    optim,
    profiling,
)


def test_no_other_source_file_names_a_private_module_of_torch():
    """ruff's SLF rule holds the attributes, and this the imports and the strings."""
    private, found = re.compile(r"torch(\.\w+)*\._(?!_)"), []
    for file in (ROOT / "regkit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [node.value] if isinstance(node, ast.Constant) else []
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [prefix + alias.name for alias in node.names]
            found += [file for name in names if private.match(str(name))]
    assert {file.parent.name for file in found} == {"torch_private"}


def test_dynamo():
    assert importlib.import_module(DYNAMO)


class _WorkerInfo(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield torch.utils.data.get_worker_info() is None
        dataloader.hide_worker_info()
        yield torch.utils.data.get_worker_info() is None
        dataloader.set_worker_info(2, 5, 7, self)
        yield torch.utils.data.get_worker_info().id


@pytest.mark.parametrize("has_dead_worker", [False, True])
def test_dataloader_workers_worker_info_and_shutdown(has_dead_worker):
    items = iter(torch.utils.data.DataLoader(_WorkerInfo(), batch_size=None, num_workers=1))
    (worker,) = dataloader.take_over_workers(items)
    assert [next(items), next(items), next(items)] == [False, True, 2]
    if has_dead_worker:
        worker.kill()
        worker.join()  # torch's own handler would raise here
    dataloader.shut_down(items, has_dead_worker)
    assert not worker.is_alive()


def test_tensor_version():
    before = dataloader.version_of(tensor := torch.zeros(1))
    assert dataloader.version_of(tensor.add_(1)) > before


def test_functorch_backward_pass_autocast():
    with optim.compiled_backward_without_autocast():
        assert torch._functorch.config.backward_pass_autocast == "off"


def test_dispatch_modes_and_local_scalar_dense():
    seen = []

    class Recording(dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    one = torch.ones(())
    with Recording():
        one.item()
        with dispatch.without_modes():
            one.item()
    assert seen == [dispatch.ITEM]


def test_operator_schema():
    assert dispatch.schema_of(torch.ops.aten.add_.Tensor).is_mutable


def test_pytree():
    assert dispatch.tree_leaves(dispatch.tree_map_only(int, str, {"a": (1, 2.0)})) == ["1", 2.0]


def test_fake_tensors_and_storage_cdata():
    with dispatch.fake_tensor.FakeTensorMode():
        one, other = torch.ones(2), torch.ones(2)
        ids = [dispatch.storage_id(each.untyped_storage()) for each in (one, one[1:], other)]
        with pytest.raises(dispatch.fake_tensor.DynamicOutputShapeException):
            one.nonzero()
    assert ids[0] == ids[1] != ids[2]


def test_sparse_indices_and_values():
    sparse = torch.eye(2).to_sparse()
    assert [getattr(sparse, name)().numel() for name in dispatch.SPARSE_COO_PARTS] == [4, 2]


def test_cuda_lazy_init():
    def refuse(*_):
        raise LookupError

    with cuda.wrapping_initialisers(lambda _: refuse, lambda f: f), pytest.raises(LookupError):
        torch.cuda.get_device_properties(0)


def test_cuda_get_device_count(monkeypatch):
    """A CPU build lacks the function, but has the Python code that calls it where it exists."""
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    with cuda.wrapping_initialisers(lambda f: f, lambda count: lambda: count() - 1):
        assert not torch.cuda.is_available()
    assert torch.cuda.is_available()


def test_cuda_memory_history_and_snapshot(monkeypatch):
    switches, empty = [], {"segments": [], "device_traces": []}
    monkeypatch.setattr(
        torch.cuda.memory, "_record_memory_history_impl", lambda on, **_: switches.append(on)
    )
    monkeypatch.setattr(torch.cuda.memory, "_snapshot", lambda: empty)
    with profiling.recording_allocations(10):
        assert b"<html" in profiling.memory_snapshot()["html"]
    assert switches == ["all", None]


def test_profiler_experimental_config():
    config = profiling.verbose_profiler_config()
    with torch.profiler.profile(with_stack=True, experimental_config=config) as profile:
        torch.ones(2)
    assert any(event.stack for event in profile.events())


def test_storage_load_from_bytes():
    assert all(n.encode() in pickle.dumps(torch.ones(1)) for n in distributed.STORAGE_UNPICKLER)


def test_default_pg_timeout_and_abort_process_group():
    with group.process_group():
        with distributed.default_timeout(timedelta(days=3)):
            made = torch.distributed.new_group([0])
        timeout = made._get_backend(torch.device("cpu")).options._timeout
        # torch 2.14 leaves a few milliseconds less.
        assert abs(timeout - timedelta(days=3)) < timedelta(seconds=10)
        distributed.abort_process_group()
        assert not torch.distributed.is_initialized()


def test_ddp_optimizer_splits_the_graph():
    graphs = []

    def recording(graph, _):
        graphs.append(graph)
        return graph.forward

    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    torch.compile(model, backend=distributed.splitting_backend(recording, 256))(torch.ones(8))
    assert len(graphs) == 3


def test_fsdp_lazy_init_and_training_state():
    with group.process_group():
        root = nn.Sequential(inner := nn.Linear(2, 2))
        fully_shard(inner), fully_shard(root)
        distributed.init_fsdp_root(root)
        inner(torch.ones(2))  # unsettled, this would make it a root, which the next call refuses
        seen = []
        inner.register_forward_hook(lambda *_: seen.append(distributed.is_in_fsdp_forward(root)))
        root(torch.ones(2))
        assert seen == [True] and not distributed.is_in_fsdp_forward(root)


def test_rendezvous_state_holder_and_stop_heartbeats():
    store = torch.distributed.HashStore()
    backend = C10dRendezvousBackend(store, "test")
    handler = DynamicRendezvousHandler.from_backend("test", store, backend, 1, 1, "127.0.0.1")
    assert distributed.count_nodes(handler) == 0
    distributed.stop_heartbeats(handler)


def _sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)


def test_engine_run_backward():
    weight = nn.Parameter(torch.ones(2))
    optim.backward((3 * weight).sum())
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.parametrize("listener", [None, "pre", "post", "global", "wrapper", "profiler"])
def test_optimizer_step_hooks_and_wrappers(listener):
    optimizer, heard = _sgd(), []
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    (parameter,) = optimizer.param_groups[0]["params"]
    parameter.grad, step = torch.ones(1), optimizer.step

    def hear(*_):
        heard.append(listener)

    with ExitStack() as stack:
        if listener in ("pre", "post"):
            getattr(optimizer, f"register_step_{listener}_hook")(hear)
        elif listener == "global":
            stack.enter_context(register_optimizer_step_post_hook(hear))
        elif listener == "wrapper":
            optimizer.step = functools.wraps(step)(lambda: (hear(), step()))
        elif listener == "profiler":
            profile = stack.enter_context(torch.profiler.profile())
        optim.step(optimizer)
    if listener == "profiler":
        heard = [listener for event in profile.events() if event.name.startswith("Optimizer.step")]
    assert parameter == 0 and torch.is_grad_enabled()
    assert heard == [listener] * bool(listener)
    # Only the scheduler's wrapper sets this, so it shows that the wrappers were left out.
    assert hasattr(optimizer, "_opt_called") == bool(listener)


@pytest.mark.filterwarnings("error")
def test_optimizer_opt_called():
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := _sgd(), 0.5)
    optim.mark_as_stepped(optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


def test_scaler_found_inf_per_device():
    optimizer, scaler = _sgd(), torch.amp.GradScaler("cpu")
    (parameter,) = optimizer.param_groups[0]["params"]
    scaler.scale(parameter.sum()).backward()
    scaler.unscale_(optimizer)
    optim.overflow_flags(scaler, optimizer)[torch.device("cpu")] = torch.ones(())
    scaler.step(optimizer)
    assert parameter == 1


@pytest.mark.parametrize("value", [2.0, torch.inf, torch.nan])
def test_amp_foreach_non_finite_check(value):
    optim.flag_non_finite([torch.tensor([value])], flag := torch.zeros(()), torch.ones(()))
    assert flag == (value != 2)


def test_module_parameters_and_buffers():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert modules.parameter_table(norm)["bias"] is norm.bias
    norm.register_forward_hook(print), norm.bias.register_hook(print)
    other = nn.BatchNorm1d(2)
    for hook in modules.registered_hooks(norm):
        modules.register_like(other, hook.function, hook.options)
    assert [*other._forward_hooks.values(), *other.bias._backward_hooks.values()] == [print, print]
    assert modules.has_buffers(norm) and not modules.has_buffers(nn.Linear(1, 1))
    assert dict(modules.persistent_buffers(norm)).keys() == {*norm.state_dict()} - {
        "weight",
        "bias",
    }


def test_no_grad_trunc_normal():
    with modules.wrapping_trunc_normal(lambda original, tensor, *_, **__: tensor.fill_(7)):
        assert nn.init.trunc_normal_(torch.zeros(1)) == 7


def test_parse_to():
    seen = []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Recording():
        nn.Identity().to("cpu")
    assert modules.PARSE_TO in seen


def test_loading_uses_one_thread_and_restores_the_count():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert dataloader.on_one_thread(lambda _: torch.get_num_threads(), 0) == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_patches_are_undone():
    class Child(dict):
        own = 1

    with patched(Child, "own", 2), patched(Child, "get", None), environment(REGKIT_A="a"):
        os.environ["REGKIT_B"] = "b"
        assert (Child.own, Child.get, os.environ["REGKIT_A"]) == (2, None, "a")
    assert Child.own == 1 and "get" not in vars(Child)
    assert not {"REGKIT_A", "REGKIT_B"} & os.environ.keys()
