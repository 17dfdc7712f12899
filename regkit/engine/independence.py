"""Makes a sample's result independent of its batch, as far as randomness and BatchNorm go.

Those two follow the batch in any loop. What still differs between two cuts is due to the loss.
"""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional

from regkit.runtime.patching import replaced
from regkit.runtime.torch_private import dispatch

_MOST_DRAWS, _MOST_HOST_DRAWS = 200, 2000
_HOST_RNGS = (
    (random, random.Random, "random uniform gauss randint randrange choice sample shuffle"),
    (numpy.random, numpy.random.RandomState, "random uniform normal randint rand randn beta"),
)
_UNIFORM = {"rand", "rand_like", "uniform_", "bernoulli", "bernoulli_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "mkldnn_rnn_layer"}


class ConstantDraws(dispatch.TorchDispatchMode):
    """Turns dropout off, and has each other random operator give one value everywhere."""

    def __init__(self, value: float = 0.37, adds_rounding: bool = False) -> None:
        """With `adds_rounding`, perturb each matrix product as another kernel's rounding might."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._value, self._adds_rounding, self._draws = value, adds_rounding, 0
        self.rows, self._masks = range(0), 0
        """The batch's samples, if each is to get uniform draws of its own, as for a mask."""
        self.has_communicated = self.may_have_masked = False
        self.count = 0
        """How many draws there have been."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self.has_communicated |= "c10d" in func.namespace
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random or "attention" in name or "rnn" in name:  # with their backward passes
            names = [each.name for each in dispatch.schema_of(func).arguments]
            rates = {"dropout", "dropout_p", *(["p"] if "dropout" in name else [])}
            if rates.intersection(names):
                args = [0.0 if n in rates else a for n, a in zip(names, args, strict=False)]
                kwargs, is_random = {n: 0.0 if n in rates else a for n, a in kwargs.items()}, False
        if name == "native_layer_norm_backward":  # the CPU kernel sums its rows in bf16
            args = dispatch.tree_map_only(Tensor, _at_least_float32, args)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if is_random and isinstance(result, Tensor):
            self._fill(result, name, args)
        elif self._adds_rounding and name in _PRODUCTS and first.is_floating_point():
            # On a GPU, fp32 may well be TF32.
            least = 1e-6 if first.is_cpu else 5e-4
            size = max(least, torch.finfo(first.dtype).eps / 2)
            first.addcmul_(first, torch.randn_like(first), value=size)
        return result

    def _fill(self, drawn: Tensor, name: str, args: Any) -> None:
        self.count += 1
        self._draws += not name.startswith("bernoulli")
        may_be_mask = name in _UNIFORM and drawn.ndim > 1
        self.may_have_masked |= may_be_mask
        is_by_row = may_be_mask and 0 < len(drawn) == len(self.rows)
        if name.startswith("bernoulli"):
            rates = args[0] if name == "bernoulli" and len(args) == 1 else [*args, 0.5][1]
            limits = self._uniform_by_row(drawn) if is_by_row else torch.zeros_like(drawn)
            drawn.copy_(limits < rates)
        elif is_by_row:
            drawn.copy_(self._uniform_by_row(drawn))
        elif self._draws > _MOST_DRAWS:  # it may be a loop that draws until it gets another number
            return
        elif name == "randperm":
            drawn.copy_(torch.arange(len(drawn)))
        elif name.startswith(("randint", "random")):
            low, high = [0, 2, *(each for each in args if type(each) is int)][-2:]
            low = low if sum(type(each) is int for each in args) > 1 else 0
            drawn.fill_(low + int(self._value * (high - low)))
        elif name.startswith("normal") and isinstance(args[0], Tensor) and name != "normal_":
            drawn.copy_(args[0] + self._value * (args[1] if len(args) > 1 else 1))
        else:
            drawn.fill_(self._value if drawn.is_floating_point() else 0)

    def _uniform_by_row(self, like: Tensor) -> Tensor:
        self._masks += 1
        rngs = (numpy.random.default_rng([self._masks, row]) for row in self.rows)
        drawn = torch.from_numpy(numpy.stack([each.random(like.shape[1:]) for each in rngs]))
        # Later rows get lower values, so that no two parts keep equally many by chance.
        powers = 0.7 * 1.2 ** torch.tensor(self.rows, device="cpu")
        return (drawn.float() ** powers.view(-1, *[1] * (like.ndim - 1))).to(like.device)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def constant_host_draws() -> Iterator[list[str]]:
    """Have Python's and NumPy's global RNGs give each call, and all of an array, one value.

    Yield a list, which gets the name of each call.
    """
    calls: list[str] = []

    def constant(name: str, draw: Any, make_rng: Any, *arguments: Any, **options: Any) -> Any:
        # An array as an argument gives each value a distribution of its own.
        has_array = any(hasattr(each, "ndim") for each in (*arguments, *options.values()))
        calls.append(name)
        if has_array or len(calls) > _MOST_HOST_DRAWS:
            return draw(*arguments, **options)
        drawn = getattr(make_rng(0), name)(*arguments, **options)
        is_array = isinstance(drawn, numpy.ndarray) and drawn.size
        return numpy.full_like(drawn, drawn.flat[0]) if is_array else drawn

    with ExitStack() as stack:
        # On the CPU, its draws would look like a mask of the user's.
        stack.enter_context(replaced(functional, "dropout", lambda input, *_, **__: input))
        for module, make_rng, names in _HOST_RNGS:
            for name in names.split():
                draw = functools.partial(constant, name, getattr(module, name), make_rng)
                stack.enter_context(replaced(module, name, draw))
        yield calls


@contextmanager
def without_batch_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Have BatchNorm, and any layer like it, use its running statistics."""
    batch_norm = functional.batch_norm

    def on_fixed_statistics(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if running_mean is None:
            running_mean = torch.zeros(input.shape[1], device=input.device)
            running_mean = running_mean.to(input.dtype if weight is None else weight.dtype)
            running_var = running_mean + 1
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)

    parts = itertools.chain.from_iterable(module.modules() for module in modules)
    layers = [each for each in parts if each.training and _keeps_statistics(each)]
    for layer in layers:
        layer.training = False
    try:
        with replaced(functional, "batch_norm", on_fixed_statistics):
            yield
    finally:
        for layer in layers:
            layer.training = True


def _keeps_statistics(layer: nn.Module) -> bool:
    names = (name for name, _ in layer.named_buffers(recurse=False))
    has_statistics = any(name.startswith(("running_", "moving_")) for name in names)
    return has_statistics or "BatchNorm" in type(layer).__name__
