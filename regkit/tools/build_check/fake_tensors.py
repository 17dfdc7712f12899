"""Makes new tensors fake, and works around the ordinary operations that fake tensors refuse."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regkit.runtime.callers import caller
from regkit.runtime.cuda_guard import CudaRefusedError
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.dispatch import fake_tensor
from regkit.runtime.torch_private.modules import wrapping_trunc_normal
from regkit.tools.build_check.cuda_stand_in import GPU, sees_fake_gpu
from regkit.tools.build_check.real_values import NEEDS_VALUES, CannotFollow, RealValues, for_real

_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
# The results for a normal tensor, so that a guess passes the user's own sanity checks.
_LIKELY = {"isfinite": True, "isnan": False, "isinf": False, "isclose": True, "all": True}
_SIGNS_OF_FAKES = ("faketensor", "fake tensor", "fake impl", "meta tensor", "'meta' backend")
_SIGNS_OF_CUDA = (
    "not compiled with cuda",
    "support for cuda",
    "'cuda' backend",
    "dummy base class",
    "'_cuda_",
)


class _Workarounds(TorchFunctionMode):
    def __init__(self, values: RealValues, on_gpu: bool) -> None:
        self.values, self.on_gpu = values, on_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "scaled_dot_product_attention" and self.on_gpu:
            # With dropout the CPU keeps the whole attention matrix, and a GPU's kernel does not.
            kwargs = {key: value for key, value in kwargs.items() if key != "dropout_p"}
            args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
        if args and isinstance(args[0], torch.UntypedStorage):
            with for_real():  # how safetensors maps a file, which takes no memory until it is read
                return func(*args, **kwargs)
        if not args or not isinstance(tensor := args[0], Tensor):
            return func(*args, **kwargs)
        if func in _READS or (func is Tensor.__format__ and not tensor.ndim):
            return self._read(func, tensor, args[1:], kwargs)
        if not isinstance(tensor, fake_tensor.FakeTensor):
            return func(*args, **kwargs)
        if func is Tensor.__deepcopy__:
            return args[1].setdefault(id(tensor), _copy(tensor))
        result = func(*args, **kwargs)
        if isinstance(result, fake_tensor.FakeTensor) and result.dtype is torch.bool:
            likely = getattr(tensor, "is_likely", _LIKELY.get(name))
            if likely is not None:
                vars(result)["is_likely"] = likely != (name in ("logical_not", "__invert__"))
        return result

    def _read(self, func: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
        is_known = self.values.knows(tensor)
        guess = None if is_known else self.values.guess(tensor.dtype)
        with for_real():
            if is_known:
                return func(self.values.real(tensor), *args, **kwargs)
            filled = torch.tensor(guess, dtype=tensor.dtype).expand(tensor.shape)
            return func(filled, *args, **kwargs)


def _copy(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


def _convert_in_place(parameter: Tensor, converted: Tensor) -> None:
    """Replace `swap_tensors` in `Module.to`, as it refuses fake tensors. Tied weights stay tied."""
    parameter.data = converted.data


def _seeming_on_gpu(name: str, answer: Any) -> property:
    true = getattr(fake_tensor.FakeTensor, name)
    return property(
        lambda tensor: answer if sees_fake_gpu(caller()) else true.__get__(tensor),
        getattr(true, "fset", None),
    )


@contextmanager
def faking(on_gpu: bool) -> Iterator[RealValues]:
    values = RealValues()

    def truncated_normal(truncated: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Skip a tensor without real values, since torch draws until they are in range."""
        return truncated(tensor, *args, **kwargs) if values.knows(tensor) else tensor

    patches: list[tuple[Any, str, Any]] = [
        (torch.utils, "swap_tensors", _convert_in_place),
        (fake_tensor.FakeTensor, "tolist", Tensor.tolist),
        # It logs each error that it then raises.
        (logging.getLogger(fake_tensor.__name__), "disabled", True),
    ]
    for name, answer in {"device": GPU, "is_cuda": True}.items() if on_gpu else ():
        patches.append((fake_tensor.FakeTensor, name, _seeming_on_gpu(name, answer)))
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(patched(owner, name, replacement))
        stack.enter_context(wrapping_trunc_normal(truncated_normal))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Its fallback would run an operator that has no fake kernel on real zeros of full size.
        stack.enter_context(
            fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        )
        stack.enter_context(values)
        stack.enter_context(_Workarounds(values, on_gpu))
        yield values


def limit_behind(error: BaseException) -> str | None:
    """Return the limit of the build check that caused the error, or None for a user's mistake."""
    text, first_line = str(error).lower(), str(error).partition("\n")[0]
    if isinstance(error, CannotFollow):
        return str(error)
    if isinstance(error, NEEDS_VALUES):
        return f"the result of {error.func} depends on values, which fake tensors lack"
    if isinstance(error, fake_tensor.UnsupportedOperatorException):
        return f"{error.func} has no fake kernel; torch.library.register_fake gives it one"
    if isinstance(error, CudaRefusedError) or any(sign in text for sign in _SIGNS_OF_CUDA):
        return "it needs a real GPU"
    # An error about shapes may show its tensors, as FakeTensor(...).
    text = text.replace("faketensor(", "")
    is_about_fakes = any(sign in text for sign in _SIGNS_OF_FAKES)
    if is_about_fakes and not isinstance(error, AttributeError):
        return f"it needs real tensors ({first_line})"
    return None
