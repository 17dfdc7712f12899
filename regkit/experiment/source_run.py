"""Decides what a run takes from the run whose weights it scores or starts from."""

import inspect
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from regkit.components.datasets.encoding import describe, misread_inputs, misread_targets
from regkit.components.transfer import Pretrained
from regkit.config.component import FromData, nested
from regkit.config.differences import differences
from regkit.experiment import moved_splits
from regkit.experiment.assembly import Parts, load_saved
from regkit.experiment.builder import PartBuilder
from regkit.kinds.contracts import Model
from regkit.kinds.plan import Plan
from regkit.kinds.rules import saved_for
from regkit.kinds.sources import Source, sources_of
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import Inherited, copy_dataset_metadata, fork_of, inherit_all, known_values
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path
from regkit.weights.adapters import has_adapters

_BESIDE_ARCHITECTURE = re.compile(
    r"^_|drop|label|dtype|version|token_id|cache|architectures|problem_type|initializer|vocab_size"
)
"""Finds the keys of a transformers config that may differ for the same weights."""


def source_of(plan: Plan) -> RunFolder | None:
    """Return the run whose weights the job scores, if there is one."""
    return next((each.run for each in sources_of(plan.parts) if each.is_scored), None)


def _is_fresh_start(run: RunFolder) -> bool:
    return not (saved_steps(run.checkpoints_dir) or record_of(run).is_replay)


def follow_source(run: RunFolder, plan: Plan) -> None:
    """Record what `run` inherits. The main rank calls this before the data is built."""
    if not _is_fresh_start(run) or not (sources := sources_of(plan.parts)):
        return
    source = sources[0]
    inherited = replace(inherit_all(source.run), runs=[str(each.run.dir) for each in sources])
    if source.is_scored:
        copy_dataset_metadata(source.run, run.dir, for_other_data=True)
        values = known_values(source.run).items()
        of_model = values_read_by_model(plan)
        is_fitted = ("data.train", "trainer.")
        kept = {name: v for name, v in values if name.startswith(is_fitted) or name in of_model}
        saved = saved_for(source.part)
        state = str(saved.state) if saved and saved.state else None
        inherited = replace(inherited, from_data=kept, state=state)
    else:
        adopts, statistics = _adopted_for_tuning(source, plan), _statistics_of_model(source, plan)
        alike = moved_splits.first_with_same_data([each.run for each in sources], plan)
        seed = inherit_all(alike).data_seed if alike else None
        inherited = replace(inherited, adopts=adopts, from_data=statistics, data_seed=seed)
    RunJson(run.dir).set_inherited(asdict(inherited))


def values_read_by_model(plan: Plan) -> set[str]:
    """Return the `_from_` sources of the model and its init schemes."""
    parts = nested([plan.parts["model"], plan.parts["init"]])
    return {each.source for each in parts if isinstance(each, FromData)}


def _statistics_of_model(source: Source, plan: Plan) -> dict[str, Any]:
    """Return the floats that only the model has read from the source's data. Sizes may change."""
    if _name(source.run.config["model"]) != _name(plan.config["model"]):
        return {}
    of_data = {each.source for each in nested(plan.parts["data"]) if isinstance(each, FromData)}
    values = known_values(source.run)
    names = sorted((values_read_by_model(plan) - of_data) & values.keys())
    return {name: values[name] for name in names if float in map(type, nested(values[name]))}


def _adopted_for_tuning(source: Source, plan: Plan) -> list[str]:
    """Name the parts of the source's encoding that are sure to fit the new model."""
    chooses = any(source.part.arguments.get(name) for name in ("ignore", "only"))
    theirs, ours = ({"model": each["model"]} for each in (source.run.config, plan.config))
    # A rate or an activation leaves the head as it is. A size may not.
    changed = nested([[each.old, each.new] for each in differences(theirs, ours)])
    is_same_model = _name(theirs["model"]) == _name(ours["model"]) and int not in map(type, changed)
    adopted = ["scaling"]
    if is_same_model and not chooses:
        adopted += ["targets", "vocabulary"]
    if "data.train.vocab_size" in values_read_by_model(plan):
        adopted += ["vocabulary", "new tokens"]
    return adopted


def check_built_data(run: RunFolder, plan: Plan, builder: PartBuilder) -> None:
    """Refuse data that the inherited weights were trained on, or would misread."""
    datasets, fork = dict(builder.datasets()), fork_of(run)
    is_new_fork = fork and saved_steps(run.checkpoints_dir)[-1:] == [fork.step]
    if fork and is_new_fork and "data" in fork.afresh and builder.inherited.runs:
        parent = show_path(Path(builder.inherited.runs[0]))
        fix = f"To start from its weights alone, use init={{_name_:pretrained,source:{parent}}}."
        refuse_misread({"train": datasets.get("train")}, builder.inherited, fix)
    if not _is_fresh_start(run) or not (sources := sources_of(plan.parts)):
        return
    moved_splits.refuse_moved_split([each.run for each in sources], plan)
    if sources[0].is_scored:
        theirs, ours = sources[0].run.config["data"], plan.config["data"]
        new = [split for split in ("val", "test") if theirs[split] != ours[split]]
        scored = {name: each for name, each in datasets.items() if name.split("/")[0] in new}
        refuse_misread(scored, builder.inherited)
    elif sources[0].part.kind is Model:  # it loads its own weights; `pretrained` checks for itself
        refuse_misread({"train": builder.data.train}, builder.inherited, targets=False)


def refuse_misread(
    datasets: dict[str, Any], inherited: Inherited, fix: str | None = None, targets: bool = True
) -> None:
    """Refuse datasets that are scaled or numbered otherwise than the weights expect."""
    for name, dataset in datasets.items():
        ours, theirs = describe(dataset), inherited.encoding
        if reason := misread_inputs(ours, theirs) or (targets and misread_targets(ours, theirs)):
            raise UserError(
                f"The weights of {show_path(Path(inherited.runs[0]))} would misread "
                f"data.{name.replace('/', '.')}: {reason}. {fix or _how_to_encode(dataset, theirs)}"
            )


def _how_to_encode(dataset: Any, theirs: dict[str, Any]) -> str:
    """Name the arguments by which this dataset could take the run's encoding."""
    accepted = inspect.signature(type(dataset).__init__).parameters
    stated = [n for n in ("vocabulary", "tokenizer", "fitted", "classes") if theirs.get(n)]
    stated = stated or ["fitted"]
    if names := [f"`{name}`" for name in stated if name in accepted]:
        return f"Give the dataset that run's {' and '.join(names)}."
    return f"Give the dataset an argument `{stated[0]}`, and pass that run's."


def load_rest_of_source(plan: Plan, builder: PartBuilder, parts: Parts) -> None:
    """Load what `pretrained` cannot reach from the model: the task, and changed attributes."""
    built = builder.built_by_key()
    for source in sources_of(plan.parts):
        scheme = built.get(source.part.key)
        is_on_whole_model = source.part.key[0] == "init" or source.part.key[1:2] == ("_init_",)
        if not (isinstance(scheme, Pretrained) and scheme.loaded and is_on_whole_model):
            continue
        theirs, ours, loaded = source.run.config, plan.config, scheme.loaded
        is_same_model = _name(theirs["model"]) == _name(ours["model"])
        # Other settings or other data may give a queue or a memory bank another size.
        is_same_task = theirs["task"] == ours["task"] and scheme.choice.wants("task")
        values = known_values(source.run)
        read = (each.source for each in nested(plan.parts["task"]) if isinstance(each, FromData))
        is_same_task &= all(values.get(each) == builder.from_data.get(each) for each in read)
        if is_same_model and loaded.is_whole:
            _refuse_other_architecture(source.run, plan, parts.model)
        attributes = ["model"] * is_same_model + ["task"] * is_same_task
        model = parts.model.get_base_model() if has_adapters(parts.model) else parts.model
        has_state = loaded.saved.state and loaded.saved.state.exists()
        may_train = has_state or _name(theirs["task"]) == _name(ours["task"])
        try:
            load_saved(
                replace(parts, model=model),
                loaded.saved,
                weights=False,
                is_trusted=False,  # unlike the other readers, this runs none of the source's code
                attributes=attributes if loaded.is_whole and loaded.has_same_targets else (),
                trained=scheme.choice.wants if may_train and loaded.has_same_targets else None,
                kept=_set_by_config(theirs, ours, model),
            )
        except UserError as error:
            raise UserError(
                f"{error}\nTo start the task afresh, give `pretrained` ignore: task."
            ) from None


def _set_by_config(theirs: dict[str, Any], ours: dict[str, Any], model: Any) -> list[str]:
    """Return the model's attributes that hold an argument which differs from the source's."""
    changes = differences({"model": theirs["model"]}, {"model": ours["model"]})
    given = {each.key[1]: ours["model"].get(each.key[1]) for each in changes if each.key[1:]}
    floats = [each for each in given.values() if isinstance(each, float)]
    return [
        name
        for name, value in vars(model).items()
        if name.lstrip("_") in given or (isinstance(value, float) and value in floats)
    ]


def _refuse_other_architecture(run: RunFolder, plan: Plan, model: Any) -> None:
    """Refuse a transformers model whose own source has another config than `run`'s weights."""
    theirs, ours, file = run.config["model"], plan.config["model"], run.dir / "hf" / "config.json"
    is_same_source = all(theirs.get(name) == ours.get(name) for name in ("source", "model_type"))
    if is_same_source or ours["_name_"] != "hf" or not file.exists():
        return
    built = json.loads(model.config.to_json_string(use_diff=False))
    for name, value in json.loads(file.read_bytes()).items():
        is_free = name in (ours["config"] or {}) or _BESIDE_ARCHITECTURE.search(name)
        if not is_free and not isinstance(value, dict) and built.get(name, value) != value:
            raise UserError(
                f"The weights of {show_path(run.dir)} were trained with {name}: {value}, and this "
                f"model has {built[name]}. Build that run's: model.model_type=null "
                f"model.source={show_path(file.parent)}\nOr name {name} in model.config."
            )


def _name(config: dict[str, Any] | None) -> str | None:
    return config["_name_"] if config else None
