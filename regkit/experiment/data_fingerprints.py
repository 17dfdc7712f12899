"""Fingerprints the files that datasets read, and refuses data that has changed under a run.

A dataset lists its files with `files_read`. A run keeps their fingerprints in fingerprints.json,
by config key. Files are compared by position and content, so they may be moved, renamed or touched.
"""

import hashlib
import itertools
import json
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from regkit.config.component import Component, FromData, nested
from regkit.config.differences import Difference
from regkit.config.problems import Key, dotted
from regkit.config.secrets import conceal
from regkit.config.signatures import signature_of
from regkit.config.tree import split_key
from regkit.experiment.builder import PartBuilder
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.durable import checksum_of, replace_file
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.sweeps import SweepFolder, is_sweep
from regkit.runs.text import show_path
from regkit.runtime.seeding import generators_restored

FILE_NAME = "fingerprints.json"
_SAMPLED_IN_ALL, _MOST_OF_A_FILE, _LEAST_OF_A_FILE, _BLOCK = 2**28, 16_000_000, 2**12, 2**16
_MOST_LISTED = 20_000
_PUT_BACK = "Put the old data back, or"

Built = Mapping[Key, Any]
"""The parts that have been built so far, by config key."""


class _Row(NamedTuple):
    """One file or, if there are too many to list, the files of one folder."""

    name: str
    size: int
    hash: str


@dataclass
class _Fingerprint:
    """Describes the files that one argument names. These names are fingerprints.json's format."""

    location: str
    """A hash of the arguments that select the files."""
    root: str
    """The folder that the argument names, to which the rows are relative; or else empty."""
    count: int
    rows: list[_Row]
    values: str | None = None
    """The result of the dataset's `hash_values`."""

    def contents(self) -> list[tuple[str, int, str]]:
        """Return each file's size, hash and folder below the root, which may be its class."""
        return [(os.path.dirname(r.name) if self.root else "", r.size, r.hash) for r in self.rows]

    def digest(self) -> str:
        return _hash(self.contents())


@dataclass
class _Stored:
    by_key: dict[str, _Fingerprint] = field(default_factory=dict)
    accepted: dict[str, str] = field(default_factory=dict)
    """By key, the digest of changed held-out data that the next attempt may use."""


@dataclass
class Files:
    """The files that one argument of a dataset names now."""

    dataset: Component
    argument: str
    location: str
    paths: list[str]
    is_sampled: bool

    @property
    def key(self) -> Key:
        return (*self.dataset.key, self.argument)

    @property
    def is_trained_on(self) -> bool:
        return self.key[0] == "job" or self.key[:2] == ("data", "train")

    @cached_property
    def root(self) -> str:
        value = self.dataset.arguments.get(self.argument)
        is_folder = isinstance(value, str | Path) and os.path.isdir(value)
        return os.path.join(os.path.abspath(str(value)), "") if is_folder else ""

    def named(self) -> tuple[tuple[str, str], ...]:
        """Return (name within the folder, path) pairs. The name may give a class and an id."""
        return tuple((self.root and path.removeprefix(self.root), path) for path in self.paths)

    @cached_property
    def fingerprint(self) -> _Fingerprint:
        try:
            rows = _hash_files(self.paths, self.is_sampled)
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        rows = [row._replace(name=row.name.removeprefix(self.root)) for row in rows]
        return _Fingerprint(self.location, self.root, len(self.paths), rows)

    def is_named_by(self, overrides: Sequence[str]) -> bool:
        keys = (split_key(text.lstrip("+~").partition("=")[0]) for text in overrides)
        return any(key[: len(self.key)] == self.key for key in keys)

    def as_override(self) -> str:
        value = self.dataset.arguments.get(self.argument)
        shown = show_path(Path(value)) if isinstance(value, str | Path) else "..."
        return shlex.quote(f"{dotted(self.key)}={shown}")


Changes = list[tuple[Files, str]]
"""The changed files, each with a description of the change that names one file."""


def refuse_changed(
    run: RunFolder,
    parts: Any,
    overrides: Sequence[str] = (),
    source: RunFolder | None = None,
) -> None:
    """Refuse to continue or repeat `run` if the data in `parts` is not what it has read.

    Held-out data may change if one of a resume's `overrides` names its key. `source` is the run
    whose weights `run` scores.
    """
    current, stored = list(_files_in(parts, {})), _load(run)
    named = [each for each in current if each.is_named_by(overrides) and not each.is_trained_on]
    stored.accepted |= {dotted(each.key): each.fingerprint.digest() for each in named}
    _check(run, stored, current, {}, source)
    if named:
        _save(run.dir, stored)


def record(
    run: RunFolder, parts: Any, built: Built, source: RunFolder | None = None
) -> dict[str, str]:
    """Check the data as `refuse_changed` does, and store its fingerprints.

    The main rank calls this once the data is built, since building may download it. The result
    has a digest for each argument of data.val, by which a checkpoint sees other validation.
    """
    current, stored = list(_files_in(parts, built)), _load(run)
    _check(run, stored, current, built, source)
    for each in current:
        each.fingerprint.values = _values_of(built.get(each.dataset.key))
    updated = _Stored({dotted(each.key): each.fingerprint for each in current})
    if updated != stored:
        _save(run.dir, updated)
    validation = (each for each in current if each.key[:2] == ("data", "val"))
    return {f"the files of {dotted(each.key)}": each.fingerprint.digest() for each in validation}


def refuse_changed_since(
    run: RunFolder | None, parts: Any, built: Built | None = None, new_input: Path | None = None
) -> None:
    """Refuse to use `run`'s weights on a path whose data has changed since `run` read it.

    Other paths are new data, and so is `new_input`.
    """
    if run:
        current = [
            each
            for each in _files_in(parts, built or {})
            if str(each.dataset.arguments.get(each.argument)) != str(new_input or "")
        ]
        _compare_by_path([run], current, built or {})


def listed(parts: Any) -> dict[str, Files]:
    """Return the files that the datasets list, by config key."""
    return {dotted(each.key): each for each in _files_in(parts, {})}


def compare_files(
    run: RunFolder, key: Key, part: Component
) -> Literal["same", "changed", "partly", "other"] | None:
    """Compare the files of `part` with those of `run`'s dataset at `key`, if both are known."""
    stored = _load(run).by_key.items()
    olds = [old for at, old in stored if at.startswith(f"{dotted(key)}.") and ".fitted" not in at]
    current = [each for each in _files_in(part, {}) if each.argument not in ("fitted", "tokenizer")]
    for each in current:
        if any(old.contents() == each.fingerprint.contents() for old in olds):
            return "same"
        if at_same_path := [old for old in olds if old.location == each.location]:
            return "changed" if _find_change(run, at_same_path, each, {}) else "same"
    known = {row[1:] for old in olds for row in old.rows if row.size and row.hash}
    if any(row[1:] in known for each in current for row in each.fingerprint.rows):
        return "partly"
    return "other" if olds and current else None


class ForkedData(NamedTuple):
    """How a fork's data relates to its parent's."""

    same: list[Key]
    """The keys whose files have the same content, even if they have moved."""
    new: list[Key]
    """The keys for which an override names other data."""

    def by_content(self, asked: list[Difference]) -> list[Difference]:
        """Drop the changes that only move data, and add one for new data under an old path."""
        keys = (c.key[:-1] if isinstance(c.key[-1], int) else c.key for c in asked)
        kept = [change for change, key in zip(asked, keys, strict=True) if key not in self.same]
        return kept + [Difference(key, "the old files", "today's") for key in self.new]

    def copy_fingerprints(self, parent: RunFolder, folder: Path) -> None:
        """Give the fork in `folder` its parent's fingerprints of the data that they share."""
        if self.same:
            stored = _load(parent).by_key
            _save(folder, _Stored({dotted(key): stored[dotted(key)] for key in self.same}))


def compare_for_fork(parent: RunFolder, parts: Any, overrides: Sequence[str]) -> ForkedData:
    """Refuse a fork whose data differs from the parent's, unless an override asks for that."""
    result, stored, changes = ForkedData([], []), _load(parent).by_key, []
    for each in _files_in(parts, {}):
        if (old := stored.get(dotted(each.key))) is None:
            continue
        if not (change := _find_change(parent, [old], each, {})):
            result.same.append(each.key)
        elif old.location != each.location or each.is_named_by(overrides):
            result.new.append(each.key)
        else:
            changes.append((each, change))
    _refuse(parent, changes, f"{_PUT_BACK} fork onto today's by adding: {_overrides(changes)}")
    return result


def _check(
    run: RunFolder, stored: _Stored, current: list[Files], built: Built, source: RunFolder | None
) -> None:
    def is_accepted(each: Files) -> bool:
        digest = stored.accepted.get(dotted(each.key))
        return digest is not None and digest == each.fingerprint.digest()

    current = [each for each in current if not is_accepted(each)]
    if not _has_results(run):  # what an earlier attempt read may have been fixed since
        _compare_by_path(itertools.chain(filter(None, [source]), _siblings(run)), current, built)
        return
    changes = []
    for each in current:
        old = stored.by_key.get(dotted(each.key))
        is_compared = old and (each.is_trained_on or old.location == each.location)
        if old and is_compared and (change := _find_change(run, [old], each, built)):
            changes.append((each, change))
    _refuse(run, changes, _how_to_continue(run, changes))


def _has_results(run: RunFolder) -> bool:
    return record_of(run).status == "finished" or bool(saved_steps(run.checkpoints_dir))


def _is_point(run: RunFolder) -> bool:
    return record_of(run).in_sweep and is_sweep(run.dir.parent)


def _siblings(run: RunFolder) -> Iterator[RunFolder]:
    if _is_point(run):
        for file in sorted(run.dir.parent.glob(f"[0-9]*/{FILE_NAME}")):
            with suppress(UserError):  # a damaged point, which the sweep reports
                yield RunFolder(file.parent)


def _compare_by_path(runs: Iterable[RunFolder], current: list[Files], built: Built) -> None:
    """Compare each of `current` with the first of `runs` that has read the same path."""
    for run in filter(_has_results, runs) if current else ():
        stored, changes, unseen = _load(run).by_key, [], []
        for each in current:
            olds = [old for old in stored.values() if old.location == each.location]
            if not olds:
                unseen.append(each)
            elif change := _find_change(run, olds, each, built):
                changes.append((each, change))
        fix = f"{_PUT_BACK} copy today's to another path, where it counts as new data."
        _refuse(run, changes, fix)
        if not (current := unseen):
            return


def _find_change(run: RunFolder, olds: list[_Fingerprint], now: Files, built: Built) -> str | None:
    """Describe how `now` differs, or return None if it equals one of `olds`."""
    if any(old.contents() == now.fingerprint.contents() for old in olds):
        return None
    if values := {old.values for old in olds if old.values}:
        dataset = built.get(now.dataset.key)
        if dataset is None:
            with suppress(UserError), generators_restored():  # unreadable data has changed too
                builder = PartBuilder({"seed": 0}, record_of(run).from_data, run)
                dataset = builder.build(now.dataset)
        if _values_of(dataset) in values:
            return None
    return _describe_change(olds[0], now.fingerprint)


def _values_of(dataset: Any) -> str | None:
    """Return the dataset's `hash_values()`, if the class that defines `files_read` has it.

    An inherited one would not cover the files that a subclass adds.
    """
    owner = next((base for base in type(dataset).__mro__ if "files_read" in vars(base)), object)
    return str(dataset.hash_values()) if "hash_values" in vars(owner) else None


def _describe_change(old: _Fingerprint, new: _Fingerprint) -> str:
    def shown(name: str) -> str:
        path = show_path(Path(new.root, name))
        return f"the folder {path}" if name.endswith("/") else path

    if (old.count > _MOST_LISTED) != (new.count > _MOST_LISTED):
        return f"there are {new.count:,} files, and there were {old.count:,}"
    before, after = ([row.name for row in each.rows] for each in (old, new))
    if old.root or len(before) != len(after):
        has_moved = not old.root and set(before).isdisjoint(after)
        short = os.path.basename if has_moved else str
        for names, others, verdict in ((after, before, "new"), (before, after, "gone")):
            known = set(map(short, others))
            if name := next((each for each in names if short(each) not in known), None):
                return f"{shown(name)} is {verdict}"
    # Sizes come first, because one file's size can decide which blocks of the others are sampled.
    pairs = list(zip(old.rows, new.rows, strict=False))
    changed = [b for a, b in pairs if a.size != b.size] or [b for a, b in pairs if a.hash != b.hash]
    return f"{shown((changed or new.rows)[0].name)} does not hold the values that the run has read"


def _how_to_continue(run: RunFolder, changes: Changes) -> str:
    folder, fix = shlex.quote(show_path(run.dir)), f"{_PUT_BACK} start anew with another --out."
    if not changes or not saved_steps(run.checkpoints_dir):
        return fix
    is_trial = _is_point(run) and SweepFolder(run.dir.parent).record["trials"]  # takes no overrides
    if is_trial or not all(each.argument in each.dataset.arguments for each, _ in changes):
        return fix
    if any(each.is_trained_on for each, _ in changes):
        command = f"regkit fork {folder} {_overrides(changes)} --out DIR"
        return f"{fix}\nTo train on from its checkpoint with today's data: {command}"
    return (
        f"{fix}\nTo go on with today's held-out data, and choose the best checkpoint afresh, "
        f"add this to {'an extension' if run.status == 'finished' else '`regkit resume`'}: "
        f"{_overrides(changes)}"
    )


def _overrides(changes: Changes) -> str:
    return " ".join(each.as_override() for each, _ in changes)


def _refuse(run: RunFolder, changes: Changes, fix: str) -> None:
    if changes:
        listing = "".join(f"\n  {dotted(each.key)}: {change}" for each, change in changes)
        raise UserError(f"The data has changed since {show_path(run.dir)} read it:{listing}\n{fix}")


def _load(run: RunFolder) -> _Stored:
    file = run.dir / FILE_NAME
    try:
        saved = json.loads(file.read_bytes())
        by_key = {
            key: _Fingerprint(**each | {"rows": [_Row(*row) for row in each["rows"]]})
            for key, each in saved["by_key"].items()
        }
        return _Stored(by_key, dict(saved["accepted"]))
    except FileNotFoundError:  # the run reads no file, has not begun, or is from an older release
        return _Stored()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged. Delete it to trust the data as it is.") from None


def _save(folder: Path, stored: _Stored) -> None:
    replace_file(folder / FILE_NAME, json.dumps(stored, default=vars).encode() + b"\n")


def _files_in(parts: Any, built: Built) -> Iterator[Files]:
    """Yield the files that each part declares. Some may be missing until the part is built."""
    for part in (each for each in nested(parts) if isinstance(each, Component)):
        declare = getattr(part.factory, "files_read", None)
        if not callable(declare):
            continue
        try:
            listed = _call(declare, part)
        except (OSError, ValueError, UserError):  # the dataset reports this when it is built
            continue
        lazily = getattr(part.factory, "reads_lazily", False)
        is_sampled = bool(_call(lazily, part) if callable(lazily) else lazily)
        selectors = [name for name in signature_of(declare).arguments if name not in listed]
        for argument, value in listed.items():
            paths = [path for each in nested(value) for path in _expand(each)]
            present = list(filter(os.path.exists, paths))
            if present and (part.key in built or len(present) == len(paths)):
                selection = [part.arguments.get(name) for name in (argument, *selectors)]
                yield Files(part, argument, _hash_location(selection), present, is_sampled)


def _call(declaration: Any, part: Component) -> Any:
    """Call a declaration with the part's arguments, with None for unknown or missing ones."""
    values = {name: part.arguments.get(name) for name in signature_of(declaration).arguments}
    return declaration(**{n: None if isinstance(v, FromData) else v for n, v in values.items()})


def _expand(value: Any) -> list[str]:
    """Turn a folder into its files, without hidden ones."""
    if not isinstance(value, str | Path):
        return []
    if not os.path.isdir(path := os.path.abspath(value)):
        return [path]
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    return [file for name in names for file in _expand(os.path.join(path, name))]


def _hash_location(selection: list[Any]) -> str:
    """Hash the arguments that select the files, without anything that may hold a secret.

    Mappings of options, which may hold a token, and a URL's private parts are left out.
    """
    values = nested([each for each in selection if not isinstance(each, dict)])
    texts = (str(each) for each in values if isinstance(each, str | Path | int))
    return _hash([conceal(text) if "://" in text else text for text in texts])


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


_cache: dict[str, list[_Row]] = {}


def _hash_files(paths: list[str], is_sampled: bool) -> list[_Row]:
    """Hash each file, or return what this process has already found for the untouched files."""
    stats = [(s.st_size, s.st_ctime_ns, s.st_mtime_ns, s.st_ino) for s in map(os.stat, paths)]
    if (key := _hash([paths, stats, is_sampled])) in _cache:
        return _cache[key]
    # A file that has just been written could change again within one tick of the clock.
    is_settled = max(stat[1] for stat in stats) < time.time_ns() - 2 * 10**9
    share, stride = None, 1
    if is_sampled and sum(stat[0] for stat in stats) > _SAMPLED_IN_ALL:
        share = min(max(_SAMPLED_IN_ALL // len(paths), _LEAST_OF_A_FILE), _MOST_OF_A_FILE)
        stride = -(-len(paths) * share // _SAMPLED_IN_ALL)
    rows = [
        _Row(path, size, "" if number % stride else _hash_file(path, size, share))
        for number, (path, (size, *_)) in enumerate(zip(paths, stats, strict=True))
    ]
    if len(rows) > _MOST_LISTED:
        by_folder = itertools.groupby(rows, lambda row: os.path.dirname(row.name))
        groups = ((folder, [row[1:] for row in group]) for folder, group in by_folder)
        rows = [_Row(f"{name}/", sum(f[0] for f in files), _hash(files)) for name, files in groups]
    if is_settled:
        _cache[key] = rows
    return rows


def _hash_file(path: str, size: int, share: int | None) -> str:
    """Hash all of a file, or `share` bytes in blocks that are spread from its start to its end."""
    if size > _BLOCK and (share is None or size <= share):
        return checksum_of(Path(path))[:16]
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as stream:
        if share is None or size <= share:
            digest.update(stream.readall())
        else:
            block = min(_BLOCK, share // 4)
            count = share // block
            for number in range(count):
                stream.seek((size - block) * number // (count - 1))
                digest.update(stream.read(block))
    return digest.hexdigest()[:16]
