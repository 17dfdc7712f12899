"""Loads the state of checkpoints that version 0.2.0 and earlier wrote."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine.attributes import contents
from regkit.engine.holdings import members
from regkit.engine.modes import set_modes
from regkit.registry.errors import UserError

IMPLICIT = "(implicit)"
"""The part that had the changes to modules and optimizers, by paths such as `task.teacher`."""


def load_plain_value(part: Any, saved: Any) -> bool:
    """Load a tensor, a generator or a container in place. Return False if `saved` does not fit."""
    if contents.items_of(part) is not None and not isinstance(part, tuple):
        if (items := contents.items_of(saved)) is not None:
            contents.set_items(part, items)
        return items is not None
    is_array = isinstance(saved, Tensor | numpy.ndarray)
    if fits := is_array and contents.form_of(part) in ("", contents.form_of(saved)):
        contents.set_data(part, saved)
    return fits


def _find(roots: Mapping[str, Any], path: str) -> Any:
    name = max((name for name in roots if f"{path}.".startswith(f"{name}.")), key=len, default="")
    found = roots[name]
    for key in filter(None, path[len(name) :].split(".")):
        found = {str(name): each for name, each in members(found).items()}[key]
    return found


@torch.no_grad()
def load_implicit(states: Mapping[str, Any], roots: Mapping[str, Any]) -> None:
    """Paths that this run lacks, such as a hook's in a prediction, are passed over."""
    for path, state in states.items():
        with suppress(KeyError):
            if "copy_of" in state:
                holder, _, name = path.rpartition(".")
                original = _find(roots, ".".join(state["copy_of"]))
                setattr(_find(roots, holder), name, copy.deepcopy(original))
            _load_changes(path, _find(roots, path), state)


def _load_changes(path: str, root: Any, state: Mapping[str, Any]) -> None:
    if isinstance(root, nn.Module):
        weights = dict([*root.named_parameters(), *root.named_buffers()])
        for name, saved in state.get("weights", {}).items():
            if name not in weights or weights[name].shape != saved.shape:
                raise UserError(
                    f"The checkpoint has a changed {path}.{name}, which no longer fits it."
                )
            contents.set_data(weights[name], saved)
        flags = state.get("flags", {})
        for name, parameter in root.named_parameters():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))
        set_modes([(part, flags.get(name, part.training)) for name, part in root.named_modules()])
    for inner, attributes in state.get("attributes", {}).items():
        with suppress(KeyError):
            owner = _find({"root": root}, f"root.{inner}")
            for name, value in attributes.items():
                is_in_place = (inner, name) in state.get("in_place", ())
                if not (is_in_place and load_plain_value(getattr(owner, name), value)):
                    setattr(owner, name, value)
