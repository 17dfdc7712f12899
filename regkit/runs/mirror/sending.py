"""Updates a mirror from one consistent state of a run to the next."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from stat import S_ISDIR

from regkit.runs import checkpoints
from regkit.runs.durable import checksum_of, writing
from regkit.runs.mirror import lease, state
from regkit.runs.mirror.store import OWN, Entry, Manifest, Mirror, MirrorError, fingerprint
from regkit.runs.own_files import RUN_NAMES, is_among

STAGING = ".mirror.partial"
_RECENT_NS, _LARGE_BYTES = 2 * 10**9, 2**26
_ALWAYS_CHANGING = ("run.json", "config.yaml", "metrics.jsonl", "fingerprints.json")


def checkpoint_step(name: str) -> int | None:
    """Return the step of the checkpoint that has this file, if one does."""
    step, slash, _ = name.removeprefix("checkpoints/step-").partition("/")
    return int(step) if name.startswith("checkpoints/") and slash and step.isdecimal() else None


def _newest_step(files: dict[str, Entry]) -> int:
    return max((step for step in map(checkpoint_step, files) if step is not None), default=-1)


class Frozen:
    """A state of a run folder from which a resume would work, kept safe from pruning."""

    def __init__(self, folder: Path, before: dict[str, Entry], is_last: bool) -> None:
        self._is_last = is_last
        self._folder, self._before, self.staging = folder, before, folder / STAGING
        self.files: dict[str, Entry] = {}
        self.links: dict[str, str] = {}
        self.empty_folders: list[str] = []
        self._known, self._staged_at = state.state_of(folder), dict[str, int]()
        # In this order, each part is at least as new as the one that refers to it.
        while not self._take_record_and_checkpoints():
            time.sleep(0.01)
        for name in self._names(folder, {"run.json", "checkpoints"}):
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._take(name)
        for name, entry in self.files.items():
            entry.sha256 = entry.sha256 or checksum_of(self.staging / name)
        self._drop_damaged_checkpoints()

    def _take_record_and_checkpoints(self) -> bool:
        """Stage run.json and the checkpoints. Return whether the saved steps stayed the same."""
        shutil.rmtree(self.staging, ignore_errors=True)
        self.files.clear()
        self._take("run.json")
        steps = checkpoints.saved_steps(root := self._folder / "checkpoints")
        with suppress(FileNotFoundError):
            damaged = {path.name for path in root.glob("damaged-step-*")}
            for name in self._names(root, damaged) if root.is_dir() else ():
                self._take(name)
            return steps == checkpoints.saved_steps(root)
        return False

    def _names(self, folder: Path, skipped: set[str]) -> Iterator[str]:
        """Yield the files below a folder, and record the links within the run."""
        for path in sorted(each for each in folder.glob("*") if each.name not in skipped):
            name = path.relative_to(self._folder).as_posix()
            # Locks, unfinished files and a user's .env are hidden. Stored code may be too.
            if path.name.startswith(".") and not is_among(name, ("code/*", "code-[0-9]*/*")):
                continue
            is_users = name.partition("/")[0] in self._known.left_out and name not in self._before
            if is_users and self._is_from_before(path):
                continue
            if path.is_symlink():
                if (target := Path(os.path.realpath(path))).is_relative_to(self._folder):
                    self.links[name] = os.path.relpath(target, path.parent)
                    continue
                if not is_among(name, RUN_NAMES):  # such as checkpoints/ on another disk
                    continue
            if path.is_dir():
                yield from self._names(path, {"__pycache__"})
                self.empty_folders += [name] * (not is_users and not any(path.glob("*")))
            elif path.is_file():
                yield name

    def _is_from_before(self, path: Path) -> bool:
        with suppress(OSError):
            stat = path.lstat()
            return not S_ISDIR(stat.st_mode) and stat.st_mtime_ns < self._known.began_ns
        return True

    def _take(self, name: str) -> None:
        file, copy, old = self._folder / name, self.staging / name, self._before.get(name)
        stat = file.stat()
        is_as_before = old and (old.size, old.mtime_ns) == (stat.st_size, stat.st_mtime_ns)
        if old and is_as_before and not (old.is_recent or (old.aside and self._is_last)):
            self.files[name] = old
            return
        is_recent = time.time_ns() - stat.st_mtime_ns < _RECENT_NS
        copy.parent.mkdir(parents=True, exist_ok=True)
        # regkit replaces its own weights, and never changes them in place.
        if file.suffix == ".safetensors" and is_among(name.partition("/")[0], RUN_NAMES):
            with suppress(OSError):  # the file system may have no hard links
                os.link(file, copy)
        if not copy.exists():
            shutil.copyfile(file, copy)
        is_recent &= checkpoint_step(name) is None
        self.files[name] = Entry("", copy.stat().st_size, stat.st_mtime_ns, is_recent)
        self._staged_at[name] = copy.stat().st_mtime_ns

    def has_changed(self, name: str) -> bool:
        """Return whether a job has written through a hard link."""
        return (self.staging / name).stat().st_mtime_ns != self._staged_at[name]

    def _drop_damaged_checkpoints(self) -> None:
        """Leave out a checkpoint that fails its checksums, so that it displaces no valid one."""
        for step in {checkpoint_step(name) for name in self.files} - {None}:
            names = [name for name in self.files if checkpoint_step(name) == step]
            if any((self.staging / name).exists() for name in names) and not self._is_valid(names):
                self.files = {n: each for n, each in self.files.items() if n not in names}

    def _is_valid(self, names: list[str]) -> bool:
        folder = "/".join(names[0].split("/")[:2])
        staged, own = (
            each / folder / checkpoints.CHECKSUMS for each in (self.staging, self._folder)
        )
        with suppress(OSError, ValueError, LookupError, AttributeError):
            expected = json.loads((staged if staged.exists() else own).read_bytes())
            return all(self.files[f"{folder}/{n}"].sha256 == each for n, each in expected.items())
        return False


class Sender:
    """Writes to a mirror whose lease this process holds."""

    def __init__(self, folder: Path, mirror: Mirror, held: lease.Lease) -> None:
        self._folder, self._mirror, self._lease = folder, mirror, held
        self._sent: dict[str, str] = {}
        """Checksums by place, so that a round which is tried again skips what has arrived."""
        self._manifest = Manifest()

    def claim(self) -> None:
        """Rewrite the manifest under this lease, so an earlier writer's late one is ignored."""
        old = self._read_manifest()
        under_way = [*old.loose, *(name for name, each in old.files.items() if each.aside)]
        unsafe = {*old.unsafe, *(name for name in under_way if not name.startswith(f"{OWN}/"))}
        self._mirror.put_manifest(replace(old, unsafe=sorted(unsafe)), self._lease.number)

    def send(self, is_last: bool) -> None:
        """Upload what has changed. The last round also gives each file its own place."""
        try:
            self._manifest = self._without_damaged(self._read_manifest())
            if is_last:  # what a killed or a late writer has left
                left = self._mirror.own_objects() - _places(self._manifest.files)
                self._manifest.loose = sorted({*self._manifest.loose, *left})
            with writing(self._folder / STAGING):
                frozen = Frozen(self._folder, self._manifest.files, is_last)
            if _newest_step(frozen.files) < (step := _newest_step(self._manifest.files)):
                raise MirrorError(
                    f"The mirror {self._mirror.url} is left as it is, because {self._folder} has "
                    f"no valid checkpoint from step {step} on, and the mirror has one"
                )
            self._commit(frozen)
            if is_last:
                self._copy_to_own_places(frozen)
        finally:
            shutil.rmtree(self._folder / STAGING, ignore_errors=True)

    def _read_manifest(self) -> Manifest:
        """Read the manifest again, since a write that seemed to fail may have arrived."""
        self._lease.confirm(self._mirror)
        manifest, known = lease.manifest_unless_foreign(self._mirror), state.state_of(self._folder)
        lease.refuse_unknown(self._mirror, manifest, known, self._folder)
        return manifest

    def _without_damaged(self, manifest: Manifest) -> Manifest:
        damaged = state.state_of(self._folder).damaged
        steps = set(map(checkpoint_step, damaged)) - {None}
        for name in list(manifest.files):
            if name in damaged or checkpoint_step(name) in steps:
                manifest.loose += _places({name: manifest.files.pop(name)})
        return manifest

    def _commit(self, frozen: Frozen) -> None:
        old, files, changed = self._manifest, {}, []
        ours = {*old.loose, *_places(old.files)}
        folders = {folder for name in ours for folder in _folders_of(name)}
        unsafe = {*old.unsafe, *_ALWAYS_CHANGING}
        for name, entry in frozen.files.items():
            if (had := old.files.get(name)) and had.sha256 == entry.sha256:
                files[name] = replace(entry, aside=had.aside)
                continue
            # Only a new file goes to its own place, which neither a kill nor a late write can harm.
            is_taken = had or name in folders or not ours.isdisjoint(_folders_of(name))
            is_aside = is_taken or name in unsafe or not _is_plain(name)
            aside = fingerprint(f"{self._lease.writer} {name} {entry.sha256}") if is_aside else ""
            files[name] = replace(entry, aside=aside)
            changed.append(name)
        if not _places(files) <= ours:  # so that after a kill they are known as regkit's
            self._put(replace(old, loose=sorted({*old.loose, *(_places(files) - ours)})))
        self._mirror.each(lambda name: self._upload(frozen, name, files[name]), changed)
        self._replace(files, frozen, ours)

    def _copy_to_own_places(self, frozen: Frozen) -> None:
        """Make the mirror a plain run folder. Only a large file then loses its other copy."""
        files = self._manifest.files
        plain = {n: replace(e, aside="") for n, e in files.items() if e.aside and _is_plain(n)}
        self._mirror.each(lambda name: self._upload(frozen, name, plain[name]), plain)
        large = {name: each for name, each in plain.items() if each.size > _LARGE_BYTES}
        large = {name: large[name] for name in large.keys() - set(self._manifest.unsafe)}
        self._replace(files | large, frozen, _places(files))

    def _replace(self, files: dict[str, Entry], frozen: Frozen, before: set[str]) -> None:
        """Write the manifest of these files, and then delete what it no longer needs."""
        old, loose = self._manifest, sorted(before - _places(files))
        new = replace(old, files=files, links=frozen.links, loose=loose)
        new.empty_folders = frozen.empty_folders
        if new != old:
            self._put(new)
        self._sent.clear()
        state.update(self._folder, damaged=[])
        if loose:
            self._lease.confirm(self._mirror)
            self._mirror.each(self._mirror.delete, loose)
            self._put(replace(self._manifest, loose=[]))

    def _upload(self, frozen: Frozen, name: str, entry: Entry) -> None:
        if self._sent.get(place := entry.place(name)) != entry.sha256:
            self._sent.pop(place, None)
            self._lease.confirm(self._mirror)
            self._mirror.upload(frozen.staging / name, place)
            if frozen.has_changed(name):
                raise MirrorError(f"{name} has changed during its upload")
            self._sent[place] = entry.sha256

    def _put(self, manifest: Manifest) -> None:
        writers, writer = state.state_of(self._folder).writers, self._lease.writer
        manifest = replace(manifest, writer=writer, serial=writers.get(writer, 0) + 1)
        # Record it locally first, so that the folder knows each manifest that may have arrived.
        state.update(self._folder, writers=writers | {writer: manifest.serial})
        self._lease.confirm(self._mirror)
        self._mirror.put_manifest(manifest, self._lease.number)
        self._manifest = manifest


def _is_plain(name: str) -> bool:
    """Return whether every store accepts this name."""
    return name.isprintable() and len(name.encode()) < 768


def _folders_of(name: str) -> Iterator[str]:
    return map(str, PurePosixPath(name).parents)


def _places(files: dict[str, Entry]) -> set[str]:
    return {*filter(_is_plain, files), *(entry.place(name) for name, entry in files.items())}
