"""Reads what each kind declares in contracts.py, and finds a part's members that nearly match."""

import ast
import difflib
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any, NamedTuple

from regkit.kinds import contracts
from regkit.kinds.rules import HOOK_METHODS
from regkit.registry import files
from regkit.registry.sources import is_installed


class Member(NamedTuple):
    declaration: str
    doc: str


@functools.cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef)}


def declared_in(cls: type) -> dict[str, Member]:
    """Return a class's members from its source, which alone has attribute docs and type stubs."""
    return dict(_members_in(_classes(cls.__module__)[cls.__name__].body))


def members_of(kind: type) -> dict[str, Member]:
    """Return the members that a kind declares, with its own before the inherited ones."""
    bases = [base for base in kind.__mro__ if base.__module__ == contracts.__name__]
    bases.sort(key=lambda base: base is contracts.Kind)
    members = (pair for base in bases for pair in declared_in(base).items())
    return {name: member for name, member in members if name != "_registry_entries"}


def _members_in(body: list[ast.stmt]) -> Iterator[tuple[str, Member]]:
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.If):
            yield from _members_in(node.body)
        elif isinstance(node, ast.FunctionDef):
            arguments = ast.unparse(node.args).removesuffix(", /")
            returns = ast.unparse(node.returns) if node.returns else ""
            declaration = f"def {node.name}({arguments}) -> {returns}"
            static = "@staticmethod " * bool(node.decorator_list)
            yield node.name, Member(static + declaration, ast.get_docstring(node) or "")
        elif isinstance(node, ast.AnnAssign):
            doc = ast.literal_eval(following.value) if isinstance(following, ast.Expr) else ""
            yield ast.unparse(node.target), Member(ast.unparse(node), doc)


def misspellings(kind: type, factory: Any, read: Collection[str] = ()) -> Iterator[str]:
    """Yield a refusal for each near miss. `read` has names that the other parts' code uses."""
    for name, meant in near_misses(kind, factory).items():
        # A name that the code reads is intended, unless it is almost surely meant for regkit.
        if name in read and meant != "whole_batch" and name != "collate_fn":
            continue
        fix = f"Did you mean '{meant}'?" if meant else f"It calls {', '.join(HOOK_METHODS)}."
        yield (
            f"regkit ignores '{name}' on {factory.__name__}. {fix} "
            f"If it is not for regkit, name it '_{name}'."
        )


def near_misses(kind: type, factory: Any) -> dict[str, str]:
    """Return each name on a part that regkit ignores, with the member that it probably meant."""
    is_stable = inspect.isclass(factory) or inspect.isfunction(factory)
    return dict(_cached_near_misses(kind, factory)) if is_stable else {}


def _near_misses(kind: type, factory: Any) -> dict[str, str]:
    declared, found = members_of(kind), {}
    defined: set[str] = set()
    for base in _bases(factory):
        on_instance = set(_set_in_constructor(base))
        own = vars(base).keys() | on_instance
        defined |= own if base is not kind else set()
        if _is_library(base):
            continue
        for name in sorted(name for name in own - declared.keys() if name[0] != "_"):
            is_method = inspect.isroutine(getattr(factory, name, None))
            missing = declared.keys() - defined
            for meant in difflib.get_close_matches(name.lower(), missing, 1, 0.84):
                signature = declared[meant].declaration
                # A single word is close to many that are meant as they are: encoder, label, length.
                overlaps = name.lower() in meant or meant in name.lower()
                is_other_word = "_" not in meant and (name in on_instance or overlaps)
                is_other_word |= _differ_as_words(name.lower(), meant)
                is_other_word |= name in on_instance and "def " in signature  # as in id_column
                if not is_other_word and (
                    not is_method or "def " in signature or "Callable" in signature
                ):
                    found[name] = meant
            if is_method and "around_step" in declared and _is_uncalled_callback(name, factory):
                found.setdefault(name, "")
    if "collate_fn" in defined and "collate" in declared.keys() - defined:
        found["collate_fn"] = "collate"
    return found


def _bases(factory: Any) -> tuple[Any, ...]:
    return getattr(factory, "__mro__", (factory,))


def _is_library(definition: Any) -> bool:
    module = str(definition.__module__)
    is_users = module == "__main__" or module.startswith(f"{files.__name__}.")
    return not is_users and is_installed(module.partition(".")[0])


def _is_uncalled_callback(name: str, hook: Any) -> bool:
    """Return whether a hook's method is named like a callback, such as `after_step`."""
    prefix = name.partition("_")[0] + "_"
    # The prefix alone is in the code of a hook that calls `getattr(self, f"on_{event}")`.
    is_called = not {name, prefix}.isdisjoint(names_read_by(hook))
    return prefix in ("around_", "before_", "after_", "on_") and not is_called


def names_read_by(factory: Any) -> frozenset[str]:
    """Return the attribute names and the strings that the user's class or function uses."""
    is_stable = inspect.isclass(factory) or inspect.isfunction(factory)
    return _names_read_by(factory) if is_stable else frozenset()


@functools.lru_cache(maxsize=1024)
def _names_read_by(factory: Any) -> frozenset[str]:
    names: set[str] = set()
    waiting, seen = [factory], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, property | staticmethod | classmethod):
            waiting.append(each.fget if isinstance(each, property) else each.__func__)
        elif isinstance(each, functools.cached_property | functools.partialmethod):
            waiting.append(each.func)
        elif inspect.isclass(each) and not _is_library(each):
            waiting += [*each.__bases__, *vars(each).values()]
        elif inspect.isfunction(each) and (each is factory or not _is_library(each)):
            function = inspect.unwrap(each)
            for step in _instructions(getattr(function, "__code__", each.__code__)):
                if step.opname == "LOAD_GLOBAL":
                    waiting.append(getattr(function, "__globals__", {}).get(step.argval))
                elif step.opname.startswith("LOAD_") and "FAST" not in step.opname:
                    values = step.argval if isinstance(step.argval, tuple) else [step.argval]
                    names.update(value for value in values if isinstance(value, str))
    return frozenset(names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _differ_as_words(name: str, meant: str) -> bool:
    """Return whether `name` is no typo, but a plural or has another short word, as `get_epoch`."""
    pairs = itertools.zip_longest(name.split("_"), meant.split("_"), fillvalue="")
    is_short = (
        a != b and 0 < len(a) <= 3 and 0 < len(b) <= 3 and sorted(a) != sorted(b) for a, b in pairs
    )
    return name == f"{meant}s" or any(is_short)


_cached_near_misses: Any = functools.lru_cache(maxsize=1024)(
    _near_misses
)  # for a sweep's many points


def _set_in_constructor(cls: Any) -> Iterator[str]:
    """Yield the attributes that the constructor sets, from bytecode, as a check builds nothing."""
    for name in ("__init__", "__post_init__"):
        if inspect.isfunction(method := vars(cls).get(name)):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")
