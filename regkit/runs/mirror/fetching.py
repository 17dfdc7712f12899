"""Reads a mirror: whole for a resume, its weights for `pretrained`, or its records for a table."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from regkit.registry.errors import UserError
from regkit.runs import locks
from regkit.runs.durable import checksum_of, put_in_place, writing
from regkit.runs.folder import MAIN_RANK_LOCK
from regkit.runs.mirror import lease, state
from regkit.runs.mirror.sending import checkpoint_step
from regkit.runs.mirror.store import (
    OWN,
    ConflictError,
    Manifest,
    Mirror,
    fingerprint,
    is_url,
    reach,
    timeout,
)
from regkit.runs.own_files import DATASET_METADATA, is_among

RECORDS = ("run.json", "config.yaml", "metrics.jsonl", "code*/snapshot.json")
"""What a table of runs reads, as shell patterns."""
_NEEDED = (*RECORDS, "code/*", "fingerprints.json", "trained-on.npz", *DATASET_METADATA)
_ONLY_TO_LOOK_AT = ("logs/*", "media/*", "profile/*", "errors/*", "tensorboard/*", "wandb/*")
_TRIES = 5


def manifest_of_run(mirror: Mirror) -> Manifest:
    if not ((manifest := mirror.manifest()) and manifest.files):
        raise UserError(f"There is no mirror of a run at {mirror.url}.")
    return manifest


def fetch(mirror: Mirror, manifest: Manifest, folder: Path, names: Iterable[str]) -> list[str]:
    """Download the files that `folder` lacks, with run.json last. Return those that are damaged."""

    def is_valid(name: str) -> bool:
        entry, file = manifest.files[name], folder / name
        partial = file.with_name(f".{file.name[:200]}.partial")
        with writing(file):
            if file.is_file() and (stat := file.stat()).st_size == entry.size:
                is_as_fetched = stat.st_mtime_ns == entry.mtime_ns and not entry.is_recent
                if is_as_fetched or checksum_of(file) == entry.sha256:
                    return True
            file.parent.mkdir(parents=True, exist_ok=True)
            exists = mirror.download(entry.place(name), partial)
            if not exists or checksum_of(partial) != entry.sha256:
                partial.unlink(missing_ok=True)
                return False
            os.utime(partial, ns=(entry.mtime_ns, entry.mtime_ns))
            put_in_place(partial, file)
        return True

    others = [name for name in names if name != "run.json"]
    valid = [*mirror.each(is_valid, others), is_valid("run.json")]
    return [name for name, is_so in zip([*others, "run.json"], valid, strict=True) if not is_so]


def _fetch_newest(
    mirror: Mirror, folder: Path, choose: Callable[[Manifest], Iterable[str]]
) -> tuple[Manifest, list[str]]:
    """Fetch one consistent state, although a live run may replace files meanwhile."""
    manifest = manifest_of_run(mirror)
    for _ in range(_TRIES):
        _remove_others(folder, manifest)
        damaged = fetch(mirror, manifest, folder, choose(manifest))
        if not damaged or (newer := manifest_of_run(mirror)) == manifest:
            _make_links_and_folders(folder, manifest)
            return manifest, damaged
        manifest = newer
    raise UserError(f"The mirror {mirror.url} changes faster than it can be read. Try again.")


def _remove_others(folder: Path, manifest: Manifest) -> None:
    """Remove what was fetched for an earlier manifest."""
    for path in sorted(folder.rglob("[!.]*"), reverse=True):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():  # such as the one to hf/, whose place its archive takes
            if any(f"{each}/".startswith(f"{name}/") for each in manifest.files):
                path.unlink()
        elif path.is_file() and name not in manifest.files:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _make_links_and_folders(folder: Path, manifest: Manifest) -> None:
    for name in manifest.empty_folders:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name, target in manifest.links.items():
        link = folder / name
        if not os.path.lexists(link) and link.parent.resolve().is_relative_to(folder.resolve()):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)


def _refuse_damaged(mirror: Mirror, names: Sequence[str]) -> None:
    if names:
        raise ConflictError(f"{mirror.url}/{names[0]} is missing, or does not match its checksum.")


def restore(mirror: Mirror, folder: Path) -> None:
    """Download the run into a new folder. Damaged files are skipped unless a resume needs them."""
    log = logging.getLogger(__name__)
    log.info(f"Fetching the run from {mirror.url}")
    manifest, damaged = _fetch_newest(mirror, folder, lambda manifest: manifest.files)
    _refuse_damaged(mirror, [name for name in damaged if is_among(name, _NEEDED)])
    for name in damaged:
        log.warning(f"{mirror.url}/{name} is damaged or missing, and is left out.")
    whole_at = None if damaged else fingerprint(mirror.url)
    writers = {manifest.writer: manifest.serial}
    state.update(folder, writers=writers, whole_at=whole_at, damaged=damaged)


def cached_at(url: str, cache: Path) -> Path:
    url = url.rstrip("/")
    return cache / "mirrors" / fingerprint(url) / url.rpartition("/")[2]


def fetch_weights(mirror: Mirror, folder: Path, checkpoint: object) -> None:
    """Bring a cached copy up to date, without the checkpoints that `checkpoint` does not need."""

    def choose(manifest: Manifest) -> Iterator[str]:
        text = mirror.read(manifest.files["run.json"].place("run.json"))
        try:
            record = json.loads(text or b"")
        except ValueError:
            record = {}  # its checksum will fail too
        steps = {"final": record.get("step"), "best": (record.get("best") or {}).get("step")}
        wanted = steps.get(str(checkpoint), checkpoint)
        saved = sorted({step for step in map(checkpoint_step, manifest.files) if step is not None})
        if isinstance(checkpoint, int) and checkpoint not in saved:
            listed = ", ".join(map(str, saved)) or "none"
            raise UserError(
                f"{mirror.url} has no checkpoint {checkpoint}. Steps with one: {listed}."
            )
        for name in manifest.files:
            is_needed = checkpoint_step(name) in (None, wanted) or (folder / name).exists()
            yield from [name] * (is_needed and not is_among(name, _ONLY_TO_LOOK_AT))

    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"):
        _refuse_damaged(mirror, _fetch_newest(mirror, folder, choose)[1])


class Places:
    """The folders that a reader was given, with a temporary one for each URL."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self.urls: dict[Path, str] = {}

    def url_of(self, path: str | Path) -> str | None:
        for folder, url in self.urls.items():
            if Path(path).is_relative_to(folder):
                return url + str(path).removeprefix(str(folder))
        return None

    def with_urls(self, value: Any) -> Any:
        """Return a record in which mirrors are named by their URLs."""
        if isinstance(value, dict) and self.urls:
            return {name: self.with_urls(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(self.with_urls, value))
        return self.url_of(value) or value if isinstance(value, str) else value


@contextmanager
def opened(given: Iterable[str | os.PathLike[str]], patterns: Sequence[str]) -> Iterator[Places]:
    """Fetch these files of each run at or below the URLs among `given`."""
    places = Places()
    with ExitStack() as stack:
        for place in dict.fromkeys(os.fspath(each) for each in given):
            if not is_url(place):
                places.folders.append(Path(place).expanduser())
                continue
            temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="regkit-"))
            top, root = reach(place, timeout()), Path(temporary, "mirror").resolve()
            places.folders.append(root)
            places.urls[root] = top.url
            for name in _mirrors_below(top, ""):
                try:
                    if _fetch_to_read(Mirror(f"{top.url}/{name}"), root / name, patterns):
                        # A run's status goes by this lock.
                        stack.enter_context(locks.holding(root / name / MAIN_RANK_LOCK))
                except ConflictError as error:
                    if not name:
                        raise
                    logging.getLogger(__name__).warning(f"A run is left out. {error}")
                    shutil.rmtree(root / name, ignore_errors=True)
            if not root.exists():
                raise UserError(f"There is no mirror of a run at or below {top.url}.")
        yield places


def _fetch_to_read(mirror: Mirror, folder: Path, patterns: Sequence[str]) -> bool:
    """Fetch the files that match `patterns`, and return whether the run is live."""
    if not ((manifest := mirror.manifest()) and manifest.files):
        return False
    is_live = lease.seems_held(mirror)  # first, since it may be about to finish
    _, damaged = _fetch_newest(
        mirror, folder, lambda found: [name for name in found.files if is_among(name, patterns)]
    )
    _refuse_damaged(mirror, [name for name in damaged if is_among(name, _NEEDED)])
    return is_live


def _mirrors_below(top: Mirror, folder: str) -> Iterator[str]:
    if OWN in (names := top.listing(folder)):
        yield folder
    else:
        for name in sorted(name for name, is_folder in names.items() if is_folder):
            yield from _mirrors_below(top, f"{folder}/{name}".lstrip("/"))
