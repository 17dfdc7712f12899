"""Runs this process as one rank of a run, and records how that ends."""

import functools
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from regkit.config.secrets import redact
from regkit.debug import breakpoints, watchdog
from regkit.debug.installing import install_builtins
from regkit.debug.shared_folder import SharedFolder
from regkit.engine.base_loop import Paused
from regkit.experiment.experiment import Experiment
from regkit.experiment.run import Run
from regkit.launchers import requeue, uploader
from regkit.registry.errors import (
    OUT_OF_FILES,
    DivergedError,
    UserError,
    describe,
    is_out_of_files,
    user_traceback,
)
from regkit.runs import attempts, exports, locks
from regkit.runs.attempts import Ending
from regkit.runs.durable import StorageError
from regkit.runs.folder import MAIN_RANK_LOCK, mirror_of, record_of
from regkit.runs.following import log_of
from regkit.runs.mirror.state import FAILED_UPLOAD, state_of
from regkit.runs.run_json import RunJson
from regkit.runs.text import cell, headline, printable, show_path
from regkit.runtime import active, collectives, group, logs, machine, signals, world


@dataclass
class Outcome:
    run: Run
    ending: Ending | None
    """None if the run was submitted, and has not ended."""
    error: BaseException | None = None
    """The exception, if it was raised in this process."""
    is_mine_to_report: bool = True
    is_agreed: bool = True
    """All ranks came to this end together."""
    was_finished: bool = False
    job: str | None = None
    """What a launcher that only submits has returned."""


def record_if_quit(run: Run) -> None:
    ending = Ending("signal", signal=int(signal.SIGTERM))
    signals.listener.before_quitting = functools.partial(attempts.end, run, ending)


def run_as_rank(run: Run) -> Outcome:
    here = world.current()
    record_if_quit(run)
    with signals.listening(), logs.to_file(run.log_file(here.rank)), ExitStack() as stack:
        stack.enter_context(active.within(run.dir))
        stack.enter_context(install_builtins())
        stack.callback(breakpoints.reset)
        if here.rank == 0:
            try:
                stack.enter_context(locks.holding(run.dir / MAIN_RANK_LOCK, patience=5))
            except locks.LockHeldError as error:
                raise UserError(f"{run.dir} is being run by another process.\n{error}") from None
            SharedFolder(run.dir).clear()
        experiment, upload = Experiment(run), None
        try:
            number = 0
            if here.rank == 0:
                number = RunJson(run.dir).begin_attempt(machine.describe())
                requeue.at_start(run)
                stack.enter_context(requeue.on_time_limit(run))
                mirroring = uploader.running(run.dir, mirror_of(run), lambda: experiment.has_worked)
                upload = stack.enter_context(mirroring)
            collectives.barrier()
            attempts.bind_to_attempt(run, collectives.broadcast(number))
            with watchdog.watching(run) if here.size > 1 else nullcontext():
                with _reserved_descriptors():
                    ending = _perform(experiment)
                return _end_together(experiment, ending, upload)
        except BaseException as error:
            if not group.is_lost_peer(error):
                breakpoints.after_failure(error)
            outcome = _end_alone(experiment, error)
            if upload and experiment.has_worked and not isinstance(error, KeyboardInterrupt):
                upload.has_finished()
            return outcome


@contextmanager
def _reserved_descriptors() -> Iterator[None]:
    """Reserve file descriptors, so that a failure can be recorded if a part uses up the rest."""
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(open(os.devnull, "rb"))
        yield


def _perform(experiment: Experiment) -> Ending:
    try:
        experiment.perform()
    except Paused:
        return Ending("paused")
    except signals.Stopped as stopped:
        if not stopped.is_agreed:
            raise
        return Ending("signal" if stopped.signal else "max_time", signal=stopped.signal)
    return Ending("finished")


def _end_together(
    experiment: Experiment, ending: Ending, upload: uploader.Uploader | None
) -> Outcome:
    is_main = world.current().rank == 0
    collectives.barrier()
    if is_main:
        experiment.record_progress()
        if ending.how == "finished":
            exports.accept_own_edits(experiment.run)
        attempts.end(experiment.run, ending)
        SharedFolder(experiment.run.dir).clear()
    # In short waits, so that the watchdog sees no rank hang.
    while not collectives.broadcast(upload is None or upload.has_finished(seconds=1)):
        pass
    if is_main:
        requeue.after(experiment.run, ending)
    collectives.barrier()  # torchrun kills the other ranks as soon as one exits
    return Outcome(experiment.run, ending, is_mine_to_report=is_main)


def _end_alone(experiment: Experiment, error: BaseException) -> Outcome:
    run, ending = experiment.run, _ending_for(experiment, error)
    is_first = None
    with suppress(StorageError):  # on a full disk, the message still has to get out
        is_first = attempts.end(run, ending)
        experiment.record_progress()
    if ending.message:
        # A launcher learns the cause from run.json.
        is_untold = is_first is None and signals.is_supervised() and ending.how != "lost"
        extra = None if is_untold else logs.FILE_ONLY
        logging.getLogger(__name__).error(ending.message, extra=extra)
    if is_first is False:
        ending = attempts.last_ending(run) or ending
    raised = error if ending.status == "failed" and not group.is_lost_peer(error) else None
    return Outcome(run, ending, raised, is_first is not False, is_agreed=False)


def _ending_for(experiment: Experiment, error: BaseException) -> Ending:
    if isinstance(error, signals.Stopped | KeyboardInterrupt):
        return Ending("signal", signal=getattr(error, "signal", int(signal.SIGINT)))
    here, step = world.current(), experiment.step
    if breakpoints.is_quit(error):
        return Ending("quit", rank=here.rank, step=step)
    place = f"at step {step}" if step else "before the first step"
    if here.size > 1 and group.is_lost_peer(error):
        message = f"rank {here.rank} lost its connection to another rank {place}."
        return Ending("lost", message, rank=here.rank, step=step)
    if isinstance(error, DivergedError):
        return Ending("diverged", str(error), step=step)
    if not isinstance(error, UserError):
        message = f"rank {here.rank} failed {place}:\n{user_traceback(error)}"
        message += f"\n{OUT_OF_FILES}" * is_out_of_files(error)
    elif experiment.has_worked or isinstance(error, StorageError):
        message = f"rank {here.rank} failed {place}: {describe(error)}"
    else:
        return Ending("refused", describe(error), rank=here.rank)
    return Ending("error", message, rank=here.rank, step=step)


def failed_upload(run: Run) -> str | None:
    """Return a message if the mirror lacks the run's end."""
    if not (error := state_of(run.dir).error):
        return None
    folder = printable(show_path(run.dir))
    if "regkit resume" not in error:
        error = (
            f"{error.rstrip('.')}. It is uploaded at the next: regkit resume {shlex.quote(folder)}"
        )
    return f"The run is whole in {folder}, but not in its mirror.\n{printable(error)}"


def report(outcome: Outcome) -> int:
    """Print how the run ended, if this process is the one to report. Return the exit status."""
    run, ending = outcome.run, outcome.ending
    if outcome.is_mine_to_report:
        folder, record = printable(show_path(run.dir)), record_of(run)
        if ending is None and record.job:
            print(f"Submitted job {record.job}.\nLog: {printable(show_path(log_of(run, None)))}")
            print(f"Run folder: {folder}")
        elif ending is None:
            print(f"Submitted: {printable(outcome.job or '').strip()}\nRun folder: {folder}")
        elif ending.status == "failed":
            print(f"Run folder: {folder}\n\n{redact(str(ending))}", file=sys.stderr)
        elif ending.status == "stopped":
            saved = record.checkpoint
            kept = f"the last checkpoint is step {saved}" if saved else "there is no checkpoint yet"
            print(f"{ending} at step {run.step}; {kept}.")
            if record.requeued:
                print(f"Job {record.job} is requeued, and will go on from there.")
            elif record.status == "stopped" and not record.attempts[-1].get("regroups"):
                print(f"To continue: regkit resume {shlex.quote(folder)}")
            else:
                print("The other nodes go on.")
        else:
            print(
                f"{'Already finished' if outcome.was_finished else 'Finished'} at step {run.step}."
            )
            unwanted = ("parameters/", "lr", "epoch", "time/")
            wanted = {n: v for n, v in run.summary.items() if not n.startswith(unwanted)}
            shown, note = headline(wanted)
            for line in [*(f"{cell(name)}: {cell(value)}" for name, value in shown.items()), *note]:
                print(f"  {line}")
            print(f"Run folder: {folder}")
        sys.stdout.flush()
        if ending and ending.how != "refused" and (failure := failed_upload(run)):
            print(failure, file=sys.stderr)
            return ending.exit_status if ending.status == "failed" else FAILED_UPLOAD
    return ending.exit_status if ending else 0
