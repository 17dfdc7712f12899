"""Makes an optimizer over a model's trainable parameters, in groups."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from regkit.kinds.selection import ParameterGroup
from regkit.registry.errors import UserError
from regkit.weights.shards import is_dtensor


def make_optimizer(
    factory: functools.partial[Any], rules: Sequence[ParameterGroup], target: Any
) -> torch.optim.Optimizer:
    """Build the optimizer on `target`, which is a module or whatever torch's optimizers take."""
    if isinstance(target, nn.Module):
        parameters = _grouped(target, rules)
    elif rules:
        raise UserError("`groups` matches names, so pass the optimizer a module, not parameters.")
    else:
        parameters = list(target)
    fuses = _can_fuse(factory, parameters, target)
    optimizer = factory(parameters, **({"fused": True} if fuses else {}))
    if fuses and factory.func is torch.optim.SGD:
        # The kernel wants all of these or none, and a parameter may go unused in the first step.
        for group in optimizer.param_groups:
            for parameter in group["params"] if group["momentum"] else ():
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    if not hasattr(optimizer, "param_groups"):
        raise UserError(f"The optimizer is a {type(optimizer).__name__}, with no param_groups.")
    return optimizer  # type: ignore[no-any-return]


def _grouped(model: nn.Module, rules: Sequence[ParameterGroup]) -> list[Any]:
    """Return the trainable parameters, in groups if there are rules.

    A parameter gets the options of every rule that matches it, and the last rule wins a conflict.
    """
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise UserError("The model has no trainable parameters, so there is nothing to optimize.")
    if not rules:
        return trainable
    matched = []
    for position, rule in enumerate(rules):
        try:
            matched.append(set(map(id, rule.parameters(model).values())))
        except UserError as error:
            raise UserError(f"The optimizer's groups.{position}: {error}") from None
    groups: dict[tuple[int, ...], list[nn.Parameter]] = {}
    for parameter in trainable:
        which = tuple(i for i, ids in enumerate(matched) if id(parameter) in ids)
        groups.setdefault(which, []).append(parameter)
    return [
        {"params": groups[which]} | {n: v for i in which for n, v in rules[i].options.items()}
        for which in sorted(groups)
    ]


def _can_fuse(factory: functools.partial[Any], parameters: list[Any], target: Any) -> bool:
    """Return whether the fused kernel applies, which is much faster and not torch's default."""
    if any(factory.keywords.get(name) is not None for name in ("fused", "foreach")):
        return False
    if factory.func is torch.optim.SGD:
        options = [factory.keywords, *(each for each in parameters if isinstance(each, dict))]
        if not isinstance(target, nn.Module) or any(each.get("dampening") for each in options):
            return False
        is_sparse = any(getattr(module, "sparse", False) for module in target.modules())
        if is_sparse or any(map(is_dtensor, target.parameters())):
            return False
    elif factory.func not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    groups = (each["params"] if isinstance(each, dict) else [each] for each in parameters)
    return not factory.keywords.get("differentiable") and all(
        isinstance(p, nn.Parameter)
        and p.is_floating_point()
        and p.device.type in ("cpu", "cuda")
        and not nn.parameter.is_lazy(p)
        and p.is_contiguous()
        for group in groups
        for p in (group if isinstance(group, list) else [None])
    )
