"""Imports source files as modules without putting their folders on `sys.path`.

Each folder becomes a package below this module, under a name that spells its path. A child
process that unpickles a plugin's class therefore finds the file from the name alone. A plain
`import helper` in such a file is compiled to name the helper beside it, so two plugins never
share one by accident.
"""

import ast
import os
import re
import symtable
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot, original_of
from regkit.registry.sources import (
    beside,
    import_root,
    importable_at,
    in_project,
    is_installed,
    module_in,
    stored_in,
)

__path__: list[str] = []
_ESCAPED = "at_"


def _escape(text: str) -> str:
    """Encode text as an identifier, which torch.compile needs each part of a module name to be."""

    def replace(match: re.Match[bytes]) -> bytes:
        return b"__" if match[0] == b"/" else b"_%02x" % match[0][0]

    return _ESCAPED + re.sub(rb"[^A-Za-z0-9]", replace, os.fsencode(text)).decode()


def _unescape(name: str) -> str:
    def replace(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else b"/"

    return os.fsdecode(re.sub(rb"__|_([0-9a-f]{2})", replace, name[len(_ESCAPED) :].encode()))


def module_name(path: Path) -> str:
    """Return the name under which the file or package folder `path` is imported."""
    path = path.parent if path.name == "__init__.py" else path
    root = import_root(path)
    parts = path.relative_to(root).parts
    names = (*parts[:-1], parts[-1].removesuffix(".py"))
    # What Python has imported already, or a package on its path, keeps its plain name.
    if (names[0] in sys.modules or (root / parts[0]).is_dir()) and (
        importable_at(names[0]) == root / parts[0]
    ):
        return ".".join(names)
    safe = [name if name.isidentifier() else _escape(name) for name in names]
    return ".".join([__name__, _escape(str(root)), *safe])


def source_named(name: str) -> Path | None:
    """Return the original file or folder of a module that `module_name` named after its folder."""
    found = importable_at(name) if name.startswith(f"{__name__}.{_ESCAPED}") else None
    if found and finder.snapshot and found.is_relative_to(finder.snapshot.folder):
        return finder.snapshot.root / found.relative_to(finder.snapshot.folder)
    return found


def _taken_from(module: str, tree: ast.AST) -> Iterator[str]:
    """Yield the names that a file imports from a module, or reads on it."""
    nodes = list(ast.walk(tree))
    aliases = {module} | {n.asname for n in nodes if isinstance(n, ast.alias) and n.name == module}
    for node in nodes:
        imported = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in aliases:
            yield node.attr
        elif isinstance(node, ast.Import):
            imported = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in imported if name.startswith(f"{module}."))


class _NeighbourImports(ast.NodeTransformer):
    def __init__(self, file: Path, tree: ast.AST) -> None:
        self.file, self.tree = file, tree

    def _hides(self, top: str, neighbour: Path) -> bool:
        """Return whether a script would get `neighbour`, which has a name that this file uses."""
        source = neighbour / "__init__.py" if neighbour.is_dir() else neighbour
        if (
            neighbour.parent != import_root(self.file)
            or not source.is_file()  # Python prefers an installed package to a plain folder
            or self.file.is_relative_to(neighbour)
            or neighbour == importable_at(top)
            or top in sys.builtin_module_names
            or stored_in(self.file)  # a run goes on as it began
        ):
            return False
        try:
            symbols = symtable.symtable(decode_source(source.read_bytes()), top, "exec")
        except (SyntaxError, ValueError):
            return False
        is_package = neighbour.is_dir()
        defined = {
            each.get_name()
            for each in symbols.get_symbols()
            if each.is_assigned() or (is_package and each.is_imported())
        }
        return any(
            name in defined or name == "*" or (is_package and module_in(neighbour, name))
            for name in _taken_from(top, self.tree)
        )

    def _qualify(self, name: str) -> str:
        top, dot, rest = name.partition(".")
        neighbour = beside(self.file, top)
        if neighbour is None:
            further = None if is_installed(top) else in_project(self.file, top)
            return module_name(further) + dot + rest if further else name
        if not is_installed(top):
            return module_name(neighbour) + dot + rest
        if self._hides(top, neighbour):
            raise UserError(
                f"In {self.file}, '{top}' would be the installed module, and not {neighbour}. "
                f"Rename that file, or import it as '.{top}'."
            )
        return name

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module and not node.level:
            node.module = self._qualify(node.module)
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        aliases = []
        for alias in node.names:
            qualified, top = self._qualify(alias.name), alias.name.partition(".")[0]
            if qualified == alias.name:
                aliases.append(alias)
                continue
            aliases.append(ast.alias(qualified, alias.asname or top))
            if not alias.asname and alias.name != top:
                aliases.append(ast.alias(self._qualify(top), top))
        node.names = [ast.copy_location(alias, node) for alias in aliases]
        return node


class _Loader(SourceFileLoader):
    """Loads source without writing bytecode, so run folders stay clean and no edit is missed."""

    def get_code(self, fullname: str) -> CodeType:
        file = Path(self.path)
        source = file.read_bytes()
        original = original_of(file)
        # Tracebacks point at the file that the user can edit, while it still reads the same.
        shown = str(original if original and original.read_bytes() == source else file)
        tree = ast.parse(source, shown)
        if fullname.startswith(f"{__name__}."):
            tree = _NeighbourImports(file, tree).visit(tree)
        code: CodeType = compile(tree, shown, "exec", dont_inherit=True)
        return code

    def exec_module(self, module: ModuleType) -> None:
        file = Path(self.path)
        if original := original_of(file):
            # Data files and compiled extensions stay where they are; only source is copied.
            module.__file__ = str(original)
            if hasattr(module, "__path__"):
                module.__path__ = [*module.__path__, str(original.parent)]
        # Where a plain import would give this very file, it must not run a second time.
        plain = file.stem not in sys.modules and importable_at(file.stem) == file
        if plain:
            sys.modules[file.stem] = module
        try:
            super().exec_module(module)
        except BaseException:
            if plain:
                del sys.modules[file.stem]
            raise

    def get_resource_reader(self, name: Any = None) -> Any:
        source = original_of(Path(self.path)) or self.path
        return SourceFileLoader(self.name, str(source)).get_resource_reader(name)


class Finder:
    snapshot: Snapshot | None = None
    """While set, the user's packages are imported from here."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent == __name__:
            return _folder_spec(name, Path(_unescape(last)))
        if not name.startswith(f"{__name__}."):
            if self.snapshot is None or name.partition(".")[0] not in self.snapshot.modules:
                return None
            if not parent:
                path = [str((self.snapshot.folder / self.snapshot.modules[name]).parent)]
        for folder in map(Path, path or ()):
            found = module_in(folder, last)
            if found is None and last.startswith(_ESCAPED):
                found = module_in(folder, _unescape(last))
            if found is not None:
                file = found / "__init__.py" if found.is_dir() else found
                if not file.is_file():
                    return _folder_spec(name, found, *filter(None, [original_of(found)]))
                if self.snapshot:
                    self.snapshot.refuse_if_left_out_and_edited(file)
                return spec_from_file_location(name, file, loader=_Loader(name, str(file)))
        return PathFinder.find_spec(name, path)


def _folder_spec(name: str, *folders: Path) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = list(map(str, folders))
    return spec


finder = Finder()
sys.meta_path.insert(0, finder)
