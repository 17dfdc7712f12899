"""Lets code for a GPU run without one: CUDA calls are recorded, and tensors stay on the CPU."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regkit.runtime.callers import Line, caller, package_of, users_line
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.runtime.patching import patched
from regkit.runtime.torch_private import DYNAMO
from regkit.runtime.torch_private.modules import PARSE_TO

NAME, CAPABILITY, MEMORY = "regkit stand-in GPU", (8, 0), 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name=NAME,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    total_memory=MEMORY,
    multi_processor_count=108,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=40 * 2**20,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
)


class Idle:
    """A stream, an event or a device context, with no work to order."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> "Idle":
        return self

    def _nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    __exit__ = synchronize = record = wait = wait_stream = wait_event = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or Idle()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Any) -> float:
        return 1.0  # not 0, because it gets divided by


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


WITHOUT_A_GPU = {"is_available": False, "device_count": 0}
"""The calls that do not start CUDA, with their results for libraries that must stay on the CPU."""

ANSWERS: dict[str, Callable[..., Any]] = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_device": _always(0),
    "get_device_name": _always(NAME),
    "get_device_capability": _always(CAPABILITY),
    "get_device_properties": _always(_PROPERTIES),
    "is_bf16_supported": _always(True),
    "is_tf32_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "mem_get_info": _always((MEMORY, MEMORY)),
    "memory_summary": _always(""),
    "stream": _always(nullcontext()),
    **dict.fromkeys(("current_stream", "default_stream", "Stream", "Event", "device"), Idle),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
        _always(0),
    ),
    **dict.fromkeys(
        (
            *("init", "set_device", "set_stream", "synchronize", "empty_cache"),
            *("reset_peak_memory_stats", "set_per_process_memory_fraction"),
        ),
        _always(None),
    ),
}


GPU, _CPU = torch.device("cuda", 0), torch.device("cpu")
# These packages would call the driver if they saw a GPU.
_UNPATCHED_PACKAGES = (
    "torch",
    "regkit",
    "transformers",
    "peft",
    "accelerate",
    "deepspeed",
    "triton",
)
_TAKE_A_DEVICE = (Tensor.to, PARSE_TO)
_TYPED = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def sees_fake_gpu(frame: FrameType) -> bool:
    return package_of(frame) not in _UNPATCHED_PACKAGES


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


class StandIn(TorchFunctionMode):
    def __init__(self) -> None:
        self.uses: dict[Line, bool] = {}
        """Each line that used CUDA, and whether it would have initialised it."""
        self.is_on = True

    def record_use(self, initialises: bool = True) -> None:
        if line := users_line():
            self.uses[line] = initialises or self.uses.get(line, False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.pin_memory, Tensor.record_stream):
            self.record_use()
            return args[0]
        if func is torch.device:
            return func(*args, **kwargs)
        if _is_cuda(kwargs.get("device")) or kwargs.get("pin_memory"):
            self.record_use()
            kwargs |= {n: v for n, v in (("device", _CPU), ("pin_memory", False)) if n in kwargs}
        at = int(func is Tensor.to)
        if func in _TAKE_A_DEVICE and len(args) > at and _is_cuda(args[at]):
            self.record_use()
            args = (*args[:at], _CPU, *args[at + 1 :])
        if func is Tensor.type and len(args) > 1 and str(args[1]).startswith("torch.cuda."):
            self.record_use()
            args = (args[0], args[1].replace(".cuda", ""), *args[2:])
        return func(*args, **kwargs)

    def answering(self, name: str, answer: Callable[..., Any], original: Any) -> Any:
        """Return a replacement for `original` that calls `answer` while the stand-in is on.

        A class is replaced by a class, for `isinstance` and for annotations.
        """
        stand_in = self

        def answered(*args: Any, **kwargs: Any) -> Any:
            if not self.is_on:  # kept by a module that was imported meanwhile
                return original(*args, **kwargs)
            if sees_fake_gpu(caller()):
                self.record_use(name not in (*WITHOUT_A_GPU, "empty_cache"))
            elif name in WITHOUT_A_GPU:
                return WITHOUT_A_GPU[name]
            return answer(*args, **kwargs)

        class Answering(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                if stand_in.is_on and sees_fake_gpu(caller()) and answer is ANSWERS.get(name):
                    stand_in.record_use(name != "Event")
                return (answer if stand_in.is_on else original)(*args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, original)

        return Answering(name, (), {}) if isinstance(original, type) else answered


@contextmanager
def standing_in() -> Iterator[StandIn]:
    """Fake one GPU inside the block, with a function mode for tensors and patches for the rest."""
    # It keeps references to torch.cuda's classes, and every optimizer imports it.
    importlib.import_module(DYNAMO)

    stand_in, generator, autocast = StandIn(), torch.Generator, torch.autocast.__init__
    true_load = torch.load

    def make_generator(device: Any = "cpu") -> torch.Generator:
        if _is_cuda(device):
            stand_in.record_use()
        return generator(_CPU if _is_cuda(device) else device)

    def start_autocast(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
    ) -> None:
        if device_type == "cuda":
            stand_in.record_use(initialises=False)
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
            if dtype is torch.float32:  # how CUDA code turns it off, which the CPU's warns of
                dtype, args, kw = None, (), {"enabled": False}
        autocast(self, device_type, dtype, *args, **kw)

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Load to the CPU, even if the file was saved from a GPU."""
        if _is_cuda(map_location):
            stand_in.record_use()
        is_moved = map_location is None or _is_cuda(map_location)
        return true_load(file, _CPU if is_moved else map_location, *args, **kwargs)

    def typed(name: str) -> Any:
        return getattr(torch, f"{name}Tensor")

    with ExitStack() as stack:

        def replace(owner: Any, name: str, answer: Any) -> None:
            answering = stand_in.answering(name, answer, getattr(owner, name))
            stack.enter_context(patched(owner, name, answering))

        stack.enter_context(cuda_forbidden())  # for whatever has no stand-in
        for name, answer in ANSWERS.items():
            replace(torch.cuda, name, answer)
        replace(torch, "Generator", make_generator)
        for name in _TYPED:
            stack.enter_context(patched(torch.cuda, f"{name}Tensor", typed(name)))
        stack.enter_context(patched(torch.autocast, "__init__", start_autocast))
        stack.enter_context(patched(torch, "load", load))
        stack.callback(setattr, stand_in, "is_on", False)
        stack.enter_context(stand_in)
        yield stand_in
