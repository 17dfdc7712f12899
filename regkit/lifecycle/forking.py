"""Prepares a folder for a run that branches from another's checkpoint."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from regkit.config.differences import Difference
from regkit.config.secrets import redact
from regkit.config.tree import split_key
from regkit.experiment import data_fingerprints, moved_splits, script_parts
from regkit.experiment.run import Run
from regkit.experiment.source_run import values_read_by_model
from regkit.kinds.batch_layout import stride_of
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan, snapshot_of
from regkit.lifecycle import changes, mirroring
from regkit.lifecycle.preparing import (
    PlannedRun,
    Prepared,
    check_for_launch,
    create_or_claim,
    on_one_node,
)
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import checkpoints, creation, forks
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import Fork, Inherited, fork_of
from regkit.runs.text import show_path
from regkit.weights.packing import read_parts

_BATCHES = ("trainer", "batch_size"), ("trainer", "batch_tokens")
_log = logging.getLogger(__name__)


def prepare_fork(
    folder: Path,
    overrides: Sequence[str],
    step: int | None,
    out: Path,
    current_code: bool,
    stack: ExitStack,
) -> Prepared:
    parent, out = Run(folder), creation.local_path(out)
    if out.is_relative_to(parent.dir):
        raise UserError(
            f"A fork leaves {show_path(parent.dir)} as it is. Choose an --out beside it."
        )
    stored = None if current_code else Snapshot.open(parent.code_dir)
    if stored:
        stack.enter_context(code_from(stored))
    overrides = changes.with_schedule_stretched(parent, overrides)
    own_mirror = ["mirror=null"] * bool(parent.config.get("mirror"))  # unless it is given one
    plan, launcher = check_for_launch(
        parent.config_file, [*own_mirror, *overrides], stack, current_code
    )
    if not current_code:
        script_parts.refuse_edited_parts(parent, plan.parts)
    code, mirror = snapshot_of([plan]), plan.parts["mirror"]
    if stored and not all((code.root / f).is_relative_to(stored.folder) for f in code.files):
        raise UserError("That needs code which the run has not stored. Add --current-code.")

    def prepare() -> Prepared:
        if hasattr(launcher, "preview_launch"):
            launcher.preview_launch(PlannedRun(out, plan))  # it may refuse the folder's name

        def refuse_other(run: RunFolder) -> None:
            _refuse_another_fork(run, parent, step, mirror)
            changes.keep_stored_defaults(run, plan)
            changes.refuse_another_experiment(run, plan, stored or code, mirror)

        def fill(staging: Path) -> None:
            if not (mirror and mirroring.restore_if_there(mirror, out, staging, refuse_other)):
                create(parent, plan, overrides, step, stored or code, staging)

        if create_or_claim(out, stack, fill):
            _announce(Run(out), parent, plan, overrides)
            return Prepared(Run(out), launcher, uses_stored_code=bool(stored))
        run = Run(out)
        _refuse_another_fork(run, parent, step)
        if undo := changes.reopen_for_repeat(run, plan, overrides, stored or code, is_fork=True):
            return Prepared(run, launcher, uses_stored_code=bool(stored), undo=undo)
        return Prepared(run, is_finished=True, mirror=mirror)

    return on_one_node(launcher, plan.config["name"], overrides, out, prepare)


def _refuse_another_fork(
    run: RunFolder, parent: Run, step: int | None, mirror: str | None = None
) -> None:
    origin = record_of(run).parent or {}
    if origin.get("run") != str(parent.dir) or step not in (None, origin["step"]):
        place, option = (mirror, "mirror") if mirror else (show_path(run.dir), "--out")
        raise UserError(f"{place} holds another run. Choose another {option}.")


def create(
    parent: Run,
    plan: Plan,
    overrides: Sequence[str],
    step: int | None,
    code: Snapshot,
    folder: Path,
) -> None:
    step, asked = _chosen_step(parent, step), changes.asked_for(parent, plan, overrides)
    data = data_fingerprints.compare_for_fork(parent, plan.parts, overrides)
    refuse_impossible(parent, plan, data.by_content(asked), step)
    _refuse_later_changes(parent, overrides, step)
    moved_splits.refuse_moved_split([parent], plan)
    best = read_parts(checkpoints.folder_for(parent.checkpoints_dir, step))["(progress)"]["best"]
    fork = _plan_start(parent, plan, data.by_content(asked), step, best)
    best = None if "best" in fork.afresh else best
    counts_steps = plan.trainer.steps and plan.trainer.scheduler_interval != "epoch"
    if "scheduler" not in fork.afresh and (counts_steps or "position" not in fork.afresh):
        changes.refuse_outgrown_schedule(parent, plan, changes.planned_steps(parent, plan))
    for each in {step, best["step"] if best else step}:
        source = checkpoints.folder_for(parent.checkpoints_dir, each)
        checkpoints.copy(source, folder / source.relative_to(parent.dir))
    forks.copy_metrics(parent, folder, step)
    forks.copy_dataset_metadata(parent, folder, for_other_data="data" in fork.afresh)
    data.copy_fingerprints(parent, folder)
    record = record_of(parent)
    lengths = {} if "scheduler" in fork.afresh else record.follows_length
    diff = [redact(str(change)) for change in asked]
    extra = {
        "freezes_task": record_of(parent).freezes_task,
        "format": record.format,  # of the checkpoints that it takes over
        "parent": {"run": str(parent.dir), "step": step, "diff": diff},
        "fork": asdict(fork),
        "inherited": asdict(_inherit(parent, plan, fork)),
        "step": step,
        "checkpoint": step,
        "best": best,
        "script_parts": record.script_parts,
        "started_from": record.started_from,
        "git": record.git if code.folder == parent.code_dir else creation.git_state(code),
        "follows_length": lengths | plan.follows_length,
    }
    script_parts.record_fingerprints(extra, plan)
    creation.create(folder, plan.config["name"], plan.to_yaml(), code, extra)


def _announce(run: Run, parent: Run, plan: Plan, overrides: Sequence[str]) -> None:
    fork = fork_of(run)
    assert fork
    asked = changes.asked_for(parent, plan, overrides)
    _log.info(_describe(parent, plan, asked, fork))


def _chosen_step(parent: Run, step: int | None) -> int:
    first = earlier.step if (earlier := fork_of(parent)) else 0
    saved = [each for each in checkpoints.saved_steps(parent.checkpoints_dir) if each >= first]
    if not saved or step not in (None, *saved):
        raise UserError(
            f"{show_path(parent.dir)} has no checkpoint{f' of step {step}' * bool(step)}. Steps "
            f"with one: {', '.join(map(str, saved)) or 'none'}. trainer.keep_every keeps more."
        )
    step = step or saved[-1]
    if damage := checkpoints.damage(checkpoints.folder_for(parent.checkpoints_dir, step)):
        raise UserError(
            f"The checkpoint of step {step} is damaged: {damage}. Choose another --step."
        )
    return step


def _refuse_later_changes(parent: Run, overrides: Sequence[str], step: int) -> None:
    """Refuse a setting that the parent got only after `step`, unless the command gives it."""
    given = [split_key(text.lstrip("+~").partition("=")[0]) for text in overrides]
    later = (each for each in record_of(parent).changes if each["step"] > step)
    lines = []
    for line in (line for change in later for line in change.get("diff", ())):
        name = line.partition(": ")[0]
        key = split_key(name)
        is_length = name in changes.LENGTHS or name in record_of(parent).follows_length
        if changes.is_another_experiment(Difference(key, None, None)) and not is_length:
            lines += [] if any(key[: len(each)] == each for each in given) else [f"\n  {line}"]
    if lines:
        raise UserError(
            f"{show_path(parent.dir)} was changed after step {step}:{''.join(lines)}\n"
            "Say which value the fork takes, with KEY=VALUE."
        )


def refuse_impossible(parent: Run, plan: Plan, asked: list[Difference], step: int) -> None:
    reasons = [
        f"\n  {change}  ({reason})"
        for change in asked
        if not changes.may_change_in_fork(change)
        if (reason := changes.why_not_at_resume(change, plan))
    ]
    if reasons:
        init = shlex.quote(f"init={{_name_:pretrained,source:{show_path(parent.dir)}}}")
        raise UserError(
            f"A fork cannot change this:{''.join(reasons)}\n"
            f"For a new run from the weights alone: regkit run EXPERIMENT {init}"
        )
    if not takes_steps(plan.parts["job"]):
        raise UserError(f"The job '{plan.parts['job'].name}' takes no steps to go on with.")
    keys = {change.key for change in asked}
    if (
        _BATCHES[1] in keys
        and plan.trainer.scheduler_interval == "epoch"
        and ("scheduler",) not in keys
    ):
        raise UserError(
            "Another trainer.batch_tokens starts the count of epochs anew, and the scheduler "
            "counts epochs, so its rate would go back. Give the fork another scheduler too."
        )
    total = plan.trainer.steps
    if total is None and record_of(parent).total_steps is None:
        return  # a study checks ahead of its parent, so the length of an epoch is still unknown
    if runs_on_lightning(plan.parts["job"]):
        total = changes.planned_steps(parent, plan)
    elif total is None and not any(change.key[0] == "data" for change in asked):
        is_rebatched = any(change.key in _BATCHES for change in asked)
        total = None if is_rebatched else changes.planned_steps(parent, plan)
    is_changed = any(map(changes.is_another_experiment, asked))
    if total is not None and total < step + is_changed:
        raise UserError(
            f"The fork would start after step {step}, and end at step {total}. trainer.steps and "
            "trainer.epochs count from the parent's start: raise one, or choose an earlier --step."
        )


def _plan_start(parent: Run, plan: Plan, asked: list[Difference], step: int, best: Any) -> Fork:
    earlier = fork_of(parent) or Fork(-1, 0, 0, ())
    keys = [change.key for change in asked if changes.is_another_experiment(change)]
    afresh = set(earlier.afresh if earlier.step == step else ())
    in_train = [key for key in keys if key[:2] in (("data", "train"), ("job", "datamodule"))]
    # Other token budgets make other epochs, in which no place corresponds to the parent's.
    if any("transform" not in key for key in in_train) or _BATCHES[1] in keys:
        afresh.add("data")
    if in_train or {("seed",), *_BATCHES} & set(keys):
        afresh.add("position")  # a stream's own record of it, which has become another's
    if {("scheduler",), ("trainer", "scheduler_interval")} & set(keys):
        afresh.add("scheduler")
    if any(map(changes.is_another_experiment, asked)):
        afresh |= {"stop", "best"}  # or it might report its parent's result as its own
    if best and checkpoints.damage(checkpoints.folder_for(parent.checkpoints_dir, best["step"])):
        afresh.add("best")
    before = {"batch_size": plan.trainer.batch_size} | parent.config["trainer"]
    read = (step + earlier.data_offset) * stride_of(before)
    batches = 0 if "data" in afresh else read // plan.trainer.stride
    start = step if "scheduler" in afresh else earlier.schedule_start
    seed = forks.inherit_all(parent).data_seed
    return Fork(step, batches - step, start, sorted(afresh), seed)


def _inherit(parent: Run, plan: Plan, fork: Fork) -> Inherited:
    """Keep the parent's way of building its data, or give other data the parent's encoding."""
    if "data" not in fork.afresh:
        is_own_seed = fork.data_seed == parent.config["seed"]
        earlier = forks.inherited_by(parent)
        return replace(earlier, data_seed=fork.data_seed) if is_own_seed else earlier
    values = forks.known_values(parent).items()
    of_model = {name: value for name, value in values if name in values_read_by_model(plan)}
    return replace(forks.inherit_all(parent), from_data=of_model)


def _describe(parent: Run, plan: Plan, asked: list[Difference], fork: Fork) -> str:
    sample = (fork.step + fork.data_offset) * plan.trainer.stride
    unit = "step" if plan.trainer.batch_tokens else "sample"
    position = f"the data position, at {unit} {sample:,}"
    if runs_on_lightning(plan.parts["job"]):
        position = "the position in the epoch"
    elif ("trainer", "batch_size") in [change.key for change in asked]:
        position += " (rounded down to a whole batch)"
    either = {
        "data": (position, "the data position, and with it the count of epochs"),
        "scheduler": (
            "the schedule, which still counts from where it began",
            "the scheduler, from optimizer.lr and over the steps that are left",
        ),
        "best": ("the best checkpoint so far", "the choice of the best checkpoint"),
    }
    if runs_on_lightning(plan.parts["job"]):
        either["data"] = position, "the data, from the same fraction of the epoch"
    kept = ["the weights, the optimizer's state, and the state of the task and the hooks"]
    kept += [texts[0] for name, texts in either.items() if name not in fork.afresh]
    afresh = [texts[1] for name, texts in either.items() if name in fork.afresh]
    sections: dict[str, Any] = {
        "Changed": asked,
        "Carried over": kept,
        "Afresh": [*afresh, "the loggers"],
    }
    lines = [f"Forked from {show_path(parent.dir)} at step {fork.step}."]
    lines += [
        "\n  ".join([f"{title}:", *map(str, items)]) for title, items in sections.items() if items
    ]
    return "\n".join(lines)
