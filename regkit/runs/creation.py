"""Makes a new run folder."""

import itertools
import re
import secrets
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs.durable import replace_file, sync, writing
from regkit.runs.folder import (
    FORMAT,
    LAUNCHER_LOCK,
    OUTGOING_CODE,
    RunFolder,
    now,
    updating,
    write_record,
)

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "checkpoints", "model.safetensors", "code")


def file_name(text: str) -> str:
    """`text` as one harmless part of a path."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:60] or "run"


def local_path(out: Path) -> Path:
    """For `--out`. As a path, `s3://bucket/run` would be a folder named `s3:`."""
    if len(out.parts) > 1 and re.fullmatch(r"[a-zA-Z][a-zA-Z0-9+.-]+:", out.parts[0]):
        raise UserError(
            f"--out is a URL ({out.parts[0]}//...), and regkit writes only to a file system. "
            "Give a local or mounted path, and copy it from there."
        )
    return out.expanduser().resolve()


def default_folder(home: Path, name: str, label: str | None = None) -> Path:
    unique = filter(None, [time.strftime("%Y%m%d-%H%M%S"), label, secrets.token_hex(3)])
    return Path(home, "runs", file_name(name), "-".join(unique)).resolve()


def make_room(folder: Path) -> None:
    """A folder with other files in it will do, as long as none of them would be overwritten."""
    if (folder / "sweep.json").exists():
        raise UserError(f"{folder} holds a sweep. Choose another --out.")
    taken = [name for name in _OWN_NAMES if (folder / name).exists()]
    begun = (folder / LAUNCHER_LOCK).exists() and set(taken) <= {"config.yaml", "code"}
    if taken and not begun and not (folder / "run.json").exists():
        raise UserError(
            f"{folder} is not a run folder, and a run would overwrite its {taken[0]}. "
            "Choose another --out."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / LAUNCHER_LOCK).touch()


def create(folder: Path, name: str, config: str, code: Snapshot, extra: dict[str, Any]) -> None:
    store_code(code, folder / "code")
    replace_file(folder / "config.yaml", config.encode())
    record = {"format": FORMAT, "name": name, "status": "queued", "step": 0, "created": now()}
    # Last, because this is what makes it a run folder.
    write_record(folder, record | {"summary": {}, "attempts": []} | extra)


def store_code(code: Snapshot, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with writing(folder):
        for name, content in code.contents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            sync(folder / name)


def replace_code(run: RunFolder, code: Snapshot) -> Path:
    """Returns the folder in which the earlier code is kept. The last rename makes it count."""
    names = (run.dir / f"code-{number}" for number in itertools.count(1))
    kept, git = next(name for name in names if not name.exists()), git_state(code)
    with writing(kept):
        run.code_dir.rename(run.dir / OUTGOING_CODE)
    try:
        store_code(code, run.dir / "code")
        with updating(run) as record:
            change = {"at": now(), "step": record.get("checkpoint") or 0, "earlier_code": kept.name}
            record.setdefault("changes", []).append(change)
        with writing(kept):
            (run.dir / OUTGOING_CODE).rename(kept)
    finally:
        undo_unfinished_swap(run)
    with updating(run) as record:
        record["git"] = git
    return kept


def put_code_back(run: RunFolder, kept: Path) -> None:
    kept.rename(run.dir / OUTGOING_CODE)
    undo_unfinished_swap(run)


def undo_unfinished_swap(run: RunFolder) -> None:
    """For the holder of the launcher's lock."""
    if (outgoing := run.dir / OUTGOING_CODE).exists():
        shutil.rmtree(run.dir / "code", ignore_errors=True)
        with updating(run) as record:
            changes = record.get("changes", [])
            if changes and not (run.dir / changes[-1].get("earlier_code", "")).exists():
                changes.pop()
        with writing(outgoing):
            outgoing.rename(run.dir / "code")


def git_state(code: Snapshot) -> dict[str, Any] | None:
    """Of the repository that holds the user's code or, if there is none, the working directory."""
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
