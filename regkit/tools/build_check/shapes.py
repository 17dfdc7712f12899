"""Records the shapes that go into modules and come out of them."""

import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

_DEEPEST, _MOST_ITEMS = 2, 6


def shape_of(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        items, ends = [f"{k}: {shape_of(v)}" for k, v in value.items() if v is not None], "{}"
    elif isinstance(value, list | tuple):
        items, ends = [shape_of(each) for each in value if each is not None], "()"
    else:
        return type(value).__name__
    if len(items) > _MOST_ITEMS:
        items = [*items[:2], f"... {len(items)} in all"]
    return f"{ends[0]}{', '.join(items)}{ends[1]}"


def _first_tensor(value: Any) -> str:
    """Return the first tensor's shape only, since masks, positions and caches add clutter."""
    items = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | list | tuple):
        return next((shape_of(each) for each in items if isinstance(each, Tensor)), "-")
    return shape_of(value)


@dataclasses.dataclass
class Call:
    module: nn.Module
    takes: str
    gives: str | None = None


class Shapes:
    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        """The first call of each module that is near the top."""
        self.is_listing = True
        """Off in the backward pass, where checkpointing calls inner modules from the top."""
        self._latest: dict[int, str] = {}
        self._depth = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ):
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        takes = self._latest[id(module)] = _first_tensor(args)
        if self._depth <= _DEEPEST and self.is_listing:
            self.calls.setdefault(id(module), Call(module, takes))
        self._depth += 1

    def _leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        self._depth -= 1
        call = self.calls.get(id(module))
        # After an exception, torch passes no keyword arguments.
        if call and call.gives is None and len(rest) == 2 and rest[1] is not None:
            call.takes = _first_tensor([*args, *rest[0].values()])
            call.gives = _first_tensor(rest[1])

    def failed_call(self, error: BaseException) -> Call | None:
        """Return the call of the innermost module that was running when `error` was raised."""
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        for owner in reversed(owners):
            if isinstance(owner, nn.Module) and id(owner) in self._latest:
                return Call(owner, self._latest[id(owner)])
        return None
