"""Makes a new run folder, which exists whole or not at all."""

import errno
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs import locks
from regkit.runs.durable import StorageError, replace_file, sync, writing
from regkit.runs.folder import LAUNCHER_LOCK, OUTGOING_CODE, RunFolder
from regkit.runs.own_files import RUN_NAMES, free_name, is_among, refuse_taken
from regkit.runs.run_json import RunJson

_STAGING = ".regkit-partial"


def file_name(text: str) -> str:
    """Return `text` as a safe file name."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:60] or "run"


def local_path(out: Path) -> Path:
    """Resolve `--out`. Refuse a URL, since `s3://bucket/run` would make a folder named `s3:`."""
    if len(out.parts) > 1 and re.fullmatch(r"[a-zA-Z][a-zA-Z0-9+.-]+:", out.parts[0]):
        raise UserError(
            f"--out is a URL ({out.parts[0]}//...), and regkit writes only to a file system. "
            "Give a local or mounted path, and add mirror=URL for a copy there."
        )
    return out.expanduser().resolve()


def default_folder(home: Path, name: str, label: str | None = None) -> Path:
    unique = filter(None, [time.strftime("%Y%m%d-%H%M%S"), label, secrets.token_hex(3)])
    return Path(home, "runs", file_name(name), "-".join(unique)).resolve()


def create_atomically(
    folder: Path,
    fill: Callable[[Path], None],
    names: Collection[str] = RUN_NAMES,
    record: str = "run.json",
) -> bool:
    """Have `fill` write a hidden folder, and move that into place. Return whether this did so.

    It does not if `folder` has its `record` already, or another process is at work there.
    `fill` writes the record last. `names` are refused if the user has them in `folder`.
    """
    if (folder / record).exists():
        return False
    if folder.exists():
        with suppress(locks.LockHeldError):
            return _move_in(folder, fill, names, record)
        return False
    prefix = f".{folder.name[:50]}{_STAGING}-"
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        for lock in folder.parent.glob(f".*{_STAGING}-*/{LAUNCHER_LOCK}"):
            if lock.parent.name.startswith(prefix) and _is_abandoned(lock):
                shutil.rmtree(lock.parent, ignore_errors=True)
    staging = folder.with_name(prefix + secrets.token_hex(4))
    with _staged(staging, folder), locks.holding(staging / LAUNCHER_LOCK):
        fill(staging)
        try:
            staging.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            return create_atomically(folder, fill, names, record)  # it has appeared meanwhile
        sync(folder.parent)
    return True


def _is_abandoned(lock: Path) -> bool:
    """Return whether its holder is gone. An empty lock file is about to be taken."""
    with suppress(OSError):
        return bool(lock.stat().st_size) and locks.is_held(lock) is False
    return False


def _move_in(
    folder: Path, fill: Callable[[Path], None], names: Collection[str], record: str
) -> bool:
    """Fill a folder that the user has made, with the record as the last entry."""
    staging = folder / _STAGING
    if not (staging.exists() or (folder / record).exists()):
        refuse_taken(folder, names)  # before even a lock file is left there
    with locks.holding(folder / LAUNCHER_LOCK):
        if (folder / record).exists():
            return False
        # With its record it is whole, and a crash has interrupted the moves below.
        is_new = not (staging / record).exists()
        if is_new:
            shutil.rmtree(staging, ignore_errors=True)
            refuse_taken(folder, names)
            with _staged(staging, folder, keep=True):
                fill(staging)
        entries = sorted(_to_move(staging, folder, names), key=lambda name: name == record)
        refuse_taken(folder, entries)
        with writing(folder):
            for name in entries:
                (staging / name).rename(folder / name)
                sync(folder)
            shutil.rmtree(staging)
    return is_new


def _to_move(staging: Path, folder: Path, names: Collection[str]) -> Iterator[str]:
    """Yield what to rename. A run from a mirror may have written into a folder of the user's."""
    for name in os.listdir(staging):
        if (staging / name).is_dir() and (folder / name).is_dir() and not is_among(name, names):
            yield from (f"{name}/{each}" for each in _to_move(staging / name, folder / name, ()))
        else:
            yield name


@contextmanager
def _staged(staging: Path, folder: Path, keep: bool = False) -> Iterator[None]:
    """Make `staging`, and remove it afterwards. `keep` leaves it if the block succeeds."""
    is_done = False
    try:
        with writing(folder):
            staging.mkdir()
            yield
        is_done = True
    except StorageError as error:
        raise StorageError(str(error).replace(str(staging), str(folder))) from error.__cause__
    finally:
        if not (keep and is_done):
            shutil.rmtree(staging, ignore_errors=True)


def create(folder: Path, name: str, config: str, code: Snapshot, extra: dict[str, Any]) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
    store_code(code, folder / "code")
    replace_file(folder / "config.yaml", config.encode())
    RunJson(folder).create(name, extra)  # last, because this is what makes it a run folder


def store_code(code: Snapshot, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with writing(folder):
        for name, content in code.contents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            sync(folder / name)


def replace_code(run: RunFolder, code: Snapshot, **more: bool) -> Path:
    """Replace the run's code, and return the folder that keeps the earlier code.

    The last rename commits the swap.
    """
    kept, git = free_name(run.dir / "code", "{name}-{number}"), git_state(code)
    with writing(kept):
        run.code_dir.rename(run.dir / OUTGOING_CODE)
    try:
        store_code(code, run.dir / "code")
        RunJson(run.dir).add_code_change(kept.name, **more)
        with writing(kept):
            (run.dir / OUTGOING_CODE).rename(kept)
    finally:
        undo_unfinished_swap(run)
    RunJson(run.dir).set_git(git)
    return kept


def put_code_back(run: RunFolder, kept: Path) -> None:
    kept.rename(run.dir / OUTGOING_CODE)
    undo_unfinished_swap(run)


def undo_unfinished_swap(run: RunFolder) -> None:
    """Restore the code after an interrupted swap. The caller must hold the launcher's lock."""
    if (outgoing := run.dir / OUTGOING_CODE).exists():
        shutil.rmtree(run.dir / "code", ignore_errors=True)
        RunJson(run.dir).drop_unfinished_code_change()
        with writing(outgoing):
            outgoing.rename(run.dir / "code")


def git_state(code: Snapshot) -> dict[str, Any] | None:
    """Return the git state of the user's code or, without any code, of the working directory."""
    folder = (code.root / next(iter(code.files))).parent if code.files else Path.cwd()
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    text = output.stdout.decode(errors="replace")
    found = dict(re.findall(r"^# branch\.(oid|head) (.*)$", text, re.MULTILINE))
    dirty = any(not line.startswith("#") for line in text.splitlines())
    return {"commit": found.get("oid"), "branch": found.get("head"), "dirty": dirty}
