"""A stand-in for CUDA: CPU tensors whose storage is marked with a GPU's index.

Like CUDA, it refuses mixed devices, `.numpy()` and a driver that was started before a fork, and it
has an RNG of its own. It counts host syncs and operators. All arithmetic is the CPU's, gloo carries
NCCL's collectives, and only the main thread sees the marks.
"""

import contextlib
import os
import sys
import traceback
from collections import Counter
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

syncs = Counter()
"""How often the host would have waited for a GPU, by source line and cause."""
operators = Counter()
"""The calls that took a tensor on a GPU, by name."""

_CPU = torch.device("cpu")
_OWN_FILES = os.path.dirname(torch.__file__), __file__
_NO_DATA = {"device", "_parse_to", "untyped_storage", "size", "dim", "numel", "_set_grad_enabled"}
_READS = {"item", "tolist", "numpy", "nonzero", "is_nonzero", "equal", "allclose", "unique"}
_READS |= {"masked_select", "__bool__", "__float__", "__int__", "__index__", "__contains__"}
_READS |= {"__format__", "__repr__"}
_PACKING = {"_pack_padded_sequence", "_pad_packed_sequence"}  # the lengths stay on the CPU
_MAY_MIX = {"copy_", "_foreach_copy_", "expand_as", "view_as", "reshape_as", "is_same_size"}
_MAY_MIX |= {"__set__", "__deepcopy__", "module_load", "_has_compatible_shallow_copy_type"}
_MAY_MIX |= {"ctc_loss", "lstm", "gru", *_PACKING}
_NO_CPU_SCALARS = {"cat", "concat", "stack", "_fused_adam_", "_fused_adamw_", "_fused_sgd_"}
_NO_CPU_SCALARS |= {"_amp_update_scale_", "_amp_foreach_non_finite_check_and_unscale_"}
_DRAWS = "rand", "dropout", "multinomial", "bernoulli", "normal", "uniform", "exponential"
_DRAWS += ("scaled_dot",)


class _Driver:
    def __init__(self):
        self.pid = self.started_at = self.devices = None
        self.has_context, self.current, self.rng = False, 0, torch.Generator()

    def count(self):
        """Counts without starting the driver, as NVML does. Once started, it keeps its count."""
        if self.pid:
            return self.devices
        present, listed = int(os.environ["FAKE_GPUS"]), os.environ.get("CUDA_VISIBLE_DEVICES")
        return present if listed is None else len(list(filter(None, listed.split(","))))

    def start(self):
        if not self.pid:
            self.devices, self.pid = self.count(), os.getpid()
            self.started_at = "".join(traceback.format_stack(limit=8))
        return self.devices

    def is_forked(self):
        return self.pid not in (None, os.getpid())

    def make_context(self):
        self.start()
        if self.is_forked():
            raise RuntimeError(
                "Cannot re-initialize CUDA in forked subprocess. The parent started it at:\n"
                + self.started_at
            )
        self.has_context = True

    def index_of(self, device):
        """Returns None for a device of another type."""
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
        if device.type != "cuda":
            return None
        torch.cuda._lazy_init()  # by this name, which regkit's guard replaces
        index = self.current if device.index is None else device.index
        if index >= self.count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def select(self, device):
        if device not in (None, -1) and (index := self.index_of(device)) is not None:
            self.current = index

    @contextlib.contextmanager
    def drawing(self):
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(self.rng.get_state())
        try:
            yield
        finally:
            self.rng.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host)


_driver = _Driver()


def _storage(tensor):
    """The marks are on the storage, so that views and Parameters share them."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def _gpu(tensor):
    return getattr(_storage(tensor), "_gpu", None)


def _put_on(gpu, tensor):
    _storage(tensor)._gpu = gpu
    return tensor


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    return (
        [t for each in value for t in _tensors_in(each)] if isinstance(value, list | tuple) else []
    )


def _sync(cause):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    syncs[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {cause}"] += 1


def _transferred(source, result, gpu, non_blocking=False):
    if _gpu(source) != gpu and not source.is_meta:
        result = result.clone() if _storage(result) is _storage(source) else result
        if not non_blocking:
            _sync("to the host" if gpu is None else "to the device")
    return _put_on(gpu, result)


def _move(name, tensor, *args, **kwargs):
    non_blocking = kwargs.get("non_blocking") or any(each is True for each in args[1:])
    if name == "cpu":
        return _transferred(tensor, tensor, None)
    if name == "cuda":
        device = args[0] if args else kwargs.get("device")
        gpu = _driver.index_of("cuda" if device is None else device)
        return _transferred(tensor, tensor, gpu, non_blocking)
    gpu = _gpu(tensor)
    if args and isinstance(args[0], Tensor):
        gpu = _gpu(args[0])
    elif args and isinstance(args[0], str | int | torch.device):
        if (gpu := _driver.index_of(args[0])) is not None:
            args = _CPU, *args[1:]
    elif kwargs.get("device") is not None:
        gpu = _take_device(kwargs)
    result = getattr(torch._C.TensorBase, name)(tensor, *args, **kwargs)
    return result if result.is_meta else _transferred(tensor, result, gpu, non_blocking)


def _take_device(kwargs):
    """Returns the GPU that `device=` names, and puts the CPU in its place."""
    if (gpu := _driver.index_of(kwargs["device"])) is not None:
        kwargs["device"] = _CPU
    return gpu


def _attribute(getter, tensor):
    name, value = getattr(getter.__self__, "__name__", ""), getter(tensor)
    if name not in ("device", "is_cpu", "is_cuda", "grad", "_grad"):
        return value
    if (gpu := _gpu(tensor)) is None or value is None:
        return value
    if name.endswith("grad"):  # autograd made it, out of the mode's sight
        return _put_on(gpu, value)
    return torch.device("cuda", gpu) if name == "device" else name == "is_cuda"


def _count_syncs(name, tensors, gpus, kwargs):
    if name in _READS:
        _sync(name)
    elif name in ("copy_", "_foreach_copy_") and None in gpus:
        # CUDA returns early from a copy to the host only if the memory there is pinned.
        if not kwargs.get("non_blocking") or (gpus[0] is None and not _is_pinned(tensors[0])):
            _sync(name)
    elif name == "__getitem__" and (
        None in gpus[1:] or any(index.dtype is torch.bool for index in tensors[1:])
    ):
        _sync("index")


def _refuse_mixed_devices(name, tensors, gpus, gpu):
    is_indexing = name in ("__getitem__", "__setitem__")
    if is_indexing and (gpus[0] is not None or not tensors[-1].ndim):
        return
    # Autograd's own tensors have no mark yet while the backward pass runs.
    if name in _MAY_MIX or torch._C._current_graph_task_id() != -1:
        return
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for position, (tensor, own) in enumerate(zip(tensors, gpus, strict=True)):
        if own == gpu or tensor.is_meta:
            continue
        is_written = is_in_place and not position
        if own is not None or tensor.ndim or is_written or name in _NO_CPU_SCALARS:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:{gpu} and {'cpu' if own is None else f'cuda:{own}'}! (in {name})"
            )


def _call(function, name, args, kwargs):
    tensors = _tensors_in([args, list(kwargs.values())])
    gpus = list(map(_gpu, tensors))
    gpu = next((each for each in gpus if each is not None), None)
    if gpu is not None:
        if name == "get_device":
            return gpu
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy.")
        operators[name] += 1
        _count_syncs(name, tensors, gpus, kwargs)
        _refuse_mixed_devices(name, tensors, gpus, gpu)
    if names_device := kwargs.get("device") is not None:
        gpu = _take_device(kwargs)
        if gpu is not None and name in ("tensor", "as_tensor") and not tensors:
            _sync("to the device")
    if pins := kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    draws = gpu is not None and any(word in name for word in _DRAWS)
    with _driver.drawing() if draws else contextlib.nullcontext():
        result = function(*args, **kwargs)
    if pins:
        return _pin(result)
    if names_device and name == "as_tensor" and args and isinstance(args[0], Tensor):
        return _transferred(args[0], result, gpu)
    if gpu is not None:
        given = {id(_storage(tensor)) for tensor in tensors}
        for tensor in _tensors_in(result[0] if name in _PACKING else result):
            if not tensor.is_meta and id(_storage(tensor)) not in given:
                _put_on(gpu, tensor)
    return result


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = "to" if function is Tensor.to else getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _NO_DATA:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return _move(name, *args, **kwargs)
        if function is Tensor.backward:
            return self._backward(*args, **kwargs)
        return _call(function, name, args, kwargs)

    def _backward(self, loss, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        """Runs with the mode on, so that FSDP's and regkit's hooks see the marks."""
        gradient = torch.ones_like(loss) if gradient is None else gradient
        keeps = bool(retain_graph or create_graph)
        with self:
            torch.autograd.graph._engine_run_backward(
                *((loss,), (gradient,), keeps, create_graph, tuple(_tensors_in(inputs))),
                allow_unreachable=True,
                accumulate_grad=True,
            )


def _pin(tensor, *_):
    """As ATen does it: the same strides, and then a copy, which an expanded tensor refuses."""
    torch.cuda._lazy_init()
    if type(tensor) is Tensor and tensor.layout is torch.strided and not _is_pinned(tensor):
        tensor = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(
            tensor
        )
    _storage(tensor)._is_pinned = True
    return tensor


def _is_pinned(tensor, *_):
    return getattr(_storage(tensor), "_is_pinned", False)


def _answer(value):
    return lambda *args, **kwargs: value


def _with_context(function):
    def call(*args, **kwargs):
        torch.cuda._lazy_init()
        return function()

    return call


class _StreamOrEvent(contextlib.nullcontext):
    """All work is done at once, so there is nothing to order."""

    record = wait = wait_stream = wait_event = _answer(None)
    query, is_capturing, elapsed_time = _answer(True), _answer(False), _answer(1.0)

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def record_event(self, event=None):
        return _StreamOrEvent()

    def synchronize(self):
        _sync("synchronize")


class _OnDevice:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = _driver.current
        _driver.select(self.device)

    def __exit__(self, *_):
        _driver.current = self.before


def _replace_torch_cuda():
    memory, rng = 2**36, _driver.rng
    properties = SimpleNamespace(
        name="Fake GPU", major=8, minor=0, total_memory=memory, uuid="0", multi_processor_count=108
    )
    current, stream = _with_context(lambda: _driver.current), _with_context(_StreamOrEvent)
    usage = ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"]
    vars(torch.cuda).update(
        dict.fromkeys(["_lazy_init", "init"], _driver.make_context)
        | dict.fromkeys(["Stream", "Event", "stream"], _StreamOrEvent)
        | dict.fromkeys(["manual_seed", "manual_seed_all"], lambda n: rng.manual_seed(int(n) ^ 1))
        | dict.fromkeys([*usage, "reset_peak_memory_stats", "empty_cache"], _answer(0)),
        is_initialized=lambda: _driver.has_context and not _driver.is_forked(),
        _is_in_bad_fork=_driver.is_forked,
        device_count=_driver.count,
        device=_OnDevice,
        set_device=_driver.select,
        current_device=current,
        current_stream=stream,
        default_stream=stream,
        synchronize=lambda *_: _sync("synchronize"),
        is_current_stream_capturing=_answer(False),
        get_rng_state=lambda *args, **kwargs: rng.get_state(),
        set_rng_state=lambda state, *args, **kwargs: rng.set_state(state),
        get_rng_state_all=lambda: [rng.get_state()],
        set_rng_state_all=lambda states: rng.set_state(states[0]),
        get_device_name=_with_context(_answer(properties.name)),
        get_device_properties=_with_context(_answer(properties)),
        get_device_capability=_with_context(_answer((8, 0))),
        is_bf16_supported=_with_context(_answer(True)),
        mem_get_info=_with_context(_answer((memory, memory))),
    )
    vars(torch.cuda.nvtx).update(range_start=_answer(1), range_end=_answer(None))
    vars(torch.accelerator).update(
        current_device_index=current, set_device_index=_driver.select, current_stream=stream
    )
    torch._C._cuda_getDeviceCount, torch._C._cuda_getCurrentRawStream = _driver.start, _answer(0)
    torch._C._accelerator_getAccelerator = lambda: torch.device("cuda")
    Tensor.pin_memory, Tensor.is_pinned, Tensor.record_stream = _pin, _is_pinned, _answer(None)


def _use_cpu_autocast():
    """Its lists of operators differ from CUDA's."""

    def on_cpu(function):
        def call(*args, **kwargs):
            args = ["cpu" if each == "cuda" else each for each in args]
            return function(*args, **{k: "cpu" if v == "cuda" else v for k, v in kwargs.items()})

        return call

    torch.autocast.__init__ = on_cpu(torch.autocast.__init__)
    torch.is_autocast_enabled = on_cpu(torch.is_autocast_enabled)
    torch.get_autocast_dtype = on_cpu(torch.get_autocast_dtype)


def _patch_what_the_mode_misses():
    from torch.distributed import distributed_c10d
    from torch.utils import checkpoint

    by_device, wrapper = torch._C._group_tensors_by_device_and_dtype, Tensor._make_wrapper_subclass
    new_group = distributed_c10d._new_process_group_helper

    def by_marked_device(*args, **kwargs):
        groups = by_device(*args, **kwargs).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

    def wrapper_on_cpu(*args, **kwargs):
        on_gpu = "cuda" in str(kwargs.get("device"))
        return wrapper(*args, **kwargs | ({"device": _CPU} if on_gpu else {}))

    def new_gloo_group(size, rank, ranks, backend, *args, **kwargs):
        backend = distributed_c10d.Backend("gloo") if "nccl" in str(backend) else backend
        return new_group(size, rank, ranks, backend, *args, **kwargs)

    def location_of(storage):
        return None if getattr(storage, "_gpu", None) is None else f"cuda:{storage._gpu}"

    def restore(storage, location):
        if not location.startswith("cuda"):
            return None
        storage._gpu = _driver.index_of(location)
        return storage

    torch._C._group_tensors_by_device_and_dtype = by_marked_device
    Tensor._make_wrapper_subclass = staticmethod(wrapper_on_cpu)
    distributed_c10d._new_process_group_helper = new_gloo_group
    torch.serialization.register_package(1, location_of, restore)  # which deepcopy uses too
    # It compares devices, which a forward pass sees without the marks and its repeat with them.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda t: {"shape": t.shape}


def install():
    _replace_torch_cuda()
    _use_cpu_autocast()
    _patch_what_the_mode_misses()
    torch._C._push_on_torch_function_stack(_Mode())
