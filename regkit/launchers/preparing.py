"""Gets a run folder ready for an attempt: a new one, one that repeats, or one to resume."""

import functools
import logging
import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from regkit.config.compose import Source
from regkit.config.differences import Difference, differences
from regkit.config.secrets import redact
from regkit.config.tree import split_key
from regkit.engine.parts import PartBuilder
from regkit.kinds.plan import Plan, check_experiment, snapshot_of
from regkit.kinds.split import steps_in
from regkit.launchers import cancel, requeue
from regkit.launchers.changes import is_another_experiment, why_not_at_resume
from regkit.launchers.foresight import runs_in_this_process
from regkit.registry.errors import UserError
from regkit.registry.files import finder
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.results import Run
from regkit.runs import attempts, checkpoints, creation, locks
from regkit.runs.durable import replace_file
from regkit.runs.folder import LAUNCHER_LOCK, MAIN_RANK_LOCK, active_job, now, updating
from regkit.runs.text import show_path
from regkit.runtime import signals, world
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
    is_guest: bool = False
    """Another node has prepared it."""
    undo: Callable[[], None] = lambda: None
    """Takes back the overrides and any new code, for when they are refused."""


def _check(source: Source, overrides: Sequence[str], stack: ExitStack) -> tuple[Plan, Any]:
    here = world.current()
    if here.launched:
        return check_experiment(source, overrides, processes=here.size), None
    with cuda_forbidden(unless=functools.partial(runs_in_this_process, source, overrides)):
        plan = check_experiment(source, overrides)
        launcher = PartBuilder(plan.parts).part("launcher")
    if getattr(launcher, "is_in_process", False):
        if idle := world.idle_tasks():
            _log.warning(f"This is one process in a job of {idle + 1} tasks. Is srun missing?")
        return plan, None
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
    except locks.LockHeldError:
        raise UserError(f"{folder} is still running. {wait}") from None
    is_open = (folder / "run.json").exists() and Run(folder).status in ("queued", "running")
    if is_open and (job := active_job(Run(folder))) and job != world.job_id():
        raise UserError(f"{folder} is still in SLURM's hands, as job {job}. {wait}")
    (folder / cancel.REQUEST).unlink(missing_ok=True)
    stack.enter_context(cancel.heeding(folder))


def _on_one_node(
    launcher: Any,
    name: str,
    overrides: Sequence[str],
    folder: Path | None,
    prepare: Callable[[], Prepared],
) -> Prepared:
    """Where the same command runs on several nodes, the others are told the folder."""
    if not hasattr(launcher, "prepare_once"):
        return prepare()
    prepare = functools.cache(prepare)
    told = launcher.prepare_once(name, list(overrides), folder, prepare)
    return Prepared(Run(told[0]), launcher, told[1], is_guest=True) if told else prepare()


def _default_folder(plan: Plan) -> Path:
    job = world.job_id()
    return creation.default_folder(plan.config["name"], job and f"job{job}")


def preview(source: Source, overrides: Sequence[str], out: Path | None) -> str:
    """What a run would do. Nothing is created."""
    with ExitStack() as stack:
        plan, launcher = _check(source, overrides, stack)
    snapshot_of([plan])
    folder = out.expanduser().resolve() if out else _default_folder(plan)
    if hasattr(launcher, "script"):
        return str(launcher.script(folder, plan.config["name"]))
    return f"It would run in {show_path(folder)}, with launcher={plan.parts['launcher'].name}.\n"


def prepare_run(
    source: Source, overrides: Sequence[str], out: Path | None, stack: ExitStack
) -> Prepared:
    digest = requeue.command_digest(source, list(overrides), out)
    if earlier := requeue.earlier_run(digest, out):
        prepared = prepare_resume(earlier, (), "stored", stack)
    else:
        plan, launcher = _check(source, overrides, stack)
        name = Path(source).stem if isinstance(source, str | os.PathLike) else "a config"
        prepare = functools.partial(_prepare_folder, plan, launcher, overrides, out, stack)
        prepared = _on_one_node(
            launcher, name, overrides, out and out.expanduser().resolve(), prepare
        )
    requeue.remember(prepared.run, digest)
    return prepared


def _prepare_folder(
    plan: Plan, launcher: Any, overrides: Sequence[str], out: Path | None, stack: ExitStack
) -> Prepared:
    code = snapshot_of([plan])
    folder = out.expanduser().resolve() if out else _default_folder(plan)
    if hasattr(launcher, "script"):
        launcher.script(folder, plan.config["name"])  # it may refuse the folder's name
    creation.make_room(folder)
    claim(folder, stack)
    if not (folder / "run.json").exists():
        git = {"git": creation.git_state(code)}
        creation.create(folder, plan.config["name"], plan.to_yaml(), code, git)
        return Prepared(Run(folder), launcher)

    run = Run(folder)
    changes = list(differences(run.config, plan.config))
    resume = f"regkit resume {shlex.quote(str(out))}"
    if others := list(filter(is_another_experiment, changes)):
        listing = "".join(f"\n  {change}" for change in others)
        raise UserError(
            f"{out} holds a different experiment:{listing}\n"
            f"Choose another --out, or change that run with: {resume} KEY=VALUE"
        )
    stored = Snapshot.open(run.code_dir).files
    if edited := sorted({name for name, _ in stored.items() ^ code.files.items()}):
        raise UserError(
            f"The code has been edited since {out} was launched: {', '.join(edited)}.\n"
            f"  {resume}                  continues with the code as launched\n"
            f"  {resume} --current-code   continues with today's"
        )
    if run.status == "finished":
        return Prepared(run, is_finished=True)
    return Prepared(run, launcher, undo=_apply(run, plan, changes, overrides))


def prepare_resume(
    folder: Path, overrides: Sequence[str], which: Code, stack: ExitStack
) -> Prepared:
    run = Run(folder)
    if which == "stored":
        stack.enter_context(code_from(Snapshot.open(run.code_dir)))
    plan, launcher = _check(run.config_file, overrides, stack)
    prepare = functools.partial(_reopen, run, plan, launcher, overrides, which, stack)
    return _on_one_node(launcher, plan.config["name"], overrides, run.dir, prepare)


def _reopen(
    run: Run, plan: Plan, launcher: Any, overrides: Sequence[str], which: Code, stack: ExitStack
) -> Prepared:
    claim(run.dir, stack)
    current_code = which == "current"
    changes = list(differences(run.config, plan.config))
    _refuse_impossible(run, plan, _asked_for(changes, overrides))
    code, stored = snapshot_of([plan]), finder.snapshot
    if stored and not all((code.root / f).is_relative_to(stored.folder) for f in code.files):
        raise UserError("That needs code which the run has not stored. Add --current-code.")
    if run.status == "finished" and _planned_steps(run, plan) <= run.read_record()["total_steps"]:
        if ignored := list(filter(is_another_experiment, _asked_for(changes, overrides))):
            raise UserError(
                f"{show_path(run.dir)} is finished, so {ignored[0]} would have no effect. "
                "Raise trainer.steps or trainer.epochs too, to go on."
            )
        return Prepared(run, is_finished=True)
    is_new_code = current_code and code.files != Snapshot.open(run.code_dir).files
    undo = _apply(run, plan, changes, overrides, code if is_new_code else None)
    return Prepared(run, launcher, uses_stored_code=not current_code, undo=undo)


def _asked_for(changes: list[Difference], overrides: Sequence[str]) -> list[Difference]:
    """Without the new arguments that today's code, or a newer regkit, brings with its defaults."""
    keys = [split_key(text.lstrip("+~").partition("=")[0]) for text in overrides]
    return [
        c
        for c in changes
        if c.old is not None or any(c.key[: len(key)] == key[: len(c.key)] for key in keys)
    ]


def _planned_steps(run: Run, plan: Plan) -> int:
    trainer, length = plan.trainer, run.read_record().get("epoch_length")
    if trainer.epochs and length:
        return steps_in(trainer.epochs, length, trainer.batch_size)
    return trainer.steps or 0


def _refuse_impossible(run: Run, plan: Plan, changes: list[Difference]) -> None:
    reasons = [(change, why_not_at_resume(change, plan)) for change in changes]
    if refused := [f"\n  {change}  ({reason})" for change, reason in reasons if reason]:
        raise UserError(
            f"A run cannot change this part way:{''.join(refused)}\n"
            f"For a new run: regkit run {shlex.quote(str(run.config_file))} KEY=VALUE"
        )
    saved = max(checkpoints.saved_steps(run.checkpoints_dir), default=0)
    if _planned_steps(run, plan) < saved:
        raise UserError(
            f"The run is at step {saved}, so it cannot end at {_planned_steps(run, plan)}."
        )


def _prints_to(file: Path) -> bool:
    return file.exists() and os.path.samestat(file.stat(), os.fstat(2))


def _apply(
    run: Run,
    plan: Plan,
    changes: list[Difference],
    overrides: Sequence[str],
    code: Snapshot | None = None,
) -> Callable[[], None]:
    old_config, old_record = run.config_file.read_bytes(), run.read_record()
    if kept := creation.replace_code(run, code) if code else None:
        _log.info(f"Continuing with today's code. The earlier code is kept in {kept.name}/.")
    if changes:
        _log.info("\n  ".join(["Changes to the config:", *map(str, changes)]))
        with updating(run) as record:
            entry = {"at": now(), "step": record.get("checkpoint") or 0}
            told = {"overrides": list(map(redact, overrides)), "diff": list(map(str, changes))}
            record.setdefault("changes", []).append(entry | told)
        replace_file(run.config_file, plan.to_yaml().encode())
    attempts.queue(run)
    with updating(run) as record:
        record["prints_to_file"] = _prints_to(run.output_file)

    def undo() -> None:
        if changes:
            replace_file(run.config_file, old_config)
        if kept:
            shutil.rmtree(run.code_dir)
            kept.rename(run.code_dir)
        with updating(run) as record:
            if len(record["attempts"]) == len(old_record["attempts"]):  # nothing was started
                record |= old_record
            record |= {"changes": old_record.get("changes", []), "git": old_record.get("git")}

    return undo
