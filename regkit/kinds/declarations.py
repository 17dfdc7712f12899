"""Reads what each kind declares in contracts.py, and finds a part's members that nearly match."""

import ast
import difflib
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from regkit.kinds import contracts


class Member(NamedTuple):
    declaration: str
    doc: str


@functools.cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef)}


def declared_in(cls: type) -> dict[str, Member]:
    """From the source, since attributes' docstrings and `TYPE_CHECKING` blocks are only there."""
    return dict(_members_in(_classes(cls.__module__)[cls.__name__].body))


def members_of(kind: type) -> dict[str, Member]:
    """The kind's own first."""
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


def near_misses(kind: type, factory: Any) -> dict[str, str]:
    """Each name on a part that regkit ignores, with the member that it probably meant."""
    is_stable = inspect.isclass(factory) or inspect.isfunction(factory)
    return dict(_remembered(kind, factory)) if is_stable else {}


def _near_misses(kind: type, factory: Any) -> dict[str, str]:
    declared, found = members_of(kind), {}
    bases = [base for base in getattr(factory, "__mro__", [factory]) if base is not kind]
    on_class = {name for base in bases for name in vars(base)}
    on_instance = {name for base in bases for name in _set_in_constructor(base)}
    missing = declared.keys() - on_class - on_instance
    for name in sorted((on_class | on_instance) - declared.keys()):
        is_method = inspect.isroutine(getattr(factory, name, None))
        for meant in () if name[0] == "_" else difflib.get_close_matches(name, missing, 1, 0.84):
            signature = declared[meant].declaration
            # A single word is close to many that are meant as they are: encoder, label, length.
            overlaps = name in meant or meant in name
            is_other_word = "_" not in meant and (name in on_instance or overlaps)
            is_other_word |= _differ_as_words(name, meant)
            if not is_other_word and (
                not is_method or "def " in signature or "Callable" in signature
            ):
                found[name] = meant
    if "collate_fn" in on_class | on_instance and "collate" in missing:
        found["collate_fn"] = "collate"
    return found


def _differ_as_words(name: str, meant: str) -> bool:
    """A plural, or another short word as in `get_epoch` and `log_metrics`, is no slip."""
    pairs = itertools.zip_longest(name.split("_"), meant.split("_"), fillvalue="")
    is_short = (
        a != b and 0 < len(a) <= 3 and 0 < len(b) <= 3 and sorted(a) != sorted(b) for a, b in pairs
    )
    return name == f"{meant}s" or any(is_short)


_remembered: Any = functools.lru_cache(maxsize=1024)(_near_misses)  # for a sweep's many points


def _set_in_constructor(cls: Any) -> Iterator[str]:
    """A check builds nothing, so this reads the bytecode."""
    for name in ("__init__", "__post_init__"):
        if inspect.isfunction(method := vars(cls).get(name)):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")
