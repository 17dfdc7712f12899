"""Checks a run's mirror before the queue, and makes a run folder from one."""

import itertools
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs import creation
from regkit.runs.folder import RunFolder, mirror_of
from regkit.runs.mirror import fetching, lease, state
from regkit.runs.mirror.store import OWN, Manifest, Mirror, MirrorError, fingerprint, reach, timeout
from regkit.runs.own_files import RUN_NAMES, is_among
from regkit.runs.text import show_path

_log = logging.getLogger(__name__)


def _inspect(url: str, folder: Path, staging: Path, seconds: float) -> tuple[Mirror, Manifest]:
    """Refuse a mirror that is in use, is not regkit's or cannot be written."""
    scheme, _, place = url.partition("://")
    if scheme in ("file", "local") and Path(place).resolve().is_relative_to(folder):
        raise UserError(f"The mirror {url} is inside the run folder. Choose a place beside it.")
    mirror = reach(url, seconds)
    lease.manifest_unless_foreign(mirror)
    _, dead_lease = lease.wait_until_free(mirror, state.state_of(staging).dead_lease)
    mirror.write(probe := f"{OWN}/probe-{secrets.token_hex(4)}", b"")
    mirror.delete(probe)
    state.update(staging, dead_lease=dead_lease)
    return mirror, lease.manifest_unless_foreign(mirror)


@contextmanager
def _refusing_outage() -> Iterator[None]:
    try:
        yield
    except MirrorError as error:
        raise UserError(
            f"{str(error).rstrip('.')}.\nIt may hold earlier work, so nothing was started. Check "
            "the URL and the credentials, or run without it: mirror=null"
        ) from None


def check(url: str | None, folder: Path) -> None:
    """Refuse a mirror that is not this run's to write."""
    if not url:
        return
    known = state.state_of(folder)
    is_known = known.checked == fingerprint(url)
    with _refusing_outage():
        try:
            seconds = timeout() / (lease.BEATS if is_known else 1)
            mirror, manifest = _inspect(url, folder, folder, seconds)
        except MirrorError:
            if is_known:  # the uploader checks it once it answers
                return
            raise
    lease.refuse_unknown(mirror, manifest, known, folder)
    state.update(folder, checked=fingerprint(url))


def restore_if_there(
    url: str, folder: Path, staging: Path, refuse_other: Callable[[RunFolder], None]
) -> bool:
    """Check a new folder's mirror, and fetch the run that it holds. Return whether it holds one."""
    _record_users_files(folder, staging)
    state.update(staging, checked=fingerprint(url))
    with _refusing_outage():
        mirror, manifest = _inspect(url, folder, staging, timeout())
        if manifest.files:
            with fetching.opened([url], ("run.json", "config.yaml", "code/*")) as places:
                refuse_other(RunFolder(places.folders[0]))
            _fetch(mirror, folder, staging)
    return bool(manifest.files)


def _record_users_files(folder: Path, staging: Path) -> None:
    held = os.listdir(folder) if folder.is_dir() else []
    left_out = [name for name in held if name[0] != "." and not is_among(name, RUN_NAMES)]
    began = staging.stat().st_mtime_ns  # by the file system's clock
    state.update(staging, left_out=left_out, began_ns=began)


def _fetch(mirror: Mirror, folder: Path, staging: Path) -> None:
    fetching.restore(mirror, staging)
    held = state.state_of(staging).left_out
    renamed = [free for name in held for free in _make_room(folder / name, staging / name)]
    state.update(staging, left_out=[*held, *(e.name for e in renamed if e.parent == folder)])
    for name in held:  # or they would pass for the user's files from before the run
        for file in filter(Path.is_file, (staging / name, *(staging / name).rglob("*"))):
            os.utime(file)


def _make_room(own: Path, restored: Path) -> Iterator[Path]:
    """Rename what the user has where the run has a file, such as a log that a shell has opened."""
    if all(each.is_dir() and not each.is_symlink() for each in (own, restored)):
        for name in os.listdir(restored):
            yield from _make_room(own / name, restored / name)
    elif os.path.lexists(own) and os.path.lexists(restored):
        names = (f"{own.name}.replaced-{number}" for number in itertools.count(1))
        free = (n for n in names if not any(os.path.lexists(e.parent / n) for e in (own, restored)))
        yield (new := own.rename(own.with_name(next(free))))
        _log.warning(f"The run has a {restored.name} too, so yours is now {show_path(new)}.")


def restore(url: str, out: Path, overrides: Sequence[str]) -> tuple[Path, list[str]]:
    """For `resume URL`: return the run's folder, and the overrides that keep it at this URL."""
    folder, url = creation.local_path(out), url.rstrip("/")
    is_kept = not any(text.lstrip("+~").partition("=")[0] == "mirror" for text in overrides)

    def fill(staging: Path) -> None:
        mirror = reach(url, timeout())
        fetching.manifest_of_run(mirror)
        if is_kept:
            restore_if_there(url, folder, staging, lambda run: None)
        else:
            _record_users_files(folder, staging)
            _fetch(mirror, folder, staging)

    if not creation.create_atomically(folder, fill):
        _refuse_another_run(url, RunFolder(folder))
    is_moved = is_kept and mirror_of(RunFolder(folder)) != url
    return folder, [*[f'mirror="{url}"'] * is_moved, *overrides]


def _refuse_another_run(url: str, run: RunFolder) -> None:
    """Refuse a folder that holds another run. A repeated command passes, even during an outage."""
    known = state.state_of(run.dir)
    if not (known.checked == fingerprint(url) and known.writers):
        mirror = reach(url, timeout())
        lease.refuse_unknown(mirror, fetching.manifest_of_run(mirror), known, run.dir)
