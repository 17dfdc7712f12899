"""Finds what a part holds in its attributes: a teacher, a transform, a metric."""

import functools
import io
import logging
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from regkit.registry.errors import is_library_file
from regkit.runtime.torch_private.modules import registered_members

LONGEST_CONTAINER = 256  # anything longer is data
_SCALARS = frozenset({bool, int, float, complex, str, bytes})
_LEAVES = (Tensor, type, ModuleType, logging.Logger, threading.Thread)
_LOCKS = type(threading.Lock()), type(threading.RLock())
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, logging.Logger, *_LOCKS)
_FIXED_SLOTS = {CellType: ["cell_contents"], MethodType: ["__self__", "__func__"]}
_MODULE_INTERNALS = {*vars(nn.Module()), "_trained_names", "_compiled_call_impl"}
_is_library_file = functools.cache(is_library_file)


def members(owner: Any) -> dict[Any, Any]:
    """Return a container's items, or an object's attributes, by key, index or name."""
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, list | tuple | deque):
        return dict(enumerate(owner))
    return attributes_of(owner)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return an object's own attributes, a module's parts, or the cells of a user's closure."""
    if isinstance(owner, FunctionType):
        cells = owner.__closure__ if is_users_code(owner) else None
        return dict(zip(owner.__code__.co_freevars, cells or (), strict=False))
    if isinstance(owner, functools.partial):
        return {"func": owner.func, "args": owner.args, "keywords": owner.keywords}
    found = {}
    kind: type = type(owner)
    for name in _slots_of(kind):
        with suppress(AttributeError, ValueError):  # it is not set
            found[name] = object.__getattribute__(owner, name)
    with suppress(AttributeError):
        found |= object.__getattribute__(owner, "__dict__")
    if isinstance(owner, nn.Module):
        found = {name: each for name, each in found.items() if name not in _MODULE_INTERNALS}
        found |= registered_members(owner)
    return found


@functools.cache
def _slots_of(kind: type) -> list[str]:
    if kind in _FIXED_SLOTS:
        return _FIXED_SLOTS[kind]
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, each in vars(base).items()
        if isinstance(each, MemberDescriptorType)
    ]


def walk(
    roots: Mapping[str, Any],
    enters: Callable[[Any], bool] = lambda _: True,
    longest: float = LONGEST_CONTAINER,
    members_of: Callable[[Any], Mapping[Any, Any]] = members,
) -> Iterator[tuple[str, Any]]:
    """Yield each object that the roots hold at any depth, once, with its shortest path.

    Numbers and text are left out. The walk looks inside an object only if `enters` agrees, and
    never inside a tensor, a class, a logger, a thread or over `longest` items of data.
    """
    seen: dict[int, Any] = {}
    for root in roots.items():
        queue = deque([root])
        while queue:
            path, each = queue.popleft()
            if is_scalar(each) or id(each) in seen:
                continue
            seen[id(each)] = each
            yield path, each
            is_long = isinstance(each, dict | list | tuple | deque) and len(each) > longest
            is_long = is_long and not (isinstance(each, list) and isinstance(each[0], nn.Module))
            if not (is_long or isinstance(each, _LEAVES)) and enters(each):
                queue += [
                    (f"{path}.{key if _is_name(key) else position}", value)
                    for position, (key, value) in enumerate(list(members_of(each).items()))
                    if not is_scalar(value)
                ]


def _is_name(key: Any) -> bool:
    """Return whether a key is the same in another process. A huge int may be an `id`."""
    return is_scalar(key) and not (type(key) is int and key > 2**40)


def names_used_by(code: CodeType) -> Iterator[str]:
    """Yield the globals and attributes that this code names, also in its nested functions."""
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_used_by(inner) if isinstance(inner, CodeType) else ()


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in _SCALARS


def is_users_code(code: Any) -> bool:
    """Return whether a class or a function is the user's own, and not a library's."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    return not _is_library_file(file) if file else code.__module__ == "__main__"


def is_regkit_object(value: Any) -> bool:
    """Return whether an object is a built-in part or the engine's, which save their own state."""
    is_plain = isinstance(value, nn.Module) or is_dataclass(value)
    return is_from(type(value), "regkit.") and not is_plain


def is_from(code: Any, *packages: str) -> bool:
    """Return whether a class or a function is defined in one of these packages."""
    # A plugin's module has a name inside regkit.
    return str(code.__module__).startswith(packages) and not is_users_code(code)


def holds_os_resource(value: Any, cleared: dict[int, Any]) -> bool:
    """Return whether it is a file, a lock or a thread, or a library's object that holds one.

    A progress bar or a writer is such an object. `cleared` collects those that are not.
    """
    if isinstance(value, _RESOURCES):
        return True
    is_plain = isinstance(value, dict | list | tuple | deque | nn.Module | torch.optim.Optimizer)
    if is_plain or id(value) in cleared or is_users_code(type(value)):
        return False
    if type(value).__module__ in ("builtins", "types", "argparse", "functools"):
        return False
    held = [each for _, each in walk({"": value}, lambda each: not isinstance(each, nn.Module))]
    if any(issubclass(type(each), _RESOURCES) for each in held):
        return True
    cleared |= {id(each): each for each in held}
    return False


def holdings_of(
    path: str, part: Any, closed: Collection[Any] = (), enters_modules: bool = True
) -> dict[str, Any]:
    """Return a task or a hook and all that it holds, by path, without looking into `closed`."""
    closed_ids, cleared = set(map(id, closed)), dict[int, Any]()

    def enters(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return enters_modules
        if value is part:
            return hasattr(part, "__dict__") or not is_regkit_object(part)
        return not (
            id(value) in closed_ids or is_regkit_object(value) or holds_os_resource(value, cleared)
        )

    return dict(walk({path: part}, enters))


def modules_held_by(path: str, part: Any) -> dict[str, nn.Module]:
    """Return the outermost modules, by path."""
    held = holdings_of(path, part, enters_modules=False)
    return {name: each for name, each in held.items() if isinstance(each, nn.Module)}


def parameters_of(optimizers: Sequence[Any]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def has_methods(part: Any, *names: str) -> bool:
    return all(callable(getattr(type(part), name, None)) for name in names)


def is_metric(part: Any) -> bool:
    return has_methods(part, "compute", "reset")
