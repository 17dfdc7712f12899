"""Makes and checks the config of a study's point, given its parent's run."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from regkit.config.compose import with_values
from regkit.config.problems import Key
from regkit.config.tree import Tree, split_key
from regkit.experiment.run import Run
from regkit.kinds.plan import Plan, check_experiment, check_tree
from regkit.lifecycle import changes, predicting
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.folder import RunFolder, trainer_settings
from regkit.runs.studies import Point, Stage, StudyFolder
from regkit.studies.expanding import as_overrides

_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)")
_OTHER_RESOLVER = re.compile(r"\$\{(?!oc\.env:|now:|hydra:)[\w.]+:")
AFTER = re.compile(r"\$\{after\.([^}]*)\}")


class Wanted(NamedTuple):
    """The checked config that a point asks for, with its parent run."""

    plan: Plan
    overrides: list[str]
    parent: RunFolder | None = None
    fork: int | None = None
    predicts: Key | None = None
    """The key of the dataset to predict."""


def with_parent(value: Any, parent: RunFolder | None) -> Any:
    """Fill in `${after.dir}` and `${after.config.KEY}`."""

    def look_up(found: re.Match[str]) -> Any:
        if parent is None:
            raise UserError(f"{found[0]} needs `after`, with the stage that comes before.")
        node: Any = {"dir": str(parent.dir)}
        node["config"] = parent.config if found[1].startswith("config") else {}
        for name in split_key(found[1]):
            try:
                node = node[name]
            except (LookupError, TypeError):
                hint = suggest(str(name), map(str, node)) if isinstance(node, dict) else ""
                raise UserError(f"{found[0]} has no '{name}'. {hint}") from None
        return node

    if isinstance(value, dict):
        return {name: with_parent(each, parent) for name, each in value.items()}
    if isinstance(value, list):
        return [with_parent(each, parent) for each in value]
    if not isinstance(value, str):
        return value
    whole = AFTER.fullmatch(value)
    return look_up(whole) if whole else AFTER.sub(lambda found: str(look_up(found)), value)


def request_of(
    study: StudyFolder, point: Point, drawn: Any, parent: RunFolder | None
) -> str | None:
    """Hash all that a point's config is made from, or return None if that cannot be known."""
    stage = study.stages[point.stage]
    number, _ = point.template_for(drawn)
    template = ["", []] if number is None else study.record["templates"][number]
    of_stage = stage.kind, stage.options, stage.passes_on, study.home
    own = fingerprint(repr([point.set, drawn, of_stage, parent]))
    if own is None or template is None:
        return None
    return hash_of(
        [template[0], own[0], [os.environ.get(name) for name in (*template[1], *own[1])]]
    )


def fingerprint(text: str) -> tuple[str, list[str]] | None:
    """Return a config's hash and the variables that it reads, unless it may read anything."""
    return None if _OTHER_RESOLVER.search(text) else (hash_of(text), _VARIABLE.findall(text))


def is_within(key: str, outer: str) -> bool:
    return f"{key.lstrip('+~')}.".startswith(f"{outer.lstrip('+~')}.")


def hash_of(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def wanted_by(
    stage: Stage, values: Mapping[str, Any], template: Tree | None, parent: RunFolder | None
) -> Wanted:
    """Check the config with these values. Without a template, it starts from the parent's."""
    values = with_parent(dict(values), parent)
    step, checkpoint = values.pop("fork", None), stage.options.get("checkpoint")
    if stage.kind == "evaluate" and parent:
        tested = "best" if trainer_settings(parent).get("test_on") == "best" else "final"
        job = {"_name_": "evaluate", "source": str(parent.dir)}
        values = {
            "job": job | {"checkpoint": tested if checkpoint is None else checkpoint}
        } | values
    if stage.search and template and template.get(("trainer", "threads")) is None:
        values = {"trainer.threads": 1} | values  # or --jobs would change results and draws
    overrides = as_overrides(values)
    with chdir(Path.cwd()):  # a plugin may call os.chdir
        if template:
            plan = check_tree(with_values(template, overrides))
            plan.refuse_ignored()
            plan.refuse_mirror("a study")
            return Wanted(plan, overrides, parent)
        assert parent
        if stage.kind == "predict":
            source = Path(given).resolve() if (given := stage.options["input"]) else None
            tree, key = predicting.tree_for(Run(parent.dir), overrides, source, keeps_launcher=True)
            return Wanted(check_tree(tree), overrides, parent, predicts=key)
        if stage.kind == "fork" and type(step) is not int:
            raise UserError("Each point needs the step that it forks from, as in fork: 500.")
        overrides = changes.with_schedule_stretched(parent, overrides) if step else overrides
        plan = check_experiment(parent.config_file, overrides)
        plan.refuse_ignored(is_new=False)
        plan.refuse_mirror("a study")
        return Wanted(plan, overrides, parent, step)
