"""Reads bytecode: what a function does, and which names it assigns or mutates."""

import dis
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType

MUTATED = "[]"
"""Follows the name of a container whose items change, as in `losses[]`."""
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_MUTATING_METHOD = re.compile(
    r"\.((append|extend|pop)(left)?|insert|remove|clear|sort|reverse|add|discard|update"
    r"|setdefault|popitem|move_to_end)"
)
_MUTATING_FUNCTIONS = {"shuffle", "heappush", "heappop", "heappushpop", "insort"}


def instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions, without those that depend on the layout of the source."""
    steps = []
    for step in dis.get_instructions(code):
        if len(joined := re.findall("[A-Z]+_FAST", step.opname)) == 2:
            # Python 3.13 joins two instructions of one line, and keeps the first one's position.
            steps.append(step._replace(opname=joined[0], argval=step.argval[0]))
            steps.append(step._replace(opname=joined[1], argval=step.argval[1], positions=None))
        elif step.opname not in _LAYOUT:
            steps.append(step._replace(opname=step.opname.removesuffix("_BORROW")))
    return steps


def name_in(instruction: dis.Instruction) -> str:
    """Return the variable or the `.attribute` that an instruction loads or stores, if any."""
    if instruction.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR", "DELETE_ATTR"):
        return f".{instruction.argval}"
    if re.search("_(GLOBAL|NAME|DEREF|FAST)", instruction.opname):
        return str(instruction.argval)
    return ""


def assigned_in(codes: Iterable[CodeType]) -> set[str]:
    """Return the globals, nonlocals and `.attributes` that the code assigns or mutates.

    An attribute of `self` comes with its class, as `Meter.total`.
    """
    listed = {code: instructions(code) for code in codes}
    written = {code: set(_written(code, steps)) for code, steps in listed.items()}
    direct = set().union(*written.values())
    for code, steps in listed.items():
        written[code] |= {name + MUTATED for name, to in _aliases(steps) if to + MUTATED in direct}
    found = set().union(*written.values())
    # A function that mutates an argument may mutate any container on a line that calls it.
    mutators = _MUTATING_FUNCTIONS | {
        code.co_qualname.removesuffix(".__init__").rpartition(".")[2]
        for code in listed
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if name != "self" and name + MUTATED in written[code]
    }
    for steps in listed.values():
        names_by_line = defaultdict(set)
        for step in filter(name_in, steps):
            names_by_line[step.positions and step.positions.lineno].add(name_in(step))
        for names in names_by_line.values():
            if any(name.lstrip(".") in mutators for name in names):
                found |= {name + MUTATED for name in names}
    return found


def _written(code: CodeType, steps: list[dis.Instruction]) -> Iterator[str]:
    # `a.b[key]` starts where `a` and `a.b` do, so its container is the last name loaded there.
    last_loaded: dict[object, str] = {}
    for before, step in pairwise(steps):
        name = name_in(step)
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        container = last_loaded.get(start) or last_loaded.get(None, "")
        if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            yield container + MUTATED
        elif step.opname in _ATTRIBUTE_LOADS and _MUTATING_METHOD.fullmatch(name):
            yield (name_in(before) or container) + MUTATED
        elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
            owner = code.co_qualname.split(".")[-2:-1]
            if name_in(before) != "self" or owner in ([], ["<locals>"]):
                yield name
            elif code.co_name not in ("__init__", "__post_init__"):
                yield owner[0] + name  # it changes only that class's instances
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            step.opname == "STORE_DEREF" and name in code.co_freevars
        ):
            yield name
        elif name:
            last_loaded[start] = name


def _aliases(steps: list[dis.Instruction]) -> Iterator[tuple[str, str]]:
    """Yield the two names of each `alias = name` and `self.alias = name`."""
    for load, store in pairwise(step for step in steps if step.argval != "self"):
        if load.opname.startswith("LOAD_") and store.opname.startswith("STORE_") and name_in(store):
            yield name_in(load), name_in(store)
