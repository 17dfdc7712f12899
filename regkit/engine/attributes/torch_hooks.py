"""Saves the torch hooks that steps have left on modules, parameters and optimizers."""

import dis
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from regkit.engine.attributes import contents
from regkit.engine.attributes.encoding import Decoder, Encoder, Entry, UnsavableError
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.modules import RegisteredHook, register_like

_ONLY_STORE = {"append", "extend", "update", "setattr", "setdefault", "__setitem__", "log", "print"}


def _shapes_output(hook: Any, options: dict[str, Any]) -> bool:
    """Return whether a torch hook's code may replace an input or an output."""
    if "forward" not in options["method"]:
        return False
    function = contents.function_of(hook)
    code = getattr(function.__call__ if isinstance(function, type) else function, "__code__", None)
    if code is None or code.co_name == "<lambda>":
        return code is None or _ONLY_STORE.isdisjoint(code.co_names)
    pairs = itertools.pairwise(dis.get_instructions(code))
    returned = (step for step, after in pairs if after.opname == "RETURN_VALUE")
    return any((each.opname, each.argval) != ("LOAD_CONST", None) for each in returned)


def _label(path: str, hook: RegisteredHook) -> str:
    return f"{contents.function_of(hook.function).__qualname__} on {path}"


class TorchHooks:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._modules = modules
        self._built = {hook.key: (_label(path, hook), hook) for path, hook in self._all()}
        self._restored: list[tuple[str, RegisteredHook]] = []
        self._left_out: set[int] = set()

    def _all(self) -> Iterator[tuple[str, RegisteredHook]]:
        for path, module in self._modules.items():
            yield from ((path, hook) for hook in contents.torch_hooks_of(module))

    def added(self) -> list[tuple[str, RegisteredHook]]:
        return [(path, hook) for path, hook in self._all() if hook.key not in self._built]

    def shaping_outputs(self, roots: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Yield the label and the function of each added hook that a prediction needs too."""
        for path, hook in self.added():
            is_kept = path.startswith(roots) and hook.key not in self._left_out
            if is_kept and _shapes_output(hook.function, hook.options):
                yield f"(the torch hook {_label(path, hook)})", hook.function

    def entry(self, encoder: Encoder, leave_out: Callable[[Any, str], None]) -> Entry:
        """Return the added and the removed hooks.

        `leave_out` gets the function of a hook that cannot be saved, and the cause. It may raise.
        """
        added = []
        for path, hook in (pair for pair in self.added() if pair[1].key not in self._left_out):
            try:
                function = encoder.encode(hook.function, f"(the torch hook {_label(path, hook)})")
                added.append([path, hook.key, function, hook.options])
            except UnsavableError as error:
                leave_out(contents.function_of(hook.function), error.what)
                self._left_out.add(hook.key)
                hook.table[hook.key] = _refusing_changes(hook.table[hook.key], error.what)
        removed = [label for label, hook in self._built.values() if hook.key not in hook.table]
        return {"added": added, "removed": removed}

    def load(self, entry: Entry, decoder: Decoder) -> None:
        for label, hook in self._built.values():
            if label in entry["removed"]:
                hook.table.pop(hook.key, None)
        before = {hook.key for _, hook in self.added()}
        for path, key, function, options in entry["added"]:
            with suppress(LookupError):  # it belongs to a part that this run does not have
                function = decoder.decode(function)
                if decoder.holds_copy(function) and not _shapes_output(function, options):
                    continue
                handle = register_like(self._modules[path], function, options)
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


def _refusing_changes(hook: Callable[..., Any], what: str) -> Any:
    def watched(*arguments: Any) -> None:
        result = hook(*arguments)
        if result is not None and result is not arguments[-1]:
            raise UserError(
                f"A torch hook changes a value, and a resume would lose it, since {what}. Register "
                "it in the model's constructor, or in each step and remove it afterwards."
            )

    return torch.compiler.disable(watched)
