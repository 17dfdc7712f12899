"""Keeps the table of registered names, and undoes registrations."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from regkit.registry.errors import NameClashError
from regkit.registry.names import lookup_key


@dataclass(frozen=True)
class Site:
    """Where a registration was made."""

    code: CodeType
    line: int
    module: str
    """The module whose import was running."""
    module_file: str | None

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"


@dataclass(frozen=True)
class Lazy:
    """Stands in for a value until it is first looked up."""

    reference: str


@dataclass(eq=False)
class Entry:
    kind: type
    name: str
    aliases: tuple[str, ...]
    value: Any
    site: Site
    override: bool
    loaded_by_regkit: bool = False
    is_built_in: bool = False
    """Any other registration of its name overrides it."""
    replaces_built_in: bool = False
    replaced: dict[str, "Entry"] = field(default_factory=dict)

    def repeats(self, other: "Entry") -> bool:
        """Return whether this is the same definition again, as after a re-import or cell re-run."""
        if self.value is other.value or (
            isinstance(self.value, Lazy) and self.value == other.value
        ):
            return True
        mine, theirs = self.site, other.site
        if mine.code is theirs.code and mine.line != theirs.line:
            return False
        if getattr(self.value, "__qualname__", "") != getattr(other.value, "__qualname__", ""):
            return False
        if mine.code.co_filename == theirs.code.co_filename:
            return mine.line == theirs.line or hasattr(self.value, "__qualname__")
        # Each run of a notebook cell has a new file name.
        return mine.module == theirs.module == "__main__"


IMPORTED_AT = time.time()
"""Nothing was registered before this."""
tables: dict[type, dict[str, Entry]] = {}
_replaceable: set[Entry] = set()
_recordings: list[list[Entry]] = []


def add(entry: Entry, *, only_if_replaceable: bool = False) -> None:
    table = tables.setdefault(entry.kind, {})
    names = {lookup_key(name): name for name in (entry.name, *entry.aliases)}
    for key, name in names.items():
        old = table.get(key)
        if old is None:
            continue
        entry.override |= old.is_built_in
        entry.replaces_built_in |= old.is_built_in or old.replaces_built_in
        if old in _replaceable or old.is_built_in:
            continue
        if only_if_replaceable:
            return
        if not (entry.override or entry.repeats(old)):
            raise NameClashError(
                f"The {entry.kind.__name__} name '{name}' is taken.\n"
                f"  first:  {_describe(old)}\n  second: {_describe(entry)}\n"
                "Choose another name, or pass override=True to replace the first."
            )
    # A replacement also answers to the aliases of what it replaces.
    old = table.get(lookup_key(entry.name))
    if old is not None and lookup_key(old.name) == lookup_key(entry.name):
        names |= {key: key for key, other in table.items() if other is old}
    entry.replaced |= {key: table[key] for key in names if table.get(key, entry) is not entry}
    table.update(dict.fromkeys(names, entry))
    if not only_if_replaceable:
        _replaceable.discard(entry)
    for recording in _recordings:
        recording.append(entry)


def _describe(entry: Entry) -> str:
    if isinstance(entry.value, Lazy):
        return f"{entry.value.reference} at {entry.site}"
    return f"{getattr(entry.value, '__qualname__', entry.value)} at {entry.site}"


def withdraw(entry: Entry) -> None:
    table = tables[entry.kind]
    for key in [key for key, other in table.items() if other is entry]:
        if key in entry.replaced:
            table[key] = entry.replaced[key]
        else:
            del table[key]


def set_aside(entries: Iterable[Entry]) -> None:
    """Let any new registration replace these entries, and restore what they overrode."""
    for entry in entries:
        if entry.override and entry.replaced:
            withdraw(entry)
        _replaceable.add(entry)


@contextmanager
def recording() -> Iterator[list[Entry]]:
    """Collect the entries added inside the block."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@contextmanager
def scratch() -> Iterator[None]:
    """Let new names replace existing ones during the block, and restore the tables afterwards."""
    saved = {kind: dict(table) for kind, table in tables.items()}
    saved_replaceable = set(_replaceable)
    _replaceable.update(entry for table in saved.values() for entry in table.values())
    try:
        yield
    finally:
        tables.update(saved)
        _replaceable.clear()
        _replaceable.update(saved_replaceable)
