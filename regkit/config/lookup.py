"""Finds the constructor that a config node names."""

from pathlib import Path
from typing import Any

from regkit.registry.errors import PluginError, UserError
from regkit.registry.mixin import RegistryMixin, find_entry
from regkit.registry.names import is_reference
from regkit.registry.plugins import import_reference, importable_name, locate


def find_named(kind: type[RegistryMixin] | None, name: str, folder: Path) -> tuple[str, Any]:
    """Return the name as it is saved, and the object that it names."""
    if is_reference(name):
        source, _, attribute = name.rpartition(":")
        name = f"{locate(source, folder)}:{attribute}"
        return name, kind.get_value_from_registry(name) if kind else import_reference(name)
    if kind is None:
        raise UserError(
            f"'{name}' cannot be looked up, because this argument is not annotated with a kind "
            "such as regkit.Transform. Annotate it, or write package.module:Attr."
        )
    try:
        return find_entry(kind, name).name, kind.get_value_from_registry(name)
    except KeyError as error:
        module, dot, attribute = name.rpartition(".")
        if dot:
            raise UserError(f"{error} For a class by its path: {module}:{attribute}") from None
        raise


def hydra_target(name: str) -> str:
    """Convert a name from `find_target` to a path that Hydra can import in this process."""
    source, _, attribute = name.rpartition(":")
    return f"{importable_name(source)}.{attribute}"


def find_target(kind: type[RegistryMixin] | None, target: str, folder: Path) -> tuple[str, Any]:
    """Call `find_named` for Hydra's `package.module.Attr`, trying each place the module may end."""
    if is_reference(target) or "." not in target:
        return find_named(kind, target, folder)
    module, _, attribute = target.rpartition(".")
    while True:
        try:
            return find_named(kind, f"{module}:{attribute}", folder)
        except PluginError as error:
            cause = error.__cause__
            absent = isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(
                f"{cause.name}."
            )
            if not absent or "." not in module:
                raise
            module, _, outer = module.rpartition(".")
            attribute = f"{outer}.{attribute}"
