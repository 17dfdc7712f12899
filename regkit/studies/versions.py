"""Finds the run that is a point's result, or says why none is, and makes a new one.

A run fits if it has the point's config, and if the code that it has imported and the files that
it names are unchanged. A file counts by its content, and a parent by its weights.
"""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from regkit.config.differences import Difference
from regkit.config.problems import Key, dotted
from regkit.config.secrets import conceal
from regkit.config.tree import Tree, split_key, walk
from regkit.experiment import data_fingerprints, moved_splits
from regkit.experiment.run import Run
from regkit.experiment.source_run import source_of
from regkit.kinds.plan import Plan, sources_of_plans
from regkit.kinds.sources import sources_of
from regkit.lifecycle import changes, forking, predicting
from regkit.registry.errors import UserError
from regkit.registry.files import finder
from regkit.registry.snapshot import Snapshot
from regkit.registry.sources import Sources, digest, imported_from
from regkit.runs import checkpoints, creation, exports
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.run_json import RunJson
from regkit.runs.studies import PATHS, RECORD, VERSIONS, Point, Stage, StudyFolder, was_changed
from regkit.runs.weights import reported_weights
from regkit.studies.configs import Wanted, hash_of, is_within
from regkit.studies.input_hashes import InputHasher, InputHashes

_PREPARES_DATA = {"transform", "tokenizer", "fitted", "vocabulary", "context"}
_KEEPS_HELD_OUT = re.compile(
    r"(\w+_)?(batch_size|workers)|num_proc|pin_memory|prefetch_factor|\w*(aug|mixup|cutmix)\w*"
)
"""Matches the arguments of a DataModule that leave its held-out samples as they are."""
OF_PARENT, OF_ANCESTOR = "+parent", "+ancestor"
"""Suffixes for the hash of held-out data that another point writes."""


def decides_result(key: Key) -> bool:
    return key != ("trainer",) and changes.is_another_experiment(Difference(key, None, None))


def _is_hashed(key: Key, value: Any, hashes: InputHashes) -> bool:
    """Return whether a value is a path whose content counts in its place."""
    around = (dotted(key[:length]) for length in range(1, len(key)))
    is_inside = os.path.isabs(str(value)) and any(each in hashes for each in around)
    return isinstance(value, str) and (dotted(key) in hashes or is_inside)


class Versions:
    """Finds and creates the points' runs, and caches the hashes of the current files."""

    def __init__(self, study: StudyFolder, stand_ins: Path | None = None) -> None:
        self.study, self._stand_ins = study, stand_ins
        self._listed = functools.cache(self._list)
        self._hasher = InputHasher(study.record["stamps"])
        self._digest_of = functools.cache(self._digest)

    def hashes_of_files(self, plan: Plan) -> InputHashes:
        """Hash the files that each dataset lists, and any other path in the config as a whole."""
        listed = data_fingerprints.listed(plan.parts)
        listing = [each.key for each in plan.components() if hasattr(each.factory, "files_read")]
        found = self._hasher.of_config(plan, lambda key: _is_unlisted(key, listed))
        for key in (key for key in found if split_key(key)[:-1] in listing):
            found[key][1] *= any(split_key(each)[:-1] == split_key(key)[:-1] for each in listed)
        config = Tree(plan.config, {})
        for key, files in listed.items():
            named = config.get(split_key(key))
            path = named if isinstance(named, str) else conceal(files.paths[0], with_watched=True)
            found[key] = [path, self._hasher.of_files(files.named())]
        return found

    def hashes(self, stage: Stage, wanted: Wanted) -> InputHashes:
        found = self.hashes_of_files(wanted.plan)
        if wanted.parent and stage.kind in ("fork", "predict"):
            found["after"] = [str(wanted.parent.dir), self._hash_of_parent(stage, wanted)]
        return found

    def _hash_of_parent(self, stage: Stage, wanted: Wanted) -> str:
        assert wanted.parent
        step = wanted.fork or stage.options.get("checkpoint")
        step = reported_weights(wanted.parent, None) if step is None else step
        hashes = [self._hasher.of_run(wanted.parent, step)]
        if wanted.fork:  # which also takes the state of the optimizer and the hooks
            folders = wanted.parent.checkpoints_dir.glob("step-*")
            own = (each for each in folders if re.fullmatch(f"step-0*{wanted.fork}", each.name))
            hashes += map(self._hasher.of_path, own)
        return hash_of([hashes, wanted.fork, stage.options])

    def config_hash(self, plan: Plan, hashes: InputHashes) -> str:
        """Hash the keys that decide the result, apart from paths."""
        values = {
            dotted(key): repr(value).replace(str(self.study.home), "")
            for key, value in walk(plan.config)
            if key and not isinstance(value, dict | list) and decides_result(key)
            if not _is_hashed(key, value, hashes)
        }
        return hash_of(sorted(values.items()))[:6]

    def _list(self, stage: str) -> dict[str, list[Path]]:
        """Return a stage's runs by the hash in their name, and by the point that made them."""
        found: dict[str, list[Path]] = {}
        for folder in sorted((self.study.dir / stage / VERSIONS).glob("[!.]*.*.*")):
            for key in folder.name.rsplit(".", 2)[:2]:
                found.setdefault(key, []).append(folder)
        return found

    def find(self, point: Point, wanted: Wanted, hashes: InputHashes) -> RunFolder | str:
        """Return the run that fits, or else what is different since the nearest one."""
        listed, runs = self._listed(point.stage), []
        named = listed.get(self.config_hash(wanted.plan, hashes), []) + listed.get(point.name, [])
        for folder in dict.fromkeys([self.study.link_of(point).resolve(), *named]):
            with suppress(UserError):  # there is no link, or the run is damaged
                runs.append(RunFolder(folder))
        verdicts = [(self._differences(point, run, wanted.plan, hashes), run) for run in runs]
        if fitting := [run for found, run in verdicts if not found]:
            return max(fitting, key=lambda run: (run.status == "finished", run.step, run.dir.name))
        own = {self.study.link_of(point).resolve(), *listed.get(point.name, ())}
        nearest = min((found for found, run in verdicts if run.dir in own), key=len, default=[])
        return "; ".join(nearest[:3]) + f"; and {len(nearest) - 3} more" * (len(nearest) > 3)

    def _differences(
        self, point: Point, run: RunFolder, plan: Plan, hashes: InputHashes
    ) -> list[str]:
        try:
            old, home = (record_of(run).point[name] for name in ("inputs", "home"))
            differences = changes.config_changes(run, plan)
        except (UserError, KeyError):
            return [f"{run.dir.name} is damaged"]

        def counts(change: Difference) -> bool:
            key, before, now = change.key, change.old, change.new
            if key == ("trainer", "micro_batch_size") and now == "auto" and before:
                return False  # the run has the size that it found
            has_moved = repr(before).replace(home, str(self.study.home)) == repr(now)
            is_path = _is_hashed(key, before, old) and _is_hashed(key, now, hashes)
            if any(is_within(dotted(key), each) or is_within(each, dotted(key)) for each in passed):
                return True
            # A child that takes this run's config would read whatever is at the old path now.
            is_tied = PATHS in passed and not self._is_in_a_run(before)
            return decides_result(key) and (is_tied or not (has_moved or is_path))

        stage = self.study.stages[point.stage]
        passed = stage.passes_on
        found = [*map(str, filter(counts, differences)), *self.changed_inputs(old, hashes)]
        return list(dict.fromkeys([*found, *self.changes_since(run, stage)]))

    def changed_inputs(self, old: InputHashes, new: InputHashes) -> Iterator[str]:
        for key in sorted(old.keys() & new.keys()):
            (before, old_digest), (path, digest) = old[key], new[key]
            if not (digest == old_digest if digest and old_digest else path == before):
                if self._is_in_a_run(path):
                    stage, _, name, *_ = Path(path).relative_to(self.study.dir).parts
                    yield f"its parent {stage}/{name.rsplit('.', 2)[0]} has another result"
                else:
                    shown = os.path.relpath(path, self.study.home)
                    yield f"{shown} has changed" if path == before else f"{key} is now {shown}"
        if "after" in old.keys() ^ new.keys():
            yield "its stage is of another kind"

    def changed_since_launch(self, plan: Plan, hashes: InputHashes) -> str | None:
        """Return a path that no longer holds what the launch's other points have read."""
        launched_at = (self.study.launch_dir / RECORD).stat().st_mtime
        for key, (path, old) in (
            self.study.record["inputs"].get(self.reads(plan, hashes), {}).items()
        ):
            has_changed = old and key in hashes and hashes[key][1] != old
            # A dataset may add files to its folder, as a cache or a download.
            if has_changed and self._hasher.of_path(Path(path), launched_at) != old:
                return os.path.relpath(path, self.study.home)
        return None

    def changes_since(self, run: RunFolder, stage: Stage) -> Iterator[str]:
        """Yield what makes a run unfit, apart from the config and the files that it names."""
        record = self.study.finished_record(run) or record_of(run)
        for name, before in record.point["code"].items():
            if self._digest_of(name) != before:
                yield f"{name} was edited"
        if was_changed(record):
            yield f"{run.dir.name} was changed by `regkit resume`"
        saved = checkpoints.saved_steps(run.checkpoints_dir) if stage.keeps else []
        for step in stage.keeps:
            if step <= (record.checkpoint or 0) and step not in saved:
                yield f"it has no checkpoint of step {step}, which a later stage takes"
        if record.status == "finished" and stage.kind == "predict":
            yield from () if any(run.dir.glob("predictions.*")) else ["its predictions are gone"]
        if record.status == "finished" and record.export and not run.weights_file.exists():
            yield from () if exports.can_rewrite(run) else ["its weights are gone"]

    def _digest(self, name: str) -> str | None:
        file = Path(os.path.normpath(self.study.home / name))
        with suppress(OSError):
            return digest(finder.snapshot.copy_of(file) if finder.snapshot else file)
        return None

    def refresh_code(self, run: RunFolder, plan: Plan) -> None:
        """Update a resumed run's copy of the files that it has yet to import."""
        code = _part_of(Snapshot.open(self.study.launch_dir / "code"), sources_of_plans([plan]))
        creation.undo_unfinished_swap(run)
        if sorted(code.files.values()) != sorted(Snapshot.open(run.code_dir).files.values()):
            creation.replace_code(run, code, leaves_study=False)

    def create(self, point: Point, wanted: Wanted, hashes: InputHashes) -> RunFolder:
        """Make a new run from the launch's code, which this process has to be running."""
        launch = Snapshot.open(self.study.launch_dir / "code")
        plan, stage = wanted.plan, self.study.stages[point.stage]
        sources = sources_of_plans([plan])
        code = _part_of(launch, sources)
        named = [
            file for file in sources.files for each in sources.start if file.is_relative_to(each)
        ]
        imported = (os.path.relpath(file, launch.folder) for file in imported_from(sources, named))
        digests = {
            os.path.relpath(launch.root / name, self.study.home): launch.files[name]
            for name in sorted(imported)
            if name in launch.files
        }
        facts = {"home": str(self.study.home), "code": digests, "inputs": hashes}

        def fill(staging: Path) -> None:
            self._fill(staging, folder, stage, wanted, code)
            RunJson(staging).update_point(facts)
            RunJson(staging).set_git(self.study.record["git"])

        stem = f"{point.name}.{self.config_hash(plan, hashes)}"
        for number in itertools.count(1):
            folder = self.study.dir / point.stage / VERSIONS / f"{stem}.{number}"
            if not folder.exists() and creation.create_atomically(folder, fill):
                break
        return RunFolder(folder)

    def _fill(
        self, staging: Path, folder: Path, stage: Stage, wanted: Wanted, code: Snapshot
    ) -> None:
        plan, parent = wanted.plan, wanted.parent
        if parent and wanted.fork:
            forking.create(Run(parent.dir), plan, wanted.overrides, wanted.fork, code, staging)
        elif parent and wanted.predicts is not None:
            given, out = stage.options["input"], folder / f"predictions.{stage.options['format']}"
            weights = reported_weights(parent, stage.options["checkpoint"])
            asked: dict[str, Path | None] = {"run": parent.dir, "weights": weights, "out": out}
            asked["source"] = given and Path(given).resolve()
            predicting.create(staging, parent, plan.config, code, asked, wanted.predicts)
        else:
            data_fingerprints.refuse_changed_since(source_of(plan), plan.parts)
            moved_splits.refuse_moved_split([each.run for each in sources_of(plan.parts)], plan)
            extra = {"follows_length": plan.follows_length}
            creation.create(staging, plan.config["name"], plan.to_yaml(), code, extra)

    def reads(self, plan: Plan, hashes: InputHashes) -> str:
        """Return a hash that is equal for the points that name the same code and files."""
        paths = {key: path for key, (path, _) in self.outside(hashes).items()}
        named = plan.config["plugins"], sorted(plan.references)
        listed = [(k, each.location) for k, each in data_fingerprints.listed(plan.parts).items()]
        return hash_of([paths, named, [each for each in listed if each[0] in paths]])

    def to_remember(
        self, run: RunFolder, request: str | None, wanted: Wanted, hashes: InputHashes
    ) -> dict[str, Any]:
        """Return what lets the next command keep this run without checking its config."""
        old = record_of(run).point["inputs"]
        # A hash stays what it was as the run began, unless there was nothing to hash yet.
        known = {k: each for k, each in hashes.items() if old.get(k, each)[1] in ("", each[1])}
        facts = {"inputs": known, "reads": self.reads(wanted.plan, hashes)}
        return facts | ({"requests": {request: self.held_out_data(wanted)}} if request else {})

    def held_out_data(self, wanted: Wanted) -> str:
        """Hash the settings that choose the held-out samples, but not those that prepare them."""
        config = wanted.plan.config
        data = dict(walk([config["data"].get("val"), config["data"].get("test")]))
        for key, value in walk(config["job"].get("datamodule"), ("job",)):
            is_place = key[-1] == "_name_" or isinstance(value, str)
            is_kept = is_place or not any(_KEEPS_HELD_OUT.fullmatch(str(name)) for name in key)
            data |= {key: value} if is_kept else {}
        said, origin = [], ""
        for key, value in data.items():
            if isinstance(value, dict | list) or _PREPARES_DATA.intersection(key):
                continue
            if not self._is_in_a_run(value):
                said.append((key, str(value).removeprefix(f"{self.study.home}/")))
            elif wanted.parent and Path(value).is_relative_to(wanted.parent.dir):
                said.append((key, str(Path(value).relative_to(wanted.parent.dir))))
                origin = OF_PARENT
            else:
                origin = origin or OF_ANCESTOR
        return hash_of(said) + origin

    def outside(self, hashes: InputHashes) -> InputHashes:
        """Return the hashes of paths outside the study's own runs, which do not change."""
        return {k: v for k, v in hashes.items() if not self._is_in_a_run(v[0])}

    def _is_in_a_run(self, value: Any) -> bool:
        path, depth = Path(str(value)), len(self.study.dir.parts)
        if self._stand_ins and path.is_relative_to(self._stand_ins):
            return True
        return path.is_relative_to(self.study.dir) and VERSIONS in path.parts[depth + 1 : -1][:1]


def _is_unlisted(key: Key, listed: Mapping[str, Any]) -> bool:
    around = (dotted(key[:length]) for length in range(1, len(key) + 1))
    return key[0] != "plugins" and decides_result(key) and not any(k in listed for k in around)


def _part_of(code: Snapshot, sources: Sources) -> Snapshot:
    names = {os.path.relpath(file, code.folder) for file in sources.files}
    files = {name: code.files[name] for name in sorted(names) if name in code.files}
    tops = {str(folder) for name in files for folder in (Path(name), *Path(name).parents)}
    modules = {name: path for name, path in code.modules.items() if path in tops}
    return replace(code, files=files, modules=modules)
