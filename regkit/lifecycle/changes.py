"""Which changes a run that already exists can take, and the refusal of the others."""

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
from regkit.config.problems import Key, dotted
from regkit.config.secrets import redact
from regkit.config.tree import split_key, walk
from regkit.config.yaml_files import to_yaml
from regkit.experiment import inputs, script_parts
from regkit.kinds.batch_layout import NO_CONTEXT, steps_for_tokens, steps_in
from regkit.kinds.contracts import Job, Optimizer, Scheduler, Task
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.plan import Plan, check_experiment
from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts, checkpoints, creation, exports, weights
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder, now, updating
from regkit.runs.forks import fork_of
from regkit.runs.text import show_path
from regkit.runtime import captured_output, world

_HOW_THE_TRAINER_RUNS = (
    *("workers", "max_time", "check_finite"),
    *("checkpoint_every", "checkpoint_format", "keep_last", "keep_every"),
)
_LOCATIONS = {"source", "tokenizer", "files"}
_log = logging.getLogger(__name__)


def refuse_another_experiment(run: RunFolder, plan: Plan, code: Snapshot) -> None:
    """For `run --out` into a folder that holds a run."""
    folder = show_path(run.dir)
    resume = f"regkit resume {shlex.quote(folder)}"
    others = list(filter(is_another_experiment, differences(run.config, plan.config)))
    if all(change.old is None for change in others):  # perhaps only defaults that are new
        if edited := code.edited_since(Snapshot.open(run.code_dir)):
            raise UserError(
                f"The code has been edited since {folder} was launched: {', '.join(edited)}.\n"
                f"  {resume}                  continues with the code as launched\n"
                f"  {resume} --current-code   continues with today's"
            )
        if others:
            others = list(
                filter(is_another_experiment, differences(with_todays_defaults(run), plan.config))
            )
    if others:
        listing = "".join(f"\n  {change}" for change in others)
        raise UserError(
            f"{folder} holds a different experiment:{listing}\n"
            f"Choose another --out, or change that run with: {resume} KEY=VALUE"
        )
    script_parts.refuse_edited_parts(run, plan.parts)


def refuse_other_weights(run: RunFolder, plan: Plan) -> None:
    """For `run --out` too: equal paths may now hold other weights."""
    record = run.read_record()
    if record["status"] != "finished" and record.get("checkpoint") is None:
        return  # it starts over, from the weights as they are
    for path, stamp in inputs.of_weights(plan).items():
        if record.get("started_from", {}).get(path, stamp) != stamp:
            folder = show_path(run.dir)
            raise UserError(
                f"The weights in {show_path(Path(path))} have changed since {folder} started from "
                "them. Choose another --out to start from today's, or go on with the old run: "
                f"regkit resume {shlex.quote(folder)}"
            )


def mind_live_objects(run: RunFolder, plan: Plan) -> None:
    """For `run --out` too. Nothing shows whether an object is the one of the last time."""
    if objects := live.named_in(plan.config):
        folder = show_path(run.dir)
        if run.status == "finished":
            raise UserError(
                f"{folder} is finished, and regkit cannot tell whether {objects[0]} is still the "
                f"same. Choose another `out`, or open the results with regkit.Run({folder!r})."
            )
        _log.warning(f"Going on in {folder}, and taking the live objects to be the same as before.")


def with_schedule_stretched(run: RunFolder, overrides: Sequence[str]) -> list[str]:
    """config.yaml has a number where the experiment had `T_max: ${trainer.steps}`."""
    overridden = {text.lstrip("+").partition("=")[0] for text in overrides}
    config, stretched = run.config, []
    for key, length in run.read_record().get("follows_length", {}).items():
        is_untouched = _value_at(config, split_key(key)) == _value_at(config, split_key(length))
        if is_untouched and overridden & {length, "trainer"} and "scheduler" not in overridden:
            stretched.append(f"{key}=${{{length}}}")
    return [*stretched, *overrides]


def warn_of_fixed_schedule(plan: Plan, old_total: int, new_total: int) -> None:
    for key, value in walk(plan.config["scheduler"], ("scheduler",)):
        is_length = key[-1] in ("T_max", "total_steps", "total_iters", "t_initial")
        if is_length and value == old_total < new_total:
            _log.warning(
                f"{dotted(key)} stays at {value}, while the run now takes {new_total} steps. "
                f"To stretch the schedule, pass {dotted(key)}={new_total} too."
            )


def with_todays_defaults(run: RunFolder) -> dict[str, Any]:
    here = world.current()
    with suppress(UserError):
        processes = here.size if here.launched else None
        config = check_experiment(run.config_file, processes=processes).config
        return with_stored_values(run.config, config)
    return run.config


def asked_for(run: RunFolder, plan: Plan, overrides: Sequence[str]) -> list[Difference]:
    """Without the new arguments that today's code, or a newer regkit, brings with its defaults."""
    keys = [split_key(text.lstrip("+~").partition("=")[0]) for text in overrides]
    return [
        c
        for c in differences(run.config, plan.config)
        if c.old is not None or any(c.key[: len(key)] == key[: len(c.key)] for key in keys)
    ]


def planned_steps(run: RunFolder, plan: Plan) -> int:
    if not takes_steps(plan.parts["job"]):
        return 0
    trainer, record = plan.trainer, run.read_record()
    offset = fork.data_offset if (fork := fork_of(run)) else 0
    if trainer.epochs and record.get("epoch_length"):
        return steps_in(trainer.epochs, record["epoch_length"], trainer.batch_size) - offset
    if trainer.tokens and not record.get("context") and record.get("total_steps") is not None:
        raise UserError(NO_CONTEXT)
    if trainer.tokens and record.get("context"):
        return steps_for_tokens(trainer.tokens, record["context"], trainer.batch_size) - offset
    return trainer.steps or 0


def may_change_in_fork(change: Difference) -> bool:
    """Besides what a resume may change."""
    return change.key[0] in ("seed", "data", "scheduler", "trainer")


def refuse_impossible(run: RunFolder, plan: Plan, changes: list[Difference]) -> None:
    reasons = [(change, why_not_at_resume(change, plan)) for change in changes]
    if refused := [f"\n  {change}  ({reason})" for change, reason in reasons if reason]:
        fork = f"For a branch: regkit fork {shlex.quote(show_path(run.dir))} KEY=VALUE --out DIR\n"
        fork *= all(may_change_in_fork(change) for change, reason in reasons if reason)
        raise UserError(f"A run cannot change this part way:{''.join(refused)}\n{fork}{_anew(run)}")
    saved = max(checkpoints.saved_steps(run.checkpoints_dir), default=0)
    if (planned := planned_steps(run, plan)) < saved:
        raise UserError(f"The run is at step {saved}, so it cannot end at {planned}.")


def refuse_without_effect(run: RunFolder, plan: Plan, changes: list[Difference]) -> None:
    """For a finished run that is not being extended."""
    if ignored := list(filter(is_another_experiment, changes)):
        has_steps = takes_steps(plan.parts["job"])
        raise UserError(
            f"{show_path(run.dir)} is finished, so {ignored[0]} would have no effect. "
            + ("Raise trainer.steps or trainer.epochs too, to go on." if has_steps else _anew(run))
        )


def _anew(run: RunFolder) -> str:
    return f"For a new run: regkit run {shlex.quote(str(run.config_file))} KEY=VALUE"


def is_another_experiment(change: Difference) -> bool:
    """An entry of `vars` counts where it is used, unless other keys may still refer to it."""
    top, *rest = change.key
    harmless = top == "trainer" and rest[0] in _HOW_THE_TRAINER_RUNS
    is_filled_in = top == "vars" and not (variables_in(change.old) and variables_in(change.new))
    return not (harmless or top in HOW_IT_RUNS or is_filled_in)


def why_not_at_resume(change: Difference, plan: Plan) -> str | None:
    """None if the change can take effect in the middle of a run."""
    key = change.key
    is_held_out = key[:2] in (("data", "val"), ("data", "test"))
    if is_held_out or key[0] in (*HOW_IT_RUNS, "hooks", "plugins"):
        return None
    if variables_in(change.old):
        return None  # the old value is not stored, so only the user can tell what the change means
    if key[0] == "vars":
        return "variables were filled in at launch, so override the keys that use it"
    if key[0] == "trainer":
        return {
            "batch_size": "the data position is counted in batches",
            "scheduler_interval": "the scheduler has counted in the old unit so far",
        }.get(str(key[1]))
    are_paths = all(str(side).startswith("/") for side in (change.old, change.new))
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


def _keep_result(run: RunFolder) -> None:
    """Protect what a finished run has reported, before it goes on."""
    exports.adopt(run)
    record = run.read_record()
    weights.keep(run, record["step"], (record.get("best") or record)["step"])


def amend(
    run: RunFolder, plan: Plan, overrides: Sequence[str], code: Snapshot | None = None
) -> Callable[[], None]:
    """Returns the function that takes it back."""
    changes = list(differences(run.config, plan.config))
    old_config, old_record = run.config_file.read_bytes(), run.read_record()
    if old_record["status"] == "finished":
        _keep_result(run)
    if kept := creation.replace_code(run, code) if code else None:
        _log.info(f"Continuing with today's code. The earlier code is kept in {kept.name}/.")
    if changes:
        _log.info("\n  ".join(["Changes to the config:", *map(str, changes)]))
        with updating(run) as record:
            entry = {"at": now(), "step": record.get("checkpoint") or 0}
            told = {
                "overrides": list(map(redact, overrides)),
                "diff": [redact(str(change)) for change in changes],
            }
            record.setdefault("changes", []).append(entry | told)
        replace_file(run.config_file, to_yaml(with_stored_values(run.config, plan.config)).encode())
    attempts.queue(run)
    with updating(run) as record:
        record["prints_to_file"] = captured_output.prints_to(run.output_file)
        script_parts.record_fingerprints(record, plan)

    def undo() -> None:
        if changes:
            replace_file(run.config_file, old_config)
        if kept:
            creation.put_code_back(run, kept)
        with updating(run) as record:
            if len(record["attempts"]) == len(old_record["attempts"]):  # nothing was started
                record |= old_record
            record |= {"changes": old_record.get("changes", []), "git": old_record.get("git")}

    return undo
