"""Prepares a run folder for an attempt: a new run, a repeated command or a resume."""

import functools
import logging
import os
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from regkit.config import live
from regkit.config.check import Checker
from regkit.config.compose import Source, compose
from regkit.config.differences import differences
from regkit.config.interpolation import Resolver
from regkit.config.secrets import conceal
from regkit.config.signatures import signature_of
from regkit.experiment import data_fingerprints, moved_splits, script_parts
from regkit.experiment.builder import PartBuilder
from regkit.experiment.run import Run
from regkit.experiment.source_run import source_of
from regkit.kinds.plan import Plan, check_experiment, snapshot_of
from regkit.kinds.schema import ExperimentConfig
from regkit.kinds.sources import sources_of
from regkit.launchers import requeue
from regkit.lifecycle import changes, mirroring
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation, locks
from regkit.runs.folder import (
    LAUNCHER_LOCK,
    MAIN_RANK_LOCK,
    OUTGOING_CODE,
    RunFolder,
    active_job,
    record_of,
)
from regkit.runs.own_files import RUN_NAMES
from regkit.runs.run_json import read_versioned
from regkit.runs.text import show_path
from regkit.runtime import cancel, signals, world
from regkit.runtime.cuda_guard import cuda_forbidden

Code = Literal["stored", "current", "loaded"]
"""Which code a resume runs. The last is stored code that the caller has switched to."""
_log = logging.getLogger(__name__)


@dataclass
class Prepared:
    run: Run
    launcher: Any = None
    """None to run in this process."""
    is_finished: bool = False
    uses_stored_code: bool = False
    is_prepared_elsewhere: bool = False
    """Another node has prepared it."""
    mirror: str | None = None
    """The mirror to which a finished run has to be fully uploaded."""
    is_scratch: bool = False
    """The folder only carries other work to the ranks, so it is not announced."""
    undo: Callable[[], None] = lambda: None
    """Takes back the overrides and any new code, for when they are refused."""


class PlannedRun(Run):
    """A run whose folder does not exist yet."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self.dir, self._config = folder, plan.config

    @property
    def config(self) -> dict[str, Any]:
        return self._config


def check_for_launch(
    source: Source, overrides: Sequence[str], stack: ExitStack, is_new: bool = False
) -> tuple[Plan, Any]:
    here = world.current()
    if here.launched:
        plan = check_experiment(source, overrides, processes=here.size)
        plan.refuse_ignored(is_new)
        return plan, None
    with cuda_forbidden(unless=functools.partial(runs_in_this_process, source, overrides)):
        plan = check_experiment(source, overrides)
        launcher = PartBuilder(plan.parts).part("launcher")
    plan.refuse_ignored(is_new)
    if not hasattr(launcher, "prepare_once"):  # which expects the command on every node
        world.refuse_copies_by_mpirun()
    if getattr(launcher, "runs_in_process", False):
        if idle := world.idle_tasks():
            _log.warning(f"This is one process in a job of {idle + 1} tasks. Is srun missing?")
        return plan, None
    if objects := live.named_in(plan.config):
        raise UserError(
            f"The launcher starts new processes, which cannot get {objects[0]} from this one. "
            "Run in this process, or register it in a file under `plugins`, and give its name."
        )
    if unreachable := plan.defined_in_script():
        raise UserError(
            f"The launcher starts new processes, which cannot import '{unreachable[0].name}': it "
            "is defined in a script, a notebook or a function. Move it to a file under `plugins`."
        )
    stack.enter_context(cuda_forbidden())
    return plan, launcher


def claim(folder: Path, stack: ExitStack) -> None:
    stack.enter_context(signals.listening())
    wait = f"Wait for it, or stop it first: regkit cancel {shlex.quote(show_path(folder))}"
    try:
        stack.enter_context(locks.holding(folder / LAUNCHER_LOCK))
        with locks.holding(folder / MAIN_RANK_LOCK):
            pass
    except locks.LockHeldError as error:
        raise UserError(f"{folder} is still running. {wait}\n{error}") from None
    is_open = (folder / "run.json").exists() and Run(folder).status in ("queued", "running")
    if is_open and (job := active_job(Run(folder))) and job != world.job_id():
        raise UserError(f"SLURM job {job} is still active for {folder}. {wait}")
    if is_open and not job and (queued := cancel.waiting_job(Run(folder))):
        _log.warning(
            f"{show_path(folder)} was submitted as {queued}, which may still start. Whichever "
            "of the two comes second finds the folder taken or finished."
        )
    (folder / cancel.REQUEST).unlink(missing_ok=True)
    stack.enter_context(cancel.listening_for_cancel(folder))


def create_or_claim(
    folder: Path,
    stack: ExitStack,
    fill: Callable[[Path], None],
    names: Collection[str] = RUN_NAMES,
    record: str = "run.json",
) -> bool:
    """Claim a folder, which `fill` writes first unless it has its record. Return if it is new."""
    if record == "run.json" and (folder / "sweep.json").exists():
        raise UserError(f"{folder} holds a sweep. Choose another --out.")
    stack.enter_context(signals.listening())
    is_created = creation.create_atomically(folder, fill, names, record)
    claim(folder, stack)
    # Another command may have claimed it first, and run it.
    return is_created and not read_versioned(folder / record).get("attempts")


def on_one_node(
    launcher: Any,
    name: str,
    overrides: Sequence[str],
    folder: Path | None,
    prepare: Callable[[], Prepared],
) -> Prepared:
    """Call `prepare` on one node. Other nodes with the same command are told the folder."""
    if not hasattr(launcher, "prepare_once"):
        return prepare()
    prepare = functools.cache(prepare)
    told = launcher.prepare_once(
        name, list(overrides), folder, lambda: (prepare().run.dir, prepare().is_finished)
    )
    if not told:
        return prepare()
    return Prepared(Run(told[0]), launcher, told[1], is_prepared_elsewhere=True)


def _default_folder(plan: Plan, home: Path) -> Path:
    job = world.job_id()
    return creation.default_folder(home, plan.config["name"], job and f"job{job}")


def preview(source: Source, overrides: Sequence[str], out: Path | None) -> str:
    """Describe what a run would do, without creating anything."""
    home, out = Path.cwd(), out and creation.local_path(out)
    with chdir(home), ExitStack() as stack:
        plan, launcher = check_for_launch(source, overrides, stack, is_new=True)
    snapshot_of([plan])
    folder = out or _default_folder(plan, home)
    if hasattr(launcher, "preview_launch"):
        return str(launcher.preview_launch(PlannedRun(folder, plan))).removesuffix("\n") + "\n"
    return f"It would run in {show_path(folder)}, with launcher={plan.parts['launcher'].name}.\n"


def prepare_run(
    source: Source, overrides: Sequence[str], out: Path | None, stack: ExitStack
) -> Prepared:
    if isinstance(source, dict):
        compose(source, overrides, is_draft=True)  # which refuses one too large for a digest
    digest = requeue.command_digest(source, list(map(conceal, overrides)), out)
    home, out = Path.cwd(), out and creation.local_path(out)  # before a plugin can call os.chdir
    if earlier := requeue.earlier_run(digest, out):
        prepared = prepare_resume(earlier, (), "stored", stack)
    else:
        is_new = not (out and (out / "run.json").exists())
        given = [*_without_mirror_of_other_run(source, out), *overrides]
        plan, launcher = check_for_launch(source, given, stack, is_new)
        name = Path(source).stem if isinstance(source, str | os.PathLike) else "a config"
        folder = out or _default_folder(plan, home)
        prepare = functools.partial(_prepare_folder, plan, launcher, overrides, folder, stack)
        prepared = on_one_node(launcher, name, overrides, out, prepare)
    requeue.remember(prepared.run, digest)
    return prepared


def _without_mirror_of_other_run(source: Source, out: Path | None) -> list[str]:
    """Return the override that keeps a new run from inheriting a config.yaml's mirror."""
    file = Path(source).expanduser().resolve() if isinstance(source, str | os.PathLike) else Path()
    if file.name == "config.yaml" and file.parent != out:
        with suppress(UserError):
            return ["mirror=null"] * bool(RunFolder(file.parent).config.get("mirror"))
    return []


def _prepare_folder(
    plan: Plan, launcher: Any, overrides: Sequence[str], folder: Path, stack: ExitStack
) -> Prepared:
    code = snapshot_of([plan])
    if hasattr(launcher, "preview_launch"):
        launcher.preview_launch(PlannedRun(folder, plan))  # it may refuse the folder's name

    mirror = plan.parts["mirror"]

    def refuse_other(mirrored: RunFolder) -> None:
        changes.keep_stored_defaults(mirrored, plan)
        changes.refuse_another_experiment(mirrored, plan, code, mirror)

    def restore_or_fill(staging: Path) -> None:
        if not (mirror and mirroring.restore_if_there(mirror, folder, staging, refuse_other)):
            fill(staging)

    def fill(staging: Path, attempts: Sequence[Any] = ()) -> None:
        data_fingerprints.refuse_changed_since(source_of(plan), plan.parts)
        moved_splits.refuse_moved_split([each.run for each in sources_of(plan.parts)], plan)
        extra: dict[str, Any] = {
            "git": creation.git_state(code),
            "follows_length": plan.follows_length,
            "attempts": list(attempts),
        }
        extra |= {"live": objects} if (objects := live.named_in(plan.config)) else {}
        script_parts.record_fingerprints(extra, plan)
        creation.create(staging, plan.config["name"], plan.to_yaml(), code, extra)

    if create_or_claim(folder, stack, restore_or_fill):
        return Prepared(Run(folder), launcher)
    run = Run(folder)
    if record_of(run).was_only_refused:  # so that the corrected command can have its folder
        mirroring.check(mirror, folder)
        fill(folder, record_of(run).attempts)
        return Prepared(Run(folder), launcher)
    if undo := changes.reopen_for_repeat(run, plan, overrides, code):
        return Prepared(run, launcher, undo=undo)
    return Prepared(run, is_finished=True, mirror=mirror)


def prepare_resume(
    folder: Path, overrides: Sequence[str], which: Code, stack: ExitStack
) -> Prepared:
    run = Run(folder)
    if run.code_dir.name == OUTGOING_CODE:
        with suppress(locks.LockHeldError), locks.holding(run.dir / LAUNCHER_LOCK):
            creation.undo_unfinished_swap(run)
    if which == "stored":
        stack.enter_context(code_from(Snapshot.open(run.code_dir)))
    as_read, overrides = run.config, changes.with_schedule_stretched(run, overrides)
    plan, launcher = check_for_launch(run.config_file, overrides, stack, which == "current")

    def prepare() -> Prepared:
        claim(run.dir, stack)
        if any(differences(as_read, run.config)):
            raise UserError(
                f"Another command has just changed {show_path(run.config_file)}. Repeat this one."
            )
        if undo := changes.reopen_for_resume(run, plan, overrides, which == "current"):
            return Prepared(run, launcher, uses_stored_code=which != "current", undo=undo)
        return Prepared(run, is_finished=True, mirror=plan.parts["mirror"])

    return on_one_node(launcher, plan.config["name"], overrides, run.dir, prepare)


def runs_in_this_process(source: Source, overrides: Sequence[str]) -> bool:
    """Return whether the launcher runs in this process, or False if it cannot be built yet."""
    tree = compose(source, overrides, is_draft=True)  # a plugin may be halfway through its import
    Resolver(tree).resolve(("launcher",))
    known = len(tree.problems)
    annotation = signature_of(ExperimentConfig).arguments["launcher"].annotation
    launcher = Checker(tree).check(annotation, ("launcher",)).value
    if len(tree.problems) > known or not hasattr(launcher, "factory"):
        return False
    return bool(getattr(PartBuilder({}).build(launcher), "runs_in_process", False))
