"""Init schemes that fill tensors in place, so that tied weights stay tied."""

import itertools
import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from regkit import InitScheme, Selection, UserError, suggest
from regkit.weights import assign, is_sharded, is_superseded, shape_of, whole

Nonlinearity = Literal["relu", "leaky_relu", "linear", "tanh", "sigmoid", "selu"]
_NORM = re.compile(r".*Norm(ali[sz]ation)?(\d[dD])?")
_LAST_PART = re.compile(r"\.?(parametrizations\.\w+\.)?[^.]+$")
_WEIGHT_NORM = ("weight_v", "weight_g"), (".original1", ".original0")
_TORCH_LAYERS = {f"torch.nn.modules.{name}" for name in ("linear", "conv", "sparse", "rnn")}


def _is_norm(module: nn.Module) -> bool:
    """Return whether a module is a norm layer, going by its class's name or by a gain of ones."""
    classes = type(module).__mro__
    if any(each.__module__ in _TORCH_LAYERS for each in classes):
        return False
    if any(_NORM.fullmatch(each.__name__) for each in classes):
        return True
    own = list(module.parameters(recurse=False))
    is_elementwise = len(set(map(shape_of, own))) == 1 and len(shape_of(own[0])) > 1
    return is_elementwise and any(map(_is_all_ones, own))


def _is_all_ones(parameter: Tensor) -> bool:
    has_values = not (is_superseded() or parameter.is_meta)
    return has_values and bool(whole(parameter).eq(1).all())


def _match_magnitudes(parameters: Mapping[str, Tensor], filled: Collection[str]) -> None:
    """Make each weight under `weight_norm` equal its direction, which has just been filled."""
    for name, (direction, magnitude) in itertools.product(filled, _WEIGHT_NORM):
        other = parameters.get(name.removesuffix(direction) + magnitude)
        if name.endswith(direction) and other is not None:
            squares = whole(parameters[name]).square()
            assign(other, squares.sum_to_size(shape_of(other)).sqrt())


def _has_matrix(parameters: Mapping[str, Tensor]) -> bool:
    return any(len(shape_of(each)) > 1 for each in parameters.values())


@dataclass(kw_only=True)
class Fill:
    """Fills the matrices and sets their biases to `bias`.

    Norm layers and frozen parameters stay as they are, and an embedding's padding row is zero.
    Where a rule selects no matrix, it fills what was selected.
    """

    bias: float | None = 0.0

    def fill(self, tensor: Tensor) -> object:
        raise NotImplementedError

    def apply(self, model: nn.Module) -> None:
        self.apply_within(model)

    def apply_to(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """Fill these parameters, whichever layers they belong to."""
        return self._fill_all(parameters, not _has_matrix(parameters), {})

    def apply_within(
        self,
        model: nn.Module,
        selected: Mapping[str, Tensor] | None = None,
        named: Collection[str] = (),
    ) -> list[str]:
        """Fill the model or a selection. `named` has the names to fill even if they are frozen."""
        modules = dict(model.named_modules(remove_duplicate=False))
        norms = {name for name, module in modules.items() if _is_norm(module)}
        parameters = dict(selected or model.named_parameters(remove_duplicate=False))
        is_partly_trained = any(each.requires_grad for each in parameters.values())
        others = {n: p for n, p in parameters.items() if n.rpartition(".")[0] not in norms}
        has_matrix = _has_matrix(others)
        if has_matrix or not selected:
            parameters = others
        if is_partly_trained:
            parameters = {
                name: each
                for name, each in parameters.items()
                if each.requires_grad or name in named or name.rpartition(".")[0] in named
            }
        padding = {
            id(module.weight): module.padding_idx
            for module in modules.values()
            if isinstance(getattr(module, "padding_idx", None), int) and hasattr(module, "weight")
        }
        return self._fill_all(parameters, not has_matrix, padding)

    @torch.no_grad()
    def _fill_all(
        self, parameters: Mapping[str, Tensor], fills_vectors: bool, padding: Mapping[int, Any]
    ) -> list[str]:
        """Fill the parameters, and return the names of those that were set."""
        owners = {_LAST_PART.sub("", n) for n, p in parameters.items() if len(shape_of(p)) > 1}
        done: dict[int, str] = {}
        for name, parameter in parameters.items():
            owner, _, leaf = name.rpartition(".")
            if id(parameter) in done:
                continue
            values = whole(parameter) if is_sharded(parameter) else parameter
            if values.ndim > 1 or fills_vectors:
                try:
                    self.fill(values)
                except ValueError as error:
                    shape = list(values.shape)
                    raise UserError(
                        f"{self} cannot fill {name}, of shape {shape}: {error}"
                    ) from None
                if id(parameter) in padding:  # it gets no gradient, so it would stay random
                    values[padding[id(parameter)]] = 0
            elif "bias" in leaf and owner in owners and self.bias is not None:
                values.fill_(self.bias)
            else:
                continue
            if values is not parameter:
                assign(parameter, values)
            done[id(parameter)] = name
        _match_magnitudes(parameters, done.values())
        return list(done.values())


@dataclass
class Constant(Fill):
    """Weights of one value."""

    value: float = 0.0

    def fill(self, tensor: Tensor) -> object:
        return tensor.fill_(self.value)


@dataclass
class Uniform(Fill):
    """Weights drawn evenly between `low` and `high`."""

    low: float = -0.05
    high: float = 0.05

    @staticmethod
    def check_arguments(low: float, high: float) -> None:
        if not low <= high:
            raise ValueError(f"low, {low}, is above high, {high}.")

    def fill(self, tensor: Tensor) -> object:
        return tensor.uniform_(self.low, self.high)


@dataclass
class Normal(Fill):
    """Normally distributed weights."""

    mean: float = 0.0
    std: NonNegativeFloat = 0.02

    def fill(self, tensor: Tensor) -> object:
        return tensor.normal_(self.mean, self.std)


@dataclass
class TruncatedNormal(Fill):
    """Normally distributed weights within `cutoff` standard deviations of the mean."""

    mean: float = 0.0
    std: PositiveFloat = 0.02
    cutoff: PositiveFloat = 2.0

    def fill(self, tensor: Tensor) -> object:
        reach = self.cutoff * self.std
        ends = self.mean - reach, self.mean + reach
        return nn.init.trunc_normal_(tensor, self.mean, self.std, *ends)


@dataclass
class XavierUniform(Fill):
    """Uniform, with a variance of 2 / (fan in + fan out)."""

    gain: NonNegativeFloat = 1.0

    def fill(self, tensor: Tensor) -> object:
        return nn.init.xavier_uniform_(tensor, self.gain)


class XavierNormal(XavierUniform):
    """Normal, with a variance of 2 / (fan in + fan out)."""

    def fill(self, tensor: Tensor) -> object:
        return nn.init.xavier_normal_(tensor, self.gain)


@dataclass
class KaimingUniform(Fill):
    """Uniform, scaled by the fan and by the gain of the nonlinearity."""

    nonlinearity: Nonlinearity = "relu"
    mode: Literal["fan_in", "fan_out"] = "fan_in"
    negative_slope: float = 0.0

    def fill(self, tensor: Tensor) -> object:
        return nn.init.kaiming_uniform_(tensor, self.negative_slope, self.mode, self.nonlinearity)


class KaimingNormal(KaimingUniform):
    """Normal, scaled by the fan and by the gain of the nonlinearity."""

    def fill(self, tensor: Tensor) -> object:
        return nn.init.kaiming_normal_(tensor, self.negative_slope, self.mode, self.nonlinearity)


@dataclass
class Orthogonal(Fill):
    """Orthonormal rows or columns, times `gain`."""

    gain: float = 1.0

    def fill(self, tensor: Tensor) -> object:
        return nn.init.orthogonal_(tensor, self.gain)


@dataclass
class GPT2:
    """Normal weights; the N projections into the residual stream get std / sqrt(N).

    `residual` holds name patterns for those; by default, the names that are in common use.
    """

    std: NonNegativeFloat = 0.02
    residual: str | list[str] | None = None

    def apply(self, model: nn.Module) -> None:
        Normal(std=self.std).apply(model)
        usual = ("out_proj", "down_proj", "c_proj", "o_proj", "linear2", "fc2")
        if self.residual:
            named = Selection(self.residual).parameters(model)
        else:
            named = {
                n: p for n, p in model.named_parameters() if set(n.split(".")[-2:-1]) & set(usual)
            }
        projections = {name: parameter for name, parameter in named.items() if parameter.ndim > 1}
        if not projections:
            raise UserError(
                f"The init scheme 'gpt2' finds no layer named {', '.join(usual)}. "
                "Set residual to patterns for the layers that write into the residual stream."
            )
        scaled = Normal(std=self.std / math.sqrt(len(projections)))
        is_trained = any(each.requires_grad for each in projections.values())
        if is_trained or not any(each.requires_grad for each in model.parameters()):
            scaled.apply_within(model, projections)


_log = logging.getLogger(__name__)


class Rule(Selection):
    def __init__(
        self,
        scheme: InitScheme,
        match: str | list[str] | None = None,
        type: str | list[str] | None = None,
    ) -> None:
        super().__init__(match, type)
        self.scheme: Any = scheme

    def apply(self, model: nn.Module) -> list[str]:
        """Apply the scheme to the selection, and return the names of what it set."""
        if isinstance(self.scheme, Fill):
            return self.scheme.apply_within(model, self.parameters(model), self.match)
        if hasattr(self.scheme, "apply_to"):
            return list(self.scheme.apply_to(self.parameters(model)))
        modules = dict(self.modules(model))
        if not modules:
            names = [name for name, _ in model.named_modules() if name]
            raise UserError(f"It matches no module. {suggest(''.join(self.match[:1]), names)}")
        outermost = [n for n in modules if not any(n.startswith(f"{other}.") for other in modules)]
        for name in [""] if "" in modules else outermost:
            replacement = self.scheme.apply(modules[name])
            if replacement is not None and replacement is not modules[name]:
                if not name:
                    raise UserError("It would replace the whole model. List it under init instead.")
                model.set_submodule(name, replacement)
        return outermost


class Rules:
    """Applies each `{match, type, scheme}` in order, so a later rule wins.

    `match` is a glob for parameter or module names, and `type` a module's class name. A rule that
    matches nothing is an error. What no rule matches keeps the model's own init.
    """

    def __init__(self, rules: Annotated[list[Rule], Field(min_length=1)]) -> None:
        self.rules = rules

    def apply(self, model: nn.Module) -> None:
        for number, rule in enumerate(self.rules, start=1):
            label = f"Init rule {number} ({rule})"
            try:
                names = rule.apply(model)
            except UserError as error:
                raise UserError(f"{label}: {error}") from None
            done = f"{label}: {type(rule.scheme).__name__} set"
            more = f" and {len(names) - 6} more" if len(names) > 6 else ""
            _log.info(f"{done} {', '.join(names[:6])}{more}")
            if more:
                _log.info(f"{done} {', '.join(names[6:])}", extra={"file_only": True})
