"""Lists, validates, creates and removes checkpoint folders."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs.durable import checksum_of, open_hashed, sync, writing
from regkit.runs.own_files import free_name
from regkit.runs.shard_index import INDEX

CHECKSUMS = "checksums.json"
WEIGHTS = "model.safetensors"
EVALUATED_WEIGHTS = "evaluated.safetensors"
STATE = "state.safetensors"
LAST_ROW = "last-row.jsonl"
"""The last row of metrics.jsonl when the checkpoint was saved."""
_READERS = 8


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def saved_steps(root: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def located(folder: Path, name: str) -> Path:
    """Return the path of a checkpoint's safetensors file or, if it is sharded, of its folder."""
    shards = shards_folder(folder, name)
    return shards if (shards / INDEX).exists() else folder / name


def shards_folder(folder: Path, name: str) -> Path:
    return (folder / name).with_suffix("")


def partial_for(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Return what is wrong with a checkpoint, or None. Each rank can check a share of the files."""
    try:
        expected = json.loads((folder / CHECKSUMS).read_bytes())
    except OSError as error:
        return f"{CHECKSUMS} cannot be read ({error.strerror})"
    except ValueError:
        expected = None
    states = STATE, f"{Path(STATE).stem}/{INDEX}"
    if not isinstance(expected, dict) or not any(name in expected for name in states):
        return f"{CHECKSUMS} is damaged"

    def check(name: str) -> str | None:
        try:
            is_valid = checksum_of(folder / name) == expected[name]
        except (OSError, ValueError) as error:
            return f"{name} cannot be read ({getattr(error, 'strerror', error)})"
        return None if is_valid else f"{name} does not match its checksum"

    with ThreadPoolExecutor(_READERS) as pool:
        return next(filter(None, pool.map(check, sorted(expected)[rank::ranks])), None)


@contextmanager
def creating(folder: Path, checksums: dict[Path, str] | None = None) -> Iterator[Path]:
    """Yield a folder to fill, and rename it to `folder` once it is checksummed and synced.

    The block may put into `checksums` the files that it has hashed and synced itself.
    """
    partial, known = partial_for(folder), {} if checksums is None else checksums
    try:
        with writing(folder):
            partial.mkdir(parents=True, exist_ok=True)  # another rank may have come first
            yield partial
            others = [path for path in partial.rglob("*") if path not in known]
            known |= {path: checksum_of(path) for path in others if path.is_file()}
            by_name = {path.relative_to(partial).as_posix(): known[path] for path in sorted(known)}
            (partial / CHECKSUMS).write_text(json.dumps(by_name, indent=2))
            for path in (*others, partial / CHECKSUMS, partial):
                sync(path)
            partial.rename(folder)
            sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy(source: Path, folder: Path) -> None:
    """Copy a checkpoint, and raise if the copy's checksums differ from the source's."""
    try:
        expected = json.loads((source / CHECKSUMS).read_bytes())
    except OSError as error:
        raise UserError(f"{source} cannot be read: {error.strerror}.") from None
    checksums: dict[Path, str] = {}
    with creating(folder, checksums) as partial:
        for name in expected:
            (partial / name).parent.mkdir(exist_ok=True)
            with (source / name).open("rb") as old, open_hashed(partial / name, checksums) as new:
                shutil.copyfileobj(old, new, 2**22)
    if json.loads((folder / CHECKSUMS).read_bytes()) != expected:
        raise UserError(f"{source} does not match its checksums.")


def remove(folder: Path) -> None:
    # Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
    with writing(folder):
        shutil.rmtree(folder.rename(partial_for(folder)))


def prune(root: Path, keep_last: int, kept: Collection[int]) -> None:
    for old in saved_steps(root)[:-keep_last]:
        if old not in kept and not _has_users_files(folder := folder_for(root, old)):
            remove(folder)


def _has_users_files(folder: Path) -> bool:
    """Return whether the user has added files. Hidden ones come from a file browser or NFS."""
    with suppress(OSError, ValueError, TypeError):
        own = {CHECKSUMS, *json.loads((folder / CHECKSUMS).read_bytes())}
        files = (path for path in folder.rglob("[!.]*") if not path.is_dir())
        return any(path.relative_to(folder).as_posix() not in own for path in files)
    return False


def set_aside(folder: Path) -> None:
    target = folder.with_name(f"damaged-{folder.name}")
    with writing(target):
        folder.rename(free_name(target, "{name}-{number}") if target.exists() else target)


def remove_partial(root: Path) -> None:
    for partial in root.glob(".step-*.partial"):
        shutil.rmtree(partial)
