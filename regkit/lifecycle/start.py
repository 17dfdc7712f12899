"""Starts a run: `regkit.run`, and what the command line's run and resume share."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

from regkit.config import live
from regkit.config.compose import Source
from regkit.config.secrets import URL_VARIABLE
from regkit.debug.installing import install_builtins
from regkit.experiment.run import Run
from regkit.launchers import forkserver, uploader
from regkit.launchers.attempt import Outcome, failed_upload, record_if_quit, run_as_rank
from regkit.lifecycle import mirroring
from regkit.lifecycle.accelerate_settings import with_accelerates_settings
from regkit.lifecycle.forking import prepare_fork
from regkit.lifecycle.predicting import prepare_prediction
from regkit.lifecycle.preparing import Code, Prepared, prepare_resume, prepare_run
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts, locks, slurm_jobs
from regkit.runs.attempts import Ending
from regkit.runs.checkpoints import saved_steps
from regkit.runs.durable import StorageError, writing
from regkit.runs.folder import MAIN_RANK_LOCK, RunFolder, mirror_of, record_of
from regkit.runs.mirror.state import CUT_OFF, state_of
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path
from regkit.runtime import collectives, group, logs, signals, world

_calls = itertools.count()
_UNEXPLAINED = (
    "The launcher has returned, and no rank has recorded an end: they did not start, or were "
    "killed. A launcher that only submits has to return text, such as the job's name."
)


class RunError(RuntimeError):
    """A run failed in another process. The message has that rank's traceback."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


class RefusedOnMainRank(UserError):
    """The main rank shows the reason, so that it is shown once."""

    was_shown = True


def run(
    experiment: Source, overrides: Sequence[str] = (), out: str | os.PathLike[str] | None = None
) -> Run:
    """Check an experiment (a path, a name, a dict or a `DictConfig`), run it, and return the run.

    A dict may hold live objects: a module, a dataset, a class, or `task(model, batch)`.
    A mistake in the config raises `ConfigError`. A failure raises the exception itself or, from
    another process, `RunError`. After a stop signal it returns, with the status `stopped`.
    """
    experiment, objects = live.extract_objects(experiment)
    with live.available(objects):
        outcome = start(experiment, overrides, None if out is None else Path(out))
    vars(outcome.run)["_live"] = objects  # for load_model and predict
    if outcome.error is not None:
        raise outcome.error
    if outcome.ending and outcome.ending.how == "refused":
        raise UserError(str(outcome.ending))
    if outcome.ending and outcome.ending.status == "failed":
        raise RunError(str(outcome.ending), outcome.run)
    if outcome.ending and (failure := failed_upload(outcome.run)):
        raise RunError(failure, outcome.run)
    return outcome.run


def start(source: Source, overrides: Sequence[str], out: Path | None) -> Outcome:
    def prepare(stack: ExitStack) -> Prepared:
        is_new = not (out and (out / "run.json").exists())
        return prepare_run(source, with_accelerates_settings(source, overrides, is_new), out, stack)

    return _launch(prepare)


def resume(folder: Path, overrides: Sequence[str], code: Code, url: str | None = None) -> Outcome:
    """Resume the run in `folder`. With a `url`, a missing folder is restored from that mirror."""

    def prepare(stack: ExitStack) -> Prepared:
        run, given = mirroring.restore(url, folder, overrides) if url else (folder, overrides)
        with_accelerates_settings(Run(run).config_file, given, is_new=False)  # only warns
        return prepare_resume(run, given, code, stack)

    return _launch(prepare)


def fork(
    folder: Path, overrides: Sequence[str], step: int | None, out: Path, current_code: bool = False
) -> Outcome:
    return _launch(functools.partial(prepare_fork, folder, overrides, step, out, current_code))


def predict(
    folder: Path,
    overrides: Sequence[str],
    out: Path,
    source: Path | None,
    checkpoint: Any,
    force: bool = False,
) -> Outcome:
    return _launch(
        functools.partial(prepare_prediction, folder, overrides, out, source, checkpoint, force)
    )


def _launch(prepare: Callable[[ExitStack], Prepared]) -> Outcome:
    is_main = world.current().rank == 0
    with ExitStack() as stack:
        home = Path.cwd()
        stack.callback(os.chdir, home)  # a plugin may call os.chdir
        stack.enter_context(logs.to_terminal())
        stack.enter_context(install_builtins())
        prepared = _prepare_once(prepare, stack)
        run = prepared.run
        if prepared.is_finished:
            if is_main and not prepared.is_prepared_elsewhere:
                uploader.catch_up(run.dir, prepared.mirror)
            return Outcome(run, Ending("finished"), is_mine_to_report=is_main, was_finished=True)
        if not (hasattr(prepared.launcher, "preview_launch") or prepared.is_scratch):
            with chdir(home):
                logging.getLogger(__name__).info(f"Running in {show_path(run.dir)}")
        if prepared.launcher is None:
            forkserver.close_early_server()
            forkserver.preload_dynamo()
        else:
            os.chdir(home)  # the ranks import the plugins again
            record_if_quit(run)
        outcome = run_as_rank(run) if prepared.launcher is None else _call_launcher(prepared)
        if outcome.ending and outcome.ending.how == "refused":
            prepared.undo()
        elif outcome.ending and prepared.launcher and not prepared.is_prepared_elsewhere:
            _upload_for_killed_rank(run)
        return outcome


def _upload_for_killed_rank(run: Run) -> None:
    is_over = run.status != "running" and not locks.is_held(run.dir / MAIN_RANK_LOCK)
    has_worked = run.step or saved_steps(run.checkpoints_dir)
    if is_over and has_worked and state_of(run.dir).error in (None, CUT_OFF):
        uploader.catch_up(run.dir, mirror_of(run))


def _call_launcher(prepared: Prepared) -> Outcome:
    run = prepared.run
    earlier_attempts = len(record_of(run).attempts)
    try:
        _prepare_output(prepared.launcher, run)
        answer = prepared.launcher.launch(run)
        if isinstance(answer, str):
            _record_job(prepared.launcher, run, answer)
    except Exception as error:
        has_run = len(record_of(run).attempts) > earlier_attempts
        is_refusal = isinstance(error, UserError) and not has_run
        if not prepared.is_prepared_elsewhere:
            how = "refused" if is_refusal else "error"
            with suppress(StorageError):
                attempts.end(run, Ending(how, f"The launcher failed: {error}"))
        if is_refusal:
            prepared.undo()
        elif isinstance(error, UserError):
            return Outcome(run, Ending("error", str(error)))
        raise
    # On several nodes, a supervisor returns how this node's ranks ended.
    ending = answer if isinstance(answer, Ending) else attempts.last_ending(run)
    if ending is None and not (isinstance(answer, str) or record_of(run).job):
        ending = Ending("error", _UNEXPLAINED)
        with suppress(StorageError):
            attempts.end(run, ending)
    return Outcome(run, ending, job=answer if isinstance(answer, str) else None)


def _prepare_once(prepare: Callable[[ExitStack], Prepared], stack: ExitStack) -> Prepared:
    """Prepare the run on the main rank and tell the others, which torchrun or srun started too."""
    here, key = world.current(), f"regkit/folder/{next(_calls)}"
    if here.size > 1:
        stack.enter_context(signals.listening())
    if here.rank:
        folder, is_finished, uses_stored_code = collectives.broadcast((None, False, False))
        if folder is None:
            collectives.barrier()
            raise RefusedOnMainRank("The main rank refused the experiment.")
        os.environ.update(collectives.broadcast({}))
        run = Run(folder)
        if uses_stored_code:
            stack.enter_context(code_from(Snapshot.open(run.code_dir)))
        return Prepared(run, is_finished=is_finished)
    outlives_ranks = here.launched and group.uses_agent_store()
    try:
        if outlives_ranks and group.store().check([key]):  # torchrun has restarted the ranks
            folder = os.fsdecode(group.store().get(key))
            prepared = prepare_resume(Path(folder), (), "stored", stack)
        else:
            prepared = prepare(stack)
    except UserError as error:
        if here.size > 1:
            collectives.broadcast((None, False, False))
            # Shown before the others may exit, or torchrun could end this rank first.
            logging.getLogger(__name__).info(str(error))
            collectives.barrier()
            raise RefusedOnMainRank("The experiment was refused.") from error
        raise
    if outlives_ranks:
        group.store().set(key, os.fsencode(prepared.run.dir))
    collectives.broadcast((prepared.run.dir, prepared.is_finished, prepared.uses_stored_code))
    collectives.broadcast({n: v for n, v in os.environ.items() if n.startswith(URL_VARIABLE)})
    return prepared


def _is_slurm(launcher: Any) -> bool:
    return getattr(launcher, "submits_to_slurm", False) is True


def _make_log_folder(run: RunFolder) -> None:
    with writing(run.output_file):
        run.output_file.parent.mkdir(exist_ok=True)  # or SLURM fails the job without a message


def _prepare_output(launcher: Any, run: RunFolder) -> None:
    _make_log_folder(run)
    if _is_slurm(launcher):  # for --wait, which shows only this job's part of the log
        log = run.output_file
        RunJson(run.dir).set_output_offset(log.stat().st_size if log.exists() else 0)


def _record_job(launcher: Any, run: RunFolder, job: str) -> None:
    if _is_slurm(launcher):
        slurm_jobs.parse_id(job.strip())
    RunJson(run.dir).set_submitted(job.strip(), _is_slurm(launcher))


def submit_array(launcher: Any, runs: Sequence[RunFolder], at_a_time: int | None) -> None:
    for run in runs:
        _make_log_folder(run)
    jobs = launcher.launch_array(runs, at_a_time)
    if isinstance(jobs, str) or len(jobs := list(jobs or ())) != len(runs):
        raise UserError(
            f"{type(launcher).__name__}.launch_array has to return a job id for each of its "
            f"{len(runs)} runs, and returned {jobs!r}. Cancel any jobs that it has submitted."
        )
    for run, job in zip(runs, jobs, strict=True):
        _record_job(launcher, run, str(job))
