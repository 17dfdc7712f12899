"""Lets a checkpoint move between DeepSpeed and any other strategy or number of processes."""

import functools
from typing import Any

import torch
from torch import Tensor

from regkit.weights import shards

_SCALARS = {"step", "mu_product", "eta", "mu"}


class PortableOptimizer:
    """The optimizer's state by parameter, as torch would have it without ZeRO."""

    def __init__(self, inner: Any, groups: list[list[Any]], zero: Any, utils: Any) -> None:
        self.inner, self.groups, self.zero, self.utils = inner, groups, zero, utils
        self.step, self.parameters = inner.step, [p for group in groups for p in group]
        self.is_stage_3 = hasattr(zero, "sub_group_to_group_id")

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    def _flat(self) -> list[tuple[int, Tensor]]:
        """What the optimizer really updates, each with the number of its group."""
        if not self.is_stage_3:
            return list(enumerate(self.zero.single_partition_of_fp32_groups))
        return [
            (self.zero.sub_group_to_group_id[n], flat)
            for n, flat in enumerate(self.zero.fp32_partitioned_groups_flat)
        ]

    def _link(self) -> None:
        """DeepSpeed does this once, when only the first group has any state."""
        if not self.is_stage_3:
            self.zero._hp_optimizer_states_linked = False
            self.zero._lazy_init_hp_params_optimizer_state()

    def state_dict(self) -> dict[str, Any]:
        self._link()
        samples = {number: self.inner.state.get(flat, {}) for number, flat in self._flat()}
        state, groups = {}, []
        for number, (options, members) in enumerate(
            zip(self.param_groups, self.groups, strict=True)
        ):
            first = sum(map(len, self.groups[:number]))
            groups.append(options | {"params": list(range(first, first + len(members)))})
            for index, parameter in enumerate(members if samples[number] else (), start=first):
                fetch = functools.partial(self.utils.safe_get_full_optimizer_state, parameter)
                state[index] = {
                    key: shards.Remote(
                        shards.shape_of(parameter), torch.float32, functools.partial(fetch, key)
                    )
                    if getattr(value, "ndim", 0)
                    else value
                    for key, value in samples[number].items()
                }
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        samples: list[dict[str, Any]] = []
        for options, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            options.update({name: value for name, value in theirs.items() if name != "params"})
            samples.append(
                next((saved["state"][i] for i in theirs["params"] if i in saved["state"]), {})
            )
        for number, flat in self._flat():
            self.inner.state[flat] = {
                key: torch.zeros_like(flat)
                if key not in _SCALARS
                else value.to(
                    flat.device if self.param_groups[number].get("fused") else "cpu", copy=True
                )
                for key, value in samples[number].items()
            }
        self._link()
        for index, state in saved["state"].items():
            parameter = self.parameters[index]
            for key in state.keys() - _SCALARS:
                if self.is_stage_3:
                    self.utils.safe_set_local_optimizer_state(
                        parameter, shards.zero3_part(parameter, state[key]), key
                    )
                else:
                    self.utils.safe_set_full_optimizer_state(parameter, state[key], key)
