"""Lets a checkpoint move between DeepSpeed and any other strategy or number of processes."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from regkit.weights import shards

_SCALARS = {"step", "mu_product", "eta", "mu"}
"""torch's own, which their shape does not tell from the state of a parameter with no dimension."""


def _is_per_element(key: str, value: Any, parameter: Any) -> bool:
    is_like = isinstance(value, Tensor) and value.shape == shards.shape_of(parameter)
    return is_like and key not in _SCALARS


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
        flats = dict(self._flat())
        samples = {number: self.inner.state.get(flat, {}) for number, flat in flats.items()}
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
                    if _is_per_element(key, value, flats[number])
                    else value
                    for key, value in samples[number].items()
                }
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        samples: list[dict[str, Any]] = []
        spread: set[str] = set()
        for options, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            options.update({name: value for name, value in theirs.items() if name != "params"})
            held = [index for index in theirs["params"] if index in saved["state"]]
            largest = max(held, key=lambda i: shards.size_of(self.parameters[i]), default=-1)
            samples.append(sample := saved["state"].get(largest, {}))
            spread |= {
                k for k, v in sample.items() if _is_per_element(k, v, self.parameters[largest])
            }
        for number, flat in self._flat():
            device = flat.device if self.param_groups[number].get("fused") else "cpu"
            state = self.inner.state[flat] = {}
            for key, value in samples[number].items():
                if key in spread:
                    state[key] = torch.zeros_like(flat)
                elif isinstance(value, Tensor):
                    state[key] = value.to(device, copy=True)
                else:
                    state[key] = copy.deepcopy(value)
        self._link()
        for index, state in saved["state"].items():
            parameter = self.parameters[index]
            for key in sorted(state.keys() & spread):
                if self.is_stage_3:
                    self.utils.safe_set_local_optimizer_state(
                        parameter, shards.zero3_part(parameter, state[key]), key
                    )
                else:
                    self.utils.safe_set_full_optimizer_state(parameter, state[key], key)
