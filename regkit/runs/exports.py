"""Puts a run's export in place, and checks it against the checksums that run.json has of it."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.durable import checksum_of, sync, writing
from regkit.runs.folder import RunFolder, record_of, run_around
from regkit.runs.own_files import free_name
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path

EARLIER = "exports"
"""Holds `step-N`, the export of each step at which the run had finished before."""
ATTRIBUTES = "attributes.safetensors"
"""Saved beside a LightningModule's weights, as its hooks also run after the last checkpoint."""
_FOLDERS = ("hf", "adapter")
_EDITABLE = (".json", ".jinja", ".md", ".txt", ".py")
"""Users may edit these files beside the weights, so they only have to be there and readable."""
_CACHE_ABOVE_BYTES = 2**24
_checksums: dict[tuple[int, ...], str] = {}
_log = logging.getLogger(__name__)


@contextmanager
def creating(run: RunFolder, step: int) -> Iterator[Path]:
    """Yield a folder to fill. Its files then take the place of the run's earlier export."""
    partial = run.dir / ".export.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(run.weights_file):
            partial.mkdir()
            yield partial
            files = {}
            for file in sorted(filter(Path.is_file, partial.rglob("*"))):
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors makes its files private
                sync(file)
                files[file.relative_to(partial).as_posix()] = checksum_of(file)
            edited = _make_room(run, step, files)
            # Before the files move, so that after a crash each of them is known as the run's.
            RunJson(run.dir).set_export(step, files)
            for name in files.keys() - edited:
                _move(partial / name, run.dir / name)
                if (run.dir / name).stat().st_size > _CACHE_ABOVE_BYTES:
                    _checksums[_version(run.dir / name)] = files[name]
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _make_room(run: RunFolder, step: int, files: dict[str, str]) -> set[str]:
    """Move old files out of the new export's way. Return the names whose edited version stays."""
    earlier = record_of(run).export or {"step": step, "files": {}}
    own = [name for name, old in earlier["files"].items() if _checksum(run.dir / name) == old]
    if earlier["step"] == step:
        for name in set(own) - files.keys():
            (run.dir / name).unlink()
    elif own:
        _archive(run, earlier, own)
    edited = set()
    for name in files.keys() - own:
        file = run.dir / name
        if not os.path.lexists(file) or _checksum(file) == files[name]:
            continue
        is_as_before = earlier["files"].get(name) == files[name]
        if file.name == "README.md" or (is_as_before and not _fault(file, files[name])):
            edited.add(name)
        else:
            _set_aside(file)
    return edited


def _set_aside(file: Path) -> None:
    aside = file.rename(free_name(file, "{name}.replaced-{number}"))
    _log.warning(f"{show_path(file)} was not as the run had written it. It is now {aside.name}.")


def _archive(run: RunFolder, export: dict[str, Any], own: list[str]) -> None:
    """Move an export to `exports/`, since another run may have been trained on top of it."""
    archive = checkpoints.folder_for(run.dir / EARLIER, export["step"])
    if (archive / "hf").is_symlink():  # from `link_for_archive`
        (archive / "hf").unlink()
    # The settings are copied, so that the user's edits stay and are archived too.
    inside = (file for name in _FOLDERS for file in run.dir.glob(f"{name}/*"))
    settings = [f.relative_to(run.dir).as_posix() for f in inside if f.suffix in _EDITABLE]
    for name in dict.fromkeys([*settings, *own]):
        file, target = run.dir / name, archive / name
        if os.path.lexists(target) and _checksum(target) != _checksum(file):
            _set_aside(target)
        if name in own:
            _move(file, target)
        elif file.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def link_for_archive(folder: Path) -> Path | None:
    """If this is a run's hf/, link to it from where an extension will move it, and return that."""
    with suppress(OSError, UserError):  # it may be another user's run
        if folder.name == "hf" and (folder.parent / "run.json").is_file():
            record = record_of(run := RunFolder(folder.parent))
            step = record.export["step"] if record.export else record.step
            link = checkpoints.folder_for(run.dir / EARLIER, step) / "hf"
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to("../../hf")
            return link
    return None


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file, target)  # hf/ may be a link to another disk
    sync(target.parent)


def accept_own_edits(run: RunFolder) -> None:
    """Record the export as the job or a hook has left it, after converting it, for example."""
    if not (export := record_of(run).export):
        return
    # An edited setting keeps its old checksum, by which a later export knows to leave it.
    now = {
        name: old if _is_editable(run.dir / name) else _checksum(run.dir / name)
        for name, old in export["files"].items()
        if (run.dir / name).is_file()
    }
    if now != export["files"]:
        RunJson(run.dir).set_export(export["step"], now)


def adopt(run: RunFolder) -> None:
    """Record the weights of a finished run that has no checksums of its export."""
    if record_of(run).export is None:
        inside = (file for name in _FOLDERS for file in run.dir.glob(f"{name}/*.safetensors"))
        config = run.dir / "adapter" / "adapter_config.json"
        found = filter(Path.is_file, (run.weights_file, config, *inside))
        files = {file.relative_to(run.dir).as_posix(): _checksum(file) for file in found}
        RunJson(run.dir).set_export(run.step, files)


def damage(run: RunFolder, within: Path | None = None) -> str | None:
    """Return what is wrong with the export, or with its part at or below `within`."""
    record = record_of(run)
    if record.export:
        files = record.export["files"]
    else:  # stored without checksums
        last = checkpoints.folder_for(run.checkpoints_dir, record.step)
        has_model = checkpoints.located(last, checkpoints.WEIGHTS).exists()
        is_finished = record.status == "finished"
        files = {run.weights_file.name: None} if has_model and is_finished else {}
    for export in record.earlier_exports if within else ():
        archive = checkpoints.folder_for(Path(EARLIER), export["step"])
        files = files | {f"{archive}/{name}": each for name, each in export["files"].items()}
    for name, checksum in files.items():
        file = run.dir / name
        if file.is_relative_to(within or run.dir) and (fault := _fault(file, checksum)):
            return f"{name} {fault}"
    return None


def _is_editable(file: Path) -> bool:
    return file.suffix in _EDITABLE and file.name not in ("merges.txt", "vocab.txt")


def _fault(file: Path, checksum: str | None) -> str | None:
    if not file.is_file():
        return None if file.name == "README.md" else "is missing"
    if not _is_editable(file) and checksum not in (None, _checksum(file)):
        return "does not match its checksum"
    if file.suffix == ".json":
        try:
            json.loads(file.read_bytes())
        except ValueError:
            return "is not valid JSON"
    return None


def can_rewrite(run: RunFolder) -> bool:
    return checkpoints.damage(checkpoints.folder_for(run.checkpoints_dir, run.step)) is None


def refuse_damaged(path: Path) -> None:
    """Refuse a file or folder that is part of a run's export, and no longer as it was written."""
    path = path.resolve()
    if (run := run_around(path)) and run.dir != path and (fault := damage(run, path)):
        fix = "No checkpoint is left to write it from, so restore it from a backup."
        if can_rewrite(run) and not fault.startswith(EARLIER):
            fix = f"To write it again: regkit resume {show_path(run.dir)}"
        raise UserError(f"The export of {show_path(run.dir)} is damaged: {fault}. {fix}")


def _checksum(file: Path) -> str | None:
    """Hash a file. A large one is cached, as a command asks for its weights several times."""
    if not file.is_file():
        return None
    if file.stat().st_size <= _CACHE_ABOVE_BYTES:
        return checksum_of(file)
    if (version := _version(file)) not in _checksums:
        _checksums[version] = checksum_of(file)
    return _checksums[version]


def _version(file: Path) -> tuple[int, ...]:
    stat = file.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
