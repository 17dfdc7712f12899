"""Decides whether a run that already exists may go on, and applies the changes that it can take.

Every command comes through `reopen_for_repeat` or `reopen_for_resume`.
"""

import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config import live
from regkit.config.component import Component
from regkit.config.differences import Difference, differences, with_stored_values
from regkit.config.environment import HOW_IT_RUNS, variables_in
from regkit.config.problems import ConfigError, Key
from regkit.config.secrets import redact
from regkit.config.tree import split_key
from regkit.config.yaml_files import to_yaml
from regkit.engine.extension import check_extension, stand_in_optimizer
from regkit.experiment import data_fingerprints, inputs, script_parts
from regkit.experiment.builder import PartBuilder, timeline_of
from regkit.experiment.source_run import source_of
from regkit.kinds import lightning
from regkit.kinds.batch_layout import NO_CONTEXT, steps_for_tokens, steps_in
from regkit.kinds.contracts import Job, Optimizer, Scheduler, Task
from regkit.kinds.cross_checks import FROM_TRAINER, takes_steps
from regkit.kinds.plan import Plan, check_experiment, snapshot_of
from regkit.lifecycle import mirroring
from regkit.registry.errors import UserError
from regkit.registry.files import finder
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts, checkpoints, creation, exports
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder, is_live, record_of
from regkit.runs.forks import Fork, fork_of
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import Point
from regkit.runs.text import show_path
from regkit.runtime import captured_output, world
from regkit.runtime.seeding import generators_restored

_HOW_THE_TRAINER_RUNS = (
    *("workers", "max_time", "check_finite", "check_schedule", "loss_per_micro_batch"),
    *("checkpoint_every", "checkpoint_format", "keep_last", "keep_every"),
    "activation_checkpointing",
)
_IN_BATCHES = "the data position is counted in batches"
_LOCATIONS = {"source", "tokenizer", "files"}
LENGTHS = {"trainer.steps", "trainer.epochs", "trainer.tokens"}
LENGTHS |= {"job.trainer.max_steps", "job.trainer.max_epochs"}
Undo = Callable[[], None]
_log = logging.getLogger(__name__)


def reopen_for_repeat(
    run: RunFolder, plan: Plan, overrides: Sequence[str], code: Snapshot, is_fork: bool = False
) -> Undo | None:
    """Queue the run whose first command was given again, or refuse if it is another experiment.

    Return the function that takes that back, or None if the run has nothing left to do.
    """
    creation.undo_unfinished_swap(run)
    keep_stored_defaults(run, plan)
    refuse_another_experiment(run, plan, code)
    if is_fork:  # its weights and its data's fit come from its parent
        data_fingerprints.refuse_changed(run, plan.parts)
    else:
        refuse_other_weights(run, plan)
        data_fingerprints.refuse_changed(run, plan.parts, source=source_of(plan))
    _check_in_memory_objects(run, plan)
    return None if is_complete(run) else amend(run, plan, overrides)


def reopen_for_resume(
    run: RunFolder, plan: Plan, overrides: Sequence[str], current_code: bool
) -> Undo | None:
    """Queue a run with these overrides, or refuse them. The result is as for a repeat."""
    asked = asked_for(run, plan, overrides)
    refuse_impossible(run, plan, asked)
    if not current_code:
        script_parts.refuse_edited_parts(run, plan.parts)
    code, stored = snapshot_of([plan]), finder.snapshot
    if stored and not all((code.root / f).is_relative_to(stored.folder) for f in code.files):
        raise UserError("That needs code which the run has not stored. Add --current-code.")
    old_total, new_total = max(record_of(run).total_steps or 0, run.step), planned_steps(run, plan)
    if run.status == "finished" and new_total <= old_total:
        refuse_without_effect(run, plan, asked)
        data_fingerprints.refuse_changed(run, plan.parts, source=source_of(plan))
        if is_complete(run):
            return None
    elif run.status == "finished" and run.step in checkpoints.saved_steps(run.checkpoints_dir):
        _log.info(f"The checkpoint and the export of step {run.step} are kept.")
    data_fingerprints.refuse_changed(run, plan.parts, overrides, source_of(plan))
    refuse_outgrown_schedule(run, plan, new_total)
    is_new_code = current_code and code.should_replace(Snapshot.open(run.code_dir))
    return amend(run, plan, overrides, code if is_new_code else None)


def should_reopen_point(point: Point, overridden: set[str]) -> bool:
    """Return whether a sweep's point has work left, once these keys are overridden."""
    if (run := point.run) is None:
        return False
    record = record_of(run)
    # A point that a killed sweep left waiting looks queued too, now that the sweep has its lock.
    if point.status in ("queued", "running") and (is_live(run) or record.submitted or record.job):
        if overridden:
            raise UserError(
                f"It is {point.status}, so it would miss the overrides. Wait for it, or cancel it."
            )
        return False
    if point.status == "diverged":  # it would diverge again, unless a setting changes
        return any(not key.startswith("launcher") for key in overridden - LENGTHS)
    if point.status != "finished" or overridden & LENGTHS:
        return True
    return bool(exports.damage(run)) and exports.can_rewrite(run)


def refuse_changed_data(run: RunFolder, overrides: Sequence[str]) -> None:
    """Check a run that is not reopened, but that a sweep ranks with those that are."""
    if (run.dir / data_fingerprints.FILE_NAME).exists():
        with suppress(ConfigError):  # its data may be gone
            plan = check_experiment(run.config_file, overrides)
            data_fingerprints.refuse_changed(run, plan.parts, overrides)


def keep_stored_defaults(run: RunFolder, plan: Plan) -> None:
    """Give a repeated command the size that `auto` found, and the defaults of 0.2 or earlier."""
    if plan.config["trainer"].get("micro_batch_size") == "auto":
        found = run.config["trainer"].get("micro_batch_size")
        plan.config["trainer"]["micro_batch_size"] = found or "auto"
    if record_of(run).freezes_task:
        lightning.take_unset(plan.config, run.config)
        if plan.tree.get(("trainer", "deterministic")) is None:
            plan.config["trainer"]["deterministic"] = run.config["trainer"].get("deterministic")


def config_changes(run: RunFolder, plan: Plan) -> list[Difference]:
    """Compare two configs, apart from keys that a later regkit has added with their defaults."""
    changes = list(differences(run.config, plan.config))
    others = list(filter(is_another_experiment, changes))
    if others and all(change.old is None for change in others):
        with suppress(UserError):
            here = world.current()
            processes = here.size if here.launched else None
            today = check_experiment(run.config_file, processes=processes)
            return list(differences(with_stored_values(run.config, today.config), plan.config))
    return changes


def refuse_another_experiment(
    run: RunFolder, plan: Plan, code: Snapshot, mirror: str | None = None
) -> None:
    """Refuse `run --out` into a folder, or a `mirror`, whose run has other code or config."""
    folder = mirror or show_path(run.dir)
    resume = f"regkit resume {shlex.quote(folder)}" + " --out DIR" * bool(mirror)
    changes = filter(is_another_experiment, differences(run.config, plan.config))
    only_adds_keys = all(change.old is None for change in changes)  # as edited code may
    if only_adds_keys and (edited := code.edited_since(Snapshot.open(run.code_dir))):
        raise UserError(
            f"The code has been edited since {folder} was launched: {', '.join(edited)}.\n"
            f"  {resume}                  continues with the code as launched\n"
            f"  {resume} --current-code   continues with today's"
        )
    if others := list(filter(is_another_experiment, config_changes(run, plan))):
        listing = "".join(f"\n  {change}" for change in others)
        raise UserError(
            f"{folder} holds a different experiment:{listing}\n"
            f"Choose another {'mirror or mirror=null' if mirror else '--out'}, or change that run "
            f"with: {resume} KEY=VALUE"
        )
    script_parts.refuse_edited_parts(run, plan.parts)


def refuse_other_weights(run: RunFolder, plan: Plan) -> None:
    """Refuse a repeated command whose paths now hold other weights than the run started from."""
    if (record := record_of(run)).starts_over:
        return
    for path, fingerprint in inputs.of_weights(plan).items():
        if record.started_from.get(path, fingerprint) != fingerprint:
            folder = show_path(run.dir)
            raise UserError(
                f"The weights in {show_path(Path(path))} have changed since {folder} started from "
                "them. Choose another --out to start from today's, or go on with the old run: "
                f"regkit resume {shlex.quote(folder)}"
            )


def _check_in_memory_objects(run: RunFolder, plan: Plan) -> None:
    """Refuse to report a finished run for in-memory objects, which may have changed since."""
    if objects := live.named_in(plan.config):
        folder = show_path(run.dir)
        if run.status == "finished":
            raise UserError(
                f"{folder} is finished, and regkit cannot tell whether {objects[0]} is still the "
                f"same. Choose another `out`, or open the results with regkit.Run({folder!r})."
            )
        _log.warning(f"Going on in {folder}, and taking the live objects to be the same as before.")


def with_schedule_stretched(run: RunFolder, overrides: Sequence[str]) -> list[str]:
    """Add overrides that restore `T_max: ${trainer.steps}`, where config.yaml has a number."""
    overridden = {text.lstrip("+").partition("=")[0] for text in overrides}
    config, stretched = run.config, []
    for key, length in record_of(run).follows_length.items():
        is_untouched = _value_at(config, split_key(key)) == _value_at(config, split_key(length))
        if is_untouched and overridden & {length, "trainer"} and "scheduler" not in overridden:
            stretched.append(f"{key}=${{{length}}}")
    return [*stretched, *overrides]


def refuse_outgrown_schedule(run: RunFolder, plan: Plan, total_steps: int) -> None:
    """Refuse a schedule that does not fit the longer run, before the run is queued.

    The ranks check again, with the real optimizer.
    """
    record, fork = record_of(run), fork_of(run) or Fork(0, 0, 0, ())
    if "scheduler" not in plan.job_asks_for or not 0 < (record.total_steps or 0) < total_steps:
        return
    known = {name: value for name, value in record.from_data.items() if name not in FROM_TRAINER}
    builder = PartBuilder(plan.parts, known)
    builder.timeline = timeline_of(
        plan.trainer, total_steps, record.epoch_length, fork.data_offset, fork.schedule_start
    )
    try:
        with generators_restored():
            optimizer = stand_in_optimizer([{"lr": float(plan.config["optimizer"]["lr"])}])
            scheduler = builder.part("scheduler")(optimizer)
    except Exception:  # it needs more of the optimizer, or the data
        return
    check_extension(scheduler, [optimizer], builder.timeline, record.total_steps or 0, record.step)


def asked_for(run: RunFolder, plan: Plan, overrides: Sequence[str]) -> list[Difference]:
    """Return the changes, without new arguments that today's code brings with their defaults."""
    keys = [split_key(text.lstrip("+~").partition("=")[0]) for text in overrides]
    return [
        c
        for c in differences(run.config, plan.config)
        if c.old is not None or any(c.key[: len(key)] == key[: len(c.key)] for key in keys)
    ]


def planned_steps(run: RunFolder, plan: Plan) -> int:
    if not takes_steps(plan.parts["job"]):
        return 0
    trainer, record = plan.trainer, record_of(run)
    if lightning.runs_on_lightning(plan.parts["job"]):
        reached = [record.total_steps or 0, run.step, *checkpoints.saved_steps(run.checkpoints_dir)]
        return lightning.planned_steps(run.config, plan.config, max(reached))
    offset = fork.data_offset if (fork := fork_of(run)) else 0
    if trainer.epochs and record.epoch_length:
        return steps_in(trainer.epochs, record.epoch_length, trainer.stride) - offset
    if trainer.tokens and not record.context and record.total_steps is not None:
        raise UserError(NO_CONTEXT)
    if trainer.tokens and record.context:
        return steps_for_tokens(trainer.tokens, record.context, trainer.stride) - offset
    return trainer.steps or 0


def may_change_in_fork(change: Difference) -> bool:
    """Return whether a fork may make this change, even if a resume may not."""
    is_data = change.key[:2] == ("job", "datamodule")
    return is_data or change.key[0] in ("seed", "data", "scheduler", "trainer")


def refuse_impossible(run: RunFolder, plan: Plan, changes: list[Difference]) -> None:
    reasons = [(change, why_not_at_resume(change, plan)) for change in changes]
    if refused := [f"\n  {change}  ({reason})" for change, reason in reasons if reason]:
        fork = f"For a branch: regkit fork {shlex.quote(show_path(run.dir))} KEY=VALUE --out DIR\n"
        fork *= all(may_change_in_fork(change) for change, reason in reasons if reason)
        raise UserError(
            f"A run cannot change this part way:{''.join(refused)}\n{fork}{_new_run_hint(run)}"
        )
    saved = max(checkpoints.saved_steps(run.checkpoints_dir), default=0)
    if (planned := planned_steps(run, plan)) < saved:
        raise UserError(f"The run is at step {saved}, so it cannot end at {planned}.")


def refuse_without_effect(run: RunFolder, plan: Plan, changes: list[Difference]) -> None:
    """Refuse changes to a finished run that is not being extended."""
    if ignored := list(filter(is_another_experiment, changes)):
        has_steps, lengths = takes_steps(plan.parts["job"]), "trainer.steps or trainer.epochs"
        if lightning.runs_on_lightning(plan.parts["job"]) and not (
            plan.trainer.steps or plan.trainer.epochs
        ):
            lengths = "job.trainer.max_steps or max_epochs"
        raise UserError(
            f"{show_path(run.dir)} is finished, so {ignored[0]} would have no effect. "
            + (f"Raise {lengths} too, to go on." if has_steps else _new_run_hint(run))
        )


def _new_run_hint(run: RunFolder) -> str:
    return f"For a new run: regkit run {shlex.quote(str(run.config_file))} KEY=VALUE"


def is_another_experiment(change: Difference) -> bool:
    """Return whether a change can alter the result.

    An entry of `vars` counts where it is used, unless other keys may still refer to it.
    """
    top, *rest = change.key
    harmless = top == "trainer" and rest[0] in _HOW_THE_TRAINER_RUNS
    harmless |= change.key[:3] in lightning.HOW_IT_RUNS
    if change.key == ("trainer", "scheduler_interval"):
        harmless = "epoch" not in (change.old, change.new)  # null is step too
    is_filled_in = top == "vars" and not (variables_in(change.old) and variables_in(change.new))
    return not (harmless or top in HOW_IT_RUNS or is_filled_in)


def why_not_at_resume(change: Difference, plan: Plan) -> str | None:
    """Return why a change cannot take effect in the middle of a run, or None if it can."""
    key = change.key
    is_held_out = key[:2] in (("data", "val"), ("data", "test"), ("data", "may_overlap"))
    if is_held_out or key[0] in (*HOW_IT_RUNS, "hooks", "plugins"):
        return None
    if variables_in(change.old):
        return None  # the old value is not stored, so only the user can tell what the change means
    if key[0] == "vars":
        return "variables were filled in at launch, so override the keys that use it"
    if key[0] == "trainer" and not is_another_experiment(change):
        return None
    are_paths = all(str(side).startswith("/") for side in (change.old, change.new))
    if lightning.runs_on_lightning(plan.parts["job"]):
        if key in lightning.FIXED:
            return "the position in the epoch is counted with the old value"
        if key[:2] == ("job", "datamodule"):
            is_same_data = are_paths or key[-1] in lightning.HOW_IT_LOADS
            return None if is_same_data else "the steps so far were drawn with the old value"
        if key[0] == "job" and key[1] != "_name_":
            return None
    if key[0] == "trainer":
        return {
            "batch_size": None if plan.trainer.batch_tokens else _IN_BATCHES,
            "batch_tokens": _IN_BATCHES,
            "scheduler_interval": "the scheduler has counted in the old unit so far",
        }.get(str(key[1]))
    if isinstance(_value_at(plan.parts, key), Path) or (are_paths and _LOCATIONS & set(key[-2:])):
        return None  # the same files in another place
    around = [c for c in plan.components() if c.kind and key[: len(c.key)] == c.key != key]
    owner = max(around, key=lambda component: len(component.key), default=None)
    if owner and owner.kind in (Optimizer, Scheduler, Task, Job):
        inside = key[len(owner.key) :]
        regroups = inside[0] == "groups" and (len(inside) < 3 or inside[2] in ("match", "type"))
        if regroups:
            return "the optimizer's state is stored by group"
        if not any(
            isinstance(side, dict) and "_name_" in side for side in (change.old, change.new)
        ):
            return None
    if key[0] in ("seed", "data"):
        return "the steps so far were drawn with the old value"
    return "the checkpoint was made with the old value"


def _value_at(value: Any, key: Key) -> Any:
    for part in key:
        value = value.arguments if isinstance(value, Component) else value
        try:
            value = value[part]
        except (LookupError, TypeError):
            return None
    return value


def is_complete(run: RunFolder) -> bool:
    """Return whether a run is finished, with no export that another attempt could repair."""
    if run.status != "finished":
        return False
    if not (damage := exports.damage(run)):
        return True
    can_rewrite = exports.can_rewrite(run)
    then = "It is written again." if can_rewrite else "No checkpoint is left to write it from."
    _log.warning(f"The export of {show_path(run.dir)} is damaged: {damage}. {then}")
    return not can_rewrite


def amend(
    run: RunFolder, plan: Plan, overrides: Sequence[str], code: Snapshot | None = None
) -> Undo:
    """Store the new config and code, and queue the run. Return the function that takes it back."""
    mirroring.check(plan.parts["mirror"], run.dir)
    changes, run_json = list(differences(run.config, plan.config)), RunJson(run.dir)
    if (record := record_of(run)).status == "finished":  # protect what it has reported
        exports.adopt(run)
        run_json.keep_checkpoints(record.step, record.best["step"] if record.best else record.step)
    old_config, old_record = run.config_file.read_bytes(), record_of(run)
    if kept := creation.replace_code(run, code) if code else None:
        _log.info(f"Continuing with today's code. The earlier code is kept in {kept.name}/.")
    if changes:
        _log.info("\n  ".join(["Changes to the config:", *map(str, changes)]))
        diff = [redact(str(change)) for change in changes]
        # Without overrides it is a study's own change, as of a path to equal files.
        leaves = record.point and overrides and any(map(is_another_experiment, changes))
        more = {"leaves_study": True} if leaves else {}
        run_json.add_config_change(list(map(redact, overrides)), diff, **more)
        replace_file(run.config_file, to_yaml(with_stored_values(run.config, plan.config)).encode())
    attempts.queue(run)
    run_json.set_prints_to_file(captured_output.prints_to(run.output_file))
    fingerprints = {"script_parts": old_record.script_parts}
    script_parts.record_fingerprints(fingerprints, plan)
    run_json.set_script_parts(fingerprints.get("script_parts", {}))

    def undo() -> None:
        if changes:
            replace_file(run.config_file, old_config)
        if kept:
            creation.put_code_back(run, kept)
        run_json.take_back_changes(old_record)

    return undo
