"""Hashes all that a point reads from files, so that a study never serves a stale result.

A resume's fingerprints may sample a file, because a run must start quickly. These do not.
"""

import functools
import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config.problems import Key, dotted
from regkit.config.secrets import conceal, filled_in
from regkit.config.tree import Tree, walk
from regkit.experiment.inputs import OUTPUTS, weight_files
from regkit.kinds.plan import Plan
from regkit.kinds.sources import PLACES
from regkit.registry.errors import UserError
from regkit.runs import forks
from regkit.runs.durable import checksum_of
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.own_files import RUN_NAMES, is_among
from regkit.studies.configs import hash_of

InputHashes = dict[str, list[str]]
"""By config key: a path, and a hash of what it holds. That is empty if it holds nothing yet."""
_READ_EACH_TIME, _MOST_READ, _COST_OF_OPENING = 2**26, 2**35, 2**17


class InputHasher:
    def __init__(self, remembered: dict[str, str]) -> None:
        self.remembered = remembered
        """Cached hashes of large data, keyed by a hash of its files' names, sizes and times."""
        self.of_path = functools.cache(self._of_path)
        self.of_files = functools.cache(self._of_files)

    def of_config(self, plan: Plan, counts: Callable[[Key], bool]) -> InputHashes:
        """Hash the content of each path in the config whose key `counts` accepts."""
        config, found = Tree(plan.config, {}), {}
        for key, value in walk(plan.config):
            if not (isinstance(value, str) and value and counts(key)) or key[-1] == "_name_":
                continue
            # A part may write where these point.
            if key[0] == "hooks" or key[:2] == ("job", "trainer"):
                continue
            if _is_path(key, text := filled_in(value)):
                path, around = Path(os.path.abspath(text)), config.get(key[:-1])
                if os.path.isfile(path / "run.json"):
                    arguments = around if isinstance(around, dict) else {}
                    digest = self.of_run(RunFolder(path), arguments.get("checkpoint", "final"))
                else:
                    digest = self.of_path(path)
                found[dotted(key)] = [conceal(str(path), with_watched=True), digest]
        return found

    def of_run(self, run: RunFolder, checkpoint: Any) -> str:
        """Hash a run's weights, its scaling and numbering of data, and the extra files it wrote."""
        files = []
        with suppress(OSError, ValueError, UserError):  # for the part that loads them to report
            path = checkpoint if isinstance(checkpoint, Path) else run.dir
            files = weight_files(path, checkpoint)
        if files == [run.weights_file]:  # which under `export: unload` is only the base
            files = sorted([*run.dir.glob("*.safetensors"), *run.dir.glob("adapter/*.safetensors")])
        weights = self.of_files(tuple(("", str(each)) for each in files or [run.metrics_file]))
        known = forks.encoding_of(run), (record := record_of(run)).from_data, record.generation
        encoding = json.dumps(known, sort_keys=True)
        names = (n for n in sorted(os.listdir(run.dir)) if not is_among(n, (".*", *RUN_NAMES)))
        written = [(name, self.of_path(run.dir / name)) for name in names]
        return hash_of([weights, written, re.sub(r'"attempt": \d+', "", encoding)])

    def _of_path(self, path: Path, until: float | None = None) -> str:
        """Hash a file, a folder or a glob, without the files that were written after `until`."""
        root, matches = path, [""]
        if not os.path.exists(path):
            root = next(each for each in path.parents if os.path.isdir(each))
            matches = sorted(glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True))
        files = (file for each in matches for file in _files_in(root / each))
        files = (file for file in files if until is None or os.path.getctime(file) <= until)
        return self.of_files(tuple((str(file.relative_to(root)), str(file)) for file in files))

    def _of_files(self, named: Iterable[tuple[str, str]]) -> str:
        """Hash names and contents. Return "" if there is no file, as before a download."""
        try:
            files = [(name, Path(file), os.stat(file)) for name, file in named]
            cost = sum(max(stat.st_size, _COST_OF_OPENING) for *_, stat in files)
            if cost > _MOST_READ:
                return hash_of([(name, s.st_size, int(s.st_mtime)) for name, _, s in files])
            state = hash_of([(n, f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, f, s in files])
            if not files or state in self.remembered:
                return self.remembered.get(state, "")
            with ThreadPoolExecutor() as threads:
                contents = list(threads.map(checksum_of, (file for _, file, _ in files)))
        except OSError:
            return ""
        digest = hash_of([[name for name, *_ in files], contents])
        if cost > _READ_EACH_TIME:
            self.remembered[state] = digest
        return digest


def _is_path(key: Key, text: str) -> bool:
    """Return whether a config value names a path.

    The check has made paths absolute, apart from those that are annotated as text.
    """
    is_data = key[0] == "data" or "datamodule" in key
    is_folder = (is_data or "/" in text or key[-1] in PLACES) and os.path.isdir(text)
    is_glob = is_data and re.search("[/.]", text) and next(glob.iglob(text), None)
    return bool(os.path.isabs(text) or os.path.isfile(text) or is_folder or is_glob)


def _files_in(path: Path, around: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at or below `path`, following links.

    Hidden files and run folders are left out, since they come and go beside the data.
    """
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := path.resolve()) not in around:
        names = sorted(os.listdir(path)) if os.access(path, os.R_OK) else []
        for name in names if OUTPUTS.isdisjoint(names) else ():
            if name[0] != "." and name != "__pycache__":
                yield from _files_in(path / name, (*around, real))
