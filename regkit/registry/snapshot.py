"""A copy of the user's code, and the record of where each file came from."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.registry.sources import MANIFEST, Sources, digest, ignored_and_unused

_CHECK_LENGTH = 4  # hex digits, which are too few to give away a password in the file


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
    left_out: dict[str, str] = field(default_factory=dict)
    """The start of the SHA-256 of each git-ignored file that nothing imports, by path."""

    @classmethod
    def open(cls, folder: Path) -> "Snapshot":
        try:
            record = json.loads((folder / MANIFEST).read_bytes())
            roots = tuple(record.get("roots", ()))
            root, left_out = Path(record["root"]), record.get("left_out", {})
            return cls(folder, root, record["modules"], record["files"], roots, left_out)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"The run's code in {folder} cannot be read: {error}") from None

    @classmethod
    def describe(cls, sources: Sources) -> "Snapshot":
        """Return the snapshot that `sources` would make, without writing anything."""
        # One level above any package, so that the copy keeps the package's name.
        parents = [
            file.parent.parent if file.name == "__init__.py" else file.parent
            for file in (*sources.files, *sources.modules.values())
        ]
        root = Path(os.path.commonpath([*parents, *sources.roots] or [Path("/")]))
        modules = {name: str(path.relative_to(root)) for name, path in sources.modules.items()}
        files = {str(file.relative_to(root)): digest(file) for file in sorted(sources.files)}
        roots = tuple(str(each.relative_to(root)) for each in sorted(sources.roots))
        unused = sorted(str(file.relative_to(root)) for file in ignored_and_unused(sources))
        left_out = {name: files.pop(name)[:_CHECK_LENGTH] for name in unused}
        return cls(Path(), root, modules, files, roots, left_out)

    @property
    def digests(self) -> dict[Path, str]:
        """Each file's SHA-256, by the original's path."""
        return {self.root / name: value for name, value in self.files.items()}

    def edited_since(self, stored: "Snapshot") -> list[str]:
        """Return the names of the files that were edited, added or deleted since `stored`.

        A file does not count merely because only one of the two snapshots stores it, as happens
        with a git-ignored file, or with a library that an earlier release took for the user's.
        """
        if self.files == stored.files:
            return []
        # The root is further down if a library is no longer stored, and elsewhere after a move.
        root = stored.root if self.root.is_relative_to(stored.root) else self.root
        today = {str(file.relative_to(root)): value for file, value in self.digests.items()}
        known = stored.left_out | stored.files
        edited = [name for name in today if not today[name].startswith(known.get(name, "new"))]
        deleted = [name for name in stored.files.keys() - today if not (root / name).exists()]
        return sorted(edited + deleted)

    def should_replace(self, stored: "Snapshot") -> bool:
        """Return whether this has an edit, or a file that `stored` left out but is now used."""
        return bool(self.edited_since(stored) or self.files.keys() & stored.left_out.keys())

    def refuse_if_left_out_and_edited(self, file: Path) -> None:
        """Raise if a left-out file, which the code imports by a computed name, was edited."""
        name = os.path.relpath(file, self.root)
        if name in self.left_out and not digest(file).startswith(self.left_out[name]):
            raise UserError(
                f"{file} has been edited since the launch. The run has no copy of it, because git "
                "ignores it and no import statement names it. Restore it, or add such a statement "
                "and pass --current-code."
            )

    def contents(self) -> dict[str, bytes]:
        """Return the bytes to store, by path below `folder`."""
        record: dict[str, object] = {"root": str(self.root), "modules": self.modules}
        record |= {"files": self.files} | ({"roots": self.roots} if self.roots else {})
        record |= {"left_out": self.left_out} if self.left_out else {}
        source = self.root if self.folder == Path() else self.folder
        stored = {name: (source / name).read_bytes() for name in self.files}
        return stored | {MANIFEST: json.dumps(record, indent=2).encode()}

    def copy_of(self, path: Path) -> Path:
        """Return where the snapshot keeps `path`, or `path` itself if it has no copy."""
        if path.is_relative_to(self.root):
            relative = path.relative_to(self.root)
            if any(Path(name).is_relative_to(relative) for name in self.files):
                return self.folder / relative
        return path


def original_of(path: Path) -> Path | None:
    """Return the original of a file or folder inside a snapshot, if it still exists."""
    for folder in path.parents:
        records = (folder.parent / name for name in ("run.json", "sweep.json", "study.json"))
        if (folder / MANIFEST).is_file() and any(record.is_file() for record in records):
            original = Snapshot.open(folder).root / path.relative_to(folder)
            return original if original.exists() else None
    return None
