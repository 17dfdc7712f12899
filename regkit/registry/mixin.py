"""`RegistryMixin`: gives any class a registry.

Code written for compressed-tensors' class of this name has to keep running on it.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, ClassVar, TypeVar, overload

from regkit.registry import table
from regkit.registry.errors import NotASubclassError, UnknownNameError
from regkit.registry.names import display_name, is_reference, lookup_key, suggest
from regkit.registry.table import Entry, Lazy, Site

Registered = TypeVar("Registered", bound=Callable[..., Any])
Aliases = str | Sequence[str] | None


class RegistryMixin:
    """Each class that inherits this, directly or not, has a registry of its own."""

    registry_requires_subclass: ClassVar[bool] = False

    @overload
    @classmethod
    def register(cls, name: Registered, /) -> Registered: ...

    @overload
    @classmethod
    def register(
        cls, name: str | None = None, alias: Aliases = None, *, override: bool = False
    ) -> Callable[[Registered], Registered]: ...

    @classmethod
    def register(cls, name: Any = None, alias: Aliases = None, *, override: bool = False) -> Any:
        """Decorate a class or function. The name defaults to its own."""
        if callable(name):
            cls.register_value(name, alias=alias, override=override)
            return name

        def decorate(value: Registered) -> Registered:
            cls.register_value(value, name=name, alias=alias, override=override)
            return value

        return decorate

    @classmethod
    def register_value(
        cls, value: Any, name: str | None = None, alias: Aliases = None, *, override: bool = False
    ) -> None:
        if name is None:
            name = getattr(value, "__name__", None)
            if name is None or name == "<lambda>":
                raise ValueError(f"{value!r} has no name of its own. Pass name='...'.")
        aliases = [alias] if isinstance(alias, str) else list(alias or ())
        for each in (name, *aliases):
            if not isinstance(each, str) or not lookup_key(each) or is_reference(each):
                raise ValueError(f"{each!r} cannot be a name. Use non-empty text without ':'.")
        if not isinstance(value, Lazy):
            _check_subclass(cls, value)
        shown = tuple(map(display_name, aliases))
        table.add(Entry(cls, display_name(name), shown, value, _calling_site(), override))

    @classmethod
    def register_lazy(
        cls, name: str, reference: str, alias: Aliases = None, *, override: bool = False
    ) -> None:
        """Register `package.module:Attr` without importing it until it is looked up."""
        if not is_reference(reference):
            raise ValueError(f"'{reference}' is not of the form package.module:Attr.")
        cls.register_value(Lazy(reference), name=name, alias=alias, override=override)

    @classmethod
    def get_value_from_registry(cls, name: str) -> Any:
        """Return what is registered as `name`, or what a `file.py:Attr` or `module:Attr` names."""
        value = Lazy(name) if is_reference(name) else find_entry(cls, name).value
        if isinstance(value, Lazy):
            from regkit.registry.plugins import import_reference

            value = import_reference(value.reference)
        _check_subclass(cls, value)
        return value

    @classmethod
    def load_from_registry(cls, name: str | None = None, /, **kwargs: Any) -> Any:
        """Call what is registered as `name`. Its own arguments may include another `name`."""
        if name is None:
            if "name" not in kwargs:
                raise TypeError(f"Say which {cls.__name__} to load: pass its name first.")
            name = kwargs.pop("name")
        return cls.get_value_from_registry(name)(**kwargs)

    @classmethod
    def load(cls, name: str | None = None, /, **kwargs: Any) -> Any:
        return cls.load_from_registry(name, **kwargs)

    @classmethod
    def registered_names(cls) -> list[str]:
        entries = cls._registry_entries()
        return [entry.name for key, entry in entries.items() if key == lookup_key(entry.name)]

    @classmethod
    def registered_aliases(cls) -> list[str]:
        entries = cls._registry_entries()
        return [_alias(each, key) for key, each in entries.items() if key != lookup_key(each.name)]

    @classmethod
    def _registry_entries(cls) -> dict[str, Entry]:
        return table.tables.get(cls, {})


def find_entry(kind: type[RegistryMixin], name: str) -> Entry:
    key = lookup_key(name)
    if entry := kind._registry_entries().get(key):  # noqa: SLF001
        return entry
    others = [other.__name__ for other, entries in table.tables.items() if key in entries]
    elsewhere = f"That name is registered as: {', '.join(others)}. " if others else ""
    choices = sorted(kind.registered_names() + kind.registered_aliases())
    raise UnknownNameError(
        f"No {kind.__name__} is named '{name}'. {elsewhere}{suggest(name, choices)}"
    )


def _alias(entry: Entry, key: str) -> str:
    known = (*entry.aliases, *getattr(entry.replaced.get(key), "aliases", ()))
    return next((alias for alias in known if lookup_key(alias) == key), key)


def _check_subclass(kind: type[RegistryMixin], value: Any) -> None:
    if kind.registry_requires_subclass and not (
        isinstance(value, type) and issubclass(value, kind)
    ):
        raise NotASubclassError(
            f"{getattr(value, '__qualname__', value)} is not a subclass of {kind.__name__}, "
            "whose registry_requires_subclass is set. Inherit from it."
        )


def _calling_site() -> Site:
    caller = sys._getframe(1)
    while caller.f_code.co_filename == __file__ and caller.f_back:
        caller = caller.f_back
    importing: FrameType = caller
    while importing.f_code.co_name != "<module>" and importing.f_back:
        importing = importing.f_back
    scope = importing.f_globals
    file = getattr(scope.get("__spec__"), "origin", None)
    return Site(caller.f_code, caller.f_lineno, scope.get("__name__", "__main__"), file)
