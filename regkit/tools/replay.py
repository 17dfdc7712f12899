"""`regkit replay`: repeats a step in one process, in a scratch copy of the run."""

import functools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from regkit.config.signatures import declared
from regkit.config.yaml_files import to_yaml
from regkit.debug import breakpoints, watchdog
from regkit.debug.installing import install_builtins
from regkit.engine.data.fetching import show_indices
from regkit.engine.step import JobStep
from regkit.experiment import data_fingerprints
from regkit.experiment.run import Run
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan, check_experiment
from regkit.launchers.attempt import run_as_rank
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import checkpoints, creation
from regkit.runs.attempts import Ending
from regkit.runs.comparison import compare_tensors, first_unequal
from regkit.runs.folder import record_of
from regkit.runs.forks import copy_dataset_metadata, fork_of
from regkit.runtime import world
from regkit.runtime.signals import Stopped

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    step: int
    ending: Ending
    verdict: str = ""
    """Under `trainer.exact`, how the replay compares with what the run has recorded."""
    differs: bool = False


def replay(folder: Path, step: int | None, debug: bool) -> Outcome:
    if world.current().size > 1:
        raise UserError("A replay is one process. Start it without torchrun or srun.")
    run, code = Run(folder), Snapshot.open(Run(folder).code_dir)
    record = record_of(run)
    ran = [each for each in record.attempts if "threads" in each.get("hardware", ())]
    if not ran:
        raise UserError(f"{folder} has not begun its job, so there is no step to replay.")
    step = step or (ran[-1]["ended"] or {}).get("step")
    if not step:
        raise UserError(
            f"{folder} has recorded no step at which it failed. Choose one with --step."
        )
    with code_from(code), install_builtins():
        plan = check_experiment(run.config_file, ["launcher=local", "mirror=null"])
        if runs_on_lightning(plan.parts["job"]):
            raise UserError(
                "The Trainer takes this run's steps, so regkit cannot replay one. To stop in it: "
                f"regkit resume {folder} debug.post_mortem=true job.trainer.detect_anomaly=true"
            )
        if not takes_steps(plan.parts["job"]) or step > (record.total_steps or 0):
            raise UserError(f"There is no step {step}: the run has {record.total_steps}.")
        data_fingerprints.refuse_changed_since(run, plan.parts)
        start = _checkpoint_before(run, step)
        if (fork := fork_of(run)) and start < fork.step:
            raise UserError(f"This fork has no checkpoint from step {fork.step} to {step - 1}.")
        origin = f"the checkpoint of step {start}" if start else "the start"
        _log.info(f"Replaying step {step}, from {origin}")
        if any(start <= change["step"] and change["step"] for change in record.changes):
            _log.warning(
                "The run was changed at a later resume, and the replay has it as it is now."
            )
        saves = _records_from(run, step) if plan.trainer.exact else []
        config = _config(plan, ran[-1], step, saves, debug)
        with _scratch_copy(run, code, config, start) as copy:
            ending = run_as_rank(copy).ending
            assert ending
            compared = _compare(run, copy, start, step) if plan.trainer.exact else ()
    return Outcome(step, ending, *compared)


def _records_from(run: Run, step: int) -> list[int]:
    """Return the steps from `step` on with a checkpoint, up to and with the next logged row's.

    That row's means include `step`.
    """
    last = next((row["step"] for row in run.metrics if row["step"] >= step), step)
    saved = checkpoints.saved_steps(run.checkpoints_dir)
    return [*(each for each in saved if step <= each < last), last]


def _compare(run: Run, copy: Run, start: int, step: int) -> tuple[str, bool]:
    """Compare the replay with the run. Return the verdict, and whether they differ."""
    recorded, matched = {row["step"]: row for row in run.metrics}, {}
    for row in (each for each in copy.metrics if each["step"] > start and each["step"] in recorded):
        # The replay keeps no best checkpoint to test.
        own = {name: value for name, value in row.items() if not name.startswith("test/")}
        if difference := first_unequal(own, recorded[row["step"]]):
            return f"It differs from the run: {difference}.", True
        matched["metrics"] = row["step"]
    for saved in (each for each in checkpoints.saved_steps(copy.checkpoints_dir) if each > start):
        ours, theirs = (checkpoints.folder_for(r.checkpoints_dir, saved) for r in (copy, run))
        files = [checkpoints.located(each, checkpoints.WEIGHTS) for each in (ours, theirs)]
        if all(map(Path.exists, files)) and not checkpoints.damage(theirs):
            if any(gap is not None for _, gap, _ in compare_tensors(*files)):
                return f"It differs from the run: the weights after step {saved}.", True
            matched["weights"] = saved
    what = " and ".join(f"the {name} of step {number}" for name, number in matched.items())
    if max(matched.values(), default=0) >= step:
        return f"It matches the run to the bit, in {what}.", False
    before = f" Before it, the replay matches to the bit, in {what}." if matched else ""
    return f"There is no record of step {step} to compare.{before}", False


def _checkpoint_before(run: Run, step: int) -> int:
    for saved in reversed(
        [each for each in checkpoints.saved_steps(run.checkpoints_dir) if each < step]
    ):
        if not (damage := checkpoints.damage(checkpoints.folder_for(run.checkpoints_dir, saved))):
            return saved
        _log.warning(f"The checkpoint of step {saved} is damaged: {damage}.")
    return 0


def _config(
    plan: Plan, attempt: dict[str, Any], step: int, saves: list[int], debug: bool
) -> dict[str, Any]:
    processes, trainer = attempt["processes"], plan.trainer
    micro: int | None = trainer.given_micro_batch or trainer.stride // processes
    micro = None if trainer.batch_tokens else micro
    if declared(plan.parts["task"], "whole_batch") and processes > 1:
        _log.warning("The task needs its whole batch, so one process makes other random draws.")
        micro, processes = None, 1
    own = {"_name_": f"{__name__}:Replay", "step": step, "processes": processes, "debug": debug}
    own["saves"] = saves
    quiet: dict[str, Any] = dict.fromkeys(
        ["checkpoint_every", "max_time", "keep_best", "keep_every"]
    )
    quiet |= {"test_on": "final", "check_finite": False}
    same = {"micro_batch_size": micro, "threads": attempt["hardware"]["threads"], "workers": 0}
    return plan.config | {
        "trainer": plan.config["trainer"] | quiet | same,
        "hooks": plan.config["hooks"] | {"(replay)": own},
        "loggers": {"console": False, "jsonl": True},
        "profiler": None,
        "debug": plan.config["debug"]
        | {"post_mortem": debug, "timing": False, "timing_sync": False},
    }


@contextmanager
def _scratch_copy(run: Run, code: Snapshot, config: dict[str, Any], start: int) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="regkit-replay-") as scratch:
        record = record_of(run)
        extra: dict[str, Any] = {"fork": record.fork, "started_from": record.started_from}
        extra |= {"inherited": record.inherited, "is_replay": True}
        extra |= {"freezes_task": record.freezes_task}
        creation.create(Path(scratch), config["name"], to_yaml(config), code, extra)
        copy = Run(scratch)
        if record.fork:
            copy_dataset_metadata(run, copy.dir, for_other_data=False)
        if start:
            link = checkpoints.folder_for(copy.checkpoints_dir, start)
            link.mkdir(parents=True)
            for file in checkpoints.folder_for(run.checkpoints_dir, start).iterdir():
                (link / file.name).symlink_to(file)
        yield copy


class _NotFiniteError(UserError):
    was_debugged = True  # the debugger has already stopped where the value arose


class Replay:
    """The last hook. It watches one step, and ends the run after that and all `saves`."""

    def __init__(self, step: int, processes: int, saves: list[int], debug: bool) -> None:
        self.number, self.processes, self.saves, self.debug = step, processes, saves, debug

    @staticmethod
    def replays_processes(processes: int) -> int:
        """Return the run's number of processes, by which a token budget splits a step."""
        return processes

    def around_run(self, run: Any) -> Iterator[None]:
        with watchdog.watching(run):  # which suspends any time-out, as the probe is slow
            yield

    def around_step(self, step: JobStep) -> Iterator[None]:
        if step.number > max([self.number, *self.saves]):
            raise Stopped(None)
        if step.number in self.saves:
            step.save()
        if step.number != self.number:
            yield
            return
        with step.probed() as probe, ExitStack() as stack:
            probe.processes = self.processes
            # An earlier hook, such as a NaN guard, may be the first to ask for the report.
            probe.on_report = functools.partial(self._fail_unless_finite, step)
            if self.debug and step.model is not None:
                self._entry = stack.enter_context(step.model.register_forward_pre_hook(self._enter))
                probe.on_finding = lambda found: breakpoints.stop_in_next_part(
                    f"Not finite: {found.what}."
                )
            yield
        if step.loss is not None:
            shown = show_indices(step.indices)
            _log.info(f"Step {self.number}: loss {float(step.loss)!r}, samples {shown}")

    def _enter(self, *_: Any) -> None:
        self._entry.remove()
        breakpoints.stop_in_next_part(f"Step {self.number} calls the model.")

    def before_update(self, step: JobStep) -> None:
        if step.number == self.number and not step.is_finite():
            step.explain_non_finite()

    def _fail_unless_finite(self, step: JobStep, report: str) -> None:
        if not step.is_finite():
            raise _NotFiniteError(f"Step {step.number} has values that are not finite.\n{report}")
