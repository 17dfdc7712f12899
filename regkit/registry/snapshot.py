"""A copy of the user's code, and the record of where each file came from."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.registry.sources import MANIFEST, Sources, digest


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    """Empty while it is only described."""
    root: Path
    """The original folder that `folder` mirrors."""
    modules: dict[str, str]
    files: dict[str, str]
    """SHA-256 by path below `root`."""
    roots: tuple[str, ...] = ()
    """The folders below `root` in which files find modules that are not beside them."""

    @classmethod
    def open(cls, folder: Path) -> "Snapshot":
        try:
            record = json.loads((folder / MANIFEST).read_bytes())
            roots = tuple(record.get("roots", ()))
            return cls(folder, Path(record["root"]), record["modules"], record["files"], roots)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"The run's code in {folder} cannot be read: {error}") from None

    @classmethod
    def describe(cls, sources: Sources) -> "Snapshot":
        """The snapshot that `sources` would make. Nothing is written."""
        # One level above any package, so that the copy keeps the package's name.
        parents = [
            file.parent.parent if file.name == "__init__.py" else file.parent
            for file in (*sources.files, *sources.modules.values())
        ]
        root = Path(os.path.commonpath([*parents, *sources.roots] or [Path("/")]))
        modules = {name: str(path.relative_to(root)) for name, path in sources.modules.items()}
        files = {str(file.relative_to(root)): digest(file) for file in sorted(sources.files)}
        roots = tuple(str(each.relative_to(root)) for each in sorted(sources.roots))
        return cls(Path(), root, modules, files, roots)

    @property
    def digests(self) -> dict[Path, str]:
        """By the original's path."""
        return {self.root / name: value for name, value in self.files.items()}

    def contents(self) -> dict[str, bytes]:
        """The bytes to store, by path below `folder`."""
        record: dict[str, object] = {"root": str(self.root), "modules": self.modules}
        record |= {"files": self.files} | ({"roots": self.roots} if self.roots else {})
        source = self.root if self.folder == Path() else self.folder
        stored = {name: (source / name).read_bytes() for name in self.files}
        return stored | {MANIFEST: json.dumps(record, indent=2).encode()}

    def copy_of(self, path: Path) -> Path:
        """Where the snapshot keeps `path`; `path` itself if the snapshot does not cover it."""
        if path.is_relative_to(self.root):
            relative = path.relative_to(self.root)
            if any(Path(name).is_relative_to(relative) for name in self.files):
                return self.folder / relative
        return path


def original_of(path: Path) -> Path | None:
    """For a file or folder inside a snapshot, what it was copied from, if that still exists."""
    for folder in path.parents:
        if (folder / MANIFEST).is_file() and (folder.parent / "run.json").is_file():
            original = Snapshot.open(folder).root / path.relative_to(folder)
            return original if original.exists() else None
    return None
