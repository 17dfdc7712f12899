"""Saves the torch hooks that steps have left on modules and parameters, and restores them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from regkit.engine.attributes import contents
from regkit.engine.attributes.encoding import CannotKeepError, Decoder, Encoder, Entry
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.modules import RegisteredHook, register_like


def _label(path: str, hook: RegisteredHook) -> str:
    return f"{contents.function_of(hook.function).__qualname__} on {path}"


class TorchHooks:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._built = {hook.key: (_label(path, hook), hook) for path, hook in self._all()}
        self._restored: list[tuple[str, RegisteredHook]] = []
        self._left_out: set[int] = set()

    def _all(self) -> Iterator[tuple[str, RegisteredHook]]:
        for path, module in self._modules.items():
            yield from ((path, hook) for hook in contents.torch_hooks_of(module))

    def added(self) -> list[tuple[str, RegisteredHook]]:
        return [(path, hook) for path, hook in self._all() if hook.key not in self._built]

    def entry(self, encoder: Encoder, leave_out: Callable[[Any, str], None]) -> Entry:
        """`leave_out` gets the function of a hook that cannot be kept and the cause, or refuses."""
        added = []
        for path, hook in (pair for pair in self.added() if pair[1].key not in self._left_out):
            try:
                function = encoder.encode(hook.function, f"(the torch hook {_label(path, hook)})")
                added.append([path, hook.key, function, hook.options])
            except CannotKeepError as error:
                leave_out(contents.function_of(hook.function), error.what)
                self._left_out.add(hook.key)
                hook.table[hook.key] = _only_looking(hook.table[hook.key], error.what)
        removed = [label for label, hook in self._built.values() if hook.key not in hook.table]
        return {"added": added, "removed": removed}

    def load(self, entry: Entry, decoder: Decoder) -> None:
        for label, hook in self._built.values():
            if label in entry["removed"]:
                hook.table.pop(hook.key, None)
        before = {hook.key for _, hook in self.added()}
        for path, key, function, options in entry["added"]:
            with suppress(LookupError):  # it belongs to a part that this run does not have
                handle = register_like(self._modules[path], decoder.decode(function), options)
                vars(decoder.handle(key)).update(vars(handle))
        self._restored = [pair for pair in self.added() if pair[1].key not in before]

    def remove_added(self) -> None:
        for _, hook in self.added():
            del hook.table[hook.key]

    def drop_repeated(self) -> None:
        """Remove a restored hook that has been registered again, as behind a global flag."""
        restored = {hook.key for _, hook in self._restored}
        new = {_label(path, hook) for path, hook in self.added() if hook.key not in restored}
        for path, hook in (pair for pair in self._restored if pair[1].key in pair[1].table):
            if _label(path, hook) in new:
                del hook.table[hook.key]


def _only_looking(hook: Callable[..., Any], what: str) -> Any:
    def watched(*arguments: Any) -> None:
        result = hook(*arguments)
        if result is not None and result is not arguments[-1]:
            raise UserError(
                f"A torch hook changes a value, and a resume would lose it, since {what}. Register "
                "it in the model's constructor, or in each step and remove it afterwards."
            )

    return torch.compiler.disable(watched)
